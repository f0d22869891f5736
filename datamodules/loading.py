"""Batches by number, made in worker processes."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from datamodules.batch import Batch
from datamodules.clips import ClipLoader
from datamodules.errors import InputError
from datamodules.order import Clip

PREEMPTION_SIGNALS = {signal.SIGTERM, signal.SIGUSR1}


@dataclass(frozen=True, kw_only=True)
class Batches(Dataset[Batch | InputError]):
    """Batch n holds clips n * `clips` onwards. Every `group` clips are one optimiser step, or the validation set."""

    loader: ClipLoader
    clip: Callable[[int], Clip]
    clips: int
    group: int

    def __getitem__(self, number: int) -> Batch | InputError:
        start = number * self.clips
        try:
            return self.loader.load([self.clip(start + n) for n in range(self.clips)], start % self.group, self.group)
        except InputError as error:
            return error  # Raised in a worker, it would reach the user wrapped in a traceback.


class BatchLoader(DataLoader[Batch | InputError]):
    def __init__(self, batches: Batches, numbers: Sequence[int], *, workers: int, pin_memory: bool) -> None:
        super().__init__(
            batches,
            batch_size=None,
            sampler=numbers,
            collate_fn=_unchanged,
            num_workers=workers,
            pin_memory=pin_memory,
            worker_init_fn=_outlive_preemption,
        )

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        for batch in super().__iter__():
            if isinstance(batch, InputError):
                raise batch
            yield batch


def _unchanged(batch: Any) -> Any:
    return batch


def _outlive_preemption(_worker: int) -> None:
    """SLURM and Ctrl-C signal every process, and a worker that died would take the run down before it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)

    def obey_only_the_parent() -> None:
        while signal.sigwaitinfo(PREEMPTION_SIGNALS).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=obey_only_the_parent, daemon=True).start()
