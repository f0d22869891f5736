"""The demo's animation."""

import io
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from datamodules.storage import write_unclaimed
from dtp.evaluation.results import Results

_PAUSE_MS = 700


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
    stream, step_ms = io.BytesIO(), round(1500 / (results.benchmark.conventions.control_hz or 10))
    durations = [step_ms] * (len(pictures) - 1) + [_PAUSE_MS]
    pictures[0].save(stream, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0)
    write_unclaimed(path, stream.getvalue())
