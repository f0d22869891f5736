import contextlib
import struct

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from vla_eval.protocol.image_codec import encode_image
from vla_eval.protocol.messages import unpack_message

from datamodules import InputError
from dtp.serving.keys import Keys, flatten
from dtp.serving.options import ServerOptions
from dtp.serving.wire import Compressed, open_envelope, pack_harness, pack_openpi, unpack
from tests.serving.parts import frame

ARRAY = "84c40b5f5f6e6461727261795f5fc3c40464617461c4080000803f00000040c4056474797065a33c6634c4057368617065920102"
SCALAR = "83c40d5f5f6e7067656e657269635f5fc3c40464617461cb3fe0000000000000c4056474797065a33c6634"


def test_the_bytes_are_those_of_openpis_encoder():
    assert pack_openpi({"a": np.array([[1, 2]], "<f4")}).hex() == "81a161" + ARRAY
    assert unpack(bytes.fromhex("81a161" + ARRAY))["a"].tolist() == [[1, 2]]
    assert unpack(bytes.fromhex("81a161" + SCALAR)) == {"a": 0.5}


@given(arrays.arrays(st.sampled_from(["?", "u1", ">i4", "f2", "f8"]), arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_survive_both_encodings(array):
    harness = pack_harness("action", {"a": array.T}, 1)
    ours = [unpack(pack_openpi({"a": array.T})), open_envelope(unpack(harness)).payload]
    for decoded in [*ours, unpack_message(harness).payload]:
        np.testing.assert_array_equal(decoded["a"], array.T, strict=True)


@pytest.mark.parametrize("form", ["raw", "png", "jpeg"])
def test_the_harnesss_pictures_decode(form):
    picture = np.full((24, 40, 3), (200, 90, 10), np.uint8)
    decoded = unpack(msgpack.packb({"a": encode_image(picture, form)}))["a"]
    np.testing.assert_allclose(decoded.decode() if form != "raw" else decoded, picture, atol=2 * (form == "jpeg"))


def test_a_picture_is_measured_by_its_own_header():
    picture = encode_image(frame(0), "png")
    picture["data"] = picture["data"][:16] + struct.pack(">II", 50_000, 50_000) + picture["data"][24:]
    with pytest.raises(InputError, match="50000 x 50000"):
        unpack(msgpack.packb({"a": picture}))


def test_a_small_message_cannot_become_millions_of_objects():
    with pytest.raises(InputError, match="not lists"):
        unpack(msgpack.packb({"image": np.zeros((224, 224, 3), int).tolist()}))


WORDS = ["__ndarray__", "__image__", "__npgeneric__", "data", "dtype", "shape", "format", "png", "jpeg", "raw", "<f4"]
WORDS += ["|u1", "O", "<U1", "type", "payload", "seq", "timestamp", "images", "image", "wrist", "state", "prompt"]
KEYS = st.sampled_from([*WORDS, *(word.encode() for word in WORDS)])
LEAVES = KEYS | st.none() | st.integers(-2, 2**63) | st.integers(0, 4) | st.floats() | st.binary(max_size=12)
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner), max_leaves=8)
VALID = {
    "images": {"image": encode_image(frame(0, (4, 4, 3)), "png"), "wrist": encode_image(frame(1, (4, 4, 3)), "jpeg")},
    "state": {b"__ndarray__": True, b"data": bytes(32), b"dtype": "<f4", b"shape": [8]},
    "prompt": "lift",
}


@st.composite
def damaged(draw):
    """A valid observation, with one value replaced at any depth, or with a few of its bytes."""

    def replace(value):
        if not isinstance(value, dict) or draw(st.integers(0, 3)) == 0:
            return draw(VALUES)
        key = draw(st.sampled_from(list(value)))
        return value | {key: replace(value[key])}

    if draw(st.booleans()):
        return msgpack.packb(replace(VALID))
    data = msgpack.packb(VALID)
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=2)) + data[start + draw(st.integers(0, 2)) :]


@settings(max_examples=300)
@given(damaged() | st.binary(max_size=20))
def test_any_message_is_read_or_refused_with_an_input_error(policy, data):
    with contextlib.suppress(InputError):
        message = unpack(data)
        with contextlib.suppress(InputError):
            open_envelope(message)
        for step in Keys(policy.window, policy.conventions, ServerOptions()).read(flatten(message)):
            images = {
                role: each.decode() if isinstance(each, Compressed) else each for role, each in step.images.items()
            }
            policy.observe(memory := policy.begin(0), images, step.instruction, step.state)
            assert np.isfinite(memory.history[-1].state).all()
