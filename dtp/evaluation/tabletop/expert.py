"""A scripted expert. It keeps no memory, so it can say what to do in any state, including a learner's mistakes."""

import numpy as np

from dtp.evaluation.tabletop.tasks import SIDES, Goal
from dtp.evaluation.tabletop.world import MAX_MOTION, REST_HEIGHT, World

OPEN, CLOSED = 1.0, 0.0
TRAVEL_HEIGHT = 0.06
"""High enough for the fingertips, and for a carried block, to pass over the others."""


def expert_action(world: World, goal: Goal) -> np.ndarray:
    hand, block = world.hand, world.position(goal.colour)
    if goal.kind == "push":
        target, yaw, gripper = _push(hand, block, SIDES[goal.side])
    elif world.fingers_on(goal.colour) == 2 and world.opening < 0.65:
        target, yaw, gripper = _carry(hand, block, world.plate if goal.kind == "place" else None)
    else:
        target, yaw, gripper = _grasp(hand, block, world.yaw(goal.colour), world.opening)
    motion = np.array([*target, 0, 0, yaw]) - hand
    motion[:2] /= max(1, np.abs(motion[:2]).max() / MAX_MOTION[0])  # Keeps the direction.
    return np.append(motion.clip(-MAX_MOTION, MAX_MOTION), gripper)


def _funnel(miss: float) -> float:
    """The height to be at when this far from lined up: the hand comes down as it closes in."""
    return float(np.interp(miss, [0.01, 0.025], [REST_HEIGHT, TRAVEL_HEIGHT]))


def _grasp(hand: np.ndarray, block: np.ndarray, block_yaw: float, opening: float) -> tuple[list[float], float, float]:
    turn = (block_yaw - hand[5] + np.pi / 2) % np.pi - np.pi / 2
    miss = float(np.linalg.norm(block[:2] - hand[:2])) + 0.025 * abs(turn)
    ready = miss < 0.015 and hand[2] < block[2] + 0.012 and opening > 0.35
    return [*block[:2], _funnel(miss) + block[2] - REST_HEIGHT], hand[5] + turn, CLOSED if ready else OPEN


def _carry(hand: np.ndarray, block: np.ndarray, plate: np.ndarray | None) -> tuple[list[float], float, float]:
    if plate is None:
        return [*hand[:2], hand[2] + 0.1], hand[5], CLOSED
    miss = float(np.linalg.norm(plate - block[:2]))
    place = hand[:2] + (plate - block[:2]) * (1 if block[2] > 0.03 or miss < 0.025 else 0.2)
    return [*place, _funnel(miss - 0.005)], hand[5], OPEN if miss < 0.018 and block[2] < 0.03 else CLOSED


def _push(hand: np.ndarray, block: np.ndarray, side: int) -> tuple[list[float], float, float]:
    """Pushes with closed fingers, steering to stay behind the block."""
    behind = side * (block[0] - hand[0])
    if hand[2] < 0.03 and 0.005 < behind < 0.075 and abs(block[1] - hand[1]) < 0.025:
        return [hand[0] + 0.02 * side, block[1], REST_HEIGHT], 0.0, CLOSED
    start = block[:2] - [0.052 * side, 0]
    return [*start, _funnel(float(np.linalg.norm(start - hand[:2])) - 0.005)], 0.0, CLOSED
