"""The packages of the `rl` extra."""

import importlib.util

from datamodules.errors import import_extra


def require_extra() -> None:
    """robosuite is left to the bin, which alone needs it."""
    for module in ("gymnasium", "h5py", "trimesh", "matplotlib", "torch_geometric"):
        if importlib.util.find_spec(module) is None:
            import_extra(module, "rl")
