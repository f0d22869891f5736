"""Closed-loop evaluation: one runner, its records, and the benchmarks."""

from dtp.evaluation.benchmark import Benchmark, Simulator, Task

__all__ = ["Benchmark", "Simulator", "Task"]
