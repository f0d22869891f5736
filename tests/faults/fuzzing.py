"""Damage for files and for JSON trees, and the limits within which a parser must answer it."""

import copy
import os
import resource
import time
from contextlib import contextmanager

import psutil
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from datamodules import InputError

MEMORY = 2**30
SECONDS = 5
fuzz = settings(max_examples=int(os.environ.get("DTP_FUZZ_EXAMPLES", 15)), suppress_health_check=list(HealthCheck))

ODD_BYTES = [b"\0", b"\xff" * 4, b"\xff\xff\xff\x7f", b"\0" * 8, b"\xff" * 8, b"9" * 12, b"-", b"[", b"*", b"\t", b"\n"]
ODD_VALUES = [None, True, 0, -1, 3, 2**31, 10**30, 0.5, 1e308, float("nan"), float("inf"), "", "x", "-1", "9" * 12]
ODD_VALUES += ["../x", "a\0b", "é" * 300, "\ud800", [], [[]], [0], [-1], ["x"], [10**12], {}, {"x": 1}, {"0": None}]
DELETE = object()

byte_edits = st.lists(
    st.tuples(
        st.sampled_from(["overwrite", "overwrite", "overwrite", "insert", "delete", "cut"]),
        st.randoms(use_true_random=True),
        st.sampled_from(ODD_BYTES) | st.binary(min_size=1, max_size=4),
    ),
    min_size=1,
    max_size=3,
)
tree_edits = st.lists(
    st.tuples(st.randoms(use_true_random=True), st.sampled_from([DELETE, *ODD_VALUES])), min_size=1, max_size=2
)


def edit_bytes(data, edits, places=None):
    """`places` narrows the damage to the offsets where the structure is."""
    for kind, random, new in edits:
        at = random.choice(places) if places else random.randrange(len(data) + 1)
        rest = {"overwrite": new + data[at + len(new) :], "insert": new + data[at:], "delete": data[at + len(new) :]}
        data = data[:at] + rest.get(kind, b"")
    return data


def edit_tree(tree, edits):
    root = [copy.deepcopy(tree)]
    for random, value in edits:
        holder, key = random.choice(list(_places(root)))
        if value is DELETE and holder is not root:
            del holder[key]
        else:
            holder[key] = None if value is DELETE else copy.deepcopy(value)
    return root[0]


def _places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ():
        yield tree, key
        yield from _places(tree[key])


@contextmanager
def limits():
    before, began = resource.getrlimit(resource.RLIMIT_DATA), time.process_time()
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        assert time.process_time() - began < SECONDS


def answer(parse, *arguments, **options):
    """What `parse` returns, or its `InputError`. Anything else, or too much time or memory, fails the test."""
    with limits():
        try:
            return parse(*arguments, **options)
        except InputError as error:
            refusal = error
    assert 0 < len(str(refusal)) < 10_000
    assert "MemoryError" not in str(refusal)
    return refusal


@contextmanager
def replaced(path, data):
    original = path.read_bytes()
    path.write_bytes(data)
    try:
        yield
    finally:
        path.write_bytes(original)
