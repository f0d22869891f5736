"""All that decides what a run learns. The defaults are the paper's."""

from dataclasses import dataclass

from datamodules.errors import InputError, require_at_least, require_positive
from datamodules.record import Record
from datamodules.storage import Location
from rl_finetune.algorithms import ALGORITHMS, find_algorithm
from rl_finetune.envs.config import TaskConfig
from rl_finetune.envs.task import Task
from rl_finetune.networks.agent import Agent
from rl_finetune.networks.config import NetworkConfig


@dataclass(frozen=True, kw_only=True)
class ExperienceConfig:
    environments: int = 20
    """Each takes one step in a round."""
    warmup_steps: int = 2000
    """Steps with a uniform point and motion, and no updates. A pretrained agent acts in them itself, and with
    demonstrations there are none."""
    random_contact: float = 0.1
    """The chance of a uniform point afterwards."""
    motion_noise: float = 0.0
    """TD3: the deviation of Gaussian noise on the chosen motion. The paper has none."""
    updates_per_step: float = 2.0
    """Critic updates for each environment step."""
    batch_size: int = 64
    capacity: int = 1_000_000
    """Transitions that the replay keeps."""
    demonstration_share: float = 0.5
    """Of each batch, if there are demonstrations."""

    def __post_init__(self) -> None:
        require_positive(self, "environments", "warmup_steps", "updates_per_step")
        require_at_least(0, motion_noise=self.motion_noise)
        require_at_least(2, batch_size=self.batch_size)
        require_at_least(max(self.batch_size, 4 * self.environments), capacity=self.capacity)
        for name in ("random_contact", "demonstration_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"{name} must be between 0 and 1, got {getattr(self, name)}.")


@dataclass(frozen=True, kw_only=True)
class LearningConfig:
    lr: float = 1e-4
    """Adam's, for the actor, the critic and the entropy's weight."""
    decay_updates: int | None = None
    """The rate falls along a cosine to a twentieth over so many critic updates. By default it is constant."""
    huber_error: float | None = None
    """Beyond this error the critic's loss grows linearly, so that it fits small values closely. Not in the paper."""
    fine_tuning_scale: float = 0.25
    """The share of the rate that a run with --init_from uses."""
    saturation_penalty: float = 0.0
    """Weighs the square of what is squashed or clipped into a motion, beyond 1. Not in the paper; with a high
    learning rate it keeps an actor from sticking at the bounds, where it has no gradient."""
    gamma: float = 0.99
    tau: float = 0.005
    """How far the target networks move at each actor update."""
    actor_every: int = 4
    """Critic updates for each actor update."""
    contact_temperature: float | None = None
    """Beta: points are weighted by softmax(Q / beta). By default 0.1 for the TD3 backup and 0.01 for the soft one."""
    clamp_targets: bool = True
    """Keep the bin task's targets within [-20, 0]. Other tasks have no such range."""
    smoothing_std: float = 0.2
    """TD3: noise on the target's motion."""
    smoothing_clip: float = 0.5
    initial_alpha: float = 0.01
    """Soft: the entropy's first weight."""
    target_entropy: float | None = None
    """Soft: what alpha steers the entropy to. By default, minus the motion's size."""
    tune_on_chain: bool = False
    """Soft: steer the entropy of the whole denoising chain, not of its final draw. Alpha then tends to vanish."""
    centre_entropy: bool = True
    """Soft: subtract a constant from the target's entropy bonus, so that putting off success does not pay."""

    def __post_init__(self) -> None:
        require_positive(
            self,
            "lr",
            "fine_tuning_scale",
            "decay_updates",
            "huber_error",
            "tau",
            "actor_every",
            "contact_temperature",
            "initial_alpha",
        )
        require_at_least(0, gamma=self.gamma, smoothing_std=self.smoothing_std, smoothing_clip=self.smoothing_clip)
        require_at_least(0, saturation_penalty=self.saturation_penalty)
        if self.gamma > 1 or self.tau > 1:
            raise InputError(f"gamma and tau must be at most 1, got {self.gamma} and {self.tau}.")


class Settings(Record):
    algorithm: str
    seed: int
    task: TaskConfig
    network: NetworkConfig
    experience: ExperienceConfig
    learning: LearningConfig

    def make_task(self, objects: Location | None = None) -> Task:
        if find_algorithm(self.algorithm).hybrid != self.task.has_clouds:
            fitting = [name for name, each in ALGORITHMS.items() if each.hybrid == self.task.has_clouds]
            kind = "has a cloud to choose a contact on" if self.task.has_clouds else "has no cloud"
            raise InputError(
                f"The task {self.task.name} {kind}, so {self.algorithm} does not fit it. "
                f"Choose an --algorithm from {', '.join(fitting)}."
            )
        return Task(self.task, self.network.encoder, objects)

    def make_agent(self, task: Task) -> Agent:
        return Agent(find_algorithm(self.algorithm), task.observed, task.motion_size, self.network)
