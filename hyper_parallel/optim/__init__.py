"""Clipping, a flat AdamW, and optimizer state that lives on the host."""
