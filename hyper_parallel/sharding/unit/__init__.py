"""Keeps units true to the user's modules: members, lazy init, and moving them to the host."""
