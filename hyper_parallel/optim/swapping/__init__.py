"""Steps an optimizer whose state lives on the host. `optimizer.py` is the entry point."""
