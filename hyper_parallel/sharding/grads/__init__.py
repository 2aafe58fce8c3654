"""From unsharded gradients to each shard's `grad`."""
