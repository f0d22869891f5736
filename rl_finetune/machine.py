"""Shares the machine between the environments and the networks."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import torch

from datamodules.errors import InputError, require_at_least
from datamodules.executor import available_cores


def choose_device(accelerator: str) -> torch.device:
    if accelerator in ("gpu", "cuda") and not torch.cuda.is_available():
        raise InputError("A GPU was asked for, and PyTorch finds none.")
    return torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")


@contextmanager
def share_cores(device: torch.device, workers: int | None, threads: int | None = None) -> Iterator[Executor]:
    """Yields the environments' threads. By default they get half of the cores, or beside a GPU all but one."""
    require_at_least(1, workers=workers)
    cores, before = available_cores(), torch.get_num_threads()
    workers = workers or max(1, cores - 1 if device.type == "cuda" else cores // 2)
    torch.set_num_threads(threads or max(1, min(before, cores - workers)))
    pool = ThreadPoolExecutor(workers, "environment")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(before)
