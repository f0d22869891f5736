"""One connection in openpi's protocol: the server speaks first, and each observation is answered with a chunk."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.errors import InputError
from dtp.policy.policy import Memory
from dtp.serving.card import ROWS
from dtp.serving.keys import DROID_STATE, Step, flatten, without_letterbox
from dtp.serving.robots import DROID_CHUNK, DROID_GRIPPER, OPENING
from dtp.serving.rows import Rows
from dtp.serving.service import Service, explain, is_set
from dtp.serving.wire import pack_openpi, unpack

if TYPE_CHECKING:
    from websockets.asyncio.server import ServerConnection

log = logging.getLogger(__name__)

PAUSE_SECONDS = 5.0
"""These clients never say that an episode has ended. A longer silence is taken for that."""
ONE_FRAME = "For whole chunks, train a policy without history: dtp fit --config finetune --config one-frame ..."


def is_stepwise(service: Service) -> bool:
    """Whether the policy must hear of every control step. A chunk of one action is what makes a client send them."""
    return service.policy.window.frames > 1 or service.policy.ensemble is not None


async def talk(connection: ServerConnection, service: Service) -> None:
    session, rows, previous = _Session(service), Rows(service), dict[str, float]()
    chunk = 1 if is_stepwise(service) else service.policy.window.horizon
    await connection.send(pack_openpi({"dtp": service.card.plain(), "actions_per_reply": chunk}))
    async for data in connection:
        start = time.perf_counter()
        try:
            message = unpack(data)
            actions = await (rows.answer(message) if ROWS in message else session.answer(flatten(message)))
        except Exception as error:
            await connection.send(explain(error))
            await connection.close(1011, "The previous frame has the cause.")
            return
        timing = {"infer_ms": 1000 * (time.perf_counter() - start)}
        reply = {"actions": actions, "policy_timing": timing, "server_timing": timing | previous}
        await connection.send(pack_openpi(reply))
        previous = {"prev_total_ms": 1000 * (time.perf_counter() - start)}


class _Session:
    def __init__(self, service: Service) -> None:
        self._service, self._episodes, self._answered = service, itertools.count(), time.monotonic()
        self._memory: Memory | None = None

    async def answer(self, observation: Mapping[str, Any]) -> np.ndarray:
        service, policy = self._service, self._service.policy
        steps = service.keys.read(observation)
        if policy.conventions.resize == "stretch" and not policy.window.depth:
            steps = [_unboxed(step) for step in steps]
        stepwise = len(steps) < policy.window.frames or policy.ensemble is not None
        gripper, length = service.robot.gripper if service.robot.in_openpi else OPENING, None
        if DROID_STATE[0] in observation:
            gripper, length = DROID_GRIPPER, self._droid_length(stepwise)
        if stepwise and self._memory and time.monotonic() - self._answered > PAUSE_SECONDS:
            log.info("A client was silent for over %g s, so its next observation starts an episode.", PAUSE_SECONDS)
            self._memory = None
        if self._memory is None or is_set(observation.get("episode_restart")):
            self._memory = service.begin(observation, next(self._episodes))
        await service.observe(self._memory, steps)
        chunk = (await service.next_action(self._memory))[None] if stepwise else await service.chunk(self._memory)
        self._answered = time.monotonic()
        return service.for_client(chunk[:length], service.options.gripper or gripper)

    def _droid_length(self, stepwise: bool) -> int:
        policy, (length, size) = self._service.policy, DROID_CHUNK
        names = policy.conventions.action.names
        if len(names) != size or policy.window.horizon < length:
            raise InputError(
                f"openpi's DROID client executes {length} steps of 7 joint velocities and the gripper. This policy "
                f"gives {policy.window.horizon} steps of {', '.join(names)}."
            )
        if stepwise:
            raise InputError(f"openpi's DROID client skips frames, and this policy must see every step. {ONE_FRAME}")
        return length


def _unboxed(step: Step) -> Step:
    images = {
        role: without_letterbox(each) if isinstance(each, np.ndarray) else each for role, each in step.images.items()
    }
    return dataclasses.replace(step, images=images)
