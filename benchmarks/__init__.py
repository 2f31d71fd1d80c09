"""This package measures the figures in docs/benchmarks.md. `python -m benchmarks` runs it."""
