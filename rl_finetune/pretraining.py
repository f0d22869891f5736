"""Learning from demonstrations alone. It runs through the same loop as RL, with one update for each step."""

import torch
from jaxtyping import Float
from torch import Tensor

from rl_finetune.collection import Collector
from rl_finetune.envs.task import Outcome
from rl_finetune.module import ActorCritic
from rl_finetune.networks.agent import Agent
from rl_finetune.replay import Transitions
from rl_finetune.stepping import Batch

CONSERVATISM = 0.02
"""The weight of the term that ranks the demonstrated point first."""


class Rehearsal(Collector):
    """Steps no environment."""

    def batches(self) -> list[Transitions]:
        assert self.demonstrations is not None
        random = self._sampling()
        return [self.demonstrations.sample(self.config.batch_size, random) for _ in range(self.config.environments)]

    def send(self, agent: Agent, temperature: float) -> None:
        pass

    def receive(self) -> list[Outcome]:
        self.steps += self.config.environments
        return []


class Imitator(ActorCritic):
    """The critics learn as in RL, and the actor by its own imitation loss. The first half of a batch was chosen."""

    def critic_loss(self, batch: Batch, target: Float[Tensor, " batch"]) -> Float[Tensor, ""]:
        """Nothing in the data corrects a high value at a point that was never poked, so those are pushed down."""
        critic, half = self.agent.critic, len(target) // 2
        features = critic.encoder(batch.inputs, learning=True)
        poked = critic(features.take_along_dim(batch.points[:, None, None], 1), batch.motions[:, None])[..., 0]
        with torch.no_grad():
            proposed = self.agent.actor(batch.inputs).motion
        excess = self.beta * (critic(features[:half], proposed[:half]) / self.beta).logsumexp(2) - poked[:, :half]
        return self._error(poked, target) + CONSERVATISM * excess.relu().mean(1).sum()

    def actor_step_loss(self, batch: Batch) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        actor, half = self.agent.actor, len(batch.points) // 2
        features = actor.encoder(batch.inputs, learning=True, at=batch.points)[:half]
        loss = actor.head.imitation_loss(features, batch.motions[:half, None])
        return loss, loss.new_full((), self.target_entropy)  # So alpha stays where it starts.
