"""Episodes as short videos, rendered by replaying them or read from the results' bundle."""

import functools
import io
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import av
import numpy as np

from datamodules.executor import Executor, available_cores
from datamodules.images import Frame
from datamodules.storage import write_unclaimed
from datamodules.text import progress
from dtp.evaluation.benchmark import Simulator
from dtp.evaluation.results import Results

MAX_FRAMES = 60
"""A longer stretch is shown with steps left out."""
FRAMES_PER_SECOND = 10
SIZE = 200


def stride(steps: int) -> int:
    """The steps from one frame of a clip to the next."""
    return -(-steps // MAX_FRAMES)


def film(simulators: Iterable[Simulator], camera: str, first: int, last: int) -> bytes:
    """An H.264 video of the states from `first` to `last` of a replay."""
    shown = {*range(first, last, stride(last - first)), last}
    replay = enumerate(itertools.islice(simulators, last + 1))
    return _encode([np.array(simulator.picture(camera, SIZE)) for step, simulator in replay if step in shown])


def _encode(frames: Sequence[Frame]) -> bytes:
    stream, (height, width) = io.BytesIO(), frames[0].shape[:2]
    with av.open(stream, "w", format="mp4") as container:
        video = container.add_stream("libx264", FRAMES_PER_SECOND, {"crf": "21", "preset": "fast", "threads": "1"})
        assert isinstance(video, av.VideoStream)
        video.codec_context.width, video.codec_context.height = width + width % 2, height + height % 2
        for frame in [*frames, *[frames[-1]] * 5]:
            container.mux(video.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(video.encode())
    return stream.getvalue()


def bundled(results: Results, episode: int) -> Path:
    return results.path / "clips" / f"{episode:06d}.mp4"


def last_task_clips(
    results: Results, episodes: Sequence[int], *, bundle: bool = False, workers: int | None = None
) -> dict[int, bytes]:
    """Each episode's last task, which is where it failed if it did. With `bundle`, new clips are stored."""
    clips = {episode: path.read_bytes() for episode in episodes if (path := bundled(results, episode)).exists()}
    missing = [episode for episode in episodes if episode not in clips]
    size = min(6, -(-len(missing) // (workers or available_cores()))) or 1  # Starting a simulator can take seconds.
    pieces = [missing[start : start + size] for start in range(0, len(missing), size)]
    rendered = Executor(workers=workers).map(functools.partial(_render, results), pieces)
    for episode, clip in progress(itertools.chain.from_iterable(rendered), "Clips", len(missing), unit="clip"):
        clips[episode] = clip
        if bundle:
            write_unclaimed(bundled(results, episode), clip)
    return clips


def _render(results: Results, episodes: Sequence[int]) -> list[tuple[int, bytes]]:
    simulator, camera = results.benchmark.simulator(), next(iter(results.benchmark.conventions.cameras))
    return [
        (each.episode, film(results.replay(each, simulator), camera, each.starts[-1], len(each.actions)))
        for each in map(results.rollout, episodes)
    ]
