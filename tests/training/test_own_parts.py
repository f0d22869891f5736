"""A user's mistake in a part of their own is named, and a run does not import one unasked."""

import sys
from dataclasses import dataclass

import pytest
from torch import nn

from datamodules import InputError
from datamodules.window import Window
from dtp.cli.main import main
from dtp.model import Head, HeadConfig, NetworkConfig, TrunkConfig, VisionConfig, Words
from dtp.model.trial import try_parts
from tests.conftest import REPOSITORY, fit
from tests.policy.outside import Pooled, PooledEncoder


class Mistaken(PooledEncoder):
    def __init__(self, mistake):
        super().__init__(16)
        self.mistake = mistake
        if mistake == "no width":
            del self.width

    def add_depth(self):
        self.depth = nn.Conv2d(3, 3, 1, bias=False)
        if self.mistake != "loud depth":
            nn.init.zeros_(self.depth.weight)

    def forward(self, images, text, depth=None):
        images = images if depth is None else images + self.depth(depth)
        return images if self.mistake == "feature map" else super().forward(images, text)


class MistakenHead(Head):
    def __init__(self, mistake):
        super().__init__()
        self.mistake = mistake

    def loss(self, trunk, prefix, actions, randomness):
        return {"scalar": actions.mean(), "unreduced": actions}.get(self.mistake, actions.mean(-1))

    def sample(self, trunk, prefix, noise):
        return noise.numpy() if self.mistake == "array" else noise


@dataclass(frozen=True)
class Part(VisionConfig, HeadConfig):
    kind: type
    mistake: str | None

    def build(self, *sizes):
        return self.kind(self.mistake)


def try_with(mistake):
    parts = {"vision": Part(Mistaken, mistake), "head": Part(MistakenHead, mistake)}
    config = NetworkConfig(text=Words(), trunk=TrunkConfig(width=16, layers=1, heads=2, hidden=16), **parts)
    try_parts(config, Window(image_size=8, depth=("primary",), horizon=4), 7)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("no width", "Mistaken must set `self.width`"),
        ("feature map", r"Mistaken.forward .* \(frame=3, patch, width=16\), and returned \(3, 3, 8, 8\)"),
        ("loud depth", "Mistaken.add_depth must make a layer that adds nothing"),
        ("scalar", r"MistakenHead.loss .* \(window=3, token=5\), and returned \(\)"),
        ("unreduced", r"MistakenHead.loss .* returned \(3, 5, 7\)"),
        ("array", "MistakenHead.sample .* returned ndarray"),
    ],
)
def test_a_mistake_in_a_part_is_named(mistake, message):
    try_with(None)
    with pytest.raises(InputError, match=message):
        try_with(mistake)


def test_a_parts_config_must_be_a_dataclass():
    class Plain(VisionConfig):
        build = Pooled.build

    with pytest.raises(InputError, match="Plain must be a dataclass"):
        NetworkConfig(vision=Plain()).plain()


def test_validating_a_run_imports_outside_code_only_if_trusted(shards, run, tmp_path, monkeypatch, caplog):
    (tmp_path / "trial_parts.py").write_text((REPOSITORY / "tests/policy/outside.py").read_text())
    vision = {"class_path": "trial_parts.Pooled", "prior_init_args": "discard"}
    with pytest.raises(InputError, match="PYTHONPATH"):
        fit(shards, tmp_path / "run", model__network__vision=vision)
    monkeypatch.syspath_prepend(tmp_path)
    own = fit(shards, tmp_path / "run", model__network__vision=vision, trainer__max_steps=1)
    del sys.modules["trial_parts"]

    with pytest.raises(InputError, match=r"trial_parts\.Pooled.*--trust"):
        main(["validate", str(own)])
    assert "trial_parts" not in sys.modules

    for arguments in ([str(run)], [str(own), "--trust"], ["--trust", str(own)]):
        caplog.clear()
        with caplog.at_level("INFO"):
            main(["validate", *arguments])
        assert "action error" in caplog.text
