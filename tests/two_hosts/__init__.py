"""What scripts/two-hosts runs: `__main__` starts the agents, and `job` is each rank."""
