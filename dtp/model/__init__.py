"""The network, as plain `nn.Module`s. Saved policies name its parts by their place in this namespace."""

from dtp.model.clip import ClipText
from dtp.model.config import NetworkConfig
from dtp.model.convolutional import Convolutional
from dtp.model.diffusion import Diffusion
from dtp.model.dinov2 import Dinov2
from dtp.model.discrete import Discrete
from dtp.model.flow import Flow
from dtp.model.interfaces import Head, HeadConfig, TextConfig, TextEncoder, VisionConfig, VisionEncoder
from dtp.model.mlp import MlpDiffusion
from dtp.model.network import Network
from dtp.model.qformer import QFormerConfig
from dtp.model.randomness import Randomness
from dtp.model.trunk import Prefix, Trunk, TrunkConfig
from dtp.model.words import Words

__all__ = [
    "ClipText",
    "Convolutional",
    "Diffusion",
    "Dinov2",
    "Discrete",
    "Flow",
    "Head",
    "HeadConfig",
    "MlpDiffusion",
    "Network",
    "NetworkConfig",
    "Prefix",
    "QFormerConfig",
    "Randomness",
    "TextConfig",
    "TextEncoder",
    "Trunk",
    "TrunkConfig",
    "VisionConfig",
    "VisionEncoder",
    "Words",
]
