"""One parameter's layout and forms, and the flat buffers that shards live in."""
