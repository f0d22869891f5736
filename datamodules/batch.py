"""A batch of clips, and the decoding of its frames on the CPU or the GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import simplejpeg
import torch
from jaxtyping import Bool, Float, Int, UInt8
from torch import Tensor

from datamodules.conventions import Resize
from datamodules.images import decode_depth, make_square, square_depth


@dataclass(frozen=True)
class Jpegs:
    """One camera's frames, still encoded, in one buffer so that they cross between processes in one piece."""

    data: UInt8[Tensor, " byte"]
    sizes: list[int]
    resizes: list[Resize]
    """For each clip."""
    image_size: int
    clips: list[int]
    """The clips that have this camera. The others' frames are left black."""

    @classmethod
    def join(cls, clips: Sequence[Sequence[bytes]], resizes: list[Resize], image_size: int) -> Self:
        frames = [frame for clip in clips for frame in clip]
        data = torch.frombuffer(bytearray().join(frames), dtype=torch.uint8)
        having = [index for index, clip in enumerate(clips) if clip]
        return cls(data, [len(frame) for frame in frames], resizes, image_size, having)

    def decode(self, device: torch.device) -> UInt8[Tensor, "clip frame size size 3"]:
        """All frames in one call, which on a GPU is nvJPEG's; then one resize for each shape among them."""
        from torchvision.io import ImageReadMode, decode_jpeg

        frames = decode_jpeg(list(self.data.split(self.sizes)), ImageReadMode.RGB, device)
        per_clip, size = len(frames) // len(self.clips), self.image_size
        groups: dict[tuple[torch.Size, Resize], dict[int, Tensor]] = {}
        for index, frame in enumerate(frames):
            clip = self.clips[index // per_clip]
            groups.setdefault((frame.shape, self.resizes[clip]), {})[clip * per_clip + index % per_clip] = frame
        squares = torch.zeros(len(self.resizes) * per_clip, size, size, 3, dtype=torch.uint8, device=device)
        for (_, resize), members in groups.items():
            stacked = torch.stack(list(members.values())).permute(0, 2, 3, 1)
            squares[torch.tensor(list(members)).to(device, non_blocking=True)] = make_square(stacked, size, resize)
        return squares.unflatten(0, (-1, per_clip))


def decode_on_cpu(
    clips: Sequence[Sequence[bytes]], resizes: list[Resize], size: int, per_clip: int
) -> UInt8[Tensor, "clip frame size size 3"]:
    squares = np.empty((len(clips), per_clip, size, size, 3), np.uint8)
    for frames, resize, square in zip(clips, resizes, squares, strict=True):
        if not frames:
            square[:] = 0
            continue
        height, width = simplejpeg.decode_jpeg_header(frames[0])[:2]
        in_place = width == size and (height == size or (height < size and resize == "pad"))
        if in_place:
            top = (size - height) // 2
            square[:, :top] = square[:, top + height :] = 0
        pixels = square[:, top : top + height] if in_place else np.empty((len(frames), height, width, 3), np.uint8)
        for index, data in enumerate(frames):
            if index and data is frames[index - 1]:  # Repeated at the ends of an episode.
                pixels[index] = pixels[index - 1]
            else:
                simplejpeg.decode_jpeg(data, "RGB", buffer=pixels[index])
        if not in_place:
            square[:] = make_square(torch.from_numpy(pixels), size, resize).numpy()
    return torch.from_numpy(squares)


def decode_depths(
    clips: Sequence[Sequence[bytes]], resizes: list[Resize], size: int, per_clip: int
) -> Float[Tensor, "clip frame size size"]:
    squares = np.zeros((len(clips), per_clip, size, size), np.float32)
    for frames, resize, square in zip(clips, resizes, squares, strict=True):
        for index, data in enumerate(frames):
            square[index] = square_depth(decode_depth(data), size, resize)
    return torch.from_numpy(squares)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Window w of a clip sees frames w to w + `Window.frames`, so neighbouring windows share their frames."""

    images: dict[str, UInt8[Tensor, "clip frame size size 3"]]
    jpegs: dict[str, Jpegs]
    """Cameras that `to` has yet to decode."""
    state: Float[Tensor, "clip frame state"] | None
    depths: dict[str, Float[Tensor, "clip frame size size"]]
    """In metres. Zero masks a pixel, and so the whole of a clip whose dataset has no depth."""
    present: dict[str, Bool[Tensor, " clip"]]
    """For each camera, and for `state`, if a dataset of the mixture lacks it: the clips that have it."""
    instructions: list[str]
    actions: Float[Tensor, "clip window token action"]
    valid: Bool[Tensor, "clip window token"]
    """False past the end of the episode, and throughout a window that only fills up a short clip."""
    origin: Int[Tensor, "clip 3"]
    """The dataset, its catalogue's segment, and the first window's step in its episode."""
    first: int
    total: int
    """These are the clips from `first` on, of `total` in the optimiser step or the validation set."""

    def to(self, device: torch.device | str) -> Self:
        moved = self._map(lambda tensor: tensor.to(device, non_blocking=True))
        decoded = {camera: jpegs.decode(torch.device(device)) for camera, jpegs in self.jpegs.items()}
        return replace(moved, images=moved.images | decoded, jpegs={})

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(
            self,
            images={camera: change(frames) for camera, frames in self.images.items()},
            state=None if self.state is None else change(self.state),
            depths={camera: change(frames) for camera, frames in self.depths.items()},
            present={name: change(flags) for name, flags in self.present.items()},
            actions=change(self.actions),
            valid=change(self.valid),
            origin=change(self.origin),
        )
