"""Low-rank adaptation (Hu et al., 2022) through `peft`, and the plain weights that it amounts to."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from datamodules.errors import import_extra, require_positive
from dtp.model import Network

_ADAPTER = "default"


def is_adapted(name: str) -> bool:
    """Whether this module or weight is frozen behind adapters. The layers that a new robot needs are trained whole."""
    return name.startswith(("vision.", "qformer.", "trunk.")) and not re.search(r"\.(added|depth)(\.|$)", name)


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int | None = None
    """Null trains all the weights."""
    alpha: float = 32.0
    """An adapter's product is scaled by alpha / rank."""

    def __post_init__(self) -> None:
        require_positive(self, "rank", "alpha")

    def adapt(self, network: Network) -> None:
        peft = import_extra("peft", "lora")
        whole = [own for name, own in network.named_parameters() if own.requires_grad and not is_adapted(name)]
        layers = [name for name, module in network.named_modules() if type(module) is nn.Linear and is_adapted(name)]
        # One pattern, because peft would take a list's entries for suffixes.
        config = peft.LoraConfig(r=self.rank, lora_alpha=self.alpha, target_modules="|".join(map(re.escape, layers)))
        peft.inject_adapter_in_model(config, network, _ADAPTER)
        for parameter in whole:
            parameter.requires_grad_(True)
        for module in network.modules():
            if hasattr(module, "cast_input_dtype_enabled"):
                # Under autocast, peft's float32 copy of each input would only be cast back.
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]


@torch.no_grad()
def merged_weights(network: Network) -> dict[str, Tensor]:
    """The state of a network without adapters that computes the same."""
    weights = {
        name.replace(".base_layer.", "."): own for name, own in network.state_dict().items() if ".lora_" not in name
    }
    for name, module in network.named_modules():
        if hasattr(module, "base_layer"):
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + module.get_delta_weight(_ADAPTER)
    return weights
