"""Finds the policy's inputs among a client's keys. The protocols fix none, so these are their clients' conventions."""

import functools
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from datamodules.conventions import Conventions
from datamodules.errors import InputError, unknown
from datamodules.window import Window
from dtp.serving.options import ServerOptions
from dtp.serving.wire import Compressed, numbers

log = logging.getLogger(__name__)

Picture: TypeAlias = np.ndarray | Compressed

CAMERA_NAMES = {
    "primary": ("image", "exterior_image_1_left", "cam_high", "rgb_static", "agentview"),
    "secondary": ("exterior_image_2_left", "cam_low"),
    "wrist": ("wrist_image", "wrist_image_left", "rgb_gripper"),
}
"""The last part of a key. A role is also found as ROLE, cam_ROLE and ROLE_image."""
DROID_STATE = ("observation/joint_position", "observation/gripper_position")
STATE_KEYS = (("observation/state",), ("observation.state",), ("state",), ("states",), DROID_STATE)
PROMPT_KEYS = ("prompt", "task_description")
MAX_PROMPT_CHARACTERS = 1000
MAX_KEY_CHARACTERS = 200


@dataclass(frozen=True)
class Step:
    """One observation, as `Policy.observe` takes it once its pictures are decoded."""

    images: Mapping[str, Picture]
    instruction: str
    state: np.ndarray | None
    depths: Mapping[str, np.ndarray]

    @property
    def size(self) -> int:
        return sum(math.prod(each.shape) for each in (*self.images.values(), *self.depths.values()))


def flatten(observation: Mapping[Any, Any]) -> dict[str, Any]:
    """A map within the observation adds its keys after a dot: `images.cam_high`."""
    flat: dict[str, Any] = {}
    for key, value in observation.items():
        if isinstance(value, dict):
            flat |= {f"{_text(key)}.{_text(name)}": each for name, each in value.items()}
        else:
            flat[_text(key)] = value
    return flat


class Keys:
    def __init__(self, window: Window, conventions: Conventions, options: ServerOptions) -> None:
        self._window, self._conventions, self._options = window, conventions, options
        self._announced: set[str] = set()
        for given, roles in ((options.cameras, window.cameras), (options.depths, window.depth)):
            for role in given:
                if role not in roles:
                    raise unknown("camera role of this policy", role, roles)
        if options.state and not window.state:
            raise InputError("--state does not apply: this policy does not read the robot's state.")

    def read(self, flat: Mapping[str, Any]) -> list[Step]:
        """One step; or, if the pictures have a leading axis of time, the policy's whole history, oldest first."""
        window, size = self._window, self._conventions.state_size
        pictures = {
            key: value
            for key, value in flat.items()
            if isinstance(value, Picture) and len(value.shape) > 2 and "depth" not in key
        }
        images = {role: self._camera(role, pictures, flat) for role in window.cameras}
        depths = {role: self._depth(role, flat) for role in window.depth}
        instruction, state = self._instruction(flat), self._state(flat) if window.state else None
        if not any(len(image.shape) == 4 for image in images.values()):
            return [Step({role: _channels_last(image) for role, image in images.items()}, instruction, state, depths)]

        stacks: list[Any] = [*images.values(), *depths.values(), *([] if state is None else [state])]
        is_whole = all(isinstance(each, np.ndarray) and each.shape[:1] == (window.frames,) for each in stacks)
        if not is_whole or (state is not None and state.shape != (window.frames, size)):
            raise InputError(
                f"Send one picture of (height, width, 3) for each camera, or stack every input over the policy's "
                f"{window.frames} steps. Got {[each.shape for each in stacks]}."
            )
        return [
            Step(
                {role: _channels_last(np.asarray(image)[age]) for role, image in images.items()},
                instruction,
                None if state is None else state[age],
                {role: depth[age] for role, depth in depths.items()},
            )
            for age in range(window.frames)
        ]

    def _camera(self, role: str, pictures: Mapping[str, Picture], flat: Mapping[str, Any]) -> Picture:
        if (key := self._options.cameras.get(role)) is not None:
            return _array_at(key, flat, f"camera {role!r}")
        found = _keys_of(role, tuple(pictures), len(self._window.cameras) == 1)
        if not found and (named := _keys_of(role, tuple(key for key in flat if "depth" not in key), False)):
            got = getattr(flat[named[0]], "shape", type(flat[named[0]]).__name__)
            raise InputError(f"{named[0]!r:.60} must be a uint8 RGB picture of (height, width, 3), got {got}.")
        if len(found) != 1:
            raise InputError(
                f"{'More than one' if found else 'No'} picture is named as camera {role!r}. The observation has "
                f"{_listed(flat)}. Send one as {role!r}, or start the server with --camera {role}=KEY."
            )
        if role not in self._announced:
            self._announced.add(role)
            log.info("Camera %r is read from %.60r. For another: --camera %s=KEY", role, found[0], role)
        return pictures[found[0]]

    def _depth(self, role: str, flat: Mapping[str, Any]) -> np.ndarray:
        key = self._options.depths.get(role, f"depths.{role}")
        if not isinstance(depth := flat.get(key), np.ndarray) or depth.dtype.kind != "f":
            raise InputError(
                f"The policy reads the depth of camera {role!r}: floats in metres, under {key!r}. The observation has "
                f"{_listed(flat)}. For another key, start the server with --depth {role}=KEY."
            )
        return depth

    def _state(self, flat: Mapping[str, Any]) -> np.ndarray:
        size = self._conventions.state_size
        choices = [self._options.state] if self._options.state else STATE_KEYS
        found = [keys for keys in choices if all(key in flat for key in keys)]
        if len(found) != 1:
            raise InputError(
                f"The policy reads a state of {size} numbers, and {'several keys hold' if found else 'no key holds'} "
                f"it. The observation has {_listed(flat)}. Send one as 'state', or start the server with "
                "--state KEY [KEY ...]."
            )
        parts = [np.atleast_1d(numbers(flat[key], f"The state {key!r}")) for key in found[0]]
        if len({part.shape[:-1] for part in parts}) > 1 or sum(part.shape[-1] for part in parts) != size:
            shapes = ", ".join(f"{key} {part.shape}" for key, part in zip(found[0], parts, strict=True))
            raise InputError(f"The policy reads a state of {size} numbers, as in its dataset, got {shapes}.")
        return np.concatenate(parts, -1)

    def _instruction(self, flat: Mapping[str, Any]) -> str:
        prompt = next((flat[key] for key in PROMPT_KEYS if flat.get(key) is not None), self._options.prompt)
        if prompt is None:
            raise InputError(
                f"The observation has no {' or '.join(map(repr, PROMPT_KEYS))}. Send one, or start the server with "
                "--prompt TEXT."
            )
        return check_prompt(prompt)


def check_prompt(prompt: object) -> str:
    if not isinstance(prompt, str | bytes):
        raise InputError(f"The prompt must be a string, got {type(prompt).__name__}.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"The prompt has {len(prompt):,} characters, and the limit is {MAX_PROMPT_CHARACTERS:,}.")
    try:
        return prompt.decode() if isinstance(prompt, bytes) else prompt
    except UnicodeDecodeError:
        raise InputError("The prompt's bytes are not UTF-8.") from None


def without_letterbox(frame: np.ndarray) -> np.ndarray:
    """Undoes the black bars with which openpi's clients make a picture square."""
    if frame.ndim != 3 or frame.shape[0] != frame.shape[1]:
        return frame
    for axis, edge in enumerate((frame[:1], frame[:, :1])):
        if not edge.any() and len(lit := np.flatnonzero(frame.any((1 - axis, 2)))):
            before, after = lit[0], len(frame) - 1 - lit[-1]
            if after - before in (0, 1):
                return frame.take(range(lit[0], lit[-1] + 1), axis)
    return frame


@functools.lru_cache(32)
def _keys_of(role: str, keys: tuple[str, ...], is_only_camera: bool) -> list[str]:
    names = {key: re.split(r"[./]", key)[-1] for key in keys}
    usual = (f"cam_{role}", f"{role}_image", *CAMERA_NAMES.get(role, ()))
    found = [key for key in keys if names[key] == role] or [key for key in keys if names[key] in usual]
    if not found and is_only_camera and len(keys) == 1:
        # The only picture, for the only camera, unless its name says that it is another view.
        others = {name for other, own in CAMERA_NAMES.items() for name in (other, *own)}
        found = [key for key, name in names.items() if name not in others and not re.search("wrist|hand", name)]
    return found


def _channels_last(picture: Picture) -> Picture:
    if isinstance(picture, np.ndarray) and picture.ndim == 3 and picture.shape[0] == 3 != picture.shape[2]:
        return picture.transpose(1, 2, 0)
    return picture


def _array_at(key: str, flat: Mapping[str, Any], what: str) -> Picture:
    if not isinstance(value := flat.get(key), Picture):
        raise InputError(f"The server reads {what} from the array {key!r}. The observation has {_listed(flat)}.")
    return value


def _text(key: str | bytes) -> str:
    if len(key) > MAX_KEY_CHARACTERS:
        raise InputError(f"A key has {len(key):,} characters, and the limit is {MAX_KEY_CHARACTERS}.")
    return key.decode(errors="replace") if isinstance(key, bytes) else key


def _listed(flat: Mapping[str, Any]) -> str:
    shown = [f"{key!r:.60}{f' {value.shape}' if isinstance(value, Picture) else ''}" for key, value in flat.items()]
    return ", ".join(shown[:20]) + ", ..." * (len(shown) > 20) or "no keys"
