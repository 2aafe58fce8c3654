"""Benchmarks, run through `scripts/bench`."""
