"""A simulator whose answers are checked, so that a mistake in it is named instead of scored."""

from collections.abc import Sequence

import numpy as np

from datamodules.errors import InputError
from datamodules.images import Frame
from dtp.evaluation.benchmark import Benchmark, Simulator, Task


class CheckedSimulator(Simulator):
    def __init__(self, benchmark: Benchmark) -> None:
        self._inner, self._conventions = benchmark.simulator(), benchmark.conventions
        for name in ("begin", "disturb", "picture", "hand_path"):
            setattr(self, name, getattr(self._inner, name))

    def reset(self, seed: int, episode: int) -> Sequence[Task]:
        tasks = self._inner.reset(seed, episode)
        if not (isinstance(tasks, Sequence) and tasks and all(isinstance(task, Task) for task in tasks)):
            raise self._wrong("reset", "a list of one or more Tasks", tasks)
        return tasks

    def step(self, action: np.ndarray) -> bool:
        solved = self._inner.step(action.copy())
        if not isinstance(solved, bool | np.bool_):
            raise self._wrong("step", "True or False, for whether the task is solved", solved)
        return bool(solved)

    def render(self, camera: str, size: int) -> Frame:
        frame = self._inner.render(camera, size)
        if not (isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)):
            raise self._wrong("render", "a uint8 array of (height, width, 3)", frame)
        return frame.copy()

    def depth(self, camera: str, size: int) -> np.ndarray:
        depth = self._inner.depth(camera, size)
        if not (isinstance(depth, np.ndarray) and depth.dtype.kind == "f" and depth.ndim == 2):
            raise self._wrong("depth", "a float array of (height, width), in metres", depth)
        return depth.astype(np.float32)

    def world_state(self) -> np.ndarray:
        return self._numbers("world_state", None)

    def robot_state(self) -> np.ndarray:
        return self._numbers("robot_state", self._conventions.state_size)

    def expert_action(self) -> np.ndarray:
        return self._numbers("expert_action", len(self._conventions.action.names))

    def _numbers(self, method: str, size: int | None) -> np.ndarray:
        given = getattr(self._inner, method)()
        values = np.array(given)
        if values.dtype.kind not in "fiub" or values.ndim != 1 or size not in (None, len(values)):
            raise self._wrong(method, "a flat array of numbers" if size is None else f"{size} numbers", given)
        if not np.isfinite(values).all():
            raise RuntimeError(f"{method} is not finite: {values}")  # A crash: the physics may have blown up.
        return values.astype(np.float64)

    def _wrong(self, method: str, expected: str, given: object) -> InputError:
        got = f"{given.dtype} {given.shape}" if isinstance(given, np.ndarray) else f"{given!r:.80}"
        return InputError(f"{type(self._inner).__name__}.{method} must return {expected}, got {got}.")
