"""Takes transitions from the replay to the update: plainly on a CPU, as a replayed CUDA graph on a GPU."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeAlias

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from rl_finetune.networks.agent import Agent, Inputs, as_tensors
from rl_finetune.replay import Transitions

Metrics: TypeAlias = dict[str, Tensor]
Fields: TypeAlias = list[dict[str, Tensor]]
"""A batch's tensors: of the observations, of the steps, and of the next observations."""
Steps: TypeAlias = Callable[[Transitions, bool], Metrics]

EDGE_HEADROOM = 1.08
WARMUP_CALLS = 3


class Batch(NamedTuple):
    inputs: Inputs
    points: Int[Tensor, " batch"]
    motions: Float[Tensor, "batch motion"]
    rewards: Float[Tensor, " batch"]
    terminated: Bool[Tensor, " batch"]
    next_inputs: Inputs

    @classmethod
    def of(cls, fields: Fields, agent: Agent, slots: tuple[int, int] | None = None) -> Self:
        before, step, after = fields
        return cls(inputs=agent.prepare(before, slots), next_inputs=agent.prepare(after, slots), **step)


def fields_of(transitions: Transitions) -> Fields:
    step = {name: torch.tensor(getattr(transitions, name).copy()) for name in ("motions", "rewards", "terminated")}
    step["points"] = torch.from_numpy(transitions.points.astype(np.int64))
    return [as_tensors(transitions.observations), step, as_tensors(transitions.next_observations)]


class EagerSteps:
    """On the CPU, with exactly as many edges as the clouds have."""

    def __init__(self, update: Callable[[Batch, bool], Metrics], agent: Agent) -> None:
        self._update, self._agent = update, agent

    def __call__(self, transitions: Transitions, with_actor: bool) -> Metrics:
        return self._update(Batch.of(fields_of(transitions), self._agent), with_actor)


class FixedShapeSteps(EagerSteps):
    """Copies each batch into the same tensors on the device, and gives its edges a fixed number of slots.

    The host knows how many edges a batch has. If they do not fit, the slots grow, so no edge is ever dropped.
    """

    def __init__(self, update: Callable[[Batch, bool], Metrics], agent: Agent, device: torch.device) -> None:
        super().__init__(update, agent)
        self._device = device
        self._fields: Fields = []
        self.slots: tuple[int, int] | None = None

    def __call__(self, transitions: Transitions, with_actor: bool) -> Metrics:
        given = fields_of(transitions)
        if self._agent.algorithm.hybrid:
            self._make_room(torch.maximum(given[0]["edges"].sum(0), given[2]["edges"].sum(0)).tolist())
        self._fields = self._fields or [self._allocate(group) for group in given]
        for fixed, group in zip(self._fields, given, strict=True):
            for name, tensor in group.items():
                fixed[name].copy_(tensor.pin_memory() if fixed[name].is_cuda else tensor, non_blocking=True)
        return self._run(with_actor)

    def _run(self, with_actor: bool) -> Metrics:
        return self._update(Batch.of(self._fields, self._agent, self.slots), with_actor)

    def _allocate(self, group: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: torch.empty_like(tensor, device=self._device) for name, tensor in group.items()}

    def _make_room(self, edges: list[int]) -> None:
        slots = self.slots or (0, 0)
        if edges[0] > slots[0] or edges[1] > slots[1]:
            fine, coarse = (max(old, math.ceil(new * EDGE_HEADROOM)) for old, new in zip(slots, edges, strict=True))
            self.slots = fine, coarse


class GraphedSteps(FixedShapeSteps):
    """One graph for the critic's update and one with the actor's, recorded again whenever the slots grow."""

    def __init__(self, update: Callable[[Batch, bool], Metrics], agent: Agent, device: torch.device) -> None:
        super().__init__(update, agent, device)
        self._stream = torch.cuda.Stream(device)
        self._calls: Counter[tuple[bool, tuple[int, int] | None]] = Counter()
        self._graphs: dict[bool, tuple[torch.cuda.CUDAGraph, Metrics]] = {}

    def _run(self, with_actor: bool) -> Metrics:
        self._calls[with_actor, self.slots] += 1
        calls = self._calls[with_actor, self.slots]
        if calls <= WARMUP_CALLS:
            # Adam's state and the libraries' lazy set-up must exist before recording. These are real updates.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                metrics = super()._run(with_actor)
            torch.cuda.current_stream().wait_stream(self._stream)
            return metrics
        if calls == WARMUP_CALLS + 1:
            self._graphs.pop(with_actor, None)  # Freeing a graph while another is being recorded is an error.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._graphs[with_actor] = graph, super()._run(with_actor)
        graph, metrics = self._graphs[with_actor]
        graph.replay()
        return metrics
