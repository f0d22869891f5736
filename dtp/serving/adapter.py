"""Between a benchmark and somebody else's policy: the keys that it reads, and the meaning of what it gives."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from jaxtyping import Float
from PIL import Image, ImageOps
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from datamodules.conventions import Conventions
from datamodules.errors import InputError
from datamodules.record import IF_SET, Record
from dtp.serving.link import Protocol
from dtp.serving.robots import OPENING
from dtp.serving.wire import numbers

LONGEST_STEP = 0.25
"""Metres. No arm goes further in a control step, so a larger number is in other units."""
_OPENPI_CAMERAS = {"primary": "observation/image", "wrist": "observation/wrist_image"}
_CONTRARY_GRIPPERS = {"binary_close_positive": [1, -1], "binary_close_negative": [-1, 1], "binary_close_01": [1, 0]}


class RemoteOptions(Record):
    """As `--remote KEY=VALUE` gives them. Results record all that are set, but for `timeout`."""

    name: str | None = IF_SET
    """Stands for the weights, which cannot be seen. By default, the address."""
    protocol: Protocol | None = IF_SET
    timeout: PositiveFloat = Field(300, exclude=True)
    cameras: dict[str, str] | None = IF_SET
    """The policy's key for each camera role that it reads. `images.NAME` is NAME within the map `images`."""
    image_size: PositiveInt = 224
    channels_first: bool = False
    state: dict[str, tuple[NonNegativeInt, ...] | Literal["all"]] | None = IF_SET
    """The policy's keys for the robot's state, each with the columns that it holds."""
    columns: tuple[NonNegativeInt, ...] | None = IF_SET
    """Those of the policy's actions that are the benchmark's, in its order."""
    scale: float | tuple[float, ...] | None = IF_SET
    """Turns each column but the grippers into the benchmark's units."""
    gripper: tuple[float, float] | None = IF_SET
    """What the policy gives for closed and for open."""
    frame: str | None = IF_SET
    """Of its motions, where the benchmark takes several: `tool` on CALVIN."""


class Adapter:
    def __init__(
        self, options: RemoteOptions, conventions: Conventions, protocol: Protocol, metadata: Mapping[str, Any]
    ) -> None:
        self._options, self._space, is_openpi = options, conventions.action, protocol == "openpi"
        usual = _OPENPI_CAMERAS if is_openpi else {role: f"images.{role}" for role in conventions.cameras}
        self.cameras = options.cameras or {role: usual[role] for role in conventions.cameras if role in usual}
        if not self.cameras:
            raise InputError(f"Name the policy's keys: --remote 'cameras={{{next(iter(conventions.cameras))}: KEY}}'.")
        self._prompt = "prompt" if is_openpi else "task_description"
        whole = {"observation/state" if is_openpi else "states": "all"} if conventions.state_size else {}
        self._state: Mapping[str, Any] = whole if options.state is None else options.state
        self._grippers = np.array(self._space.grippers)
        self._check(conventions.state_size)
        self._check_declared(metadata.get("action_spec"))

    def observation(self, images: Mapping[str, np.ndarray], instruction: str, state: np.ndarray) -> dict[str, Any]:
        values = {key: self._picture(images[role]) for role, key in self.cameras.items()}
        for key, columns in self._state.items():
            values[key] = (state if columns == "all" else state[list(columns)]).astype(np.float32)
        message: dict[str, Any] = {self._prompt: instruction}
        for key, value in values.items():
            place = message.setdefault("images", {}) if key.startswith("images.") else message
            place[key.removeprefix("images.")] = value
        return message

    def chunk(self, reply: Mapping[str, Any], execute: int) -> Float[np.ndarray, "step action"]:
        """The actions to execute, in the benchmark's units."""
        options, size = self._options, len(self._space.names)
        if (given := reply.get("actions", reply.get("action"))) is None:
            raise InputError(f"The policy's reply has no 'actions', only: {list(reply)!r:.200}.")
        chunk = np.atleast_2d(numbers(given, "The policy's action"))
        if chunk.ndim != 2 or len(chunk) < execute:
            raise InputError(f"--execute is {execute}, and the policy's chunk has shape {chunk.shape}.")
        if chunk.shape[1] <= max(options.columns) if options.columns else chunk.shape[1] != size:
            raise InputError(
                f"The policy's actions have {chunk.shape[1]} columns, and the benchmark takes "
                f"{', '.join(self._space.names)}. Choose them with --remote 'columns=[0, 1, ...]'."
            )
        chunk = chunk[:execute, list(options.columns or range(size))]
        closed, opened = options.gripper or OPENING
        openings = (chunk[:, self._grippers] - closed) / (opened - closed)
        if options.gripper is None and (np.abs(openings - 0.5) > 0.9).any():
            raise InputError(
                f"The policy's gripper gave {openings.flat[np.abs(openings - 0.5).argmax()]:.2f}, and the benchmark's "
                "runs from 0 (closed) to 1. Say what it means, with --remote 'gripper=[CLOSED, OPEN]'."
            )
        is_metric = self._space.names[:3] == ("dx", "dy", "dz") and self._space.units == "metres and radians"
        if options.scale is None and is_metric and np.abs(chunk[:, :3]).max() > LONGEST_STEP:
            raise InputError(
                f"The policy moves by {np.abs(chunk[:, :3]).max():.2f} in one step, and the benchmark takes metres. "
                "Give its units, such as --remote 'scale=[0.02, 0.02, 0.02, 0.05, 0.05, 0.05]', or scale=1."
            )
        chunk[:, self._grippers] = openings.clip(0, 1)
        chunk[:, ~self._grippers] *= 1 if options.scale is None else options.scale
        return chunk

    def _picture(self, frame: np.ndarray) -> np.ndarray:
        """Letterboxed, as openpi's clients do it."""
        if frame.shape[:2] != (size := (self._options.image_size,) * 2):
            frame = np.asarray(ImageOps.pad(Image.fromarray(frame), size, Image.Resampling.BILINEAR))
        return frame.transpose(2, 0, 1) if self._options.channels_first else frame

    def _check(self, state_size: int) -> None:
        options, size, motions = self._options, len(self._space.names), int((~self._grippers).sum())
        if options.columns is not None and len(options.columns) != size:
            raise InputError(f"columns must name one for each of {', '.join(self._space.names)}.")
        if isinstance(options.scale, tuple) and len(options.scale) != motions:
            raise InputError(f"scale must be one number, or {motions}: one for each column that is not a gripper.")
        if options.gripper and options.gripper[0] == options.gripper[1]:
            raise InputError("gripper must be two different numbers, for closed and for open.")
        if any(column >= state_size for columns in self._state.values() if columns != "all" for column in columns):
            raise InputError(f"state names a column that the benchmark lacks: it has {state_size}, numbered from 0.")

    def _check_declared(self, spec: object) -> None:
        """A declared spec is grounds to ask, and never to convert: the harness's own are sometimes wrong."""
        parts = spec.values() if isinstance(spec, dict) else ()
        for form in (str(part.get("format")) for part in parts if isinstance(part, dict)):
            if form in _CONTRARY_GRIPPERS and self._options.gripper is None:
                raise InputError(
                    f"The policy declares its gripper as {form}, and the benchmark's runs from 0 (closed) to 1. "
                    f"If that is so, pass --remote 'gripper={_CONTRARY_GRIPPERS[form]}'."
                )
            if form == "absolute_xyz" and not self._space.absolute:
                raise InputError("The policy gives absolute positions, and the benchmark takes changes of position.")
