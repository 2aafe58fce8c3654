"""Parameters that travel together, and the owners of their state."""
