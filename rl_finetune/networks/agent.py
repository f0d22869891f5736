"""The actor and the critic, and how together they choose a contact point and a motion."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from rl_finetune.algorithms import Algorithm
from rl_finetune.networks.actors import HEADS, Features, Motions, Noise, Vectors
from rl_finetune.networks.config import NetworkConfig
from rl_finetune.networks.encoder import PointEncoder, StateEncoder
from rl_finetune.networks.geometry import Geometry
from rl_finetune.networks.layers import Head
from rl_finetune.observations import Format, Records, StateFormat

Inputs: TypeAlias = Geometry | Float[Tensor, "batch state"]


def _encoder(observed: Format, config: NetworkConfig) -> tuple[nn.Module, int]:
    if isinstance(observed, StateFormat):
        return StateEncoder(), observed.size
    return PointEncoder(config.encoder), config.encoder.width


class Actor(nn.Module):
    def __init__(self, algorithm: Algorithm, observed: Format, motion_size: int, config: NetworkConfig) -> None:
        super().__init__()
        self.encoder, width = _encoder(observed, config)
        self.head = HEADS[algorithm.head](width, motion_size, config, algorithm.soft)

    def forward(self, inputs: Inputs, noise: Noise | None = None, *, learning: bool = False) -> Motions:
        features = self.encoder(inputs, learning=learning)
        if noise is None:
            noise = torch.randn(self.head.draws, *features.shape[:2], self.head.size, device=features.device)
        return self.head(features, noise)


class Critic(nn.Module):
    """Two Q heads on one encoder."""

    def __init__(self, observed: Format, motion_size: int, config: NetworkConfig) -> None:
        super().__init__()
        self.encoder, width = _encoder(observed, config)
        self.heads = nn.ModuleList(Head(width, motion_size, config.hidden, 1) for _ in range(2))

    def forward(self, features: Features, motions: Vectors, heads: int = 2) -> Float[Tensor, "head batch point"]:
        return torch.stack([self.heads[number](features, motions)[..., 0] for number in range(heads)])


class Proposals(NamedTuple):
    """A motion for each candidate point, and the first Q head's score of that very motion."""

    motions: Float[np.ndarray, "batch point motion"]
    values: Float[np.ndarray, "batch point"]


class Agent(nn.Module):
    def __init__(self, algorithm: Algorithm, observed: Format, motion_size: int, config: NetworkConfig) -> None:
        super().__init__()
        self.algorithm, self.observed, self.motion_size, self.config = algorithm, observed, motion_size, config
        self.actor = Actor(algorithm, observed, motion_size, config)
        self.critic = Critic(observed, motion_size, config)

    def prepare(self, fields: Mapping[str, Tensor], slots: tuple[int, int] | None = None) -> Inputs:
        return Geometry.of(fields, self.config.encoder, slots) if self.algorithm.hybrid else fields["state"]

    def noise(self, random: np.random.Generator, *, explore: bool) -> Float[np.ndarray, "draw point motion"]:
        """For one observation. Without `explore` the final draw is its mean; a chain's inner noise remains."""
        noise = random.standard_normal((self.actor.head.draws, self.observed.candidates, self.motion_size), np.float32)
        if self.algorithm.soft and not explore:
            noise[-1] = 0
        return noise

    @torch.no_grad()
    def propose(self, observations: Records, noise: Float[np.ndarray, "batch draw point motion"]) -> Proposals:
        device = next(self.parameters()).device
        inputs = self.prepare({name: field.to(device) for name, field in as_tensors(observations).items()})
        motions = self.actor(inputs, torch.from_numpy(noise).to(device).transpose(0, 1)).motion
        values = self.critic(self.critic.encoder(inputs), motions, heads=1)[0]
        return Proposals(motions.cpu().numpy(), values.cpu().numpy())


def as_tensors(records: Records) -> dict[str, Tensor]:
    return {name: torch.from_numpy(records[name].copy()) for name in records.dtype.names or ()}
