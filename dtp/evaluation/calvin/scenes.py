"""Where things are in CALVIN's four scenes, and the state that is recorded at every step. Lengths are in metres."""

import enum
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

COLOURS = ("red", "blue", "pink")
BLOCK_SIDE = 0.04
REST_HEIGHT = 0.46
"""Of a block's centre on the table or the shelf."""
SLIDER_TRAVEL, DRAWER_TRAVEL, SWITCH_TRAVEL = 0.28, 0.22, 0.088
FRONT_Y = -0.18
"""The edge of the table."""


@dataclass(frozen=True)
class Scene:
    button_x: float
    switch_x: float
    drawer_x: float
    shelf_x: float
    slider_x: float
    """Of the door's handle, with the door to the right."""
    table_x: tuple[float, float]
    """The stretch of the table on which blocks lie."""
    lengths: tuple[float, float, float]
    """Of the blocks, in the order of `COLOURS`."""

    def slider_handle(self, travel: np.ndarray | float) -> np.ndarray:
        return _along((self.slider_x, -0.005, 0.515), (-1, 0, 0), travel)

    def drawer_handle(self, travel: np.ndarray | float) -> np.ndarray:
        return _along((self.drawer_x, -0.25, 0.36), (0, -1, 0), travel)

    def switch(self, travel: np.ndarray | float) -> np.ndarray:
        return _along((self.switch_x, 0.005, 0.525), (0, 0.5, 0.866), travel)

    def button(self, travel: np.ndarray | float) -> np.ndarray:
        return _along((self.button_x, -0.12, 0.485), (0, 0, -1), travel)


def _along(start: tuple[float, ...], axis: tuple[float, ...], travel: np.ndarray | float) -> np.ndarray:
    return start + np.multiply.outer(travel, axis)


SCENES = {
    "A": Scene(-0.28, 0.30, 0.10, -0.10, 0.04, (-0.14, 0.3), (0.056, 0.08, 0.04)),
    "B": Scene(0.28, -0.32, 0.18, 0.08, 0.228, (-0.22, 0.14), (0.04, 0.08, 0.056)),
    "C": Scene(-0.12, -0.32, 0.10, 0.08, 0.2, (0.02, 0.3), (0.08, 0.04, 0.056)),
    "D": Scene(-0.12, 0.30, 0.18, -0.10, 0.04, (0.02, 0.3), (0.056, 0.04, 0.08)),
}


class Touch(enum.IntEnum):
    """Bits for what a block, or the robot, is in contact with."""

    TABLE = 1
    SHELF = 2
    DRAWER = 4
    SLIDER = 8
    BUTTON = 16
    SWITCH = 32
    BLOCK = 64
    ROBOT = 128
    LEFT_FINGER = 256
    RIGHT_FINGER = 512
    OTHER = 1024


GRIP = Touch.LEFT_FINGER | Touch.RIGHT_FINGER


class Snapshot:
    """Names for the 49 numbers of one recorded state, or of a whole episode's."""

    def __init__(self, values: Float[np.ndarray, "*step 49"]) -> None:
        self.values = values
        self.robot, self.hand, self.opening = values[..., :15], values[..., :6], values[..., 6]
        """`robot` is CALVIN's `robot_obs`."""
        self.slider, self.drawer, self.button, self.switch, self.bulb, self.led = values[..., 15:21].T
        self.blocks = values[..., 21:39].reshape(*values.shape[:-1], 3, 6)
        """Poses, in the order of `COLOURS` whatever the scene."""
        self.target = values[..., 39:45]
        """The pose that the arm was last sent to. Relative actions add to this, not to the measured pose."""
        self.block_touches, self.robot_touches = values[..., 45:48].astype(int), values[..., 48].astype(int)

    @property
    def closing(self) -> np.ndarray:
        return self.values[..., 14] < 0

    @property
    def held(self) -> np.ndarray:
        """For each block."""
        return (self.block_touches & GRIP == GRIP) & self.closing[..., None]
