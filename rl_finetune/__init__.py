"""Hybrid actor-critic reinforcement learning: a robot pokes an object to a goal, choosing a contact and a motion."""

import lazy_loader

from rl_finetune.extra import require_extra

# The names in `__init__.pyi` are imported on first use, so that `dtp-rl --help` does not pay for torch.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_FOR_THE_ROBOT = ("Bin", "DepthImage", "PokingPolicy", "estimate_goal_flow")
"""A robot's computer needs no simulator."""


def __getattr__(name: str) -> object:
    if name in __all__ and name not in _FOR_THE_ROBOT:
        require_extra()
    return _load(name)
