"""An RLDS dataset's fields, read from its `features.json` by tensorflow-datasets, without TensorFlow."""

import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from upath import UPath

from datamodules.documents import read_json
from datamodules.errors import InputError

MAX_INFLATED_BYTES = 2**28
"""Of one compressed field of one episode."""


@dataclass(frozen=True)
class Field:
    kind: Literal["number", "text", "image", "other"]
    shape: tuple[int | None, ...] = ()
    """Of one step's value."""
    dtype: str = ""
    encoding: str = "none"

    @property
    def size(self) -> int:
        return math.prod(length or 1 for length in self.shape)

    def numbers(self, feature: Any) -> np.ndarray:
        """A `tf.train.Feature` of this field as (step, column)."""
        if self.encoding == "none":
            values = feature.float_list.value if "float" in self.dtype else feature.int64_list.value
            return np.array(values).reshape(-1, self.size)
        items = feature.bytes_list.value
        raw = b"".join(_inflate(items) if self.encoding == "zlib" else items)
        return np.frombuffer(raw, self.dtype).reshape(-1, self.size)

    def texts(self, feature: Any) -> list[str]:
        if self.kind == "text":
            return [item.decode().strip() for item in feature.bytes_list.value]
        return [row.tobytes().partition(b"\0")[0].decode().strip() for row in self.numbers(feature).astype(np.uint8)]

    def __str__(self) -> str:
        return f"{self.dtype or self.kind} {list(self.shape) if self.shape else ''}".strip()


def _inflate(items: Iterable[bytes]) -> Iterator[bytes]:
    room = MAX_INFLATED_BYTES
    for item in items:
        inflater = zlib.decompressobj()
        room -= len(data := inflater.decompress(item, room + 1))
        if room < 0 or not inflater.eof:
            raise ValueError(f"a compressed field is cut short, or holds over {MAX_INFLATED_BYTES:,} bytes")
        yield data


Schema: TypeAlias = dict[str, Field]
"""Fields by their path, such as `steps/observation/image`."""


def read_schema(path: UPath) -> Schema:
    from tensorflow_datasets.core import features

    def walk(feature: Any, key: str) -> Iterator[tuple[str, Field]]:
        if isinstance(feature, features.Image):
            yield key, Field("image", tuple(feature.shape))
        elif isinstance(feature, features.Tensor) and np.dtype(feature.np_dtype).kind in "OSU":
            yield key, Field("text")
        elif isinstance(feature, features.Tensor):
            encoding = feature._encoding.value  # TFDS has no public accessor.
            yield key, Field("number", tuple(feature.shape), np.dtype(feature.np_dtype).name, encoding)
        elif isinstance(feature, features.FeaturesDict):
            for name, child in feature.items():
                yield from walk(child, f"{key}/{name}" if key else name)
        elif key == "steps":
            yield from walk(feature.feature, key)
        else:
            yield key, Field("other")

    tree = read_json(path)
    try:
        return dict(walk(features.FeatureConnector.from_json(_built_in_only(tree)), ""))
    except Exception as error:  # TFDS and protobuf raise many kinds.
        raise InputError(f"{path} is not a tensorflow-datasets schema: {error}") from None


def _built_in_only(tree: Any) -> Any:
    """TFDS imports the module of any class that a schema names, and a dataset must not run code."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            names_class = key in ("pythonClassName", "python_class_name", "type") and isinstance(value, str)
            if names_class and not value.startswith("tensorflow_datasets.core.features."):
                raise ValueError(f"it names the outside class {value}")
            _built_in_only(value)
    return tree
