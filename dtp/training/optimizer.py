"""AdamW with the paper's parameter groups, and a learning rate that is a function of the step alone."""

import math
from dataclasses import dataclass

import torch

from datamodules.errors import InputError, require_positive
from dtp.model import Network


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    lr: float = 1e-4
    backbone_scale: float = 0.1
    """The learning rate of a pretrained vision encoder, relative to the rest."""
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.05
    """For matrices. Biases, norms and scales have none."""
    warmup_steps: int = 0
    decay_steps: int | None = None
    """The step at which a cosine decay ends. Null keeps the rate constant."""
    final_scale: float = 0.01
    """The share of the rate that is left after the decay."""

    def __post_init__(self) -> None:
        require_positive(self, "lr")
        if min(self.backbone_scale, self.weight_decay, self.warmup_steps, self.final_scale) < 0:
            raise InputError("backbone_scale, weight_decay, warmup_steps and final_scale cannot be negative.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise InputError(f"betas must be in [0, 1), got {self.betas}.")
        if self.decay_steps is not None and self.decay_steps <= self.warmup_steps:
            raise InputError(
                f"decay_steps ({self.decay_steps}) must be above warmup_steps ({self.warmup_steps}). "
                "Lower --model.optimizer.warmup_steps too, or add --config constant-rate."
            )

    def rate(self, step: int) -> float:
        """For the update that follows `step` finished ones."""
        if step < self.warmup_steps:
            return self.lr * (step + 1) / self.warmup_steps
        if self.decay_steps is None:
            return self.lr
        done = min(1, (step - self.warmup_steps) / (self.decay_steps - self.warmup_steps))
        return self.lr * (self.final_scale + (1 - self.final_scale) * (1 + math.cos(math.pi * done)) / 2)

    def build(self, network: Network, *, fused: bool = True) -> torch.optim.AdamW:
        backbones = tuple(f"{name}." for name, encoder in network.encoders().items() if encoder.is_backbone)
        groups: dict[tuple[bool, bool], list[torch.nn.Parameter]] = {}
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                groups.setdefault((name.startswith(backbones), parameter.ndim > 1), []).append(parameter)
        described = [{"params": members, "backbone": key[0], "matrices": key[1]} for key, members in groups.items()]
        optimizer = torch.optim.AdamW(described, fused=fused or None)
        self.prepare_step(optimizer, 0)
        return optimizer

    def prepare_step(self, optimizer: torch.optim.Optimizer, step: int) -> None:
        """Sets every setting, so that a run branched from a checkpoint follows its own config, not the checkpoint's."""
        for group in optimizer.param_groups:
            group["lr"] = self.rate(step) * (self.backbone_scale if group["backbone"] else 1)
            group["weight_decay"] = self.weight_decay if group["matrices"] else 0.0
            group["betas"] = tuple(self.betas)
