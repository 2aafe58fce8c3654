"""Where files are: on a mounted file system, or behind a URL."""
