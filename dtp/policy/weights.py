"""The weights file of an exported folder."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from datamodules.errors import InputError
from datamodules.folder import MANIFEST
from datamodules.storage import TEMPORARY_SUFFIX, atomic_path
from dtp.policy.folders import WEIGHTS


def digest_of(weights: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_weights(folder: Path, digest: str | None) -> dict[str, Tensor]:
    try:
        weights = load_file(folder / WEIGHTS)
    except (SafetensorError, FileNotFoundError) as error:
        raise InputError(f"{folder / WEIGHTS} is missing or damaged: {error}") from None
    if digest_of(weights) != digest:
        raise InputError(f"{folder / WEIGHTS} is damaged, or is not the file that was exported. Export it again.")
    return weights


def write_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    # safetensors writes through a temporary file of its own, which in `scratch` is found again after a kill.
    with (
        atomic_path(folder / WEIGHTS) as temporary,
        tempfile.TemporaryDirectory(TEMPORARY_SUFFIX, ".", folder) as scratch,
    ):
        try:
            save_file({name: tensor.contiguous() for name, tensor in weights.items()}, Path(scratch, WEIGHTS))
        except SafetensorError as error:
            if found := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
            raise
        Path(scratch, WEIGHTS).replace(temporary)
        temporary.chmod((folder / MANIFEST).stat().st_mode)  # safetensors makes the file private.
