"""What other libraries, and torch itself, call: hooks, patches and private views of a unit."""
