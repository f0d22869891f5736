"""What a GPU turns on by default, tried on a CPU: bfloat16, compiled blocks, late decoding and recordable sampling."""

import functools

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dtp import Policy
from dtp.policy.engine import Engine
from dtp.policy.saved import read_torch_file
from tests.conftest import fit
from tests.training.test_overlays import DINO, ONE_STEP, actions_of, covering_sets, mixture, rich  # noqa: F401


class OnlyOnTheDevice(TorchDispatchMode):
    """A CUDA graph cannot copy from the host. Reading a value back fails by itself, since meta tensors have none."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not any(torch.is_tensor(leaf) and leaf.is_cpu for leaf in tree_leaves((args, kwargs))), function
        return function(*args, **kwargs or {})


@pytest.mark.parametrize(
    "overlays",
    [covering_sets()[0], *(pytest.param(each, marks=pytest.mark.slow) for each in covering_sets()[1:])],
    ids=lambda overlays: overlays[0],
)
def test_overlays_train_and_act_with_a_gpus_settings(mixture, tmp_path, monkeypatch, overlays):  # noqa: F811
    origin = fit(mixture, tmp_path / "origin", overlays[0], **ONE_STEP, model__network__vision=DINO)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr("datamodules.ShardDataModule._on_gpu", lambda self: True)
    settings = {"trainer__precision": "bf16-mixed", "model__compile": True, "model__augmentation__enabled": True}
    settings |= {"trainer__max_steps": 2, "data__workers": 0, "model__network__vision": DINO}

    run = fit(mixture, tmp_path / "run", *overlays, init_from=origin, **settings)

    policy = Policy.load(run, dataset="counting")
    normalise = policy.saved.spec.embodiments["counting"].action_normaliser().normalise
    expected = normalise(actions_of(policy))
    monkeypatch.setattr(Engine, "_autocast", lambda self: torch.autocast("cpu", torch.bfloat16))
    found = normalise(actions_of(Policy.load(run, dataset="counting", compile=True)))
    assert np.median(np.abs(found - expected)) < 0.02  # Rounding may tip a discrete head into another bin.

    engine, step = Engine(policy.network, policy.window, torch.device("meta"), compiled=False), policy._memories[0]
    reading = engine.read(("go",))
    frames, state = [each.to("meta") for each in step.history[0].frames], torch.zeros(1, 2, device="meta")
    with OnlyOnTheDevice():
        tokens = engine.see(frames, state, reading)
        chunk = engine.plan(tokens, torch.zeros(1, policy.window.action_tokens, 7, device="meta"), reading)
    assert (chunk.shape, chunk.dtype) == ((1, policy.window.horizon, 7), torch.float32)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_gradients_are_clipped_in_each_precision(shards, tmp_path, precision):
    run = fit(shards, tmp_path, **ONE_STEP, trainer__precision=precision, trainer__gradient_clip_val=1e-3)

    moments = read_torch_file(run / "checkpoints/last.ckpt")["optimizer_states"][0]["state"].values()

    # After one step, Adam's mean is a tenth of the gradient.
    assert torch.cat([each["exp_avg"].flatten() for each in moments]).norm() == pytest.approx(1e-4, rel=1e-2)
