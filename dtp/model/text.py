"""From instructions to text states, with a bounded cache for a frozen encoder."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from dtp.model.interfaces import TextEncoder
from dtp.model.tokens import MAX_TOKENS, token_ids, tokenize

CACHE_BYTES = 2**30


class Text(NamedTuple):
    states: Float[Tensor, "batch token width"]
    valid: Bool[Tensor, "batch token"]

    def summary(self) -> Float[Tensor, "batch width"]:
        return torch.where(self.valid[..., None], self.states, 0).sum(1) / self.valid.sum(1, keepdim=True)


class TextReader:
    def __init__(self, encoder: TextEncoder, *, read_padding: bool, cache_bytes: int = CACHE_BYTES) -> None:
        self._encoder, self._read_padding, self._room = encoder, read_padding, cache_bytes
        self._frozen = not any(parameter.requires_grad for parameter in encoder.parameters())
        self._cache: OrderedDict[tuple[str, torch.device], Tensor] = OrderedDict()

    def __call__(self, instructions: Sequence[str], device: torch.device) -> Text:
        lengths = [self._length(instruction) for instruction in instructions]
        # On a GPU, a few standard lengths keep the compiled kernels few.
        length = max(lengths) if device.type == "cpu" else min(MAX_TOKENS, -(-max(lengths) // 8) * 8)
        valid = (torch.arange(length) < torch.tensor(lengths)[:, None]).to(device, non_blocking=True)
        if not self._frozen:
            return Text(self._encoder(*tokenize(instructions, length, device)).float(), valid)
        states = pad_sequence(self._cached(instructions, device), batch_first=True)
        return Text(pad(states, (0, 0, 0, length - states.shape[1])), valid)

    def _length(self, instruction: str) -> int:
        return max(len(token_ids(instruction)), MAX_TOKENS * self._read_padding)

    @torch.no_grad()
    def _cached(self, instructions: Sequence[str], device: torch.device) -> list[Tensor]:
        new = [instruction for instruction in dict.fromkeys(instructions) if (instruction, device) not in self._cache]
        # Rounding depends on the batch. On a CPU each is encoded alone, so that a resumed run, whose cache starts
        # empty, gets the same bits.
        for group in [[one] for one in new] if device.type == "cpu" or not new else [new]:
            states = self._encoder(*tokenize(group, max(map(self._length, group)), device))
            for instruction, own in zip(group, states, strict=True):
                self._cache[instruction, device] = own[: self._length(instruction)].to(torch.float32, copy=True)
                self._room -= self._cache[instruction, device].nbytes
        for instruction in instructions:
            self._cache.move_to_end((instruction, device))
        found = [self._cache[instruction, device] for instruction in instructions]
        while self._room < 0:
            self._room += self._cache.popitem(last=False)[1].nbytes
        return found
