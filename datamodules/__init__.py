"""Robot demonstrations, from other people's formats to shards to training batches."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from datamodules.conversion import convert
    from datamodules.datamodule import ShardDataModule
    from datamodules.episode import Episode
    from datamodules.errors import InputError
    from datamodules.recipes.table import load_recipe
    from datamodules.shards.reader import read_episodes
    from datamodules.sources.arrays import write_episodes

__all__ = ["Episode", "InputError", "ShardDataModule", "convert", "load_recipe", "read_episodes", "write_episodes"]

# Imported on first use, so that a worker or a policy does not pay for Lightning or TFDS.
_HOMES = {
    "Episode": "episode",
    "InputError": "errors",
    "ShardDataModule": "datamodule",
    "convert": "conversion",
    "load_recipe": "recipes.table",
    "read_episodes": "shards.reader",
    "write_episodes": "sources.arrays",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
