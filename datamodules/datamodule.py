"""The LightningDataModule: which clips each process gets, for training and for validation."""

import os
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import numpy as np
from pytorch_lightning import LightningDataModule

from datamodules.clips import ClipLoader, ClipSource
from datamodules.errors import InputError, require_at_least, require_positive, unknown
from datamodules.executor import available_cores
from datamodules.loading import Batches, BatchLoader
from datamodules.mixture import Mixture, open_mixture
from datamodules.normalise import Embodiment, read_published_statistics
from datamodules.order import Clip, DatasetOrder, MixtureOrder, mix
from datamodules.window import Window

ENDLESS = 2**53


class ShardDataModule(LightningDataModule):
    """Batches of windows from one shard folder, or from a mixture of them.

    Args:
        root: A shard folder or a folder of them, on disk or in object storage.
        mixture: Each dataset's probability among the windows, in any unit. By default, in proportion to its size.
        datasets: The datasets of the mixture to use, if not all of them.
        window: What the policy sees and predicts.
        batch_size: Windows in one optimiser step, over all devices and accumulated batches.
        device_batch_size: The most windows that a device takes at once. Gradients accumulate as far as that needs.
        clip_windows: Consecutive windows that are read together and share their frames: faster, and less varied.
        clip_actions: Whether normalised actions are limited to [-1, 1].
        statistics: A JSON file of action statistics in OpenVLA's layout, to use instead of the shards' own.
        max_instruction_bytes: Leaves out the steps whose instruction is longer than this.
        validation_windows: The most windows of each dataset that validation scores.
        validation_split: The episodes that validation draws from.
        workers: Loader processes for each device. By default, the spare cores, up to 8.
        decode_on_gpu: Whether a GPU, if there is one, decodes the JPEGs.
        seed: Decides the order of the windows.
    """

    def __init__(
        self,
        root: str,
        mixture: dict[str, float] | None = None,
        datasets: list[str] | None = None,
        window: Window = Window(),
        batch_size: int = 256,
        device_batch_size: int = 256,
        clip_windows: int = 1,
        clip_actions: bool = True,
        statistics: str | None = None,
        max_instruction_bytes: int | None = None,
        validation_windows: int = 256,
        validation_split: Literal["held_out", "training"] = "held_out",
        workers: int | None = None,
        decode_on_gpu: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.root, self.weights, self.only, self.window, self.seed = root, mixture, datasets, window, seed
        self.batch_size, self.device_batch_size, self.clip_windows = batch_size, device_batch_size, clip_windows
        self.clip_actions, self.statistics, self.max_instruction_bytes = clip_actions, statistics, max_instruction_bytes
        self.validation_windows, self.validation_split = validation_windows, validation_split
        self.workers, self.decode_on_gpu = workers, decode_on_gpu
        require_positive(self, "batch_size", "device_batch_size", "clip_windows", "validation_windows")
        require_at_least(0, workers=workers)
        for name, size in [("batch_size", batch_size), ("device_batch_size", device_batch_size)]:
            if size % clip_windows:
                raise InputError(f"data.{name} ({size}) must be a multiple of data.clip_windows ({clip_windows}).")

    @cached_property
    def mixture(self) -> Mixture:
        mixture = open_mixture(self.root, self.weights, self.only)
        widths = {name: len(shards.conventions.action.names) for name, shards in mixture.datasets.items()}
        if len(set(widths.values())) > 1:
            raise InputError(f"The datasets of a mixture must have actions of one size, got {widths}.")
        return mixture

    @cached_property
    def embodiments(self) -> dict[str, Embodiment]:
        """Each dataset's conventions, and the statistics that it is normalised with."""
        embodiments = {name: shards.contents.embodiment for name, shards in self.mixture.datasets.items()}
        if self.statistics is not None:
            published = read_published_statistics(self.statistics)
            for name, embodiment in embodiments.items():
                if name not in published:
                    raise unknown(f"dataset in {self.statistics}:", name, published)
                if len(published[name].q01) != len(embodiment.conventions.action.names):
                    raise InputError(f"The statistics of {name} in {self.statistics} are for actions of another size.")
                conventions = embodiment.conventions.model_copy(update={"action_limits": None})
                changes = {"action_statistics": published[name], "conventions": conventions}
                embodiments[name] = embodiment.model_copy(update=changes)
        return embodiments

    @cached_property
    def sources(self) -> list[ClipSource]:
        datasets = self.mixture.datasets
        sources = {
            name: ClipSource(shards, self.embodiments[name], self.window, clip_actions=self.clip_actions)
            for name, shards in datasets.items()
        }
        for wanted in self.window.inputs:
            lacking = [name for name, source in sources.items() if wanted not in source.window.inputs]
            if len(lacking) == len(sources):
                offered = sorted({camera for shards in datasets.values() for camera in shards.conventions.cameras})
                raise InputError(
                    f"The policy reads {wanted}, but {', '.join(lacking)} has no {wanted} (the cameras are: "
                    f"{', '.join(offered)}). Change --data.window, or make the shards again with it"
                    f"{', by --depth' if wanted.startswith('depth') else ''}."
                )
        return list(sources.values())

    def identity(self) -> dict[str, object]:
        """What decides the batches, apart from the window and the statistics, which the policy carries."""
        return {
            "shards": {name: shards.fingerprint for name, shards in self.mixture.datasets.items()},
            "mixture": {name: round(share, 12) for name, share in self.mixture.probabilities.items()},
            "batch_size": self.batch_size,
            "clip_windows": self.clip_windows,
            "clip_actions": self.clip_actions,
            "max_instruction_bytes": self.max_instruction_bytes,
            "seed": self.seed,
        }

    def instructions_longer_than(self, size: int) -> Iterator[tuple[str, str]]:
        """The instructions in use of more than `size` bytes, each with its dataset's name."""
        for name, shards in self.mixture.datasets.items():
            sizes = shards.catalogue.instruction_bytes
            for number in np.flatnonzero((sizes > size) & (sizes <= (self.max_instruction_bytes or np.inf))):
                yield name, shards.catalogue.instruction(int(number))

    def accumulation(self, processes: int, at_least: int = 1) -> int:
        """The fewest batches per optimiser step, from `at_least` up, that split it evenly and fit the devices."""
        clips, uneven = divmod(self.batch_size // self.clip_windows, processes * at_least)
        if uneven:
            raise InputError(
                f"data.batch_size ({self.batch_size}) counts all devices, and must be a multiple of {processes} "
                f"processes x {at_least} accumulated batches x {self.clip_windows} windows in a clip."
            )
        largest = self.device_batch_size // self.clip_windows
        return at_least * next(n for n in range(1, clips + 1) if clips % n == 0 and clips // n <= largest)

    @cached_property
    def training_order(self) -> MixtureOrder:
        orders = self._orders(held_out=False)
        for name, order in zip(self.mixture.datasets, orders, strict=True):
            if not order.windows:
                raise InputError(f"data.max_instruction_bytes leaves nothing of {name}.")
        return MixtureOrder(orders, list(self.mixture.probabilities.values()))

    @cached_property
    def validation_clips(self) -> list[Clip]:
        limit = -(-self.validation_windows // self.clip_windows)
        orders = self._orders(held_out=self.validation_split == "held_out")
        return [order.clip(dataset, n) for dataset, order in enumerate(orders) for n in range(min(limit, order.clips))]

    def train_dataloader(self) -> BatchLoader:
        rank, processes = self._place()
        parts = processes * (self.trainer.accumulate_grad_batches if self.trainer else 1)
        done = self.trainer.global_step * parts if self.trainer else 0
        group = self.batch_size // self.clip_windows
        batches = Batches(loader=self._loader(), clip=self.training_order.clip, clips=group // parts, group=group)
        return self._serve(batches, range(done + rank, ENDLESS, processes))

    def val_dataloader(self) -> BatchLoader | list[BatchLoader]:
        if not self.validation_clips:
            return []
        rank, processes = self._place()
        clips, accumulated = self.validation_clips, self.trainer.accumulate_grad_batches if self.trainer else 1
        size = max(1, min(self.batch_size // processes // accumulated, self.device_batch_size) // self.clip_windows)
        count = -(-len(clips) // (size * processes)) * processes
        # Clips without windows fill the last batches, so that every process gets as many.
        padded = clips + [clips[0]._replace(windows=0)] * (count * size - len(clips))
        batches = Batches(loader=self._loader(), clip=padded.__getitem__, clips=size, group=len(clips))
        return self._serve(batches, range(rank, count, processes))

    def _orders(self, *, held_out: bool) -> list[DatasetOrder]:
        orders = []
        for name, shards in self.mixture.datasets.items():
            segments = shards.catalogue.segments
            chosen = segments["held_out"] == held_out
            if self.max_instruction_bytes is not None:
                chosen &= shards.catalogue.instruction_bytes[segments["instruction"]] <= self.max_instruction_bytes
            orders.append(DatasetOrder(segments, chosen, self.clip_windows, mix(self.seed, zlib.crc32(name.encode()))))
        return orders

    def _place(self) -> tuple[int, int]:
        return (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)

    def _on_gpu(self) -> bool:
        return self.trainer is not None and self.trainer.strategy.root_device.type == "cuda"

    def _loader(self) -> ClipLoader:
        return ClipLoader(self.sources, self.window, self.clip_windows, not (self._on_gpu() and self.decode_on_gpu))

    def _serve(self, batches: Batches, numbers: range) -> BatchLoader:
        workers = self.workers
        if workers is None:
            # SLURM gives each process cores of its own; otherwise the processes of a node share them.
            sharing = self.trainer.num_devices if self.trainer and "SLURM_CPUS_PER_TASK" not in os.environ else 1
            workers = min(8, max(0, available_cores() // sharing - 1)) if self._on_gpu() else 0
        return BatchLoader(batches, numbers, workers=min(workers, len(numbers)), pin_memory=self._on_gpu())
