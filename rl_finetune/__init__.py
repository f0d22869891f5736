"""Hybrid actor-critic reinforcement learning: a robot pokes an object to a goal, choosing a contact and a motion."""

import importlib.util
from typing import TYPE_CHECKING

from datamodules.errors import import_extra

if TYPE_CHECKING:
    from rl_finetune.evaluation import evaluate
    from rl_finetune.runs import load_run
    from rl_finetune.training import fit

__all__ = ["evaluate", "fit", "load_run"]

_HOMES = {"evaluate": "evaluation", "fit": "training", "load_run": "runs"}


def require_extra() -> None:
    """robosuite is left to the bin, which alone needs it."""
    for module in ("gymnasium", "h5py", "trimesh", "matplotlib", "torch_geometric"):
        if importlib.util.find_spec(module) is None:
            import_extra(module, "rl")


def __getattr__(name: str) -> object:
    """Imports on first use, so that `dtp-rl --help` does not pay for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
