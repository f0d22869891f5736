"""A recorded tabletop task, for diagnosis. Contacts are not recorded, so they are told from the geometry."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dtp.evaluation.tabletop.tasks import LIFT_HEIGHT, PLATE_TOLERANCE, PUSH_DISTANCE, SIDES
from dtp.evaluation.tabletop.world import COLOURS, CONTROL_HZ, REST_HEIGHT
from dtp.evaluation.trace import Thing, Trace

_HALF_BLOCK = np.array([0.035, 0.015, 0.015])


def tabletop_trace(goal: Mapping[str, Any], states: np.ndarray, actions: np.ndarray) -> Trace:
    hand, yaw, plate = states[:, 21:24], states[:, 26], states[0, 29:]
    closing = np.append(False, actions[:, 6] <= 0.5)
    blocks = {
        f"the {colour} block": _block(states[:, 7 * n : 7 * n + 7], states, closing) for n, colour in enumerate(COLOURS)
    }
    target = f"the {goal['colour']} block"
    position = blocks[target].position
    if goal["kind"] == "lift":
        progress, refusal = (position[:, 2] - REST_HEIGHT) / LIFT_HEIGHT, "not between both fingers"
    elif goal["kind"] == "push":
        progress = SIDES[goal["side"]] * (position[:, 0] - position[0, 0]) / PUSH_DISTANCE
        refusal = "it was tipped up or lifted, or went further sideways"
    else:
        distance = np.linalg.norm(position[:, :2] - plate, axis=1)
        progress, refusal = (distance[0] - distance) / (distance[0] - PLATE_TOLERANCE), "it was not lifted and set down"
    return Trace(
        hand=hand,
        yaw=yaw,
        actions=actions,
        things=blocks,
        target=target,
        progress=progress,
        reach=0.05,
        control_hz=CONTROL_HZ,
        must_carry=goal["kind"] != "push",
        destination="the plate" if goal["kind"] == "place" else None,
        refusal=refusal,
    )


def _block(pose: np.ndarray, states: np.ndarray, closing: np.ndarray) -> Thing:
    position, (w, x, y, z) = pose[:, :3], pose[:, 3:].T
    own_yaw = np.arctan2(2 * (w * z + x * y), 1 - 2 * (y * y + z * z))
    hand, yaw, fingers = states[:, 21:24], states[:, 26], states[:, 27:29]
    # Each fingertip's middle, in the block's frame, and its distance from the block's surface.
    across = (fingers + 0.003) * [1, -1]
    flat = ((hand - position)[:, :2] @ [1, 1j])[:, None] + across * 1j * np.exp(1j * yaw)[:, None]
    flat = flat * np.exp(-1j * own_yaw)[:, None]
    tips = np.stack(np.broadcast_arrays(flat.real, flat.imag, (hand - position)[:, 2:]), -1)
    outside = (np.abs(tips) - _HALF_BLOCK - [0.008, 0.008, 0.01]).max(-1)
    on_both_sides = (outside < 0.001).all(1) & (flat.imag.prod(1) < 0)
    held = closing & on_both_sides & (np.abs(fingers.mean(1) - _HALF_BLOCK[1]) < 0.004)
    return Thing(position=position, touched=(outside < 0.002).any(1), held=held, grip_yaw=own_yaw)
