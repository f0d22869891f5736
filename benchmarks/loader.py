"""Windows a second on one core, beside tf.data and streaming webdataset. Needs `pip install tensorflow-cpu`.

A window is two frames of 224 x 224 and 16 actions. The files are in the page cache.
"""

import itertools
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import webdataset

from benchmarks.common import print_table, seconds, use_one_core, write_source
from benchmarks.conversion import tensorflow_episodes, tensorflow_resize
from datamodules import ShardDataModule, convert
from datamodules.clips import ClipLoader

BATCH = 256
SHUFFLE = 2000


def ours(shards: Path, clip_windows: int, *, decode: bool) -> Iterator[int]:
    data = ShardDataModule(str(shards), clip_windows=clip_windows)
    loader, clips = (
        ClipLoader(data.sources, data.window, clip_windows, decode),
        map(data.training_order.clip, itertools.count()),
    )
    count = BATCH // clip_windows
    while True:
        yield int(loader.load(list(itertools.islice(clips, count)), 0, count).valid[..., 0].sum())


def streaming(shards: Path, *, decode: bool) -> Iterator[int]:
    """Our own tars, so that it too gets frames that are already resized, and the same JPEG decoder."""

    def windows(samples: Iterable[dict[str, Any]]) -> Iterator[tuple[list[bytes], np.ndarray, str]]:
        for sample in samples:
            actions, text = (
                webdataset.autodecode.npy_loads(sample["actions.npy"]),
                json.loads(sample["json"])["instruction"],
            )
            for step in range(len(actions)):
                steps = np.arange(step - 1, step + 15).clip(0, len(actions) - 1)
                yield [sample[f"primary.{n:06d}.jpg"] for n in steps[:2]], actions[steps], text

    tars = [str(path) for path in shards.glob("*.tar")]
    pipeline = webdataset.WebDataset(tars, resampled=True, shardshuffle=False).compose(windows).shuffle(SHUFFLE)
    for batch in pipeline.batched(BATCH, collation_fn=None):
        frames, actions, _ = zip(*batch, strict=True)
        if decode:
            np.stack([simplejpeg.decode_jpeg(frame) for pair in frames for frame in pair])
        yield len(np.stack(actions))


def tf_data(source: Path) -> Iterator[int]:
    """In the order of the authors' loader: cut windows, shuffle them, then decode and resize."""
    import tensorflow as tf

    def windows(episode: Any) -> Any:
        steps = episode["steps"]
        length = tf.shape(steps["action"])[0]
        indices = tf.clip_by_value(tf.range(length)[:, None] + tf.range(-1, 15), 0, length - 1)
        parts = tf.gather(steps["observation"]["image"], indices[:, :2]), tf.gather(steps["action"], indices)
        return tf.data.Dataset.from_tensor_slices((*parts, steps["language_instruction"]))

    def decoded(frames: Any, actions: Any, text: Any) -> Any:
        return tf.stack([tensorflow_resize(frames[0]), tensorflow_resize(frames[1])]), actions, text

    for _, actions, _ in (
        tensorflow_episodes(source, shuffle_files=True)
        .repeat()
        .flat_map(windows)
        .shuffle(SHUFFLE)
        .map(decoded)
        .batch(BATCH)
    ):
        yield len(actions)


def rate(batches: Iterator[int], duration: float = 6) -> int:
    next(batches)
    counts: list[int] = []
    elapsed = 0.0
    while elapsed < duration:
        elapsed += seconds(lambda: counts.append(next(batches)))
    return round(sum(counts) / elapsed)


def main() -> None:
    use_one_core()
    with tempfile.TemporaryDirectory() as scratch:
        source, shards = write_source(Path(scratch, "rlds"), files=8, episodes=40), Path(scratch, "shards")
        converted = convert(source, shards, recipe=source / "recipe.yaml", workers=1)
        assert converted is not None
        contents = converted.contents
        frames = contents.training.frames + contents.held_out.frames
        print(f"{sum(contents.tar_bytes.values()) / frames / 1000:.1f} kB a frame")
        rows = [
            ["dtp, clips of 4 (the default)", *(rate(ours(shards, 4, decode=decode)) for decode in (True, False))],
            ["dtp, single windows", *(rate(ours(shards, 1, decode=decode)) for decode in (True, False))],
            ["streaming webdataset", *(rate(streaming(shards, decode=decode)) for decode in (True, False))],
            ["tf.data", rate(tf_data(source)), ""],
        ]
    print_table(["windows/s", "decoding", "not decoding"], rows)


if __name__ == "__main__":
    main()
