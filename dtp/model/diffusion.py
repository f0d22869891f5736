"""The paper's head: DDPM's noise in training, and DDIM when sampling."""

from dataclasses import dataclass

from torch import Tensor

from dtp.model.denoising import Denoising, DenoisingHead, Predictor
from dtp.model.interfaces import Head
from dtp.model.schedule import Betas, NoiseSchedule, Prediction, Spacing


@dataclass(frozen=True, kw_only=True)
class Diffusion(Denoising):
    betas: Betas = "cosine"
    prediction: Prediction = "noise"
    """What the network outputs. Small networks learn much sooner to predict the action."""
    spacing: Spacing = "trailing"

    def build(self, width: int, action_size: int, action_tokens: int) -> Head:
        return DiffusionHead(self, width, action_size, action_tokens)


class DiffusionHead(DenoisingHead):
    def __init__(self, config: Diffusion, width: int, action_size: int, action_tokens: int) -> None:
        super().__init__(config, width, action_size, action_tokens)
        self.config, self.schedule = config, NoiseSchedule(config.betas, config.timesteps)

    def corrupt(self, clean: Tensor, noise: Tensor, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        return self.schedule.add_noise(clean, noise, timesteps), noise if self.config.prediction == "noise" else clean

    def denoise(self, predict: Predictor, noise: Tensor) -> Tensor:
        timesteps = self.schedule.sampling_timesteps(self.config.steps, self.config.spacing)
        return self.schedule.ddim(predict, noise, timesteps, self.config.prediction)
