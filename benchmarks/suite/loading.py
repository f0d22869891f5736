"""As many windows as the dataset has frames, on one core, from the page cache, after the first batch.

A window is two frames and 16 actions, or 11 on CALVIN. Clips are of four, as in `oxe` and `calvin`.
Loaders that would take long are stopped early, and their time is scaled up.
"""

import functools
import itertools
import json
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
import webdataset

from benchmarks.suite import inputs
from benchmarks.suite.case import Case, Timed, Work
from benchmarks.suite.converting import tensorflow_episodes, tensorflow_resize
from datamodules import ShardDataModule
from datamodules.clips import ClipLoader
from datamodules.images import make_square
from datamodules.window import Window
from tests.lerobot_data import FRONT

BATCH = 128
SHUFFLE = 2000
LONGEST_SECONDS = 4


def _drawing(counts: Iterator[int], windows: int) -> Work:
    next(counts)

    def work() -> Timed:
        total, end = 0, time.perf_counter() + LONGEST_SECONDS
        while total < windows and time.perf_counter() < end:
            total += next(counts)
        return Timed(total)

    return work


def loading(folder: Path, windows: int, *, decode: bool = True, horizon: int = 15, clip: int = 4) -> Work:
    shards, count = inputs.convert_source(folder, Path("shards")), BATCH // clip
    data = ShardDataModule(str(shards), window=Window(horizon=horizon), clip_windows=clip)
    loader, clips = (
        ClipLoader(data.sources, data.window, clip, decode),
        map(data.training_order.clip, itertools.count()),
    )
    batches = (loader.load(list(itertools.islice(clips, count)), 0, count) for _ in itertools.count())
    return _drawing((int(batch.valid[..., 0].sum()) for batch in batches), windows)


def streaming(folder: Path, windows: int, *, decode: bool = True) -> Work:
    """Our own tars, so that it too gets frames that are already resized, and the same JPEG decoder."""

    def cut(samples: Iterable[dict[str, Any]]) -> Iterator[tuple[list[bytes], np.ndarray, str]]:
        for sample in samples:
            actions, text = webdataset.autodecode.npy_loads(sample["actions.npy"]), json.loads(sample["json"])
            for step in range(len(actions)):
                steps = np.arange(step - 1, step + 15).clip(0, len(actions) - 1)
                yield [sample[f"primary.{n:06d}.jpg"] for n in steps[:2]], actions[steps], text["instruction"]

    def collate(batch: list[Any]) -> int:
        frames, actions, _ = zip(*batch, strict=True)
        if decode:
            np.stack([simplejpeg.decode_jpeg(frame) for pair in frames for frame in pair])
        return len(np.stack(actions))

    tars = [str(path) for path in inputs.convert_source(folder, Path("shards")).glob("*.tar")]
    pipeline = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).compose(cut).shuffle(SHUFFLE)
    counts = iter(pipeline.batched(BATCH, collation_fn=collate))
    list(itertools.islice(counts, SHUFFLE // BATCH))  # Its buffer fills as it goes.
    return _drawing(counts, windows)


def tf_data(folder: Path, windows: int) -> Work:
    """In the order of the authors' loader: cut windows, shuffle them, then decode and resize."""
    import tensorflow as tf

    def cut(episode: Any) -> Any:
        steps = episode["steps"]
        length = tf.shape(steps["action"])[0]
        indices = tf.clip_by_value(tf.range(length)[:, None] + tf.range(-1, 15), 0, length - 1)
        parts = tf.gather(steps["observation"]["image"], indices[:, :2]), tf.gather(steps["action"], indices)
        return tf.data.Dataset.from_tensor_slices((*parts, steps["language_instruction"]))

    def decoded(frames: Any, actions: Any, text: Any) -> Any:
        return tf.stack([tensorflow_resize(frames[0]), tensorflow_resize(frames[1])]), actions, text

    shuffled = tensorflow_episodes(folder / "source", shuffle_files=True).repeat().flat_map(cut).shuffle(SHUFFLE)
    return _drawing((len(actions) for _, actions, _ in shuffled.map(decoded).batch(BATCH)), windows)


def one_file_a_frame(folder: Path, windows: int) -> Work:
    """It reads no other key of any file than those it needs."""
    random, starts = np.random.default_rng(0), inputs.calvin_starts(windows)

    def window() -> int:
        first = random.choice(starts) + random.integers(54)
        files = [np.load(folder / f"source/training/episode_{first + step:07d}.npz") for step in range(11)]
        make_square(torch.from_numpy(np.stack([file["rgb_static"] for file in files[:2]])), 224, "pad")
        return len(np.stack([file["rel_actions"] for file in files])) // 11

    return _drawing(iter(window, None), windows)


def lerobot_dataset(folder: Path, windows: int) -> Work:
    """With torchcodec. It gives frames at full size, and is not charged for resizing them."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    fps = json.loads((folder / "source/meta/info.json").read_bytes())["fps"]
    offsets = {FRONT: [-1 / fps, 0], "action": [step / fps for step in range(-1, 15)]}
    dataset = LeRobotDataset(
        "local/timed", root=folder / "source", video_backend="torchcodec", delta_timestamps=offsets
    )
    batches = itertools.chain.from_iterable(itertools.repeat(torch.utils.data.DataLoader(dataset, 16, shuffle=True)))
    return _drawing((len(batch["action"]) for batch in batches), windows)


def _beside_webdataset(name: str, *, clip: int, decode: bool) -> Case:
    ours, theirs = functools.partial(loading, decode=decode, clip=clip), functools.partial(streaming, decode=decode)
    return Case(
        f"loader, RLDS, {name}", "windows", (620, 6200), inputs.rlds, ours, "streaming webdataset", theirs, True
    )


CASES = [
    Case("loader, RLDS, clips", "windows", (620, 6200), inputs.rlds, loading, "tf.data", tf_data, True),
    _beside_webdataset("clips", clip=4, decode=True),
    _beside_webdataset("clips, not decoding", clip=4, decode=False),
    _beside_webdataset("no clips", clip=1, decode=True),
    _beside_webdataset("no clips, not decoding", clip=1, decode=False),
    Case(
        "loader, CALVIN",
        "windows",
        (260, 2600),
        inputs.calvin,
        functools.partial(loading, horizon=10),
        "one .npz a frame",
        one_file_a_frame,
        True,
    ),
    Case("loader, LeRobot", "windows", (300, 3000), inputs.lerobot, loading, "LeRobotDataset", lerobot_dataset, True),
]
