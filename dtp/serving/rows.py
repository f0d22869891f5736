"""How `dtp eval` talks to `dtp serve`, within openpi's protocol: a request is one whole call of `Policy.plan`.

Each row is None, or names a memory and brings the steps that it has not seen. The shapes, the noise and so the
rounding are then those of a local evaluation.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import ConfigDict, Field, NonNegativeInt

from datamodules.errors import InputError
from datamodules.record import Record
from dtp.policy.policy import Memory
from dtp.serving.card import ROWS
from dtp.serving.keys import MAX_PROMPT_CHARACTERS, Step
from dtp.serving.service import Service

MAX_MEMORIES = 1024


class _Step(Record):
    model_config = ConfigDict(arbitrary_types_allowed=True)

    images: dict[str, np.ndarray]
    instruction: str = Field(max_length=MAX_PROMPT_CHARACTERS)
    state: np.ndarray | None
    depths: dict[str, np.ndarray]


class _Row(Record):
    memory: int
    seed: NonNegativeInt
    steps: list[_Step] = Field(min_length=1)


class _Request(Record):
    rows: list[_Row | None]
    ended: list[int]


class Rows:
    def __init__(self, service: Service) -> None:
        self._service, self._memories = service, dict[int, Memory]()

    async def answer(self, message: Mapping[str, Any]) -> np.ndarray:
        service, request = self._service, _Request.parse(message[ROWS], "The batch")
        numbers = [row.memory for row in request.rows if row]
        if len(request.rows) > service.batcher.max_batch:
            raise InputError(
                f"The batch has {len(request.rows)} rows, and the server allows {service.batcher.max_batch}. "
                "Lower --batch-size, or raise the server's --max-batch."
            )
        for number in request.ended:
            self._memories.pop(number, None)
        if not numbers or len(set(numbers)) < len(numbers) or len({*numbers, *self._memories}) > MAX_MEMORIES:
            raise InputError(f"A batch needs at least one row, each with a memory of its own, of up to {MAX_MEMORIES}.")
        for row in filter(None, request.rows):
            if row.memory not in self._memories:
                self._memories[row.memory] = service.policy.begin(row.seed)
            await service.observe(self._memories[row.memory], [Step(**dict(step)) for step in row.steps])
            await asyncio.sleep(0)  # Other clients need not wait for all the rows.
        rows = [self._memories[row.memory] if row else None for row in request.rows]
        return await service.planned(service.batcher.submit_batch(rows))
