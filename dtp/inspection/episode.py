"""One episode, which shows itself in a notebook as a video beside its traces."""

from __future__ import annotations

import base64
import html
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.errors import InputError
from datamodules.storage import Location
from dtp.evaluation.results import Results
from dtp.evaluation.rollout import Rollout
from dtp.inspection.clips import last_task_clips
from dtp.inspection.findings import findings, traces
from dtp.serving.card import is_address

if TYPE_CHECKING:
    from dtp.inspection.figures import Figure
    from dtp.inspection.what_if import WhatIf
    from dtp.policy.policy import Policy


class Recorded:
    """The video and the traces are of its last task, which is where it failed if it did."""

    def __init__(self, results: Results, rollout: Rollout) -> None:
        self.results, self.rollout = results, rollout
        self.success, self.actions, self.states = rollout.success, rollout.actions, rollout.states
        self.tasks = [row for row, _ in findings(results.benchmark, rollout)]
        """As the rows of `Study.tasks`."""

    @cached_property
    def video(self) -> bytes:
        """An MP4."""
        return last_task_clips(self.results, [self.rollout.episode], workers=1)[self.rollout.episode]

    def at(self, step: int, policy: Policy | Location | None = None) -> WhatIf:
        """Replays to a step, to ask a policy what it would do there. By default, the one that was evaluated."""
        if is_address(self.results.details.get("source") if policy is None else policy):
            raise InputError(
                "A what-if looks inside the policy, which a server does not allow. Give one that is on this machine: "
                "`at(step, policy)`."
            )
        from dtp.inspection.what_if import WhatIf

        return WhatIf(self.results, self.rollout, step, policy)

    def plot(self) -> Figure:
        from dtp.inspection.figures import Figure

        task, trace = self.tasks[-1], traces(self.results.benchmark, self.rollout)[-1]
        space, figure = self.results.benchmark.conventions.action, Figure(6.5, 4.2)
        steps, actions = task["start"] + np.arange(task["steps"] + 1), self.actions[task["start"] :]
        axes = figure.subplots(3 if trace else 2, sharex=True)
        for name, is_gripper, values in zip(space.names, space.grippers, actions.T, strict=True):
            axes[int(is_gripper)].plot(steps[:-1], values, label=name, linewidth=1)
        axes[0].set_ylabel("action")
        if trace is not None:
            axes[1].plot(steps, trace.progress.clip(-1, 1.2), label="progress", linewidth=1)
            for name, thing in trace.things.items():
                distance = 100 * np.linalg.norm(trace.hand - thing.position, axis=1)
                if name == trace.target or distance.min() < 100 * trace.reach:
                    axes[2].plot(steps, distance, label=name, linewidth=2 if name == trace.target else 1)
            axes[2].set(ylabel="cm to", ylim=0)
        axes[-1].set_xlabel("step")
        for own in axes:
            if own.lines:
                own.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7, frameon=False)
            if "step" in task:
                own.axvline(task["step"], color="black", linestyle=":")
        return figure

    def __repr__(self) -> str:
        return "\n".join([f"Episode {self.rollout.episode}", *map(_verdict, self.tasks)])

    def _repr_html_(self) -> str:
        try:
            source = f"data:video/mp4;base64,{base64.b64encode(self.video).decode()}"
            video = f'<video src="{source}" width="320" controls autoplay loop muted></video>'
        except InputError as error:
            video = (
                f'<p style="width: 320px">No clip is bundled, and none can be rendered. {html.escape(str(error))}</p>'
            )
        plot = f'<img alt="Traces" src="data:image/png;base64,{base64.b64encode(self.plot()._repr_png_()).decode()}">'
        text = "<br>".join(map(html.escape, repr(self).splitlines()))
        return f'<p>{text}</p><div style="display: flex; flex-wrap: wrap; align-items: center">{video}{plot}</div>'


def _verdict(task: dict[str, Any]) -> str:
    if task["success"]:
        return f'"{task["instruction"]}": solved in {task["steps"]} steps.'
    return f'"{task["instruction"]}": {task["cause"]}, at step {task["step"]}. {task["evidence"]}'
