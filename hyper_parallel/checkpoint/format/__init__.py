"""A save on the disk. docs/checkpoints.md describes the format."""
