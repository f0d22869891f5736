"""Instructions as CLIP's tokens."""

import functools
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from datamodules.errors import InputError

MAX_TOKENS = 77
"""Including the start and end marks."""
VOCABULARY = 49_408
END_OF_TEXT = VOCABULARY - 1
_MAX_CHARACTERS = 10_000


@functools.cache
def _tokenizer() -> Any:
    """Its module is loaded alone, since the package would import timm and the compiler, which takes four seconds."""
    package: Any = importlib.util.find_spec("open_clip")
    spec: Any = importlib.util.spec_from_file_location("clip_tokenizer", Path(package.origin).with_name("tokenizer.py"))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.SimpleTokenizer()


@functools.lru_cache(maxsize=2**16)
def token_ids(instruction: str) -> tuple[int, ...]:
    ids = tuple(_tokenizer().encode(instruction[:_MAX_CHARACTERS], add_special_tokens=True))
    if len(ids) > MAX_TOKENS or len(instruction) > _MAX_CHARACTERS:
        count = len(ids) if len(instruction) <= _MAX_CHARACTERS else "too many"
        raise InputError(f"The instruction {instruction[:50]!r}... has {count} tokens; the limit is {MAX_TOKENS}.")
    return ids


def tokenize(
    instructions: Sequence[str], length: int, device: torch.device
) -> tuple[Int[Tensor, "batch token"], Bool[Tensor, "batch token"]]:
    """Padded to `length` with the end-of-text id, as the authors' tokenizer pads."""
    rows = [token_ids(instruction) for instruction in instructions]
    tokens = torch.tensor([row + (END_OF_TEXT,) * (length - len(row)) for row in rows])
    valid = torch.arange(length) < torch.tensor([[len(row)] for row in rows])
    return tokens.to(device, non_blocking=True), valid.to(device, non_blocking=True)
