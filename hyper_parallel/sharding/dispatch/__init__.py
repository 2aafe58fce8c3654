"""What shards do when the user computes with them, so that they act as the whole would."""
