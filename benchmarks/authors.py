"""The authors' network, imported unedited from a checkout of RoboDita/Dita that the user names."""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import timm
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from dtp.model import ClipText
from dtp.policy.dita import import_dita
from dtp.policy.saved import SavedPolicy


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, p: float = 0.0, attn_bias: None = None) -> Tensor:
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    return scaled_dot_product_attention(query, key, value, dropout_p=p).transpose(1, 2)


def authors_network(checkout: Path, action_tokens: int, device: str) -> Any:
    """With random weights, and PyTorch's fused attention standing in for xformers."""
    if not (checkout / "scripts" / "llama_dp.py").is_file():
        sys.exit(f"{checkout} is not a checkout of RoboDita/Dita.")
    sys.path.insert(0, str(checkout / "scripts"))
    # Their CLIP image encoder is imported and never used, and does not import with a current transformers.
    stand_ins: dict[str, Any] = {
        name: ModuleType(name) for name in ("xformers", "xformers.ops", "vision_tokenizers.clip")
    }
    stand_ins["xformers"].ops = stand_ins["xformers.ops"]
    stand_ins["xformers.ops"].memory_efficient_attention = _fused_attention
    stand_ins["vision_tokenizers.clip"].clip_vit_hf = None
    for name in ("transformers.models.llama.modeling_llama", "diffusers.schedulers.scheduling_ddim"):
        __import__(name)  # Before they can mistake the stand-in for xformers.
    sys.modules.update(stand_ins)
    if device == "cpu":
        mock.patch.object(Tensor, "cuda", lambda tensor: tensor).start()
    torch.set_float32_matmul_precision("high" if device == "cuda" else "highest")

    def untrained(name: str, **options: Any) -> Any:
        options["pretrained"] = False
        return timm.create_model(name, **options)

    with mock.patch("timm.models.create_model", untrained), contextlib.redirect_stdout(io.StringIO()):
        from llama_dp import RobotTransformerNet

        sizes = {
            "trajectory_dim": 7,
            "num_layers": 12,
            "time_sequence_length": action_tokens,
            "input_size": "(224, 224)",
        }
        return RobotTransformerNet(None, dropout_rate=0.0, freeze_backbone=False, use_qformer=True, **sizes).to(device)


def imported(network: Any) -> SavedPolicy:
    """The same weights as a dtp policy, with a random text tower."""
    with tempfile.NamedTemporaryFile(suffix=".pth") as file:
        torch.save({"parameter": network.state_dict()}, file.name)
        return import_dita(file.name, "dita-calvin", text=ClipText(pretrained=None))
