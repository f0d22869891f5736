"""Timings beside peers. Run each as `python -m benchmarks.NAME` from the checkout; see docs/performance.md."""
