"""Into shards, on one core. The baselines do less than `convert`, which also checks, indexes and takes statistics."""

import io
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
import webdataset
from PIL import Image

import dtp
from benchmarks.suite import inputs
from benchmarks.suite.case import Case, Timed, Work
from datamodules.executor import Executor
from datamodules.images import JPEG_QUALITY, stored_shape
from datamodules.shards.verify import verify
from dtp.evaluation.tabletop import Tabletop


def converting(folder: Path, frames: int) -> Work:
    return lambda: inputs.convert_source(folder, Path("shards"))


def tensorflow_episodes(source: Path, **options: Any) -> Any:
    """Whole episodes with their frames still encoded, as Octo's loader and its descendants read them."""
    import tensorflow_datasets as tfds

    decoders = {"steps": tfds.decode.SkipDecoding()}
    return tfds.builder_from_directory(source).as_dataset(split="train", decoders=decoders, **options)


def tensorflow_resize(encoded: Any) -> Any:
    import tensorflow as tf

    image = tf.io.decode_image(encoded, 3, expand_animations=False)
    return tf.cast(tf.image.resize_with_pad(image, 224, 224, antialias=True), tf.uint8)


def with_tensorflow(folder: Path, frames: int) -> Work:
    """Only decodes and resizes, after its pipeline has been set up and warmed. It encodes and writes nothing."""
    import tensorflow as tf

    pictures = tensorflow_episodes(folder / "source").flat_map(
        lambda episode: tf.data.Dataset.from_tensor_slices(episode["steps"]["observation"]["image"])
    )
    batches = pictures.map(tensorflow_resize).batch(64)
    next(iter(batches))

    def work() -> Timed:
        """Up to the last batch: ending the iteration also waits for tf.data's tuner, which sleeps for seconds."""
        start = time.perf_counter()
        arrivals = [time.perf_counter() for _ in batches]
        return Timed(frames, arrivals[-1] - start)

    return work


def _jpeg(picture: Image.Image) -> bytes:
    stream, (height, width) = io.BytesIO(), stored_shape(picture.height, picture.width, 224, "pad")
    picture.resize((width, height), Image.Resampling.BILINEAR).save(stream, "JPEG", quality=JPEG_QUALITY)
    return stream.getvalue()


def _write_tar(samples: Iterator[dict[str, Any]]) -> None:
    with webdataset.TarWriter("plain.tar") as tar:
        for number, sample in enumerate(samples):
            tar.write({"__key__": str(number), **sample})


def calvin_with_numpy(folder: Path, frames: int) -> Work:
    def samples() -> Iterator[dict[str, Any]]:
        for start in inputs.calvin_starts(frames):
            for number in range(start, start + inputs.CALVIN_STEPS):
                with np.load(folder / f"source/training/episode_{number:07d}.npz") as file:
                    jpegs = {f"{key}.jpg": _jpeg(Image.fromarray(file[key])) for key in ("rgb_static", "rgb_gripper")}
                    yield jpegs | {"npy": np.append(file["rel_actions"], file["robot_obs"])}

    return lambda: _write_tar(samples())


def lerobot_with_pyav(folder: Path, frames: int) -> Work:
    def samples() -> Iterator[dict[str, Any]]:
        for path in sorted(folder.glob("source/videos/**/*.mp4")):
            with av.open(str(path)) as container:
                yield from ({"jpg": _jpeg(frame.to_image())} for frame in container.decode(video=0))

    return lambda: _write_tar(samples())


def collecting(folder: Path, episodes: int) -> Work:
    return lambda: dtp.collect("tabletop", "shards", episodes=episodes)


def collecting_in_a_loop(folder: Path, episodes: int) -> Work:
    def samples() -> Iterator[dict[str, Any]]:
        simulator, random = Tabletop().simulator(), np.random.default_rng(0)
        for episode in range(episodes):
            for _ in range(simulator.reset(0, episode)[0].max_steps):
                jpegs = {
                    f"{role}.jpg": _jpeg(Image.fromarray(simulator.render(role, 48))) for role in ("primary", "wrist")
                }
                action = simulator.expert_action()
                yield jpegs | {"npy": np.append(action, simulator.robot_state())}
                if simulator.step(simulator.disturb(action, 0.25, random)):
                    break

    return lambda: _write_tar(samples())


def verifying(folder: Path, frames: int) -> Work:
    shards = inputs.convert_source(folder, Path("shards"))
    return lambda: verify(shards, executor=Executor(workers=1))


def reading_with_webdataset(folder: Path, frames: int) -> Work:
    tars = [str(path) for path in inputs.convert_source(folder, Path("shards")).glob("*.tar")]
    return lambda: sum(1 for _ in webdataset.WebDataset(tars, shardshuffle=False))


CASES = [
    Case(
        "convert RLDS, 256 x 256 JPEG",
        "frames",
        (620, 6200),
        inputs.rlds,
        converting,
        "TensorFlow",
        with_tensorflow,
        True,
    ),
    Case(
        "convert RLDS, 240 x 320 PNG",
        "frames",
        (310, 3100),
        inputs.rlds_png,
        converting,
        "TensorFlow",
        with_tensorflow,
        True,
    ),
    Case(
        "convert CALVIN", "frames", (260, 2600), inputs.calvin, converting, "NumPy and Pillow", calvin_with_numpy, True
    ),
    Case(
        "convert LeRobot, 480 x 640 AV1",
        "frames",
        (300, 3000),
        inputs.lerobot,
        converting,
        "PyAV and Pillow",
        lerobot_with_pyav,
        True,
    ),
    Case("collect tabletop", "episodes", (60, 600), None, collecting, "a plain loop", collecting_in_a_loop),
    Case(
        "verify",
        "frames",
        (620, 6200),
        inputs.rlds,
        verifying,
        "webdataset, only reading",
        reading_with_webdataset,
        True,
    ),
]
