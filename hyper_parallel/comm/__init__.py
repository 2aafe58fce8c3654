"""Collectives on flat buffers, and what keeps the ranks in step."""
