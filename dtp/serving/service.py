"""What all connections share: the policy, the batcher, and the steps that both protocols take."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from datamodules.errors import InputError
from dtp.policy.inputs import check_instruction
from dtp.policy.policy import Memory, Policy
from dtp.serving.batcher import Batcher
from dtp.serving.card import Card
from dtp.serving.keys import Keys, Step, check_prompt
from dtp.serving.options import ServerOptions
from dtp.serving.robots import ROBOTS, Robot
from dtp.serving.wire import Compressed

log = logging.getLogger(__name__)

LARGE = 4_000_000
"""Bytes of pixels. A larger observation is decoded and resized on a thread, so that nobody waits for it."""


class Service:
    def __init__(self, policy: Policy, options: ServerOptions) -> None:
        self.policy, self.options, self.card = policy, options, Card.of(policy)
        self.keys = Keys(policy.window, policy.conventions, options)
        self.robot = ROBOTS.get(policy.conventions.robot, Robot())
        if options.prompt is not None:
            check_instruction(check_prompt(options.prompt))
        self._grippers = np.array(policy.conventions.action.grippers)
        if options.gripper and not self._grippers.any():
            raise InputError("--gripper does not apply: no column of this policy's actions is an opening from 0 to 1.")
        self.batcher = Batcher(policy, options.max_batch)

    def begin(self, observation: Mapping[str, Any], *place: int) -> Memory:
        """A new episode. Its noise comes from the client's `noise_seed`, or from the server's seed and `place`."""
        seed = observation.get("noise_seed")
        if seed is not None and not (type(seed) is int and seed >= 0):
            raise InputError("noise_seed must be an integer, at least 0.")
        return self.policy.begin([self.options.seed, *place] if seed is None else seed)

    async def observe(self, memory: Memory, steps: Sequence[Step]) -> None:
        if sum(step.size for step in steps) > LARGE:
            await asyncio.to_thread(self._observe, memory, steps)
        else:
            self._observe(memory, steps)

    async def chunk(self, memory: Memory) -> np.ndarray:
        return (await self.planned(self.batcher.submit(memory)))[0]

    async def next_action(self, memory: Memory) -> np.ndarray:
        """As `Policy.act` gives it."""
        if not memory.chunk:
            memory.chunk.extend((await self.chunk(memory))[: self.policy.execute])
        return memory.chunk.popleft()

    async def planned(self, chunks: Future[np.ndarray]) -> np.ndarray:
        try:
            return await asyncio.wrap_future(chunks)
        except InputError as error:  # Its text names the policy's folder.
            log.error("%s", error)
            raise InputError("The policy gave an action that is not finite, and it was not sent.") from None

    def for_client(self, actions: np.ndarray, gripper: Sequence[float]) -> np.ndarray:
        """With the client's values for closed and open. Grippers that are in their dataset's own units stay so."""
        closed, opened = gripper
        sent = np.where(self._grippers, closed + (opened - closed) * actions, actions).astype(np.float32)
        if not np.isfinite(sent).all():
            raise InputError("The action is not finite, and was not sent.")
        return sent

    def _observe(self, memory: Memory, steps: Sequence[Step]) -> None:
        for step in steps:
            images = {
                role: each.decode() if isinstance(each, Compressed) else each for role, each in step.images.items()
            }
            self.policy.observe(memory, images, step.instruction, step.state, step.depths)


def explain(error: Exception) -> str:
    """What a client may be told. A bug's text could hold a path, so it goes only to the server's log."""
    if not isinstance(error, InputError):
        log.error("A request failed.", exc_info=error)
        return "The server failed on this request. Its log has the cause."
    message = str(error)[:2000]
    log.warning("Refused a request: %s", message if message.isprintable() else repr(message))
    return message


def is_set(value: object) -> bool:
    """A flag of an observation, as a boolean, a number or an array of one."""
    return bool(value.any() if isinstance(value, np.ndarray) else value)
