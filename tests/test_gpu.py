"""The GPU paths against the CPU's. Run with `pytest -m gpu`."""

import csv

import numpy as np
import pytest
import torch

from datamodules import ShardDataModule
from datamodules.clips import ClipLoader
from datamodules.window import Window
from dtp import Policy
from tests.conftest import fit
from tests.training.test_overlays import actions_of, covering_sets, mixture, rich  # noqa: F401

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]

WIDE = {
    "model__network__trunk__width": 256,
    "model__network__vision": {
        "class_path": "Dinov2",
        "init_args": {"pretrained": None, "width": 256, "layers": 2, "heads": 4, "patch_size": 8},
    },
    "model__network__text": {
        "class_path": "ClipText",
        "init_args": {"pretrained": None, "width": 64, "layers": 1, "heads": 4},
    },
    "model__compile": True,
    "model__optimizer__lr": 1e-3,
    "model__augmentation__enabled": True,
}


def test_nvjpeg_gives_the_cpus_frames(shards):
    data = ShardDataModule(str(shards), window=Window(image_size=32), clip_windows=4)
    clips = [data.training_order.clip(n) for n in range(8)]
    cpu, gpu = (ClipLoader(data.sources, data.window, 4, decode).load(clips, 0, 8) for decode in (True, False))

    torch.testing.assert_close(gpu.to("cuda").images["primary"].cpu(), cpu.images["primary"], atol=3, rtol=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_compiled_bfloat16_training_learns_and_resumes(shards, tmp_path, recompute):
    for steps in (40, 80):
        fit(
            shards,
            tmp_path,
            trainer__accelerator="gpu",
            trainer__devices=1,
            trainer__max_steps=steps,
            model__recompute=recompute,
            **WIDE,
        )

    with (tmp_path / "metrics.csv").open() as file:
        losses = [float(row["train/loss"]) for row in csv.DictReader(file) if row["train/loss"]]
    assert len(losses) == 40
    assert np.mean(losses[-5:]) < 0.7 * losses[0]


@pytest.mark.parametrize("compiled", [False, True])
def test_the_cuda_graphs_act_like_the_cpu(shards, tmp_path, compiled):
    run, acted = fit(shards, tmp_path, **WIDE), []
    for policy in (Policy.load(run, "cpu"), Policy.load(run, "cuda", compile=compiled)):
        random, own = np.random.default_rng(0), []
        for batch in (1, 3, 1):
            policy.reset(0)
            for instruction in ("go", "go", "do task 1 now"):
                own.extend(
                    policy.act({"primary": random.integers(256, size=(batch, 24, 40, 3), dtype=np.uint8)}, instruction)
                )
        acted.append(policy.saved.spec.embodiments["counting"].action_normaliser().normalise(np.array(own)))

    np.testing.assert_allclose(*acted, atol=0.05)


@pytest.mark.parametrize("overlays", covering_sets()[1:], ids=lambda overlays: overlays[0])
def test_overlays_train_compiled_on_a_mixture_and_act_like_the_cpu(mixture, tmp_path, overlays):  # noqa: F811
    on_gpu = WIDE | {"trainer__accelerator": "gpu", "trainer__devices": 1}
    origin = fit(mixture, tmp_path / "origin", overlays[0], **on_gpu | {"model__compile": False})
    run = fit(mixture, tmp_path / "run", *overlays, init_from=origin, **on_gpu)

    for dataset in ("bare", "counting"):
        normalise = (
            Policy.load(run, "cpu", dataset=dataset).saved.spec.embodiments[dataset].action_normaliser().normalise
        )
        cpu, gpu = (normalise(actions_of(Policy.load(run, device, dataset=dataset), 4)) for device in ("cpu", "cuda"))
        assert np.median(np.abs(cpu - gpu)) < 0.02  # Rounding may tip a discrete head into another bin.
