"""Small datasets made up for the tests: RLDS folders, written through TFDS's own serialiser, and shards."""

import io
import json
import struct

import numpy as np
from PIL import Image
from tensorflow_datasets.core import features

from datamodules.conventions import Conventions
from datamodules.episode import Episode
from datamodules.executor import Executor
from datamodules.shards.build import ShardJob, build_shards
from datamodules.sources.tfrecord import masked_checksum


def frame_record(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_checksum(length) + payload + masked_checksum(payload)


def encode_image(pixels, kind="JPEG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind, quality=95)
    return stream.getvalue()


def flat_image(shape, colour, kind="JPEG"):
    return encode_image(np.full((*shape[:2], 3), colour, np.uint8), kind)


def photo(shape, seed):
    """Noise with the spectrum of a photograph: about 21 kB at 256 x 256, like a Bridge frame."""
    frequency = np.hypot(np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])) + 0.004
    fields = np.fft.irfft2(np.fft.rfft2(np.random.default_rng(seed).normal(size=(3, *shape))) / frequency**1.9, shape)
    fields = (fields - fields.mean((1, 2), keepdims=True)) / fields.std()
    return (128 + 45 * fields[0, ..., None] + 10 * fields.transpose(1, 2, 0)).clip(0, 255).astype(np.uint8)


def nest(flat):
    tree = {}
    for key, value in flat.items():
        group, _, name = key.partition("/")
        if name:
            tree.setdefault(group, {})[name] = value
        else:
            tree[group] = value
    return tree


def tensor(width, dtype=np.float32, encoding="none"):
    return features.Tensor(shape=(width,), dtype=dtype, encoding=encoding)


def make_schema(steps, **episode):
    return features.FeaturesDict({"steps": features.Dataset(nest(steps)), **episode})


def bridge_schema(size=(32, 32)):
    images = {f"observation/image_{n}": features.Image(shape=(*size, 3), encoding_format="jpeg") for n in range(4)}
    return make_schema(
        {"action": tensor(7), "observation/state": tensor(7), "language_instruction": features.Text(), **images}
    )


def random_value(feature, random):
    if isinstance(feature, features.FeaturesDict):
        return {name: random_value(child, random) for name, child in feature.items()}
    if isinstance(feature, features.Image):
        return flat_image(
            feature.shape, (200, 90, int(random.integers(10, 60))), (feature.encoding_format or "png").upper()
        )
    if np.dtype(feature.np_dtype).kind in "OSU":
        return "move the cup"
    if feature.shape == (512,) and feature.np_dtype == np.int32:  # Language Table's instruction.
        return np.array(list("move the cüp".encode().ljust(512, b"\0")), np.int32)
    if feature.np_dtype == np.bool_:
        return np.ones(feature.shape, bool)
    return random.uniform(0.1, 0.9, feature.shape).astype(feature.np_dtype)


def random_episode(schema, length, seed, **fields):
    """`fields` maps paths under steps/ to one value for each step."""
    random = np.random.default_rng(seed)
    steps = [random_value(schema["steps"].feature, random) for _ in range(length)]
    for key, values in fields.items():
        group, _, name = key.partition("/")
        for step, value in zip(steps, values, strict=True):
            holder, leaf = (step[group], name) if name else (step, group)
            like = holder[leaf]
            holder[leaf] = np.asarray(value, like.dtype).reshape(like.shape) if isinstance(like, np.ndarray) else value
    return {name: random_value(child, random) for name, child in schema.items() if name != "steps"} | {"steps": steps}


def write_rlds(folder, schema, splits, name="bridge_dataset"):
    """`splits` maps each split to its files, and a file is a list of episodes."""
    folder.mkdir(parents=True, exist_ok=True)
    schema.save_config(str(folder))
    described = []
    for split, files in splits.items():
        size = 0
        for index, episodes in enumerate(files):
            if index == 0 or episodes is not files[index - 1]:  # TFDS is slow, and the benchmarks repeat one file.
                data = b"".join(frame_record(schema.serialize_example(episode)) for episode in episodes)
            size += (folder / f"{name}-{split}.tfrecord-{index:05d}-of-{len(files):05d}").write_bytes(data)
        described.append({"name": split, "numBytes": str(size), "shardLengths": [str(len(file)) for file in files]})
        described[-1]["filepathTemplate"] = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
    (folder / "dataset_info.json").write_text(
        json.dumps({"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": described})
    )
    return folder


def write_bridge(folder, files=3, episodes=2, length=8, size=(32, 32)):
    schema = bridge_schema(size)
    train = [[random_episode(schema, length, [file, n]) for n in range(episodes)] for file in range(files)]
    return write_rlds(folder, schema, {"train": train, "val": [[random_episode(schema, length, 99)]]})


def counting_episode(number, length, *, size=(16, 16), held_out=False, views=("primary",), **changes):
    """Its actions, state and frames all tell the episode's number and the step."""
    steps = np.arange(length)
    actions = np.column_stack(
        [np.full(length, number), steps, np.sin(number + steps[:, None] * [1, 2, 3, 4]), steps % 2]
    )
    images = {
        view: np.stack([np.full((*size, 3), (8 * step % 256, 16 * number % 256, 60 * n), np.uint8) for step in steps])
        for n, view in enumerate(views)
    }
    for frames in images.values():
        frames[steps, steps % size[0], 8:, 1] = 255  # A line that moves down, for encoders that see only shapes.
    fields = {"instruction": f"do task {number}" + " now" * (number % 3), "state": actions[:, :2], "images": images}
    return Episode(name=f"episode {number}", actions=actions, held_out=held_out, **fields | changes)


def write_shards(folder, episodes, *, per_shard=4, image_size=224, **conventions):
    conventions = Conventions(**{"name": "counting", "robot": "none", "control_hz": 5, "state_size": 2} | conventions)
    parts = {
        f"train-{n:05d}": episodes[start : start + per_shard]
        for n, start in enumerate(range(0, len(episodes), per_shard))
    }
    job = ShardJob(read=iter, conventions=conventions, image_size=image_size)
    return build_shards(folder, job, parts, {}, Executor(workers=1))
