"""Frames a second on one core: `convert` beside TFDS with TensorFlow. Needs `pip install tensorflow-cpu`.

TensorFlow only decodes and resizes, as the authors' loader does. `convert` also encodes, writes and indexes.
"""

import functools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import median_seconds, print_table, use_one_core, write_source
from datamodules import convert

CASES = [
    ("256 x 256 JPEG, like Bridge", (256, 256), "JPEG", 4),
    ("the same, ten times as much", (256, 256), "JPEG", 40),
    ("180 x 320 JPEG, like DROID", (180, 320), "JPEG", 4),
    ("512 x 640 JPEG, like Kuka", (512, 640), "JPEG", 2),
    ("480 x 640 PNG, like TOTO", (480, 640), "PNG", 1),
]


def tensorflow_episodes(source: Path, **options: Any) -> Any:
    """Whole episodes with their frames still encoded, as Octo's loader and its descendants read them."""
    import tensorflow_datasets as tfds

    return tfds.builder_from_directory(source).as_dataset(
        split="train", decoders={"steps": tfds.decode.SkipDecoding()}, **options
    )


def tensorflow_resize(encoded: Any) -> Any:
    import tensorflow as tf

    image = tf.io.decode_image(encoded, 3, expand_animations=False)
    return tf.cast(tf.image.resize_with_pad(image, 224, 224, antialias=True), tf.uint8)


def with_tensorflow(source: Path) -> Any:
    import tensorflow as tf

    frames = tensorflow_episodes(source).flat_map(
        lambda episode: tf.data.Dataset.from_tensor_slices(episode["steps"]["observation"]["image"])
    )
    return sum(len(batch) for batch in frames.map(tensorflow_resize).batch(64))


def with_dtp(source: Path) -> Any:
    convert(source, source / "shards", recipe=source / "recipe.yaml", workers=1)
    shutil.rmtree(source / "shards")


def main() -> None:
    use_one_core()
    rows = []
    for name, shape, kind, files in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            source = write_source(Path(scratch), files=files, episodes=10, shape=shape, kind=kind)
            frames = with_tensorflow(source)
            calls = {"dtp": functools.partial(with_dtp, source), "tf": functools.partial(with_tensorflow, source)}
            times = median_seconds(calls, repeats=3, warmup=0)
        rows.append(
            [
                name,
                frames,
                round(frames / times["dtp"]),
                round(frames / times["tf"]),
                f"{times['tf'] / times['dtp']:.2f}x",
            ]
        )
    print_table(["source", "frames", "dtp", "TensorFlow", "speed"], rows)


if __name__ == "__main__":
    main()
