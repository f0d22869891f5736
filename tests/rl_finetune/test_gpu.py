"""The GPU's update against the CPU's. Run with `pytest -m gpu`."""

import pytest
import torch

import rl_finetune
from rl_finetune.stepping import GraphedSteps
from tests.rl_finetune.conftest import fit, make_learner, random_transitions

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def test_recorded_updates_follow_the_cpus_also_when_the_slots_grow():
    # Without smoothing, HACMan's update draws no noise.
    cpu, gpu = (make_learner("hacman", device=device, smoothing_std=0, actor_every=2) for device in ("cpu", "cuda"))
    gpu.on_train_start()
    assert isinstance(gpu.steps, GraphedSteps)

    for seed in range(30):
        if seed == 15:
            gpu.steps.slots = tuple(2 * count for count in gpu.steps.slots)
        batches = [random_transitions(16, seed)]
        expected, got = cpu.training_step(batches), gpu.training_step(batches)
        torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02, check_device=False)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("algorithm", ["hacman", "diff-hysac", "con-hysac"])
def test_a_run_moves_from_the_cpu_to_the_gpu_and_learns(tmp_path, algorithm, compiled):
    options = {"algorithm": algorithm, "experience__batch_size": 64, "experience__warmup_steps": 500}
    fit(tmp_path / "run", **options, trainer__max_steps=520, checkpoint_every=1000)
    fit(
        tmp_path / "run",
        **options,
        trainer__max_steps=6000,
        checkpoint_every=1000,
        trainer__accelerator="gpu",
        compile=compiled,
    )

    assert rl_finetune.evaluate(tmp_path / "run", tmp_path / "results", episodes=20)["mean_return"] > -3.5
