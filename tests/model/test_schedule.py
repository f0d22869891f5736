import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler

from dtp.model.schedule import NoiseSchedule

SCHEDULES = [("cosine", "squaredcos_cap_v2", 100), ("linear", "linear", 1000)]


@pytest.mark.parametrize(("ours", "theirs", "timesteps"), SCHEDULES)
def test_noising_equals_diffusers(ours, theirs, timesteps):
    torch.manual_seed(0)
    clean, noise, steps = torch.randn(timesteps, 4, 7), torch.randn(timesteps, 4, 7), torch.arange(timesteps)

    expected = DDPMScheduler(timesteps, beta_schedule=theirs).add_noise(clean, noise, steps)

    torch.testing.assert_close(NoiseSchedule(ours, timesteps).add_noise(clean, noise, steps), expected)


@pytest.mark.parametrize(("ours", "theirs", "timesteps"), SCHEDULES)
@pytest.mark.parametrize("spacing", ["leading", "trailing"])
@pytest.mark.parametrize(("prediction", "their_prediction"), [("noise", "epsilon"), ("action", "sample")])
@pytest.mark.parametrize("steps", [1, 4, 10])
def test_ddim_equals_diffusers(ours, theirs, timesteps, spacing, prediction, their_prediction, steps):
    torch.manual_seed(0)
    noise = expected = torch.randn(8, 4, 7)
    reference = DDIMScheduler(
        timesteps, beta_schedule=theirs, timestep_spacing=spacing, prediction_type=their_prediction
    )
    reference.set_timesteps(steps)

    def predict(sample, timestep):
        return 1.3 * torch.sin(sample + timestep / timesteps)

    for timestep in reference.timesteps.tolist():
        expected = reference.step(predict(expected, timestep), timestep, expected).prev_sample
    schedule = NoiseSchedule(ours, timesteps)
    sampled = schedule.ddim(predict, noise, schedule.sampling_timesteps(steps, spacing), prediction)

    torch.testing.assert_close(sampled, expected, atol=1e-4, rtol=0)
