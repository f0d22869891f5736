"""One connection in vla-evaluation-harness's protocol: explicit episodes, and one action for each observation."""

from __future__ import annotations

import logging
import re
import zlib
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.conventions import ActionSpace
from datamodules.errors import InputError
from datamodules.sources.calvin.actions import to_world_frame
from dtp.policy.policy import Memory
from dtp.serving.keys import flatten
from dtp.serving.robots import ROBOTS
from dtp.serving.service import Service, explain, is_set
from dtp.serving.wire import HARNESS_VERSION, Envelope, numbers, open_envelope, pack_harness, unpack

if TYPE_CHECKING:
    from websockets.asyncio.server import ServerConnection

log = logging.getLogger(__name__)

GRIPPER_FORMATS = {
    (0, 1): "continuous_01",
    (1, 0): "binary_close_01",
    (-1, 1): "binary_close_negative",
    (1, -1): "binary_close_positive",
}
"""The harness's names, by the values for closed and for open."""


async def talk(connection: ServerConnection, service: Service, first: bytes | str | None = None) -> None:
    session = _Session(service)
    while True:
        data, first, seq = await connection.recv() if first is None else first, None, 0
        try:
            message = unpack(data)
            seq = message["seq"] if isinstance(message.get("seq"), int) else 0
            reply = await session.answer(open_envelope(message))
        except Exception as error:
            reply = "error", {"error": explain(error)}
        if reply is not None:
            await connection.send(pack_harness(*reply, seq))


class _Session:
    def __init__(self, service: Service) -> None:
        self._service, self._conventions, self._robot = service, service.policy.conventions, service.robot
        self._gripper = tuple(service.options.gripper or self._robot.gripper)
        self._turns = self._robot.world_frame and self._conventions.action.frame == "tool"
        self._memory: Memory | None = None
        self._task = self._restarts = 0
        self._refusal: str | None = None

    async def answer(self, message: Envelope) -> tuple[str, dict[str, Any]] | None:
        match message.type:
            case "observation":
                return "action", {"actions": await self._act(flatten(message.payload))}
            case "hello":
                return "hello", self._greet(message.payload)
            case "episode_start" | "episode_end":
                # The noise follows the task and its episode's number, and so not how a run is sharded.
                self._memory, self._restarts = None, 0
                self._task = zlib.crc32(repr(message.payload.get("task")).encode())
            case "error":
                log.warning("A client reports an error: %.500r", message.payload)
            case other:
                raise InputError(f"Unknown type {other!r:.40}. Send hello, episode_start, observation or episode_end.")
        return None

    async def _act(self, observation: Mapping[str, Any]) -> np.ndarray:
        service = self._service
        if self._refusal:
            raise InputError(self._refusal)
        self._check_robot(observation.get("task_name"))
        steps, pose = service.keys.read(observation), self._pose(observation) if self._turns else None
        memory = self._memory
        if is_new := memory is None or is_set(observation.get("episode_restart")):
            memory = service.begin(observation, self._task, self._restarts)
        assert memory is not None
        await service.observe(memory, steps)
        self._memory, self._restarts = memory, self._restarts + is_new  # Only now: a refused step leaves no trace.
        action = await service.next_action(memory)
        if pose is not None:
            action = np.append(to_world_frame(pose, action[:6]), action[6:])
        return service.for_client(action, self._gripper)

    def _greet(self, payload: Mapping[str, Any]) -> dict[str, Any]:
        """The harness's client drops the text of an error that answers `hello`, so a refusal waits for a step."""
        window, theirs = self._service.policy.window, payload.get("protocol_version", HARNESS_VERSION)
        built_in = re.match(r"vla_eval\.benchmarks\.(\w{1,40})", str(payload.get("benchmark")))
        fits = built_in is None or built_in[1] in self._robot.benchmarks
        self._refusal = None
        if not isinstance(theirs, int) or theirs != HARNESS_VERSION:
            self._refusal = f"This server speaks version {HARNESS_VERSION} of the protocol, got {theirs!r:.20}."
        elif built_in and not fits and not self._service.options.unchecked:
            self._refusal = self._mismatch(built_in[1])
        elif built_in and window.state and not self._robot.same_state and not self._service.options.unchecked:
            self._refusal = (
                f"This policy reads the robot's state, and {built_in[1]} does not send it as its dataset has it. Train "
                "with --data.window.state false; or, if your data has that layout, start the server with --unchecked."
            )
        wanted = {"send_wrist_image": window.cameras != ("primary",), "send_state": window.state or self._turns}
        parameters = {name: True for name in wanted if wanted[name]} | dict(self._robot.parameters if fits else {})
        return {
            "harness_version": f"dtp {version('dtp')}",
            "protocol_version": HARNESS_VERSION,
            "model_server": "dtp",
            "capabilities": {},
            "observation_params": parameters,
            "action_spec": self._action_spec(),
            "dtp": self._service.card.plain(),
        }

    def _action_spec(self) -> dict[str, dict[str, Any]]:
        space = self._conventions.action
        parts = [("actions", len(space.names), "raw")]
        if space.names == ActionSpace().names and space.grippers[-1]:
            gripper = GRIPPER_FORMATS.get(self._gripper, "raw")  # type: ignore[arg-type]
            parts = [("position", 3, "delta_xyz"), ("rotation", 3, self._robot.rotation), ("gripper", 1, gripper)]
        return {name: {"name": name, "dims": size, "format": form} for name, size, form in parts}

    def _check_robot(self, task: object) -> None:
        others = tuple(robot.task_prefix for robot in ROBOTS.values() if robot.task_prefix and robot != self._robot)
        if isinstance(task, str) and task.startswith(others) and not self._service.options.unchecked:
            raise InputError(self._mismatch(f"{task!r:.60}"))

    def _mismatch(self, benchmark: str) -> str:
        own = self._conventions
        return (
            f"This policy acts for {own.robot} (units: {own.action.units}), and nothing says that {benchmark} takes "
            "the same actions. If it does, start the server with --unchecked, and with --gripper CLOSED OPEN if its "
            "gripper does not run from 0 (closed) to 1."
        )

    def _pose(self, observation: Mapping[str, Any]) -> np.ndarray:
        states = numbers(observation["states"], "states") if "states" in observation else np.zeros(0)
        if states.ndim != 1 or len(states) < 6:
            raise InputError(
                "This policy acts in the tool's frame, so it needs the hand's pose at the start of 'states'. "
                "Leave send_state on in the benchmark's config."
            )
        return states[:6]
