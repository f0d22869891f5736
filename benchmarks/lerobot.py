"""The loader and the conversion beside `LeRobotDataset`, on the same episodes, in CPU time on one core.

`--peer` is the command of a Python that has `lerobot` and `torchcodec`. A window is two frames and 16 actions.
`LeRobotDataset` gives frames at full size, and is not charged for resizing them.
"""

import argparse
import importlib
import io
import itertools
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from PIL import Image

from benchmarks.common import print_table, use_one_core
from benchmarks.loader import ours
from datamodules import convert
from datamodules.images import JPEG_QUALITY, stored_shape
from tests.generated import photo
from tests.lerobot_data import FRONT, write_lerobot, write_video

STEPS = 150


def write_recording(folder: Path, episodes: int, codec: str = "av1") -> Path:
    """A v3.0 dataset with one 480 x 640 camera, which pans across a scene with sensor noise."""
    scene, noise = (
        photo((480 + STEPS, 640 + STEPS), 0),
        np.random.default_rng(0).integers(0, 4, (960, 640, 3), np.uint8),
    )

    def frame(_episode: int, step: int, _camera: int) -> np.ndarray:
        return np.minimum(scene[step // 2 :, step:][:480, :640], 250) + noise[step * 37 % 480 :][:480]

    def video(path: Path, frames: Iterable[np.ndarray], codec: str) -> None:
        """One episode is encoded, and joined to itself as LeRobot joins episodes."""
        write_video(one := folder / "one.mp4", itertools.islice(frames, STEPS), codec)
        with av.open(str(path), "w") as joined:
            for episode in range(episodes):
                with av.open(str(one)) as source:
                    stream = source.streams.video[0]
                    if episode == 0:
                        target = joined.add_stream_from_template(stream, opaque=True)
                    shift = episode * (stream.duration or 0)
                    for packet in source.demux(stream):
                        if packet.pts is not None and packet.dts is not None:
                            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, target
                            joined.mux(packet)
        one.unlink()

    return write_lerobot(folder, lengths=[STEPS] * episodes, codec=codec, frame=frame, video=video, per_file=episodes)


def cpu_rate(counts: Iterator[int], seconds: float = np.inf) -> float:
    """Items for each second of this process's CPU time, until they or the time run out."""
    start, total = time.process_time(), 0
    for count in counts:
        total += count
        if time.process_time() - start > seconds:
            break
    return total / (time.process_time() - start)


def loader_rate(shards: Path, clip_windows: int, seconds: float) -> float:
    batches = ours(shards, clip_windows, decode=True)
    next(batches)
    return cpu_rate(batches, seconds)


def conversion_rate(source: Path, shards: Path) -> float:
    for module in ("shards.writer", "sources.lerobot.conversion"):  # Imports are not timed, on either side.
        importlib.import_module(f"datamodules.{module}")
    start = time.process_time()
    converted = convert(source, shards, workers=1)
    assert converted is not None
    return (converted.contents.training.frames + converted.contents.held_out.frames) / (time.process_time() - start)


def video_rate(source: Path, use: Callable[[av.VideoFrame], object], seconds: float) -> float:
    def frames() -> Iterator[int]:
        for path in sorted(source.glob("videos/**/*.mp4")):
            with av.open(str(path)) as container:
                for frame in container.decode(video=0):
                    use(frame)
                    yield 1

    return cpu_rate(frames(), seconds)


def with_pillow(frame: av.VideoFrame) -> None:
    """The baseline: the few lines that shrink a frame and make a JPEG of it. Nothing is written or indexed."""
    height, width = stored_shape(frame.height, frame.width, 224, "pad")
    frame.to_image().resize((width, height), Image.Resampling.BILINEAR).save(io.BytesIO(), "JPEG", quality=JPEG_QUALITY)


def peer_rates(source: Path, camera: str, peer: str, seconds: float) -> dict[str, Any]:
    """Its `name`, shuffled `windows` a second, and single `frames` a second in order."""
    with tempfile.TemporaryDirectory() as cache:
        printed = subprocess.check_output(
            [*shlex.split(peer), "-m", "benchmarks.lerobot_peer", str(source), camera, str(seconds)],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": cache, "OMP_NUM_THREADS": "1"},
        )
    return dict(json.loads(printed.splitlines()[-1]))


def measure(source: Path, camera: str, peer: str, seconds: float = 4) -> dict[str, float]:
    """Windows or frames for each second of CPU time, on a v3.0 folder with one camera."""
    theirs = peer_rates(source, camera, peer, seconds)
    with tempfile.TemporaryDirectory() as scratch:
        return {
            "frames: dtp convert": conversion_rate(source, Path(scratch)),
            "frames: PyAV and Pillow": video_rate(source, with_pillow, seconds),
            "frames: decoding alone": video_rate(source, lambda _: None, seconds),
            f"frames: {theirs['name']}": theirs["frames"],
            "windows: dtp, clips of 4 (the default)": loader_rate(Path(scratch), 4, seconds),
            "windows: dtp, single": loader_rate(Path(scratch), 1, seconds),
            f"windows: {theirs['name']}": theirs["windows"],
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable, metavar="COMMAND")
    parser.add_argument("--codec", default="av1", choices=["av1", "h264"])
    options = parser.parse_args()
    use_one_core()
    results = {}
    for episodes in (4, 40):
        with tempfile.TemporaryDirectory() as scratch:
            source = write_recording(Path(scratch, "arm"), episodes, options.codec)
            results[f"{episodes * STEPS:,} frames"] = measure(source, FRONT, options.peer)
    names = next(iter(results.values()))
    print_table(["a second", *results], [[name, *(round(each[name]) for each in results.values())] for name in names])


if __name__ == "__main__":
    main()
