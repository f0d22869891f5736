"""DINOv2 with registers.

The weights come through `transformers`, and a test holds the outputs to its model. The blocks are written out because
that model has neither fused projections nor the paper's dropout, and renames its parameters between releases.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate

from datamodules.errors import InputError, require_positive
from dtp.model.blocks import Block, attend, cut_into_cells, require_whole_heads, silent_linear, split_heads
from dtp.model.interfaces import VisionConfig, VisionEncoder
from dtp.model.pretrained import fetch, load_exactly


@dataclass(frozen=True, kw_only=True)
class Dinov2(VisionConfig):
    pretrained: str | None = "facebook/dinov2-with-registers-base"
    """A Hugging Face repository or a folder, of the sizes given here. Null starts from random weights."""
    width: int = 768
    layers: int = 12
    heads: int = 12
    patch_size: int = 14
    registers: int = 4
    drop_path: float = 0.1
    """The chance of skipping a branch of the last block. It rises linearly from 0 in the first."""
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "width", "layers", "heads", "patch_size")
        require_whole_heads(self.width, self.heads)

    def build(self, image_size: int, text_width: int) -> VisionEncoder:
        if image_size % self.patch_size:
            raise InputError(f"The image size ({image_size}) must be a multiple of the patch size ({self.patch_size}).")
        return Dinov2Encoder(self, image_size // self.patch_size)


class Dinov2Block(Block):
    def __init__(self, config: Dinov2) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.attention_scale, self.mlp_scale = nn.Parameter(torch.ones(width)), nn.Parameter(torch.ones(width))
        self.dropout = nn.Dropout(config.dropout)

    def compute(self, tokens: Tensor, paths: Float[Tensor, "2 frame 1 1"]) -> Tensor:
        mixed = self.out(attend(*split_heads(self.qkv(self.attention_norm(tokens)), 3, self.heads)))
        tokens = torch.addcmul(tokens, self.dropout(mixed), self.attention_scale * paths[0])
        hidden = self.dropout(gelu(self.up(self.mlp_norm(tokens))))
        return torch.addcmul(tokens, self.dropout(self.down(hidden)), self.mlp_scale * paths[1])


class Dinov2Encoder(VisionEncoder):
    def __init__(self, config: Dinov2, grid: int) -> None:
        super().__init__()
        self.config, self.grid, self.width = config, grid, config.width
        self.is_backbone = config.pretrained is not None
        self.embed = nn.Linear(3 * config.patch_size**2, config.width)
        self.positions = nn.Parameter(0.02 * torch.randn(grid**2, config.width))
        self.extra_tokens = nn.Parameter(0.02 * torch.randn(1 + config.registers, config.width))
        self.blocks = nn.ModuleList(Dinov2Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, eps=1e-6)

    def add_depth(self) -> None:
        self.depth = silent_linear(self.embed.in_features, self.width)

    def forward(
        self,
        images: Float[Tensor, "frame 3 size size"],
        text: Float[Tensor, "frame text_width"],
        depth: Float[Tensor, "frame 3 size size"] | None = None,
    ) -> Float[Tensor, "frame patch width"]:
        patches = self.embed(cut_into_cells(images, self.grid)) + self.positions
        if depth is not None:
            patches = patches + self.depth(cut_into_cells(depth, self.grid))
        tokens = torch.cat([self.extra_tokens.expand(len(images), -1, -1), patches], 1)
        paths = tokens.new_ones(2, len(tokens), 1, 1)
        for layer, block in enumerate(self.blocks):
            # Drawn out here, because a rate that differs by layer would compile each block separately.
            keep = 1 - self.config.drop_path * layer / max(1, len(self.blocks) - 1)
            tokens = block(tokens, torch.bernoulli(paths * keep) / keep if self.training else paths)
        return self.norm(tokens[:, len(self.extra_tokens) :])

    def load_pretrained(self) -> None:
        if self.config.pretrained is None:
            return
        from transformers import Dinov2WithRegistersModel

        folder = fetch(self.config.pretrained, "config.json", "model.safetensors")
        model = Dinov2WithRegistersModel.from_pretrained(folder, local_files_only=True)
        if model.config.num_attention_heads != self.config.heads:
            raise InputError(
                f"{self.config.pretrained} has {model.config.num_attention_heads} heads, not {self.config.heads}."
            )
        embeddings, conv = model.embeddings, model.embeddings.patch_embeddings.projection
        table = embeddings.position_embeddings[0]
        side = round((len(table) - 1) ** 0.5)
        # The position table is for 518 pixels. Resample it once, as transformers would on every call.
        grid = interpolate(table[1:].T.reshape(1, -1, side, side), self.grid, mode="bicubic", antialias=True)
        weights = {
            "embed.weight": conv.weight.flatten(1),
            "embed.bias": conv.bias,
            "positions": grid.flatten(2)[0].T,
            "extra_tokens": torch.cat([embeddings.cls_token[0] + table[0], embeddings.register_tokens[0]]),
            **model.layernorm.state_dict(prefix="norm."),
        }
        for index, layer in enumerate(model.encoder.layer):
            at, attention = f"blocks.{index}.", layer.attention
            for kind in ("weight", "bias"):
                parts = (attention.q_proj, attention.k_proj, attention.v_proj)
                weights[f"{at}qkv.{kind}"] = torch.cat([getattr(part, kind) for part in parts])
            same = {"attention_norm": layer.norm1, "out": attention.o_proj, "mlp_norm": layer.norm2}
            for name, module in (same | {"up": layer.mlp.fc1, "down": layer.mlp.fc2}).items():
                weights |= module.state_dict(prefix=f"{at}{name}.")
            weights |= {
                f"{at}attention_scale": layer.layer_scale1.lambda1,
                f"{at}mlp_scale": layer.layer_scale2.lambda1,
            }
        weights |= {name: own for name, own in self.state_dict().items() if name.startswith("depth.")}
        load_exactly(self, weights, self.config.pretrained)
