"""The LightningModule: a thin shell around the network."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.plugins import Precision
from pytorch_lightning.utilities import GradClipAlgorithmType
from torch import Tensor

from datamodules.batch import Batch
from datamodules.datamodule import ShardDataModule
from datamodules.errors import InputError
from datamodules.order import mix
from dtp.model import Network, NetworkConfig, Prefix, Randomness
from dtp.model.blocks import tune_blocks
from dtp.model.trial import try_parts
from dtp.policy.ensembling import check_ensemble
from dtp.policy.saved import PolicySpec, checkpoint_header
from dtp.training.augmentation import DRAWS, Augmentation
from dtp.training.averaging import Average
from dtp.training.lora import LoraConfig, merged_weights
from dtp.training.optimizer import OptimizerConfig

_VALIDATION = -1
"""In place of a step: validation draws the same noise every time."""


class PolicyModule(LightningModule):
    """Trains a policy by imitation.

    Args:
        network: The parts and their sizes.
        optimizer: AdamW and its schedule.
        augmentation: Crops and colour changes.
        ema: The decay of a moving average of the weights, which validation and the policy then use. Null keeps none.
        lora: Trains low-rank adapters instead of the encoders, the Q-Former and the trunk.
        execute: Actions of each chunk that the exported policy executes before it predicts again.
        ensemble: The exported policy averages overlapping chunks, each weighing this much of the next newer one.
        compile: Whether to compile the blocks. By default, only on a GPU.
        recompute: Whether to recompute each block in the backward pass, which saves most of the memory.
    """

    network: Network
    spec: PolicySpec

    def __init__(
        self,
        network: NetworkConfig = NetworkConfig(),
        optimizer: OptimizerConfig = OptimizerConfig(),
        augmentation: Augmentation = Augmentation(),
        execute: int = 1,
        compile: bool | None = None,
        recompute: bool = False,
        ema: float | None = None,
        lora: LoraConfig = LoraConfig(),
        ensemble: float | None = None,
    ) -> None:
        super().__init__()
        if ema is not None and not 0 < ema < 1:
            raise InputError(f"model.ema must be between 0 and 1, such as 0.999, got {ema}.")
        self.ema, self.lora, self.ensemble = ema, lora, ensemble
        self._average: Average | None = None
        self._saved_average: Mapping[str, Tensor] = {}
        self._validating = ExitStack()
        self.network_config, self.optimizer_config, self.augmentation = network, optimizer, augmentation
        self.execute, self.compiled, self.recompute = execute, compile, recompute
        self._augment = augmentation.apply

    def build(self, data: ShardDataModule) -> None:
        """Makes the network, whose sizes of action and state come from the data. Loads no weights."""
        if not 1 <= self.execute <= data.window.horizon:
            raise InputError(
                f"model.execute must be from 1 to the horizon ({data.window.horizon}), got {self.execute}."
            )
        plain = {"window": data.window, "network": self.network_config.plain(), "execute": self.execute}
        plain["ensemble"] = check_ensemble(self.ensemble, self.execute, data.window.horizon)
        self.spec = PolicySpec.parse(plain | {"embodiments": data.embodiments}, "The config")
        try_parts(self.network_config, data.window, self.spec.action_size)
        self.network = self.spec.build(self.network_config)
        self._seed = data.seed
        means = [
            source.actions.normalise(torch.tensor(embodiment.action_statistics.mean).numpy())
            for source, embodiment in zip(data.sources, data.embodiments.values(), strict=True)
        ]
        self._mean_actions = torch.stack([torch.from_numpy(mean) for mean in means])

    def follow(self, earlier: PolicySpec) -> None:
        """Readies the network for the weights of `earlier`."""
        self.spec = self.spec.following(earlier)
        self.network.add_cameras(self.spec.added_cameras or ())

    def policy_state(self) -> dict[str, Tensor]:
        """The weights that a policy gets: averaged, and with adapters merged."""
        with self._averaged():
            return {f"network.{name}": tensor for name, tensor in merged_weights(self.network).items()}

    def on_fit_start(self) -> None:
        if self.ema is not None:
            self._average, self._saved_average = Average(self.network, self.ema, self._saved_average), {}
        compiled = self.device.type == "cuda" if self.compiled is None else self.compiled
        tune_blocks(self.network, compiled=compiled, recompute=self.recompute)
        if compiled:
            self._augment = torch.compile(self.augmentation.apply)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # With float16's loss scaling, a fused optimiser unscales the gradients itself, too late for clipping.
        fused = not (self.trainer.gradient_clip_val and self.trainer.precision == "16-mixed")
        return self.optimizer_config.build(self.network, fused=fused)

    def configure_gradient_clipping(
        self, optimizer: torch.optim.Optimizer, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning's mixed precision refuses to clip for a fused optimiser even in bfloat16, which scales nothing.
        algorithm = GradClipAlgorithmType(gradient_clip_algorithm or "norm")
        Precision.clip_gradients(self.trainer.precision_plugin, optimizer, gradient_clip_val or 0, algorithm)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer_config.prepare_step(optimizer, self.global_step)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step
        super().optimizer_step(*args, **kwargs)
        if self._average is not None:
            self._average.update(step)

    def on_validation_start(self) -> None:
        self._validating.enter_context(self._averaged())

    def on_validation_end(self) -> None:
        self._validating.close()

    def training_step(self, batch: Batch, batch_idx: int) -> Mapping[str, Any]:
        # Nothing random carries over between steps, so a resumed run needs no generator state.
        torch.manual_seed(mix(self._seed, self.global_step, batch.first))
        randomness = self._randomness(batch, self.global_step)
        prefix = self._prefix(batch, randomness if self.augmentation.enabled else None)
        losses = self.network.head.loss(self.network.trunk, prefix, batch.actions.flatten(0, 1), randomness)
        losses = losses.view(batch.valid.shape) * batch.valid
        counts = [losses.detach().sum((1, 2)), batch.valid.sum((1, 2)), batch.valid[..., 0].sum(1)]
        # The mean is over all slots, masked or not: a fixed divisor makes any split of the batch add up to the same.
        return {"loss": losses.mean(), "totals": self._by_dataset(batch, counts)}

    def validation_step(self, batch: Batch, batch_idx: int) -> Mapping[str, Any]:
        network, horizon = self.network, self.spec.window.horizon
        randomness, actions = self._randomness(batch, _VALIDATION), batch.actions.flatten(0, 1)
        with torch.compiler.set_stance("force_eager"):
            prefix = self._prefix(batch, None)
            losses = network.head.loss(network.trunk, prefix, actions, randomness).view(batch.valid.shape)
            sampled = network.sample_after(prefix, randomness.normal(*actions.shape))
        target, valid = batch.actions[:, :, -horizon:], batch.valid[:, :, -horizon:]
        mean = self._mean_actions.to(self.device)[batch.origin[:, 0], None, None]
        errors = [((guess - target).abs().mean(-1) * valid).sum((1, 2)) for guess in (sampled.view(target.shape), mean)]
        counts = [(losses * batch.valid).sum((1, 2)), batch.valid.sum((1, 2)), *errors, valid.sum((1, 2))]
        return {"totals": self._by_dataset(batch, counts)}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["dtp"] = checkpoint_header(self.spec)
        # The step is the whole position. Lightning's count of batches would be wrong on another number of devices.
        del checkpoint["loops"]
        if self._average is not None or self.lora.rank:
            if "optimizer_states" in checkpoint:
                checkpoint["training_state"] = checkpoint["state_dict"]
                checkpoint["average"] = self._average.weights if self._average else {}
            checkpoint["state_dict"] = self.policy_state()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["state_dict"] = checkpoint.get("training_state", checkpoint["state_dict"])
        self._saved_average = checkpoint.get("average", {})
        saved, own = (
            {name: each.shape for name, each in state.items()}
            for state in (checkpoint["state_dict"], self.state_dict())
        )
        if saved != own:
            raise InputError("The checkpoint was trained with another model.lora.rank. Start from it with --init_from.")
        loop, step = self.trainer.fit_loop.epoch_loop, checkpoint["global_step"]
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = loop._batches_that_stepped = step
        loop.batch_progress.total.ready = step * self.trainer.accumulate_grad_batches

    def _averaged(self) -> AbstractContextManager[None]:
        return self._average.in_use() if self._average else nullcontext()

    def _randomness(self, batch: Batch, step: int) -> Randomness:
        return Randomness(
            mix(self._seed, step), self.device, first=batch.first, count=len(batch.valid), total=batch.total
        )

    def _prefix(self, batch: Batch, augment_with: Randomness | None) -> Prefix:
        images, depths = {}, dict(batch.depths)
        for camera in self.spec.window.cameras:
            frames = batch.images[camera].permute(0, 1, 4, 2, 3) / 255
            if augment_with is not None:
                draws = augment_with.uniform(len(frames), DRAWS)
                frames = self._augment(frames, draws)
                if camera in depths:
                    depths[camera] = self.augmentation.apply_to_depth(depths[camera], draws)
            images[camera] = self.network.normalise_images(frames)
        text = self.network.read_text(batch.instructions, self.device)
        return self.network.prefix(images, text, batch.state, depths, batch.present)

    def _by_dataset(self, batch: Batch, per_clip: list[Tensor]) -> Tensor:
        totals = torch.zeros(len(self.spec.embodiments), len(per_clip), device=self.device)
        return totals.index_add_(0, batch.origin[:, 0], torch.stack([column.float() for column in per_clip], 1))
