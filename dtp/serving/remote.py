"""A policy on a server, with the part of `Policy`'s interface that an evaluation uses."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dtp.serving.card import Card


@dataclass(eq=False)
class RemoteMemory:
    number: int
    seed: int
    unsent: list[dict[str, Any]] = field(default_factory=list)


class RemotePolicy(ABC):
    def __init__(self, card: Card, address: str, details: Mapping[str, Any]) -> None:
        self.card, self.window, self.execute, self.device = card, card.window, card.identity["execute"], card.device
        self.address = address
        self.details: dict[str, Any] = {"source": address, **details}
        """What results record of it, beside its card."""
        self._numbers = itertools.count()

    def begin(self, seed: int) -> RemoteMemory:
        return RemoteMemory(next(self._numbers), seed)

    def observe(
        self,
        memory: RemoteMemory,
        images: Mapping[str, np.ndarray],
        instruction: str,
        state: np.ndarray,
        depths: Mapping[str, np.ndarray],
    ) -> None:
        memory.unsent.append({"images": images, "instruction": instruction, "state": state, "depths": depths})

    @abstractmethod
    def plan(self, memories: Sequence[RemoteMemory | None]) -> Sequence[np.ndarray] | np.ndarray: ...

    @abstractmethod
    def end(self, memory: RemoteMemory) -> None:
        """Lets the server forget it."""

    @abstractmethod
    def close(self) -> None: ...
