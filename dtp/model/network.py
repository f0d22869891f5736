"""The whole network. Its sequence is the text, then each frame's tokens from the oldest, then the head's tokens.

Attention is causal and the head comes last, so the text and the frames form a prefix that never sees the noise.
"""

from collections.abc import Mapping

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from datamodules.window import Window
from dtp.model.config import NetworkConfig
from dtp.model.interfaces import Encoder
from dtp.model.qformer import QFormer
from dtp.model.text import Text, TextReader
from dtp.model.trunk import Prefix, Trunk


class Network(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, config: NetworkConfig, window: Window, action_size: int, state_size: int = 0) -> None:
        super().__init__()
        self.window, width = window, config.trunk.width
        self.text = config.text.build()
        self.read_text = TextReader(self.text, read_padding=config.read_text_padding)
        self.text_projection = nn.Identity() if self.text.width == width else nn.Linear(self.text.width, width)
        encoders = {camera: config.vision.build(window.image_size, self.text.width) for camera in window.cameras}
        self.vision = nn.ModuleDict(encoders)
        self.qformer = QFormer(config.qformer, width, encoders[window.cameras[0]].width, self.text.width)
        self.state = nn.Linear(state_size, width, bias=False) if window.state else None
        if self.state is not None:
            nn.init.zeros_(self.state.weight)  # So a policy that gains the state starts from its own outputs.
        self.trunk = Trunk(config.trunk)
        self.head = config.head.build(width, action_size, window.action_tokens)
        self.register_buffer("pixel_mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("pixel_std", torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)

    def encoders(self) -> dict[str, Encoder]:
        return {name: module for name, module in self.named_modules() if isinstance(module, Encoder)}

    def normalise_images(self, images: Float[Tensor, "*batch 3 size size"]) -> Float[Tensor, "*batch 3 size size"]:
        """From [0, 1] to ImageNet's mean and deviation."""
        return (images - self.pixel_mean) / self.pixel_std

    def text_prefix(self, text: Text) -> Prefix:
        return self.trunk.read(self.text_projection(text.states), text.valid)

    def frame_tokens(
        self,
        images: Mapping[str, Float[Tensor, "frame 3 size size"]],
        summary: Float[Tensor, "frame text_width"],
        state: Float[Tensor, "frame state"] | None = None,
    ) -> Float[Tensor, "frame token width"]:
        patches = [encoder(images[camera], summary) for camera, encoder in self.vision.items()]
        joined = torch.cat(patches, 1) if len(patches) > 1 else patches[0]
        return self.qformer(joined, summary, None if self.state is None else self.state(state))

    def prefix(
        self,
        images: Mapping[str, Float[Tensor, "clip frame 3 size size"]],
        text: Text,
        state: Float[Tensor, "clip frame state"] | None = None,
    ) -> Prefix:
        """The prefix of every window of every clip. Each frame and each clip's text are computed once."""
        clips, frames = images[self.window.cameras[0]].shape[:2]
        tokens = self.frame_tokens(
            {camera: clip.flatten(0, 1) for camera, clip in images.items()},
            text.summary().repeat_interleave(frames, 0),
            None if state is None else state.flatten(0, 1),
        ).unflatten(0, (clips, frames))
        count = frames - self.window.frames + 1
        windows = torch.cat([tokens[:, age : age + count] for age in range(self.window.frames)], 2)
        return self.trunk.read(windows.flatten(0, 1), prefix=self.text_prefix(text))

    def sample_after(
        self, prefix: Prefix, noise: Float[Tensor, "window token action"]
    ) -> Float[Tensor, "window horizon action"]:
        return self.head.sample(self.trunk, prefix, noise)[:, -self.window.horizon :]

    def sample(
        self,
        images: Float[Tensor, "batch frame 3 size size"] | Mapping[str, Tensor],
        text_states: Float[Tensor, "batch text text_width"],
        noise: Float[Tensor, "batch token action"],
        *,
        text_valid: Bool[Tensor, "batch text"] | None = None,
        state: Float[Tensor, "batch frame state"] | None = None,
    ) -> Float[Tensor, "batch horizon action"]:
        """Normalised tensors in, the normalised actions from the current step on out."""
        if isinstance(images, Tensor):
            images = {self.window.cameras[0]: images}
        if text_valid is None:
            text_valid = text_states.new_ones(text_states.shape[:2], dtype=torch.bool)
        with torch.no_grad():
            return self.sample_after(self.prefix(images, Text(text_states, text_valid), state), noise)
