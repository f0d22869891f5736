"""Imports the checkpoints of the authors' code (RoboDita/Dita).

Those files hold weights alone. The window, the noise schedule and the action's units come from a preset, and the frozen
text tower from its own publisher.
"""

import dataclasses
import re
from collections.abc import Mapping

import torch
from torch import Tensor

from datamodules.conventions import ActionSpace, Conventions
from datamodules.errors import InputError, unknown
from datamodules.normalise import Embodiment, Statistics, read_published_statistics
from datamodules.recipes.table import find_recipe
from datamodules.sources.calvin.actions import UNIT
from datamodules.storage import Location, locate_on_disk
from datamodules.window import Window
from dtp.model import ClipText, Diffusion, NetworkConfig
from dtp.policy.saved import PolicySpec, SavedPolicy, read_torch_file

PRESETS = {
    "dita-calvin": (Window(horizon=10), Diffusion(spacing="leading")),
    "dita-oxe": (Window(horizon=15), Diffusion(spacing="leading", betas="linear", timesteps=1000)),
}

_RENAMES = {
    "image_tokenizer.tokenizer.": (
        "vision.primary.",
        {
            "patch_embed.proj": "embed",
            "pos_embed": "positions",
            "norm1": "attention_norm",
            "attn.qkv": "qkv",
            "attn.proj": "out",
            "ls1.gamma": "attention_scale",
            "norm2": "mlp_norm",
            "mlp.fc1": "up",
            "mlp.fc2": "down",
            "ls2.gamma": "mlp_scale",
            "cls_token": "extra_tokens#0",
            "reg_token": "extra_tokens#1",
        },
    ),
    "image_tokenizer.qformer.": (
        "qformer.",
        {
            "norm1": "self_norm",
            "self_attn.qkv": "qkv",
            "self_attn.proj": "self_out",
            "norm1_1": "cross_norm",
            "cross_attn.q": "query",
            "cross_attn.kv": "key_value",
            "cross_attn.proj": "cross_out",
            "norm2": "mlp_norm",
            "mlp.fc1": "up",
            "mlp.fc2": "down",
            "film_layer._projection_mult": "film#0",
            "film_layer._projection_add": "film#1",
        },
    ),
    "transformer.model.": (
        "trunk.",
        {
            "layers": "blocks",
            "input_layernorm": "attention_norm",
            "self_attn.q_proj": "qkv#0",
            "self_attn.k_proj": "qkv#1",
            "self_attn.v_proj": "qkv#2",
            "self_attn.o_proj": "out",
            "post_attention_layernorm": "mlp_norm",
            "mlp.gate_proj": "gate_up#0",
            "mlp.up_proj": "gate_up#1",
            "mlp.down_proj": "down",
        },
    ),
    "transformer.lm_head.": ("head.output.", {}),
}
"""By prefix: ours, and the parts of names to replace. `name#n` is the n-th piece of a fused tensor."""


def rename_weights(theirs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Names that the published network does not have are kept, so that loading refuses them."""
    pieces: dict[str, dict[str, Tensor]] = {}
    for name, tensor in theirs.items():
        name = name.removeprefix("module.")
        if name.endswith(("qformer.num_iter", "rotary_emb.inv_freq")):
            continue
        for old_prefix, (prefix, parts) in _RENAMES.items():
            if name.startswith(old_prefix):
                dotted = f".{name.removeprefix(old_prefix)}."
                for old, new in parts.items():
                    dotted = dotted.replace(f".{old}.", f".{new}.")
                name = prefix + dotted.strip(".")
        # They keep a batch axis on learned tokens, and embed patches by a convolution.
        tensor = tensor[0] if tensor.ndim == 3 else tensor.flatten(1) if tensor.ndim == 4 else tensor
        pieces.setdefault(re.sub(r"#\d", "", name), {})[name] = tensor.float()
    return {name: torch.cat([parts[key] for key in sorted(parts)]) for name, parts in pieces.items()}


def import_dita(
    file: Location, preset: str, *, statistics: Location | None = None, text: ClipText | None = None
) -> SavedPolicy:
    """`text` says where CLIP's weights are, if not in their usual place."""
    if preset not in PRESETS:
        raise unknown("preset", preset, PRESETS)
    embodiments = _calvin(statistics) if preset == "dita-calvin" else _open_x(statistics)
    path = locate_on_disk(file, "A checkpoint")
    if not path.is_file():
        raise InputError(f"{path} is not a file. --preset is for the authors' .pth checkpoints.")
    theirs = read_torch_file(path).get("parameter")
    if not isinstance(theirs, dict):
        raise InputError(f"{path} is not one of the authors' checkpoints: it has no 'parameter' entry.")

    window, head = PRESETS[preset]
    config = NetworkConfig(text=text or ClipText(), head=head, read_text_padding=True)
    tower = config.text.build()
    spec = PolicySpec(window=window, network=config.plain(), embodiments=embodiments)
    saved = SavedPolicy(spec, rename_weights(theirs) | tower.state_dict(prefix="text."), str(path))
    saved.network(config)  # Refuses another architecture before anything is downloaded.
    tower.load_pretrained()
    return dataclasses.replace(saved, weights={**saved.weights, **tower.state_dict(prefix="text.")})


def _calvin(statistics: Location | None) -> dict[str, Embodiment]:
    if statistics is not None:
        raise InputError("dita-calvin scales actions by constants, and takes no --statistics.")
    # The authors multiply metres by 50 and radians by 20.
    high = (*UNIT, 1.0)
    low = (*(-limit for limit in high[:6]), 0.0)
    scale = Statistics(mean=(0.0,) * 7, std=high, min=low, max=high, q01=low, q99=high)
    conventions = Conventions(name="calvin", robot="Franka in CALVIN", control_hz=30, action=ActionSpace(frame="tool"))
    return {"calvin": Embodiment(conventions=conventions, action_statistics=scale)}


def _open_x(statistics: Location | None) -> dict[str, Embodiment]:
    if statistics is None:
        raise InputError(
            "The authors' checkpoints do not hold their action statistics. Pass --statistics FILE, a JSON file in "
            'OpenVLA\'s layout: {"bridge_orig": {"action": {"q01": [...], "q99": [...], ...}}, ...}.'
        )
    embodiments = {}
    for name, published in read_published_statistics(statistics).items():
        if len(published.q01) != 7:
            raise InputError(f"The statistics of {name} are for {len(published.q01)} numbers, and the network has 7.")
        known = recipe.model_dump(include={"robot", "control_hz", "resize"}) if (recipe := find_recipe(name)) else {}
        action = ActionSpace(units="as in the authors' loader", frame="as in the authors' loader")
        conventions = Conventions.parse(
            {"name": name, "robot": "unknown", "control_hz": None, "action": action} | known, name
        )
        # The authors do not fall back to the extremes where the percentiles coincide, so neither may their weights.
        scale = published.model_copy(update={"min": published.q01, "max": published.q99})
        embodiments[name] = Embodiment(conventions=conventions, action_statistics=scale)
    return embodiments
