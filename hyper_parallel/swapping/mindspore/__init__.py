"""Optimizer swapping for MindSpore, which imports no torch. `swap.py` is the entry point."""
