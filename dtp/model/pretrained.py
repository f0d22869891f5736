"""Finds pretrained weights, and fills a module with them."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from datamodules.errors import InputError


def fetch(source: str, *files: str) -> Path:
    """The folder that holds `files`: `source` itself, or the cached copy of that Hugging Face repository.

    The cache comes first, so a machine that has the files never touches the network.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    folder = Path(source).expanduser()
    if folder.is_dir():
        if missing := [file for file in files if not (folder / file).is_file()]:
            raise InputError(f"{folder} has no {' and no '.join(missing)}.")
        return folder
    try:
        paths = [try_to_load_from_cache(source, file) for file in files]
        if not all(isinstance(path, str) for path in paths):
            paths = [hf_hub_download(source, file) for file in files]
    except Exception as error:  # The hub's client raises its own kinds and those of its HTTP library.
        raise InputError(
            f"The pretrained weights {source!r} are neither a folder nor cached, and cannot be downloaded "
            f"({str(error).splitlines()[0]}). Run `dtp prepare` with the same config where there is a network."
        ) from None
    return Path(str(paths[0])).parent


def load_exactly(module: nn.Module, weights: Mapping[str, Tensor], source: object) -> None:
    """Refuses weights that do not match the module one for one, naming the first few that differ."""
    own = module.state_dict()
    problems = [f"{name} is missing" for name in own if name not in weights]
    problems += [f"{name} is unexpected" for name in weights if name not in own]
    problems += [
        f"{name} is {list(weights[name].shape)}, not {list(own[name].shape)}"
        for name in own
        if name in weights and weights[name].shape != own[name].shape
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise InputError(f"The weights in {source} do not fit the network: {'; '.join(problems[:3])}{more}.")
    module.load_state_dict(weights)
