"""Benchmarks. `python -m benchmarks` runs them all; each figure has its peer in the same run."""
