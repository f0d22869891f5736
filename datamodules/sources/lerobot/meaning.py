"""What a LeRobot dataset's fields mean, where its names and numbers leave no doubt. Otherwise, a recipe to complete."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import yaml

from datamodules.errors import InputError
from datamodules.recipes.recipe import Recipe
from datamodules.sources.lerobot.metadata import Metadata
from datamodules.sources.lerobot.reader import instructions_in

Sample: TypeAlias = Sequence[Mapping[str, np.ndarray]]
"""The columns of a few episodes."""

ACTIONS: tuple[str, ...] = ("action", "actions")
STATE = "observation.state"
# Neither placeholder is a valid value, so a draft cannot be used as it is.
ASK_ABSOLUTE = "TRUE FOR TARGETS SUCH AS JOINT POSITIONS, FALSE FOR CHANGES"
ASK_INSTRUCTION = ["REPLACE THIS LIST BY WHAT THE ROBOT DOES"]


def infer_recipe(name: str, metadata: Metadata, cameras: Sequence[str], sample: Sample, fields: str) -> Recipe:
    widths = {key: values.shape[1] for key, values in sample[0].items() if values.ndim == 2}
    actions = [key for key in ACTIONS if key in widths][:1]
    states = [key for key in (STATE, "state") if key in widths][:1]
    doubts = []

    roles, certain = camera_roles(cameras)
    if not certain:
        doubts.append("Which camera is `primary`, the one that a policy reads by default?")
    absolute = None
    if actions:
        names = _column_names(metadata, actions[0], widths)
        pairs = [(steps[actions[0]], steps[states[0]]) for steps in sample] if states else []
        pairs = [pair for pair in pairs if all(np.isfinite(values).all() for values in pair)]
        absolute = is_absolute(names, pairs)
        if absolute is None:
            doubts.append("Are the actions targets or changes? Neither their names nor the state tell.")
    else:
        actions = [key for key in widths if key.startswith("action")]
        names = [name for key in actions for name in _column_names(metadata, key, widths)]
        doubts.append("Which fields make up the action? There is none called `action`.")

    space: dict[str, Any] = {"names": names, "units": "as recorded", "frame": "as recorded"}
    space["absolute"] = ASK_ABSOLUTE if absolute is None else absolute
    if not absolute and any("gripper" in name.lower() for name in names):
        space["own_gripper_units"] = True  # LeRobot fixes neither a gripper's range nor which end is open.
    entry: dict[str, Any] = {
        "robot": metadata.info.robot_type or "unknown",
        "control_hz": metadata.info.fps,
        "cameras": roles,
        "instruction": "task_index",
        "action": [{"key": key} for key in actions or ["NAME THE FIELD"]],
        "action_space": space,
        "state": [{"key": key} for key in states or [key for key in widths if key.startswith(f"{STATE}.")]],
    }
    if not any(instructions_in(np.array(list(metadata.tasks.values()) or [""], object), {})):
        entry["default_instruction"] = ASK_INSTRUCTION
        doubts.append("What is the task? The table of tasks has no words.")
    if not doubts:
        return Recipe.parse({"name": name} | entry, f"The recipe for {metadata.folder}")
    draft = yaml.safe_dump({name: entry}, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
    listed = "".join(f"\n  {doubt}" for doubt in doubts)
    raise InputError(
        f"Cannot tell what the fields of {metadata.folder} mean:{listed}\n\nIts fields:{fields}\n\n"
        f"A recipe to start from. Check each line, save it, and pass --recipe FILE:\n\n{draft}"
    )


def camera_roles(keys: Sequence[str]) -> tuple[dict[str, str], bool]:
    """A field for each role, and whether that is more than a guess."""
    short = {key: re.sub(r"[^a-z0-9]+", "_", key.rpartition(".")[2].lower()).strip("_") for key in keys}
    wrists = [key for key in keys if re.search(r"wrist|hand(?!held|le)|gripper", short[key])]
    outside = sorted((key for key in keys if key not in wrists), key=lambda key: short[key] != "primary")
    primary = (outside or wrists)[0]
    roles = {"primary": primary}
    for key in keys:
        if key == primary:
            continue
        if key in wrists:
            sides = [side for side in ("left", "right") if side in short[key]]
            role = f"{sides[0]}_wrist" if len(wrists) > 1 and len(sides) == 1 else "wrist"
        else:
            role = "secondary"
        roles[f"{role}_{len(roles) + 1}" if role in roles else role] = key
    return roles, len(keys) == 1 or len(outside) == 1 or short[primary] == "primary"


def is_absolute(names: Sequence[str], episodes: Sequence[tuple[np.ndarray, np.ndarray]]) -> bool | None:
    """From pairs of actions and states: targets stay near the state, and changes go with its motion."""
    arm = [column for column, name in enumerate(names) if "gripper" not in name.lower()]
    if arm and all(names[column].endswith(".pos") for column in arm):  # How LeRobot's own robots name their motors.
        return True
    if arm and all(re.search(r"delta|^d_?(r?[xyz]|roll|pitch|yaw)$", names[column].lower()) for column in arm):
        return False
    if not episodes:
        return None
    actions = np.concatenate([action[:-1] for action, _ in episodes])
    before, after = (np.concatenate([state[part] for _, state in episodes]) for part in (np.s_[:-1], np.s_[1:]))
    near, along = [], []
    for column in (column for column in arm if column < before.shape[1]):
        action, state, motion = actions[:, column], after[:, column], after[:, column] - before[:, column]
        if len(action) > 2 and action.std() > 1e-6 and motion.std() > 1e-9:
            near.append(np.sqrt(np.mean((action - state) ** 2)) < 0.5 * action.std())
            along.append(not near[-1] and np.corrcoef(action, motion)[0, 1] > 0.6)
    if sum(near) > max(len(near) / 2, sum(along)):
        return True
    return False if sum(along) >= max(len(along) / 2, sum(near) + 1) else None


def _column_names(metadata: Metadata, key: str, widths: Mapping[str, int]) -> list[str]:
    feature, short = metadata.info.features.get(key), key.removeprefix("action.")
    declared = feature.column_names(widths[key]) if feature else None
    return declared or ([short] if widths[key] == 1 else [f"{short}_{column}" for column in range(widths[key])])
