"""The physics: MuJoCo behind the few quantities that tasks and the expert speak of."""

import functools
from importlib.resources import files

import mujoco
import numpy as np

COLOURS = ("red", "green", "blue")
CONTROL_HZ = 10
REST_HEIGHT = 0.015
"""Of a block's centre on the table."""
MAX_MOTION = np.array([0.03, 0.03, 0.03, 0.4, 0.4, 0.4])
"""In one step, in metres and radians. Larger actions are cut to this."""
FINGER_TRAVEL = 0.03

_REACH = np.array([[-0.3, -0.25, 0.012, -0.8, -0.8, -np.inf], [0.3, 0.25, 0.25, 0.8, 0.8, np.inf]])
_POSE_JOINTS = ("x", "y", "z", "roll", "pitch", "yaw")


@functools.cache
def _model() -> mujoco.MjModel:
    return mujoco.MjModel.from_xml_string((files(__package__) / "scene.xml").read_text())


class World:
    def __init__(self) -> None:
        self.model = model = _model()
        self.data = mujoco.MjData(model)
        self._pose = [model.joint(name).qposadr[0] for name in _POSE_JOINTS]
        self._fingers = [model.joint(name).qposadr[0] for name in ("left", "right")]
        self._finger_geoms = {model.geom(name).id for name in ("left", "right")}
        self._block_geoms = {colour: model.geom(colour).id for colour in COLOURS}
        self._blocks = {colour: self.data.qpos[7 * index : 7 * index + 7] for index, colour in enumerate(COLOURS)}

    def arrange(self, hand: np.ndarray, blocks: np.ndarray, plate: np.ndarray) -> None:
        """`hand` is a pose, and each row of `blocks` an x, y and yaw."""
        mujoco.mj_resetData(self.model, self.data)
        for colour, (x, y, yaw) in zip(COLOURS, blocks, strict=True):
            self._blocks[colour][:] = x, y, REST_HEIGHT, np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)
        self.data.qpos[self._pose], self.data.qpos[self._fingers] = hand, FINGER_TRAVEL
        self.data.ctrl[:6], self.data.ctrl[6:] = hand, FINGER_TRAVEL
        self.data.mocap_pos[0, :2] = plate
        mujoco.mj_forward(self.model, self.data)

    def step(self, action: np.ndarray) -> None:
        """Moves the hand by the first six numbers from where it is. The gripper opens above 0.5."""
        self.data.ctrl[:6] = (self.hand + action[:6].clip(-MAX_MOTION, MAX_MOTION)).clip(*_REACH)
        self.data.ctrl[6:] = FINGER_TRAVEL * (action[6] > 0.5)
        mujoco.mj_step(self.model, self.data, round(1 / CONTROL_HZ / self.model.opt.timestep))
        if self.data.warning.number.any():  # MuJoCo would quietly reset the world and go on.
            raise RuntimeError("The physics became unstable.")
        mujoco.mj_kinematics(self.model, self.data)

    @property
    def hand(self) -> np.ndarray:
        """x, y, z, roll, pitch and yaw of the point between the fingertips."""
        return self.data.qpos[self._pose]

    @property
    def opening(self) -> float:
        """From 0 (closed) to 1."""
        return float(self.data.qpos[self._fingers].mean() / FINGER_TRAVEL)

    @property
    def plate(self) -> np.ndarray:
        return self.data.mocap_pos[0, :2]

    def position(self, colour: str) -> np.ndarray:
        return self._blocks[colour][:3].copy()

    def yaw(self, colour: str) -> float:
        """Of the block's long side."""
        w, x, y, z = self._blocks[colour][3:]
        return float(np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z)))

    def fingers_on(self, colour: str) -> int:
        pairs, block = self.data.contact.geom.tolist(), self._block_geoms[colour]
        return len({geom for pair in pairs if block in pair for geom in pair} & self._finger_geoms)
