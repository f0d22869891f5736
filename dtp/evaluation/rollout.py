"""One episode inside a simulator's process: executes chunks, renders on demand, and records everything."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from datamodules.window import Window
from dtp.evaluation.checked import CheckedSimulator


class Needs(NamedTuple):
    """What the policy wants of a simulator."""

    window: Window
    execute: int


class Observation(NamedTuple):
    images: dict[str, np.ndarray]
    state: np.ndarray
    depths: dict[str, np.ndarray]


class Request(NamedTuple):
    """Asks the policy for a chunk."""

    episode: int
    task: int
    instruction: str
    is_first: bool
    """Of this task, so the policy starts afresh."""
    observations: list[Observation]
    """Those that the policy has not seen and still needs, oldest first."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Rollout:
    episode: int
    success: bool
    tasks: list[dict[str, Any]]
    """Those that were tried: the `Task`'s fields, with `success` and `steps`."""
    actions: Float[np.ndarray, "step action"]
    states: Float[np.ndarray, "step+1 state"]

    @property
    def starts(self) -> list[int]:
        """The step at which each task began."""
        return np.cumsum([0, *(task["steps"] for task in self.tasks[:-1])]).tolist()

    def outcome(self) -> dict[str, Any]:
        return {"episode": self.episode, "success": self.success, "steps": len(self.actions), "tasks": self.tasks}


def roll_out(
    simulator: CheckedSimulator, seed: int, episode: int, needs: Needs | None, opening: Iterable[np.ndarray] = ()
) -> Generator[Request, np.ndarray | None, Rollout]:
    """Yields a request whenever it is out of actions, and is sent the next chunk. Without `needs` the expert acts.

    The `opening` actions are executed before anyone is asked.
    """
    tasks = simulator.reset(seed, episode)
    actions: list[np.ndarray] = []
    states, tried, forced = [simulator.world_state()], [], deque(opening)
    for number, task in enumerate(tasks):
        simulator.begin(task)
        solved, steps, unseen, is_first = False, 0, [], True
        chunk = forced
        while not solved and steps < task.max_steps:
            # A frame is rendered only if it will be in the window when the chunk runs out.
            if needs is not None and len(chunk) < needs.window.frames:
                images = {camera: simulator.render(camera, needs.window.image_size) for camera in needs.window.cameras}
                depths = {camera: simulator.depth(camera, needs.window.image_size) for camera in needs.window.depth}
                unseen.append(Observation(images, simulator.robot_state(), depths))
            if needs is not None and not chunk:
                planned = yield Request(episode, number, task.instruction, is_first, unseen)
                chunk, unseen, is_first = deque(np.asarray(planned)[: needs.execute]), [], False
            actions.append(np.array(chunk.popleft() if chunk else simulator.expert_action(), np.float64))
            solved = simulator.step(actions[-1])
            states.append(simulator.world_state())
            steps += 1
        tried.append(asdict(task) | {"success": solved, "steps": steps})
        if not solved:
            break
    success = all(task["success"] for task in tried)
    return Rollout(episode=episode, success=success, tasks=tried, actions=np.array(actions), states=np.array(states))
