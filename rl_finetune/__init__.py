"""Hybrid actor-critic reinforcement learning: a robot pokes an object to a goal, choosing a contact and a motion."""

import importlib.util
from typing import TYPE_CHECKING

from datamodules.errors import import_extra

if TYPE_CHECKING:
    from rl_finetune.curves import plot
    from rl_finetune.demonstrations import collect
    from rl_finetune.evaluation import evaluate
    from rl_finetune.real.perception import Bin, DepthImage
    from rl_finetune.real.policy import PokingPolicy, export
    from rl_finetune.real.registration import estimate_goal_flow
    from rl_finetune.runs import load_run
    from rl_finetune.training import fit, pretrain
    from rl_finetune.viewer import view_episode

__all__ = [
    "Bin",
    "DepthImage",
    "PokingPolicy",
    "collect",
    "estimate_goal_flow",
    "evaluate",
    "export",
    "fit",
    "load_run",
    "plot",
    "pretrain",
    "view_episode",
]

_HOMES = {
    "evaluate": "evaluation",
    "fit": "training",
    "load_run": "runs",
    "Bin": "real.perception",
    "DepthImage": "real.perception",
    "PokingPolicy": "real.policy",
    "collect": "demonstrations",
    "estimate_goal_flow": "real.registration",
    "export": "real.policy",
    "plot": "curves",
    "pretrain": "training",
    "view_episode": "viewer",
}


def require_extra() -> None:
    """robosuite is left to the bin, which alone needs it."""
    for module in ("gymnasium", "h5py", "trimesh", "matplotlib", "torch_geometric"):
        if importlib.util.find_spec(module) is None:
            import_extra(module, "rl")


def __getattr__(name: str) -> object:
    """Imports on first use, so that `dtp-rl --help` does not pay for torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "export" or not _HOMES[name].startswith("real."):  # A robot's computer needs no simulator.
        require_extra()
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
