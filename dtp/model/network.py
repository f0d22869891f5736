"""The whole network. Its sequence is the text, then each frame's tokens from the oldest, then the head's tokens.

Attention is causal and the head comes last, so the text and the frames form a prefix that never sees the noise.
"""

from collections.abc import Iterable, Mapping

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from datamodules.window import Window
from dtp.model.blocks import silent_linear
from dtp.model.config import NetworkConfig
from dtp.model.interfaces import Encoder
from dtp.model.qformer import QFormer, Sight
from dtp.model.text import Text, TextReader
from dtp.model.trunk import Prefix, Trunk


def depth_features(metres: Float[Tensor, "frame size size"]) -> Float[Tensor, "frame 3 size size"]:
    """The logarithm, the same standardised within the frame, and a flag. All are zero where there is no reading.

    Standardising brings out a block's few centimetres, whether the camera is half a metre away or four.
    """
    known = metres > 0
    logarithm, count = torch.where(known, metres, 1).log(), known.sum((1, 2), keepdim=True).clamp(min=1)
    relief = (logarithm - logarithm.sum((1, 2), keepdim=True) / count) * known
    spread = (relief.square().sum((1, 2), keepdim=True) / count + 1e-4).sqrt()
    return torch.stack([logarithm, relief / spread, known], 1)


class Network(nn.Module):
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        config: NetworkConfig,
        window: Window,
        action_size: int,
        state_size: int = 0,
        *,
        state_optional: bool = False,
    ) -> None:
        super().__init__()
        self.window, width = window, config.trunk.width
        self.text = config.text.build()
        self.read_text = TextReader(self.text, read_padding=config.read_text_padding)
        self.text_projection = nn.Identity() if self.text.width == width else nn.Linear(self.text.width, width)
        encoders = {camera: config.vision.build(window.image_size, self.text.width) for camera in window.cameras}
        self.vision = nn.ModuleDict(encoders)
        self.qformer = QFormer(config.qformer, width, encoders[window.cameras[0]].width, self.text.width)
        self.state = silent_linear(state_size, width) if window.state else None
        self.stateless = nn.Parameter(torch.zeros(width)) if state_optional else None
        self.trunk = Trunk(config.trunk)
        self.head = config.head.build(width, action_size, window.action_tokens)
        self.register_buffer("pixel_mean", torch.tensor([0.485, 0.456, 0.406])[:, None, None], persistent=False)
        self.register_buffer("pixel_std", torch.tensor([0.229, 0.224, 0.225])[:, None, None], persistent=False)
        self.added_cameras: list[str] = []
        for camera in window.depth:
            encoders[camera].add_depth()

    def add_cameras(self, cameras: Iterable[str]) -> None:
        """Takes these cameras out of the others' attention, and gives each an output layer that starts at zero."""
        for camera in cameras:
            self.added_cameras.append(camera)
            self.qformer.add_camera(camera)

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
        depths: Mapping[str, Float[Tensor, "frame size size"]] = {},
        present: Mapping[str, Bool[Tensor, " frame"]] = {},
    ) -> Float[Tensor, "frame token width"]:
        """An input that is left out is masked in every frame; one that is in `present`, where that is false."""
        patches = {}
        for camera, encoder in self.vision.items():
            if camera in images:
                depth = {"depth": depth_features(depths[camera])} if camera in depths else {}
                patches[camera] = encoder(images[camera], summary, **depth)
        if self.state is None or state is None:
            feeling = None if self.stateless is None else self.stateless.expand(len(summary), -1)
        else:
            feeling = self.state(state)
            if "state" in present:
                feeling = torch.where(present["state"][:, None], feeling, self.stateless)  # type: ignore[arg-type]
        return self.qformer(self._sights(patches, present), summary, feeling)

    def camera_groups(self, cameras: Iterable[str]) -> dict[str | None, list[str]]:
        """The cameras that were trained together share one attention, under None. Each added one has its own."""
        groups: dict[str | None, list[str]] = {}
        for camera in sorted(cameras, key=lambda camera: camera in self.added_cameras):
            groups.setdefault(camera if camera in self.added_cameras else None, []).append(camera)
        return groups

    def _sights(self, patches: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> list[Sight]:
        sights = []
        for added, cameras in self.camera_groups(patches).items():
            joined = torch.cat([patches[camera] for camera in cameras], 1) if cameras[1:] else patches[cameras[0]]
            valid = None
            if any(camera in present for camera in cameras):
                always = joined.new_ones(len(joined), dtype=torch.bool)
                valid = torch.stack([present.get(camera, always) for camera in cameras], 1)
                valid = valid.repeat_interleave(joined.shape[1] // len(cameras), 1)
            sights.append(Sight(joined, valid, added))
        return sights

    def prefix(
        self,
        images: Mapping[str, Float[Tensor, "clip frame 3 size size"]],
        text: Text,
        state: Float[Tensor, "clip frame state"] | None = None,
        depths: Mapping[str, Float[Tensor, "clip frame size size"]] = {},
        present: Mapping[str, Bool[Tensor, " clip"]] = {},
    ) -> Prefix:
        """The prefix of every window of every clip. Each frame and each clip's text are computed once."""
        clips, frames = next(iter(images.values())).shape[:2]
        tokens = self.frame_tokens(
            {camera: clip.flatten(0, 1) for camera, clip in images.items()},
            text.summary().repeat_interleave(frames, 0),
            None if state is None else state.flatten(0, 1),
            {camera: clip.flatten(0, 1) for camera, clip in depths.items()},
            {name: flags.repeat_interleave(frames) for name, flags in present.items()},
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
        depths: Mapping[str, Float[Tensor, "batch frame size size"]] = {},
    ) -> Float[Tensor, "batch horizon action"]:
        """Normalised tensors in, the normalised actions from the current step on out."""
        if isinstance(images, Tensor):
            images = {self.window.cameras[0]: images}
        if text_valid is None:
            text_valid = text_states.new_ones(text_states.shape[:2], dtype=torch.bool)
        with torch.no_grad():
            return self.sample_after(self.prefix(images, Text(text_states, text_valid), state, depths), noise)
