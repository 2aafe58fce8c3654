"""A model's state: its names, its ties, and loading it."""
