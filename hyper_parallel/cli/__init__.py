"""The `hyper-parallel` command: one file for each subcommand."""
