"""The diagnosis of whole rollouts, as rows for data frames."""

from collections.abc import Iterator
from typing import Any

from dtp.evaluation.benchmark import Benchmark
from dtp.evaluation.rollout import Rollout
from dtp.evaluation.trace import Trace
from dtp.inspection.diagnosis import Cause, diagnose, stage
from dtp.inspection.grasps import Grasp, grasps

TASK_COLUMNS = [
    "episode",
    "position",
    "task",
    "instruction",
    "success",
    "start",
    "steps",
    "stage",
    "cause",
    "step",
    "evidence",
]
GRASP_COLUMNS = ["episode", "position", "task", "success", *Grasp._fields]


def traces(benchmark: Benchmark, rollout: Rollout) -> list[Trace | None]:
    return [
        benchmark.trace(
            task, rollout.states[start : start + task["steps"] + 1], rollout.actions[start : start + task["steps"]]
        )
        for task, start in zip(rollout.tasks, rollout.starts, strict=True)
    ]


def findings(benchmark: Benchmark, rollout: Rollout) -> Iterator[tuple[dict[str, Any], list[dict[str, Any]]]]:
    """For each task that was tried, its row and those of its grasps. Steps count from the episode's start."""
    tried = zip(rollout.tasks, rollout.starts, traces(benchmark, rollout), strict=True)
    for position, (task, start, trace) in enumerate(tried):
        which = {"episode": rollout.episode, "position": position, "task": task["name"], "success": task["success"]}
        row = which | {"instruction": task["instruction"], "start": start, "steps": task["steps"]}
        if not task["success"] and trace is None:
            evidence = "The benchmark has no `trace` method to diagnose from."
            row |= {"cause": Cause.UNEXPLAINED.value, "step": start + task["steps"], "evidence": evidence}
        elif not task["success"] and trace is not None:
            cause, step, evidence = diagnose(trace)
            row |= {"stage": stage(trace), "cause": cause.value, "step": start + step, "evidence": evidence}
        own = grasps(trace, benchmark.camera) if trace and benchmark.camera else ()
        yield row, [which | grasp._asdict() | {"step": start + grasp.step} for grasp in own]
