"""A scripted expert for CALVIN's 34 tasks, from the true state.

It drags a gripped block where a person would push it, so its demonstrations are not human-like.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from datamodules.sources.calvin.actions import wrap
from dtp.evaluation.calvin.arm import AHEAD, SLOW, Arm, Motion
from dtp.evaluation.calvin.scenes import (
    BLOCK_SIDE,
    COLOURS,
    DRAWER_TRAVEL,
    FRONT_Y,
    GRIP,
    REST_HEIGHT,
    SLIDER_TRAVEL,
    SWITCH_TRAVEL,
    Scene,
    Snapshot,
    Touch,
)

TRAVEL_HEIGHT = 0.545
"""The fingertips clear a stack of two blocks."""
CLEAR_Y = -0.09
"""In front of this, the hand is clear of the cabinet."""
SHELF_PITCH = -0.3
GRIP_STEPS, RELEASE_STEPS = 7, 4


class Expert(Arm):
    def __init__(self, scene: Scene, tasks: Sequence[str]) -> None:
        super().__init__()
        self.scene, self._next = scene, dict(itertools.pairwise(tasks))
        self._attempt: Motion = iter(())
        self._plan: Motion = iter(())

    def begin(self, task: str, start: Snapshot) -> None:
        """The oracle is content in mid-motion, with a drawer half open, so the last task's motion is finished first."""
        self._start = start
        self._plan = itertools.chain(self._attempt, self._keep_trying(task))
        # A block that the robot touches as `push_into_drawer` begins can never count. So the task before it is done
        # in the air, and ends when the block lands.
        self._hover = 0.03 * (self._next.get(task) == "push_into_drawer")

    def act(self, now: Snapshot) -> np.ndarray:
        self.now = now
        return next(self._plan)

    def _keep_trying(self, task: str) -> Motion:
        self.gripper = float(not self.now.closing)
        while True:
            self._attempt = self._try(task)
            # Not `yield from`, which would close the attempt along with this generator.
            yield from itertools.chain(self._attempt)
            yield from self.set_gripper(self.gripper, 2)

    def _try(self, task: str) -> Motion:
        match task.split("_"):
            case ["rotate", colour, _, side]:
                return self._rotate(COLOURS.index(colour), 1 if side == "left" else -1)
            case ["push", colour, "block", side]:
                return self._push(COLOURS.index(colour), 1 if side == "right" else -1)
            case ["lift", colour, _, _]:
                return self._lift(COLOURS.index(colour))
            case ["move", _, side]:
                return self._slide(side == "left")
            case [how, "drawer"]:
                return self._pull(how == "open")
            case ["turn", how, "lightbulb"]:
                return self._flip(how == "on")
            case ["turn", _, "led"]:
                return self._press()
            case ["place", _, place]:
                return self._shelve() if place == "slider" else self._stow()
            case ["push", "into", _]:
                return self._drop_into_drawer()
            case ["stack", _]:
                return self._stack()
        return self._unstack()

    # Getting around.

    def _rise(self) -> Motion:
        """Out of the cabinet, and up."""
        x, y, z = self.position
        if y > CLEAR_Y + 0.05:
            yield from self.move([x, CLEAR_Y, max(z, 0.5)], within=0.025)
        if self.position[2] < TRAVEL_HEIGHT - 0.04:
            yield from self.move([*self.position[:2], TRAVEL_HEIGHT], within=0.035)

    def _go(self, x: float, y: float, yaw: float = AHEAD, pitch: float = 0, z: float = TRAVEL_HEIGHT) -> Motion:
        if np.hypot(*(self.position[:2] - [x, y])) > 0.03 or abs(yaw - self.yaw) > 0.2:
            yield from self._rise()
        yield from self.move([x, y, max(z, TRAVEL_HEIGHT)], yaw, pitch)

    def _let_go(self) -> Motion:
        yield from self.set_gripper(1, RELEASE_STEPS * bool(self.now.closing))

    def _free_hand(self) -> Motion:
        if (block := self._held()) is not None and not self.now.block_touches[block] & ~(Touch.ROBOT | GRIP):
            yield from self._put_down(block)
        if self._held() is not None or self.now.robot_touches:
            yield from self._let_go()
        self.gripper = 1

    def _make_a_fist(self) -> Motion:
        """Closes the fingers, once nothing is between them."""
        yield from self._free_hand()
        yield from self._rise()
        self.gripper = 0

    # The furniture.

    def _pull(self, to_open: bool) -> Motion:
        yield from self._free_hand()
        handle = self.scene.drawer_handle(self.now.drawer)
        yield from self._go(handle[0], handle[1], yaw=0)
        yield from self.move(self.scene.drawer_handle(self.now.drawer), within=0.008)
        yield from self.set_gripper(0, GRIP_STEPS - 2)
        yield from self.move(self.scene.drawer_handle(DRAWER_TRAVEL * to_open), speed=0.01, within=0.008)
        yield from self._let_go()

    def _slide(self, to_left: bool) -> Motion:
        yield from self._free_hand()
        handle = self.scene.slider_handle(self.now.slider)
        yield from self._go(handle[0], CLEAR_Y, pitch=-0.5)
        yield from self.move(self.scene.slider_handle(self.now.slider), within=0.01)
        yield from self.set_gripper(0, GRIP_STEPS - 2)
        yield from self.move(self.scene.slider_handle(SLIDER_TRAVEL * to_left), speed=0.01, within=0.008)
        yield from self._let_go()

    def _flip(self, on: bool) -> Motion:
        yield from self._make_a_fist()
        if on:
            start, end = self.scene.switch(-0.035), self.scene.switch(SWITCH_TRAVEL - 0.005)
            yield from self._go(start[0], CLEAR_Y + 0.02, pitch=-0.3)
            yield from self.move(np.add(start, [0, -0.02, 0]), within=0.012)
            yield from self.move(np.add(start, [0, 0.02, 0]), within=0.01)
            yield from self.move(np.add(end, [0, 0.01, -0.01]), speed=SLOW, within=0.01)
        else:
            start, end = self.scene.switch(SWITCH_TRAVEL + 0.05), self.scene.switch(0.02)
            yield from self._go(start[0], CLEAR_Y + 0.04, pitch=-0.6, z=start[2])
            yield from self.move(np.add(start, [0, -0.01, 0]), within=0.012)
            yield from self.move(end, speed=SLOW, within=0.01)

    def _press(self) -> Motion:
        yield from self._make_a_fist()
        button = self.scene.button(0)
        yield from self._go(button[0], button[1])
        yield from self.move(self.scene.button(0.025), speed=SLOW, within=0.008)
        yield from self.move(self.scene.button(-0.04))

    # The blocks.

    def _held(self) -> int | None:
        return next(iter(np.flatnonzero(self.now.held).tolist()), None)

    def _where(self, block: int) -> str:
        _, y, z = self.now.blocks[block, :3]
        return "drawer" if z < 0.43 else "shelf" if y > 0.02 else "table"

    def _opening_x(self) -> float:
        """The middle of the side of the shelf that the door leaves open."""
        return self.scene.shelf_x + (0.15 if self.now.slider > SLIDER_TRAVEL / 2 else -0.14)

    def _grip_yaw(self, block: int, preferred: float) -> float:
        """Across the block's narrow side if it can be, with the fingers clear of the other blocks."""
        pose, length = self.now.blocks[block], self.scene.lengths[block]
        others = np.delete(self.now.blocks[:, :3], block, 0)
        others = others[np.abs(others[:, 2] - pose[2]) < 0.03]
        options = []
        for quarter in range(2 if length < 0.07 else 1):
            yaw = preferred + float(wrap(pose[5] + quarter * np.pi / 2 - preferred, np.pi))
            fingers = pose[:2] + np.outer([-0.05, 0.05], [np.sin(yaw), -np.cos(yaw)])
            crowded = (np.linalg.norm(fingers[:, None] - others[:, :2], axis=-1) < 0.05).any()
            options.append((abs(yaw - preferred) + 0.5 * quarter * (length > BLOCK_SIDE) + 2 * crowded, yaw))
        return min(options)[1]

    def _grasp(self, block: int, preferred: float = AHEAD) -> Motion:
        if self._held() == block:
            return
        yield from self._free_hand()
        where = self._where(block)
        if where == "shelf":
            is_right = self.now.blocks[block, 0] > self.scene.shelf_x
            if abs(self.now.slider - SLIDER_TRAVEL * is_right) > 0.08:
                yield from self._slide(is_right)
            x, y, z = self.now.blocks[block, :3]
            yaw = float(np.clip(self._grip_yaw(block, AHEAD), AHEAD - 0.4, AHEAD + 0.4))
            yield from self._go(x, CLEAR_Y + 0.02, yaw, SHELF_PITCH)
            yield from self.move([x, y - 0.07, z + 0.035], within=0.015)
            yield from self.move(self.now.blocks[block, :3] + [0, -0.005, 0.003], speed=SLOW, within=0.007)
        else:
            if where == "drawer" and self.now.drawer < DRAWER_TRAVEL - 0.05:
                yield from self._pull(True)
            x, y, z = self.now.blocks[block, :3]
            yaw, pitch = self._grip_yaw(block, preferred), SHELF_PITCH * (y > -0.05)
            yield from self._go(x, y + 0.08 * pitch, yaw, pitch, z + 0.07)
            yield from self.move(self.now.blocks[block, :3], speed=0.01, within=0.007)
        yield from self.set_gripper(0, GRIP_STEPS)

    def _carry(self, block: int, place: np.ndarray | list[float], speed: float = SLOW, within: float = 0.006) -> Motion:
        """Takes the block's centre, not the hand, to a place."""
        yield from self.move(place + self.position - self.now.blocks[block, :3], speed=speed, within=within)

    def _lift(self, block: int) -> Motion:
        yield from self._grasp(block)
        if self._held() == block and self.position[2] < TRAVEL_HEIGHT:
            rise = [0, -0.02, 0.055] if self._where(block) == "shelf" else [0, 0, 0.09]
            yield from self.move(self.position + rise, speed=SLOW, within=0.015)

    def _rotate(self, block: int, direction: int) -> Motion:
        yield from self._grasp(block, AHEAD - 0.5 * direction)
        if self._held() == block:
            place, limit = np.add(self.now.target[:3], [0, 0, self._hover]), self.yaw + 1.8 * direction
            # The fingers give way, so the block lags behind the hand.
            for action in self.move(place, limit, within=0.01):
                if direction * wrap(self.now.blocks[block, 5] - self._start.blocks[block, 5]) > 1.2:
                    break
                yield action
            yield from self.set_gripper(0, 5 * bool(self._hover))
        yield from self._let_go()

    def _push(self, block: int, direction: int) -> Motion:
        yield from self._grasp(block)
        if self._held() == block:
            x, y, z = self.now.blocks[block, :3] + [0, 0, self._hover]
            goal = self._start.blocks[block, 0] + 0.12 * direction
            if abs(goal - self.scene.button_x) < 0.1:
                y = -0.055
                yield from self._carry(block, [x, y, z], within=0.02)
            yield from self._carry(block, [goal, y, z - 0.001], within=0.008)
        yield from self._let_go()

    def _block_in_hand(self) -> Motion:
        """Picks up again a block that has slipped."""
        if self._held() is None:
            was_held = np.flatnonzero(self._start.held)
            nearest = np.linalg.norm(self.now.blocks[:, :3] - self.position, axis=1).argmin()
            yield from self._lift(int(was_held[0] if len(was_held) else nearest))

    def _roomiest(self, block: int, xs: np.ndarray, y: float, z: float, prefer: float) -> float:
        """The x nearest to `prefer` that leaves room for the fingers."""
        others = np.delete(self.now.blocks[:, :3], block, 0)
        spots = np.column_stack(np.broadcast_arrays(xs, y, z))
        room = np.linalg.norm(spots[:, None] - others, axis=-1).min(1)
        return float(xs[np.argmax(10 * room.clip(max=0.11) - np.abs(xs - prefer))])

    def _put_down(self, block: int) -> Motion:
        x = self._roomiest(block, np.linspace(*self.scene.table_x, 15), -0.11, REST_HEIGHT, self.position[0])
        yield from self._go(x, -0.11)
        yield from self._carry(block, [x, -0.11, REST_HEIGHT + 0.002])
        yield from self._let_go()

    def _shelve(self) -> Motion:
        yield from self._block_in_hand()
        if (block := self._held()) is None:
            return
        middle = self._opening_x()
        x = self._roomiest(block, middle + np.linspace(-0.04, 0.04, 5), 0.07, REST_HEIGHT, middle)
        if self._where(block) != "shelf":
            yield from self._go(x, CLEAR_Y + 0.02, pitch=SHELF_PITCH)
            yield from self._carry(block, [x, 0.01, REST_HEIGHT + 0.03], 0.01, 0.015)
        yield from self._carry(block, [x, 0.07, REST_HEIGHT + 0.004])
        yield from self._let_go()

    def _stow(self) -> Motion:
        yield from self._block_in_hand()
        if (block := self._held()) is None:
            return
        y, middle = FRONT_Y - self.now.drawer / 2, self.scene.drawer_x
        x = self._roomiest(block, middle + np.linspace(-0.1, 0.1, 9), y, 0.36, self.position[0])
        if self._where(block) != "drawer":
            yield from self._go(x, y)
        yield from self._carry(block, [x, y, 0.368], 0.01, 0.01)
        yield from self._let_go()

    def _drop_into_drawer(self) -> Motion:
        # The oracle counts only a block that touched nothing but the table when the task began.
        on_table = [block for block in range(3) if self._where(block) == "table"] or [0]
        yield from self._lift(min(on_table, key=lambda block: self._start.block_touches[block] != Touch.TABLE))
        yield from self._stow()

    def _stack(self) -> Motion:
        yield from self._block_in_hand()
        if (block := self._held()) is None:
            return
        others = [other for other in range(3) if other != block]
        base = max(others, key=lambda other: (self._where(other) == "table", self.scene.lengths[other]))
        x, y, z = self.now.blocks[base, :3]
        yield from self._go(x, y, z=z + 0.09)
        yield from self._carry(block, self.now.blocks[base, :3] + [0, 0, BLOCK_SIDE + 0.002])
        yield from self._let_go()
        yield from self.move(self.position + np.array([0, 0, 0.04]))

    def _unstack(self) -> Motion:
        top = int(self.now.blocks[:, 2].argmax())
        yield from self._lift(top)
        if self._held() == top:
            yield from self._put_down(top)
