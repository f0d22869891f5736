"""`Policy`: frames and an instruction in, actions in the robot's units out."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from datamodules.errors import InputError, unknown
from datamodules.images import make_square, square_depth
from datamodules.storage import Location
from dtp.model import NetworkConfig
from dtp.policy.engine import Engine
from dtp.policy.ensembling import Ensemble, check_ensemble
from dtp.policy.inputs import check_depths, check_frames, check_instruction, check_state
from dtp.policy.saved import SavedPolicy


@dataclass(eq=False)
class Step:
    """One observation, ready for the network, with its tokens once they have been computed."""

    frames: list[Tensor]
    state: np.ndarray
    tokens: Tensor | None = None


@dataclass(eq=False)
class Memory:
    """What a policy remembers of one robot since its last reset."""

    noise: np.random.Generator
    history: deque[Step]
    instruction: str = ""
    chunk: deque[np.ndarray] = field(default_factory=deque)
    ensemble: Ensemble | None = None


class Policy:
    def __init__(
        self,
        saved: SavedPolicy,
        *,
        device: str | torch.device | None = None,
        dataset: str | None = None,
        execute: int | None = None,
        steps: int | None = None,
        ensemble: float | None = None,
        compile: bool | None = None,
        trust: bool = False,
    ) -> None:
        self.saved, embodiments = saved, saved.spec.embodiments
        if dataset is None and len(embodiments) > 1:
            raise InputError(
                "This policy was trained on several datasets, each with its own units. Say whose to act in, with "
                f"dataset= or --dataset: {', '.join(embodiments)}."
            )
        self.dataset = next(iter(embodiments)) if dataset is None else dataset
        if self.dataset not in embodiments:
            raise unknown("dataset", self.dataset, embodiments)
        self.conventions = embodiments[self.dataset].conventions
        self.window = saved.spec.window.within(self.conventions)
        """What it must be given: the inputs that it was trained with on this dataset."""
        self._actions = embodiments[self.dataset].action_normaliser()
        self._states = embodiments[self.dataset].state_normaliser() if self.window.state else None
        self.execute = saved.spec.execute if execute is None else execute
        if not 1 <= self.execute <= self.window.horizon:
            raise InputError(f"execute must be from 1 to the horizon ({self.window.horizon}), got {self.execute}.")
        weight = saved.spec.ensemble if ensemble is None else ensemble
        self.ensemble = check_ensemble(weight, self.execute, self.window.horizon)

        self.config = NetworkConfig.from_plain(saved.spec.network, trust=trust)
        if steps is not None:
            if not hasattr(self.config.head, "steps"):
                raise InputError(f"The head {type(self.config.head).__name__} has no sampling steps to set.")
            head = dataclasses.replace(self.config.head, steps=steps)  # type: ignore[type-var]
            self.config = dataclasses.replace(self.config, head=head)
        self.device = _usable_device(device)
        self.network = saved.network(self.config)
        self._engine = Engine(
            self.network, self.window, self.device, compiled=self.device.type == "cuda" if compile is None else compile
        )
        self.reset()

    @classmethod
    def load(
        cls,
        source: Location,
        device: str | torch.device | None = None,
        *,
        dataset: str | None = None,
        execute: int | None = None,
        steps: int | None = None,
        ensemble: float | None = None,
        compile: bool | None = None,
        trust: bool = False,
    ) -> Self:
        """Loads a policy folder, a run or a checkpoint, with no network access.

        Args:
            source: The folder or file.
            device: By default, a GPU if there is one.
            dataset: Whose units to act in, if the policy was trained on several.
            execute: Actions of each chunk to execute before predicting again. By default, the policy's own setting.
            steps: Denoising steps. By default, the policy's own setting.
            ensemble: Averages the chunks that cover a step, each weighing this much of the next newer one. 0 is off.
            compile: Whether to compile the blocks on the first call. By default, only on a GPU.
            trust: Allows a policy that names classes from outside dtp to import them.
        """
        saved = SavedPolicy.read(source)
        return cls(
            saved,
            device=device,
            dataset=dataset,
            execute=execute,
            steps=steps,
            ensemble=ensemble,
            compile=compile,
            trust=trust,
        )

    def reset(self, seed: int | Sequence[int] | None = None) -> None:
        """Forgets the history and the chunk. A batch takes one seed for each robot, or counts up from one seed."""
        self._seed = seed
        self._memories: list[Memory] = []

    def act(
        self,
        images: Mapping[str, ArrayLike],
        instruction: str | Sequence[str],
        state: ArrayLike | None = None,
        depths: Mapping[str, ArrayLike] | None = None,
    ) -> Float[np.ndarray, "*batch action"]:
        """The next action. Call it at every control step, even while a chunk is being executed.

        Frames are uint8 RGB of (height, width, 3), and depths are metres of (height, width). With a leading batch axis
        on these and the state, it acts for that many robots at once, on one instruction or one each.
        """
        cameras = self.window.cameras
        batched = isinstance(images, Mapping) and np.ndim(images.get(cameras[0], 0)) == 4
        frames = check_frames(images, cameras, batched=batched)
        metres = check_depths(depths, dict(zip(cameras, frames, strict=True)), self.window.depth)
        if not batched:
            frames, metres = [frame[None] for frame in frames], [depth[None] for depth in metres]
        count = len(frames[0])
        several = batched and isinstance(instruction, list | tuple)
        instructions = [check_instruction(each) for each in (instruction if several else [instruction] * count)]
        sizes = dict(zip([*cameras, "instruction"], [*map(len, frames), len(instructions)], strict=True))
        if len(set(sizes.values())) > 1:
            raise InputError(f"The inputs of a batch must be equally many, got {sizes}.")
        states = np.zeros((count, 0))
        if self.window.state:
            states = check_state(state, (count,) * batched + (self.conventions.state_size,)).reshape(count, -1)

        memories = self._current(count)
        for row, memory in enumerate(memories):
            own = {camera: each[row] for camera, each in zip(cameras, frames, strict=True)}
            own_depths = {camera: each[row] for camera, each in zip(self.window.depth, metres, strict=True)}
            self.observe(memory, own, instructions[row], states[row], own_depths)
        due = [None if memory.chunk else memory for memory in memories]
        if any(due):
            for memory, chunk in zip(memories, self.plan(due), strict=True):
                memory.chunk.extend(() if memory.chunk else chunk[: self.execute])
        actions = np.stack([memory.chunk.popleft() for memory in memories])
        return actions if batched else actions[0]

    def begin(self, seed: int | Sequence[int]) -> Memory:
        """The memory of a new episode, for callers that run several at their own pace through `observe` and `plan`."""
        return Memory(np.random.default_rng(seed), deque(maxlen=self.window.frames))

    def observe(
        self,
        memory: Memory,
        images: Mapping[str, ArrayLike],
        instruction: str,
        state: ArrayLike | None = None,
        depths: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Adds one step to the history. Only the last `window.frames` steps before each `plan` are needed."""
        frames, instruction = check_frames(images, self.window.cameras, batched=False), check_instruction(instruction)
        metres = check_depths(depths, dict(zip(self.window.cameras, frames, strict=True)), self.window.depth)
        padded = np.zeros(self.saved.spec.state_size, np.float32)
        if self._states is not None:
            size = self.conventions.state_size
            padded[:size] = self._states.normalise(check_state(state, (size,)))
        size, resize = self.window.image_size, self.conventions.resize
        # Copied, because cameras often reuse their buffer.
        step = Step([make_square(torch.from_numpy(frame.copy())[None], size, resize) for frame in frames], padded)
        step.frames += [torch.from_numpy(square_depth(depth, size, resize))[None] for depth in metres]
        memory.history.extend([step] * (1 if memory.history else self.window.frames))
        if instruction != memory.instruction:
            memory.instruction = instruction
            memory.chunk.clear()
            memory.ensemble = None
            for earlier in memory.history:
                earlier.tokens = None  # They depend on the instruction.

    @torch.inference_mode()
    def plan(self, memories: Sequence[Memory | None]) -> Float[np.ndarray, "row horizon action"]:
        """A whole chunk for each row. Rows of None are computed all the same, and their result is meaningless.

        A row's chunk depends on its place and on the number of rows only through rounding, and not at all on what
        the other rows hold. With ensembling, `execute` steps must have passed since a memory's last chunk.
        """
        stand_in = next(memory for memory in memories if memory is not None)
        rows = [memory or stand_in for memory in memories]
        reading = self._engine.read(tuple(row.instruction for row in rows))
        for age in reversed(range(self.window.frames)):
            steps = [row.history[age] for row in rows]
            if any(step.tokens is None for step in steps):
                frames = [torch.cat(camera) for camera in zip(*(step.frames for step in steps), strict=True)]
                tokens = self._engine.see(frames, torch.from_numpy(np.stack([step.state for step in steps])), reading)
                for memory, step, own in zip(memories, steps, tokens, strict=True):
                    if memory is not None and step.tokens is None:
                        step.tokens = own
        history = torch.stack([step.tokens for row in rows for step in row.history])  # type: ignore[misc]
        noise = np.zeros((len(rows), self.window.action_tokens, self.saved.spec.action_size), np.float32)
        for memory, own_noise in zip(memories, noise, strict=True):
            if memory is not None:
                own_noise[:] = self.draw_noise(memory)
        sampled = self._engine.plan(history.reshape(len(rows), -1, history.shape[-1]), torch.from_numpy(noise), reading)
        actions = self._actions.unnormalise(sampled.cpu().numpy())
        if not np.isfinite(actions).all():
            raise InputError(f"The policy from {self.saved.source} gave an action that is not finite.")
        if self.ensemble is not None:
            for memory, chunk in zip(memories, actions, strict=True):
                if memory is not None:
                    earlier = memory.ensemble
                    memory.ensemble = (
                        earlier.then(chunk, self.execute, self.ensemble) if earlier else Ensemble.of(chunk.copy())
                    )
                    chunk[:] = memory.ensemble.mean
        return actions

    def draw_noise(self, memory: Memory) -> Float[np.ndarray, "token action"]:
        """What the next chunk is sampled from."""
        return memory.noise.standard_normal((self.window.action_tokens, self.saved.spec.action_size), np.float32)

    def _current(self, count: int) -> list[Memory]:
        if not self._memories:
            seed = int(torch.randint(2**62, ())) if self._seed is None else self._seed
            seeds = seed if isinstance(seed, Sequence | np.ndarray) else range(seed, seed + count)
            self._memories = [self.begin(each) for each in seeds]
        if len(self._memories) != count:
            raise InputError(
                f"The policy is acting for a batch of {len(self._memories)}, and got {count}. Call reset()."
            )
        return self._memories


def _usable_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no GPU {device}: this machine has {torch.cuda.device_count()}. Use device cpu.")
    return device
