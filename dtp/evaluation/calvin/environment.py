"""`calvin_env`, unedited. It keeps global state and EGL can end the process, so this always runs in a child."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import import_extra
from dtp.evaluation.calvin.chains import Chain
from dtp.evaluation.calvin.checkout import Checkout
from dtp.evaluation.calvin.scenes import COLOURS, Touch

RESETS_PER_BUILD = 20
"""Under EGL each reset leaks 11 MB, until the environment is closed."""
_LINKS = {
    "base_link": Touch.TABLE,
    "plank_link": Touch.SHELF,
    "drawer_link": Touch.DRAWER,
    "slide_link": Touch.SLIDER,
    "button_link": Touch.BUTTON,
    "switch_link": Touch.SWITCH,
}
_FINGERS = {9: Touch.LEFT_FINGER, 10: Touch.LEFT_FINGER, 11: Touch.RIGHT_FINGER, 12: Touch.RIGHT_FINGER}


def build_environment(checkout: Checkout, scene: str, *, egl: bool) -> Any:
    """CALVIN's environment as its dataset configures it, less the tactile camera."""
    from hydra.utils import instantiate
    from omegaconf import OmegaConf

    def load(name: str) -> Any:
        return OmegaConf.load(checkout.root / "calvin_env" / "conf" / f"{name}.yaml")

    robot: Any = OmegaConf.merge(load("robot/panda"), load("robot/panda_longer_finger"))
    del robot["defaults"]
    parts = {"env": load("env/play_table_env"), "scene": load(f"scene/calvin_scene_{scene}"), "robot": robot}
    cameras = {name: load(f"cameras/cameras/{name}") for name in ("static", "gripper")}
    config = OmegaConf.create(parts | {"cameras": cameras, "data_path": "data", "use_vr": False})
    OmegaConf.resolve(config)
    return instantiate(config.env, show_gui=False, use_scene_info=True, use_egl=egl)


class Environment:
    def __init__(self, checkout: Checkout, egl: bool, log: Path) -> None:
        with log.open("ab") as stream:  # Bullet and EGL write straight to the descriptors.
            for descriptor in (1, 2):
                os.dup2(stream.fileno(), descriptor)
        sys.path.insert(0, str(checkout.root / "calvin_env"))
        sys.dont_write_bytecode = True
        for module in ("pybullet", "hydra", "gym", "cv2", "git", "quaternion", "rich"):
            import_extra(module, "calvin")
        import pybullet
        from calvin_env.envs import play_table_env, tasks

        play_table_env.get_git_commit_hash = str  # Only a log line uses it, and it fails outside a git checkout.
        # No one reads the segmentation mask, and it is a fifth of the time of a frame.
        pybullet.getCameraImage = functools.partial(pybullet.getCameraImage, flags=pybullet.ER_NO_SEGMENTATION_MASK)
        self._checkout, self._egl, self._oracle = checkout, egl, tasks.Tasks(checkout.task_definitions)
        self._env: Any = None
        self._scene, self._resets = "", 0

    def reset(self, chain: Chain) -> np.ndarray:
        """Leaves the state that a newly built environment would have, bit for bit. CALVIN's own reset does not."""
        if chain.scene != self._scene or self._resets == RESETS_PER_BUILD:
            self._build(chain.scene)
        else:
            self._env.seed(0)  # Loading drops the blocks at random places, which changes later contacts.
            self._env.scene.np_random = self._env.np_random
            self._env.load()
            self._env.robot.gripper_action = 1
        self._resets += 1
        order = [COLOURS.index(block.name.removeprefix("block_")) for block in self._env.scene.movable_objects]
        self._rows = np.argsort(order)
        observation = self._env.reset(chain.robot.copy(), np.concatenate([chain.fixtures, *chain.blocks[order]]))
        self._info = self._env.get_info()
        return self._state(observation)

    def begin(self, task: str) -> None:
        self._task, self._start = task, self._info

    def step(self, action: np.ndarray) -> tuple[np.ndarray, bool]:
        observation, _, _, self._info = self._env.step(action)
        return self._state(observation), bool(self._oracle.get_task_info_for_set(self._start, self._info, {self._task}))

    def render(self, camera: str) -> tuple[np.ndarray, np.ndarray]:
        """The colours and the depth."""
        # The first two EGL frames of an environment have no shadows, unlike the dataset's.
        while self._cold:
            self._cameras["gripper"].render()
            self._cold -= 1
        colours, depth = self._cameras[camera].render()
        return np.ascontiguousarray(colours, np.uint8), depth.astype(np.float32)

    def _build(self, scene: str) -> None:
        if self._env is not None:
            self._env.close()
            self._env.cid = -1  # Or its finaliser would disconnect the next environment.
            self._env = None
        self._env = build_environment(self._checkout, scene, egl=self._egl)
        self._cameras, self._env.cameras = {camera.name: camera for camera in self._env.cameras}, []
        self._scene, self._resets, self._cold = scene, 0, 2 * self._egl

    def _state(self, observation: dict[str, np.ndarray]) -> np.ndarray:
        """In the layout of `Snapshot`."""
        scene, robot, things = observation["scene_obs"], self._env.robot, self._info["scene_info"]
        blocks, table = (
            [things["movable_objects"][f"block_{name}"] for name in COLOURS],
            things["fixed_objects"]["table"],
        )
        links, uids = {table["links"][name]: bit for name, bit in _LINKS.items()}, [block["uid"] for block in blocks]

        def touches(body: dict[str, Any]) -> int:
            bits = 0
            for _, _, other, _, link, *_ in body["contacts"]:
                if other == robot.robot_uid:
                    bits |= Touch.ROBOT | _FINGERS.get(link, 0)
                else:
                    bits |= (
                        Touch.BLOCK
                        if other in uids
                        else links.get(link, Touch.OTHER)
                        if other == table["uid"]
                        else Touch.OTHER
                    )
            return bits

        poses, contacts = scene[6:].reshape(3, 6)[self._rows], list(map(touches, [*blocks, self._info["robot_info"]]))
        return np.concatenate(
            [observation["robot_obs"], scene[:6], *poses, robot.target_pos, robot.target_orn, contacts]
        )
