"""What a module gains, and what it keeps doing, once it is sharded."""
