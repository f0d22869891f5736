"""The one update behind all eight algorithms. docs/rl-algorithms.md gives the losses as equations."""

import copy
import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from jaxtyping import Float
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from dtp.model.pretrained import load_exactly
from rl_finetune.networks.actors import Motions
from rl_finetune.networks.agent import Agent, Critic, Inputs
from rl_finetune.replay import Transitions
from rl_finetune.settings import LearningConfig
from rl_finetune.stepping import Batch, EagerSteps, GraphedSteps, Metrics, Steps

FINE_TUNING_WARMUP = 200
"""Updates. A new Adam's first steps are as large as its rate allows, and would undo what was pretrained."""


class ActorCritic(LightningModule):
    """A training step is one round's updates. `value_range` bounds the task's returns, if it has such bounds."""

    lr: Tensor

    def __init__(self, agent: Agent, config: LearningConfig, value_range: tuple[float, float] | None = None) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.agent, self.config, self.soft = agent, config, agent.algorithm.soft
        self.value_range = value_range if config.clamp_targets else None
        self.beta = config.contact_temperature or (0.01 if self.soft else 0.1)
        self.target_entropy = -agent.motion_size if config.target_entropy is None else config.target_entropy
        self.log_alpha = nn.Parameter(torch.tensor(math.log(config.initial_alpha)), requires_grad=self.soft)
        followed = {"critic": agent.critic} if self.soft else {"critic": agent.critic, "actor": agent.actor}
        self.targets = nn.ModuleDict(copy.deepcopy(followed)).requires_grad_(False)
        self.register_buffer("lr", torch.tensor(config.lr), persistent=False)  # A recorded graph would fix a float.
        self.updates = 0
        self.mixed_precision = self.is_fine_tuning = False
        self.steps: Steps = EagerSteps(self.update, agent)

    def compile_losses(self, **options: Any) -> None:
        """Acting stays eager, since its shapes vary."""
        for name in ("target", "critic_loss", "actor_loss"):
            setattr(self, name, torch.compile(getattr(self, name), **options))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        groups = [*self.agent.critic.parameters()], [*self.agent.actor.parameters(), self.log_alpha]
        self._critic_adam, self._actor_adam = (torch.optim.Adam(each, self.lr, fused=True) for each in groups)
        return [self._critic_adam, self._actor_adam]

    def on_train_start(self) -> None:
        for optimizer in (self._critic_adam, self._actor_adam):  # Set here, since a checkpoint brings its own.
            optimizer.param_groups[0].update(lr=self.lr, capturable=self.device.type == "cuda")
        if self.device.type == "cuda":
            self.steps = GraphedSteps(self.update, self.agent, self.device)

    def training_step(self, batches: list[Transitions]) -> dict[str, Metrics]:
        self.lr.fill_(self._rate())
        metrics: Metrics = {}
        for transitions in batches:
            self.updates += 1
            metrics |= self.steps(transitions, self.updates % self.config.actor_every == 0)
        return {"metrics": metrics}

    def start_from(self, weights: Mapping[str, Tensor], source: str) -> None:
        load_exactly(self.agent, weights, source)
        for name, target in self.targets.items():
            target.load_state_dict(self.agent.get_submodule(name).state_dict())

    def _rate(self) -> float:
        done = min(1, self.updates / (self.config.decay_updates or math.inf))
        gentle = self.config.fine_tuning_scale * min(1, (self.updates + 1) / FINE_TUNING_WARMUP)
        return (
            self.config.lr * (gentle if self.is_fine_tuning else 1) * (0.05 + 0.95 * math.cos(done * math.pi / 2) ** 2)
        )

    def update(self, batch: Batch, with_actor: bool) -> Metrics:
        """No shape here depends on the data and nothing waits for the device, so it can be one CUDA graph."""
        with self._precision():
            target = self.target(batch)
            critic_loss = self.critic_loss(batch, target)
        _descend(self._critic_adam, critic_loss)
        metrics = {"critic_loss": critic_loss.detach(), "target": target.mean()}
        if not with_actor:
            return metrics

        with self._precision():
            actor_loss, entropy = self.actor_step_loss(batch)
        metrics["actor_loss"] = actor_loss.detach()
        if self.soft:
            actor_loss = actor_loss + self.log_alpha * (entropy - self.target_entropy)
            metrics |= {"entropy": entropy, "alpha": self.alpha}
        _descend(self._actor_adam, actor_loss)
        self._move_targets()
        return metrics

    @property
    def alpha(self) -> Float[Tensor, ""]:
        return self.log_alpha.detach().exp()

    @torch.no_grad()
    def target(self, batch: Batch) -> Float[Tensor, " batch"]:
        """The reward, plus the next state's value: the mean over its points, weighted by softmax(Q / beta)."""
        critic, after = cast(Critic, self.targets["critic"]), batch.next_inputs
        if self.soft:
            drawn = self.agent.actor(after)
            motions = drawn.motion
        else:
            motions, limit = self.targets["actor"](after).motion, self.config.smoothing_clip
            smoothing = (self.config.smoothing_std * torch.randn_like(motions)).clamp(-limit, limit)
            motions = (motions + smoothing).clamp(-1, 1)
        values = critic(critic.encoder(after), motions).amin(0)
        log_weights = (values / self.beta).log_softmax(1)
        if self.soft:
            values = values + self._entropy_bonus(drawn, log_weights)
            if self.config.centre_entropy:
                reference = self.target_entropy + self.agent.actor.head.highest_inner_entropy
                values = values - self.alpha * reference - self.beta * math.log(values.shape[1])
        target = batch.rewards + self.config.gamma * ~batch.terminated * (log_weights.exp() * values).sum(1)
        return target.clamp(*self.value_range) if self.value_range else target

    def critic_loss(self, batch: Batch, target: Float[Tensor, " batch"]) -> Float[Tensor, ""]:
        """Both heads' squared error, at the point that was poked."""
        critic = self.agent.critic
        values = critic(critic.encoder(batch.inputs, learning=True, at=batch.points), batch.motions[:, None])[..., 0]
        return self._error(values, target)

    def _error(self, values: Float[Tensor, "head batch"], target: Float[Tensor, " batch"]) -> Float[Tensor, ""]:
        errors = (values - target).abs()
        excess = (errors - self.config.huber_error).relu() if self.config.huber_error else 0
        return (errors**2 - excess**2).mean(1).sum()

    def actor_step_loss(self, batch: Batch) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        return self.actor_loss(batch.inputs)

    def actor_loss(self, inputs: Inputs) -> tuple[Float[Tensor, ""], Float[Tensor, ""]]:
        """Minus the state's value, with gradients through the weights too; and the entropy that alpha steers."""
        critic = self.agent.critic
        with torch.no_grad():
            features = critic.encoder(inputs, learning=True)
        drawn = self.agent.actor(inputs, learning=True)
        values = critic(features, drawn.motion, heads=2 if self.soft else 1).amin(0)
        log_weights = (values / self.beta).log_softmax(1)
        if self.soft:
            values = values + self._entropy_bonus(drawn, log_weights)
        weights = log_weights.exp()
        steered = drawn.final_entropy + (drawn.inner_entropy if self.config.tune_on_chain else 0)
        loss = -(weights * values).sum(1).mean()
        if self.config.saturation_penalty:
            loss = loss + self.config.saturation_penalty * (drawn.unbounded.abs() - 1).relu().square().mean()
        return loss, (weights * steered).sum(1).mean().detach()

    def _entropy_bonus(self, drawn: Motions, log_weights: Float[Tensor, "batch point"]) -> Float[Tensor, "batch point"]:
        return self.alpha * (drawn.final_entropy + drawn.inner_entropy) - self.beta * log_weights

    @torch.no_grad()
    def _move_targets(self) -> None:
        """The weights follow slowly. BatchNorm's statistics are copied."""
        for name, target in self.targets.items():
            online = self.agent.get_submodule(name)
            torch._foreach_lerp_([*target.parameters()], [*online.parameters()], self.config.tau)
            if buffers := [*target.buffers()]:
                torch._foreach_copy_(buffers, [*online.buffers()])

    def _precision(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed_precision, cache_enabled=False)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """`steps` does, one update at a time."""
        return batch

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["updates"] = self.updates

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.updates = checkpoint["updates"]


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Only this optimiser's parameters get gradients, so the actor's loss costs none for the critic's."""
    optimizer.zero_grad()
    loss.backward(inputs=[each for each in optimizer.param_groups[0]["params"] if each.requires_grad])
    optimizer.step()
