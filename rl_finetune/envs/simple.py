"""HACMan's SimpleEnv: a cube that slides by exactly the motion, if it is pushed on a side. There is no physics."""

from typing import Any

import numpy as np

from rl_finetune.clouds import Points, choose
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.poking import Cloud, Poke, PokingEnv

START = (0.5, 0.5, 0.0)
SUCCESS_DISTANCE = 0.05


def _grid(*axes: Any) -> Points:
    return 0.02 * np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)


_ACROSS, _UP = np.arange(-5, 6), np.arange(10)
_FACES = {
    (1, 0, 0): _grid(5, _ACROSS, _UP),
    (-1, 0, 0): _grid(-5, _ACROSS, _UP),
    (0, 1, 0): _grid(_ACROSS, 5, _UP),
    (0, -1, 0): _grid(_ACROSS, -5, _UP),
    (0, 0, 1): _grid(_ACROSS, _ACROSS, 10),
}
_CUBE = np.concatenate(list(_FACES.values()))
_NORMALS = np.repeat(list(_FACES), [len(face) for face in _FACES.values()], axis=0)
_TABLE = _grid(np.arange(-50, 50), np.arange(-50, 50), 0)


class SimpleEnv(PokingEnv):
    """The goal is the origin. Reaching it does not end the episode, so the cube must also be left there."""

    metres_per_motion = 1.0

    def __init__(self, config: TaskConfig | None = None) -> None:
        super().__init__(config or TaskConfig(name="simple"))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Cloud, dict[str, Any]]:
        super().reset(seed=seed)
        self._position, self._steps = np.array(START), 0
        return self._observe(), {}

    def step(self, action: Poke) -> tuple[Cloud, float, bool, bool, dict[str, Any]]:
        point, motion = self._checked(action)
        normal = self.normals[point]
        if normal[2] == 0 and motion @ normal < 0:
            self._position[:2] += motion[:2]
        self._steps += 1
        cloud = self._observe()
        distance = self._distance(cloud)
        return cloud, -distance, False, self._steps >= self.episode_steps, {"is_success": distance < SUCCESS_DISTANCE}

    def _observe(self) -> Cloud:
        chosen = choose(len(_CUBE), self.config.object_points, self.np_random)
        self.normals = _NORMALS[chosen]
        return self._cloud(_CUBE[chosen] + self._position, np.tile(-self._position, (len(chosen), 1)), _TABLE)
