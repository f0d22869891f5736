"""CLIP's text tower, frozen."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from safetensors import safe_open
from torch import Tensor, nn

from datamodules.errors import require_positive
from dtp.model.blocks import require_whole_heads
from dtp.model.interfaces import TextConfig, TextEncoder
from dtp.model.pretrained import fetch, load_exactly

WEIGHTS = "open_clip_model.safetensors"


@dataclass(frozen=True, kw_only=True)
class ClipText(TextConfig):
    pretrained: str | None = "timm/vit_large_patch14_clip_224.openai"
    """An open_clip repository on Hugging Face or a folder, of the sizes given here. Null keeps random weights."""
    width: int = 768
    layers: int = 12
    heads: int = 12
    quick_gelu: bool = True
    """True for OpenAI's weights, and false for most others."""

    def __post_init__(self) -> None:
        require_positive(self, "width", "layers", "heads")
        require_whole_heads(self.width, self.heads)

    def build(self) -> TextEncoder:
        return ClipTextEncoder(self)


class ClipTextEncoder(TextEncoder):
    def __init__(self, config: ClipText) -> None:
        from open_clip.transformer import QuickGELU, TextTransformer

        super().__init__()
        self.config, self.width = config, config.width
        activation = QuickGELU if config.quick_gelu else nn.GELU
        self.tower = TextTransformer(
            width=config.width, heads=config.heads, layers=config.layers, act_layer=activation, proj_type="none"
        )
        self.requires_grad_(False)

    def forward(
        self, tokens: Int[Tensor, "batch token"], valid: Bool[Tensor, "batch token"]
    ) -> Float[Tensor, "batch token width"]:
        # The tower's own forward lets padding see earlier padding. In the authors' code it sees only the real tokens,
        # and their policies read the padding's states.
        tower, length = self.tower, tokens.shape[1]
        mask = tower.attn_mask[:length, :length] + torch.where(valid[:, None], 0.0, -torch.inf)
        embedded = tower.token_embedding(tokens) + tower.positional_embedding[:length]
        return tower.ln_final(tower.transformer(embedded, attn_mask=mask.repeat_interleave(self.config.heads, 0)))

    def load_pretrained(self) -> None:
        if self.config.pretrained is None:
            return
        own = {name.partition(".")[0] for name in self.tower.state_dict()}
        with safe_open(fetch(self.config.pretrained, WEIGHTS) / WEIGHTS, "pt") as file:
            names = file.keys()
            weights = {name: file.get_tensor(name) for name in names if name.partition(".")[0] in own}
        load_exactly(self.tower, weights, self.config.pretrained)
