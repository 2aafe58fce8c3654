"""From shards to unsharded parameters."""
