"""Closed-loop evaluation: one runner, its records, and the benchmarks."""
