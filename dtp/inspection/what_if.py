"""A recorded episode, replayed to one step: what a policy would do there, and how the episode would then go."""

import bisect
import copy
import dataclasses
from collections.abc import Generator
from functools import cached_property

import numpy as np
from jaxtyping import Float

from datamodules.errors import InputError, require_at_least
from datamodules.storage import Location
from dtp.evaluation.checked import CheckedSimulator
from dtp.evaluation.play import Planner
from dtp.evaluation.results import SCRIPTED, Results
from dtp.evaluation.rollout import Needs, Request, Rollout, roll_out
from dtp.evaluation.runner import fit_benchmark, recorded_options
from dtp.inspection.clips import film
from dtp.inspection.episode import Recorded
from dtp.inspection.figures import Figure
from dtp.inspection.internals import attention_figure, denoising_figure
from dtp.policy.policy import Memory, Policy
from dtp.policy.saved import SavedPolicy

PICTURE_SIZE = 400


class WhatIf:
    """The state is reached by replaying the recorded actions, because CALVIN's cannot be restored exactly."""

    def __init__(self, results: Results, rollout: Rollout, step: int, policy: Policy | Location | None) -> None:
        if not 0 <= step < len(rollout.actions):
            raise InputError(f"Episode {rollout.episode} has steps 0 to {len(rollout.actions) - 1}, got {step}.")
        self._results, self._rollout, self.step = results, rollout, int(step)
        self._task = bisect.bisect(rollout.starts, step) - 1
        self.instruction: str = rollout.tasks[self._task]["instruction"]
        self.policy = self._load(policy)
        self._simulator = CheckedSimulator(results.benchmark)
        self._request = self._replay(self._simulator, self.policy)[1]

    def chunks(self, instruction: str | None = None, samples: int = 16) -> Float[np.ndarray, "sample horizon action"]:
        """In the robot's units. The same noise is used whatever the instruction, so a change is the wording's."""
        require_at_least(1, samples=samples)
        return self.policy.plan([self._memory(instruction, seed) for seed in range(samples)])

    def fan(self, *instructions: str, samples: int = 16) -> Figure:
        """The hand's path in each sampled chunk, for the recorded instruction and then for each of these."""
        benchmark, figure = self._results.benchmark, Figure(4 * (1 + len(instructions)), 4.4)
        if benchmark.camera is None:
            raise InputError(f"To draw over a picture, {benchmark.conventions.name} needs `camera` and `hand_path`.")
        picture = self._simulator.picture(next(iter(benchmark.conventions.cameras)), PICTURE_SIZE)
        recorded = self._rollout.actions[self.step : self.step + self.policy.window.horizon]
        panels = figure.subplots(1, 1 + len(instructions), squeeze=False)[0]
        for axes, instruction in zip(panels, [self.instruction, *instructions], strict=True):
            axes.imshow(picture, extent=(0, 1, 1, 0))
            for chunk in self.chunks(instruction, samples):
                path = benchmark.camera.project(self._simulator.hand_path(chunk))
                axes.plot(*path.T, color="cyan", linewidth=1, alpha=0.6)
                axes.plot(*path[-1], "o" if chunk[-1, -1] > 0.5 else "x", color="cyan", markersize=3)
            axes.plot(*benchmark.camera.project(self._simulator.hand_path(recorded)).T, ":", color="yellow")
            axes.set(xlim=(0, 1), ylim=(1, 0), xticks=[], yticks=[])
            axes.set_title(instruction, fontsize=9, wrap=True, parse_math=False)
        figure.supxlabel("Cyan: sampled, ending open (o) or closed (x). Yellow: executed.", fontsize=8)
        return figure

    def attention(self, instruction: str | None = None) -> Figure:
        """Where the Q-Former looked, in each camera."""
        return attention_figure(self.policy, self._memory(instruction, 0))

    def denoising(self, instruction: str | None = None) -> Figure:
        """One chunk on its way from noise to actions."""
        return denoising_figure(self.policy, self._memory(instruction, 0))

    def play_on(self, policy: Policy | Location | None = None, instruction: str | None = None) -> Recorded:
        """The rest of the episode, with another policy or `"scripted"`, or with this task's instruction reworded.

        The policy gets the noise that the evaluation drew, so with nothing changed, and from the start of a chunk,
        this repeats the recording. An ensemble, though, starts afresh from here.
        """
        results, episode = self._results, self._rollout.episode
        seed, simulator = results.settings["seed"], CheckedSimulator(results.benchmark)
        try:
            if policy == SCRIPTED:  # The expert asks for nothing, so this plays to the end.
                next(roll_out(simulator, seed, episode, None, self._rollout.actions[: self.step]))
            actor = self.policy if policy is None else self._load(policy)
            playing, request = self._replay(simulator, actor)
            planner = Planner(actor, results.benchmark, seed, results.settings["batch_size"])
            planner.resume(episode, np.diff([*self._rollout.starts[: self._task + 1], self.step]).tolist())
            request = request._replace(is_first=False)
            while True:
                if instruction is not None and request.task == self._task:
                    request = request._replace(instruction=instruction)
                request = playing.send(planner.answer({episode: request})[episode])
        except StopIteration as end:
            rollout: Rollout = end.value
        results.require_recorded(self._rollout, self.step, rollout.states[self.step])
        tasks = copy.deepcopy(rollout.tasks)
        if instruction is not None:
            tasks[self._task]["instruction"] = f"{instruction} (judged as: {self.instruction})"
        return _Branch(results, dataclasses.replace(rollout, tasks=tasks), self.step)

    def _load(self, policy: Policy | Location | None) -> Policy:
        results, recorded = self._results, self._results.settings["policy"]
        if (recorded["weights"] if policy is None else policy) == SCRIPTED:
            raise InputError("The scripted expert has no chunks to look at. Give a policy: `at(step, policy)`.")
        if not isinstance(policy, Policy):
            saved = SavedPolicy.read(results.details["source"] if policy is None else policy)
            if policy is None and saved.digest != recorded["weights"]:
                raise InputError(f"{saved.source} no longer holds the evaluated weights. Use `at(step, policy)`.")
            options = recorded_options(recorded) if policy is None else {}
            options["dataset"] = fit_benchmark(saved.spec, results.benchmark, options.get("dataset"))[1]
            policy = Policy(saved, compile=False, trust=results.trust, **options)
        if fit_benchmark(policy.saved.spec, results.benchmark, policy.dataset)[0] != results.benchmark:
            raise InputError(f"The actions of {policy.saved.source} are in another frame than the recorded ones.")
        return policy

    def _replay(
        self, simulator: CheckedSimulator, policy: Policy
    ) -> tuple[Generator[Request, np.ndarray | None, Rollout], Request]:
        rollout, needs = self._rollout, Needs(policy.window, policy.execute)
        playing = roll_out(
            simulator, self._results.settings["seed"], rollout.episode, needs, rollout.actions[: self.step]
        )
        request = next(playing, None)
        self._results.require_recorded(rollout, self.step, simulator.world_state())
        assert request is not None
        return playing, request

    def _memory(self, instruction: str | None, seed: int) -> Memory:
        memory = self.policy.begin(seed)
        for images, state, depths in self._request.observations:
            self.policy.observe(memory, images, self.instruction if instruction is None else instruction, state, depths)
        return memory


class _Branch(Recorded):
    """Its video starts where it left the recording."""

    def __init__(self, results: Results, rollout: Rollout, fork: int) -> None:
        super().__init__(results, rollout)
        self._fork = fork

    @cached_property
    def video(self) -> bytes:
        camera = next(iter(self.results.benchmark.conventions.cameras))
        return film(self.results.replay(self.rollout), camera, self._fork, len(self.actions))
