"""Episodes as animations."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from datamodules.storage import write_bytes
from dtp.evaluation.results import Results

MAX_FRAMES = 60
"""A longer episode is shown with steps left out, at its true pace."""
_PAUSE_MS = 700


def _step_ms(results: Results) -> float:
    return 1000 / (results.benchmark.conventions.control_hz or 10)


def _animate(pictures: Sequence[Image.Image], step_ms: float, kind: str) -> bytes:
    stream, durations = io.BytesIO(), [round(step_ms)] * (len(pictures) - 1) + [_PAUSE_MS]
    pictures[0].save(stream, kind, save_all=True, append_images=pictures[1:], duration=durations, loop=0)
    return stream.getvalue()


def clip(results: Results, episode: int, size: int = 176) -> bytes:
    """An animated WebP that ends on the episode's last state."""
    steps, camera = len(results.rollout(episode).actions), next(iter(results.benchmark.conventions.cameras))
    stride = steps // MAX_FRAMES + 1
    replay = enumerate(results.replay(episode))
    pictures = [
        Image.fromarray(np.array(simulator.picture(camera, size)))
        for step, simulator in replay
        if (steps - step) % stride == 0
    ]
    return _animate(pictures, stride * _step_ms(results), "WEBP")


def write_montage(results: Results, episodes: Sequence[int], path: Path, size: int = 240) -> None:
    """A GIF of some episodes side by side, each above its instruction."""
    clips, caption = [results.frames(episode, size=size) for episode in episodes], 24
    font, pictures = ImageFont.load_default(13), []
    texts = [results.rollout(episode).tasks[0]["instruction"] for episode in episodes]
    for step in range(max(map(len, clips))):
        picture = Image.new("RGB", (len(clips) * (size + 4) - 4, size + caption), "white")
        for column, (frames, text) in enumerate(zip(clips, texts, strict=True)):
            left = column * (size + 4)
            picture.paste(Image.fromarray(frames[min(step, len(frames) - 1)]), (left, 0))
            ImageDraw.Draw(picture).text((left + size / 2, size + caption / 2), text, "black", font, anchor="mm")
        pictures.append(picture)
    write_bytes(path, _animate(pictures, 1.5 * _step_ms(results), "GIF"))
