"""Optimizer swapping for PyTorch. `optimizer.py` is the entry point."""
