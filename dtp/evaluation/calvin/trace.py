"""A recorded CALVIN task, for diagnosis. The thresholds and the preconditions are those of CALVIN's oracle."""

from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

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
from dtp.evaluation.trace import Thing, Trace

_BLOCKS = [f"the {colour} block" for colour in COLOURS]
_SURFACES = {"table": Touch.TABLE, "slider": Touch.SHELF, "drawer": Touch.DRAWER}
_PLACES = {"table": "on the table", "slider": "on the shelf", "drawer": "in the drawer"}
_BY_ROBOT = Touch.ROBOT | GRIP


def calvin_trace(scene: Scene, task: str, states: np.ndarray, actions: np.ndarray) -> Trace:
    run = Snapshot(states)
    words = task.split("_")
    describe = _block_task if "block" in words or words[0] in ("place", "push") else _furniture_task
    things = _things(scene, run)
    return Trace(
        hand=run.hand[:, :3],
        yaw=run.hand[:, 5],
        actions=actions,
        things=things,
        reach=0.06,
        control_hz=30,
        **describe(scene, words, run),
    )


def _things(scene: Scene, run: Snapshot) -> dict[str, Thing]:
    things, held, gripping = {}, run.held, run.closing & (run.opening > 0.005)
    for n, name in enumerate(_BLOCKS):
        things[name] = Thing(
            position=run.blocks[:, n, :3],
            touched=run.block_touches[:, n] & Touch.ROBOT > 0,
            held=held[:, n],
            grip_yaw=run.blocks[:, n, 5],
            symmetry=np.pi / 2 if scene.lengths[n] < 0.07 else np.pi,
        )
    for name, position, bit, yaw in [
        ("the drawer", scene.drawer_handle(run.drawer), Touch.DRAWER, 0),
        ("the sliding door", scene.slider_handle(run.slider), Touch.SLIDER, np.pi / 2),
        ("the switch", scene.switch(run.switch), Touch.SWITCH, None),
        ("the button", scene.button(run.button), Touch.BUTTON, None),
    ]:
        touched = run.robot_touches & bit > 0
        has_handle = touched & (yaw is not None) & (np.linalg.norm(run.hand[:, :3] - position, axis=1) < 0.06)
        grip_yaw = None if yaw is None else np.full(len(position), yaw)
        things[name] = Thing(position=position, touched=touched, held=has_handle & gripping, grip_yaw=grip_yaw)
    return things


def _furniture_task(scene: Scene, words: list[str], run: Snapshot) -> dict[str, Any]:
    if words[0] == "turn":
        is_bulb, on = words[2] == "lightbulb", words[1] == "on"
        obstacle = f"the light is already {words[1]}" if (run.bulb if is_bulb else run.led)[0] == on else None
        if is_bulb:
            progress = (run.switch - run.switch[0]) * (1 if on else -1) / (SWITCH_TRAVEL / 2)
            return {"target": "the switch", "progress": progress, "obstacle": obstacle}
        refusal = "the LED stays on: in calvin_env 1431a46 it takes two presses"
        return {"target": "the button", "progress": run.button / 0.0125, "obstacle": obstacle, "refusal": refusal}
    if words[0] == "move":
        target, joint, travel, needed, forward = "the sliding door", run.slider, SLIDER_TRAVEL, 0.15, words[2] == "left"
    else:
        target, joint, travel, needed, forward = "the drawer", run.drawer, DRAWER_TRAVEL, 0.12, words[0] == "open"
    room = travel - joint[0] if forward else joint[0]
    obstacle = f"{target} can move only {100 * room:.0f} of the {100 * needed:.0f} cm needed" if room < needed else None
    return {"target": target, "progress": (joint - joint[0]) * (1 if forward else -1) / needed, "obstacle": obstacle}


def _block_task(scene: Scene, words: list[str], run: Snapshot) -> dict[str, Any]:
    start = run.block_touches[0]
    if words[1] in COLOURS:
        return _named_block(scene, words, run, COLOURS.index(words[1]))
    if words[0] == "unstack":
        eligible, lack = (start == Touch.BLOCK), "no block lies on another"
    elif words[0] == "push":
        eligible, lack = (start == Touch.TABLE), "no block lies on the table, touching nothing else"
    else:
        eligible, lack = (start != 0) & (start & ~_BY_ROBOT == 0), "the robot holds no block"
    nearest = np.linalg.norm(run.blocks[..., :3] - run.hand[:, None, :3], axis=-1).min(0)
    block = int(np.argmin(nearest + 10 * ~eligible))
    position, obstacle = run.blocks[:, block, :3], None if eligible.any() else lack
    if words[0] == "unstack":
        progress = np.linalg.norm(position - position[0], axis=1) / BLOCK_SIDE
        return {"target": _BLOCKS[block], "progress": progress, "obstacle": obstacle, "must_carry": True}

    if words[0] == "stack":
        tops = np.delete(run.blocks[..., :3], block, 1) + np.array([0, 0, BLOCK_SIDE])
        destination, distance = "another block", np.linalg.norm(tops - position[:, None], axis=-1).min(1) - 0.015
    elif words[2] == "slider":
        box = [scene.shelf_x - 0.24, 0.03, REST_HEIGHT - 0.01], [scene.shelf_x + 0.24, 0.16, REST_HEIGHT + 0.03]
        destination, distance = "the shelf", np.linalg.norm(position - position.clip(*box), axis=1)
    else:
        box = [scene.drawer_x - 0.19, FRONT_Y - DRAWER_TRAVEL, 0.3], [scene.drawer_x + 0.19, FRONT_Y - 0.02, 0.42]
        gap = (position - position.clip(*box))[:, : 2 if words[0] == "push" else 3]
        destination, distance = "the drawer", np.linalg.norm(gap, axis=1)
        obstacle = obstacle or ("the drawer is closed" if run.drawer.max() < 0.06 else None)
    task = {"target": _BLOCKS[block], "progress": 1 - distance / max(distance[0], 0.02), "obstacle": obstacle}
    carried = {"must_carry": True, "destination": destination, "refusal": "it was not left lying there"}
    return task if words[0] == "push" else task | carried


def _named_block(scene: Scene, words: list[str], run: Snapshot, block: int) -> dict[str, Any]:
    pose, start, name = run.blocks[:, block], run.block_touches[0, block], _BLOCKS[block]
    shift, side, obstacle = pose[:, :3] - pose[0, :3], 1 if words[3] == "left" else -1, None
    if start & Touch.SHELF and (np.abs(pose[:, 0] - scene.slider_handle(run.slider)[:, 0]) < 0.12).all():
        obstacle = f"{name} is behind the sliding door"
    elif start & Touch.DRAWER and (pose[:, 1] > FRONT_Y).all():
        obstacle = f"{name} is in the drawer, under the table"
    elif pose[0, 2] < 0.3:
        obstacle = f"{name} is on the floor"
    if words[0] == "rotate":
        turns = Rotation.from_euler("xyz", pose[:, 3:]).as_matrix()
        turns = turns @ turns[0].T
        is_tipped = turns[:, 2, 2] < np.cos(np.radians(45))
        progress = np.where(is_tipped, 0, side * np.arctan2(turns[:, 1, 0], turns[:, 0, 0]) / np.radians(60))
        mishap = (int(np.argmax(is_tipped)), f"It tipped {name} over, so no turn can count.") if is_tipped[-1] else None
        refusal = "it was tilted, in the air, or moved over 10 cm"
        return {"target": name, "progress": progress, "obstacle": obstacle, "refusal": refusal, "mishap": mishap}
    if words[0] == "push":
        obstacle = obstacle or (None if start & ~_BY_ROBOT else f"{name} is in the air")
        refusal = "it no longer touches all that it touched at the start"
        return {"target": name, "progress": -side * shift[:, 0] / 0.1, "obstacle": obstacle, "refusal": refusal}
    obstacle = obstacle if start & _SURFACES[words[3]] else f"{name} is not {_PLACES[words[3]]}"
    progress, refusal = shift[:, 2] / (0.03 if words[3] == "slider" else 0.05), "it still touches something else"
    return {"target": name, "progress": progress, "obstacle": obstacle, "refusal": refusal, "must_carry": True}
