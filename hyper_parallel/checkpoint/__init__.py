"""Consolidation, state dicts, saving and loading."""
