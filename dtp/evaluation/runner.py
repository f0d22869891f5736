"""`dtp eval`: fits a policy to a benchmark, plays the episodes that are missing here or on Ray, and stores them."""

from __future__ import annotations

import functools
import logging
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from datamodules.conventions import Conventions
from datamodules.errors import InputError, require_at_least, unknown
from datamodules.executor import Executor
from datamodules.folder import read_manifest
from datamodules.storage import Location, locate, locate_on_disk
from datamodules.text import progress
from datamodules.window import Window
from dtp.evaluation.benchmark import Benchmark
from dtp.evaluation.play import default_batch_size, play
from dtp.evaluation.registry import describe_benchmark, find_benchmark, require_expert
from dtp.evaluation.results import RESULTS, SCRIPTED, Results, finish_results, stored_episodes, write_rollout
from dtp.evaluation.rollout import Rollout
from dtp.serving.card import Card, is_address
from dtp.serving.remote import RemotePolicy

if TYPE_CHECKING:
    from dtp.policy.policy import Policy
    from dtp.policy.saved import PolicySpec

log = logging.getLogger(__name__)

EPISODES_PER_RAY_TASK = 10
"""At least. A task loads the policy and starts a simulator."""


def evaluate(
    benchmark: Benchmark | str,
    policy: Policy | Location,
    out: Location,
    *,
    episodes: int | range | None = None,
    seed: int = 0,
    workers: int | None = None,
    batch_size: int | None = None,
    ray: str | None = None,
    remote: Mapping[str, Any] | None = None,
    **loading: Any,
) -> Results:
    """Scores a policy, a `ws://` address that serves one, or `"scripted"` for the benchmark's expert.

    `loading` goes to `Policy.load`. `remote` adapts somebody else's served policy: see `RemoteOptions`.
    """
    benchmark, path = find_benchmark(benchmark), locate_on_disk(out, "Results")
    wanted = _numbers(benchmark, episodes)
    require_at_least(1, batch_size=batch_size, workers=workers)
    require_at_least(0, seed=seed)
    facts = benchmark.probe()
    given = {name: value for name, value in loading.items() if value is not None and value is not False}
    if remote and not is_address(policy):
        raise InputError("--remote applies only to a policy that is given as ws://HOST:PORT.")
    if ray is not None and is_address(policy):
        raise InputError("--ray does not apply to a served policy. Use --workers.")

    with ExitStack() as stack:
        loaded: Policy | RemotePolicy | None
        if is_address(policy):
            loaded = stack.enter_context(closing(_connect(benchmark, str(policy), given, remote or {})))
            benchmark = _fit(benchmark, loaded.window, loaded.card.conventions, f"The policy at {loaded.address}")
        else:
            benchmark, loaded = _load(benchmark, policy, given)
        identity = _identity(loaded)
        for name, value in benchmark.policy_options.items() if loaded else ():
            if (own := identity.get(name, 0)) != value:
                raise InputError(f"This protocol fixes {name} at {value}, got {own}.")
        if batch_size is None:
            earlier = read_manifest(locate(path))
            batch_size = (earlier and earlier.settings.get("batch_size")) or default_batch_size(
                benchmark, loaded, len(wanted)
            )
        settings = {
            "benchmark": describe_benchmark(benchmark),
            "policy": identity,
            "seed": seed,
            "batch_size": batch_size,
        }

        folder = stack.enter_context(RESULTS.claim(path, settings))
        stored = stored_episodes(path)
        if not all(episode in wanted for episode in stored):
            raise InputError(
                f"{path} already has episodes within {stored[0]}:{stored[-1] + 1}. "
                "Ask for a range that includes them, or use another folder."
            )
        remaining = sorted(set(wanted) - set(stored))
        if stored:
            log.info("Episodes already played, and kept: %d of %d.", len(stored), len(wanted))
        if remaining:
            facts |= {"episodes": len(wanted), "chain_length": benchmark.chain_length, "dtp": version("dtp")}
            folder.update(complete=False, **facts, **_provenance(loaded, benchmark))
            if ray is None:
                rollouts = play(benchmark, loaded, remaining, seed=seed, batch_size=batch_size, workers=workers)
            else:
                assert not isinstance(loaded, RemotePolicy)
                rollouts = _play_on_ray(benchmark, loaded, remaining, settings, Executor(workers=workers, ray=ray))
            with closing(rollouts):
                for rollout in progress(rollouts, "Evaluating", len(wanted), unit="episode", done=len(stored)):
                    write_rollout(path, rollout)
        results = finish_results(folder, benchmark)
    log.info("%s", results)
    return results


def _numbers(benchmark: Benchmark, episodes: int | range | None) -> range:
    if not isinstance(episodes, range):
        require_at_least(1, episodes=episodes)
        episodes = range(benchmark.episodes if episodes is None else episodes)
    if not episodes or min(episodes) < 0:
        raise InputError(f"The episodes must be A:B with 0 <= A < B, got {episodes.start}:{episodes.stop}.")
    if benchmark.max_episodes is not None and max(episodes) >= benchmark.max_episodes:
        raise InputError(f"{benchmark.conventions.name} has {benchmark.max_episodes} episodes, numbered from 0.")
    return episodes


def _play_on_ray(
    benchmark: Benchmark, policy: Policy | None, episodes: Sequence[int], settings: dict[str, Any], executor: Executor
) -> Generator[Rollout, None, None]:
    size = max(EPISODES_PER_RAY_TASK, 1 if benchmark.is_heavy else 4 * settings["batch_size"])
    pieces = [episodes[start : start + size] for start in range(0, len(episodes), size)]
    source = (policy.saved.source, policy.device.type) if policy else None
    task = functools.partial(_play_piece, benchmark, source, settings)
    for rollouts in executor.map(task, pieces, gpus=int(policy is not None and policy.device.type == "cuda")):
        yield from rollouts


def _play_piece(
    benchmark: Benchmark, source: tuple[str, str] | None, settings: dict[str, Any], episodes: Sequence[int]
) -> list[Rollout]:
    policy = None
    if source is not None:
        from dtp.policy.policy import Policy

        # The driver has loaded it, so whatever it imports is trusted.
        policy = Policy.load(*source, trust=True, **recorded_options(settings["policy"]))
    if (_identity(policy), describe_benchmark(benchmark)) != (settings["policy"], settings["benchmark"]):
        raise InputError("A Ray node sees another policy or simulator than this machine, at the same path.")
    return list(play(benchmark, policy, episodes, seed=settings["seed"], batch_size=settings["batch_size"], workers=1))


def fit_benchmark(spec: PolicySpec, benchmark: Benchmark, dataset: str | None = None) -> tuple[Benchmark, str]:
    """The benchmark as this policy needs it, and the dataset to act in. Names each mismatch that remains."""
    wanted = benchmark.conventions
    if dataset is None:
        same = [name for name, own in spec.embodiments.items() if own.conventions.name == wanted.name]
        if len(same) > 1 or (not same and len(spec.embodiments) > 1):
            raise InputError(
                f"Say whose units the policy acts in on {wanted.name}, with --dataset: "
                f"{', '.join(same or spec.embodiments)}."
            )
        (dataset,) = same or spec.embodiments
    if dataset not in spec.embodiments:
        raise unknown("dataset", dataset, spec.embodiments)
    own = spec.embodiments[dataset].conventions
    return _fit(benchmark, spec.window.within(own), own, f"A policy trained on {dataset}"), dataset


def _fit(benchmark: Benchmark, window: Window, own: Conventions, title: str) -> Benchmark:
    benchmark = benchmark.fitted_to(own)
    wanted = benchmark.conventions
    compared = {"robot": (own.robot, wanted.robot), "control rate": (own.control_hz, wanted.control_hz)}
    compared |= {f"action {key}": (value, getattr(wanted.action, key)) for key, value in own.action}
    if own.action.brief_names != wanted.action.brief_names:
        compared["action names"] = (own.action.brief_names, wanted.action.brief_names)
    if window.state:
        compared["state size"] = (own.state_size, wanted.state_size)
    problems = [
        f"{name}: the policy has {ours or 'none'}, the benchmark {theirs or 'none'}"
        for name, (ours, theirs) in compared.items()
        if ours != theirs
    ]
    problems += [
        f"camera: the policy reads {camera}, the benchmark has {', '.join(wanted.cameras)}"
        for camera in window.cameras
        if camera not in wanted.cameras
    ]
    problems += [
        f"depth: the policy reads that of {camera}, which the benchmark does not render"
        for camera in window.depth
        if camera not in benchmark.depth_cameras
    ]
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"{title} does not fit {wanted.name}:{listed}")
    return benchmark


def _connect(benchmark: Benchmark, url: str, given: dict[str, Any], options: Mapping[str, Any]) -> RemotePolicy:
    from dtp.serving.client import connect  # Needs the `serve` extra.

    if fixed := sorted(given.keys() - {"execute"}):
        raise InputError(f"{fixed[0]} cannot be set on a served policy. Set it where the server is started.")
    return connect(url, benchmark.conventions, options, given.get("execute"))


def _load(benchmark: Benchmark, policy: Policy | Location, given: dict[str, Any]) -> tuple[Benchmark, Policy | None]:
    if policy == SCRIPTED:
        if given:
            raise InputError(f"{next(iter(given))} does not apply to the scripted expert.")
        require_expert(benchmark)
        return benchmark, None
    from dtp.policy.policy import Policy  # Imports torch, which the expert does without.
    from dtp.policy.saved import SavedPolicy

    if isinstance(policy, Policy):
        if given:
            raise InputError(f"{next(iter(given))} cannot be set on a policy that is already loaded.")
        benchmark, _ = fit_benchmark(policy.saved.spec, benchmark, policy.dataset)
    else:
        saved = SavedPolicy.read(policy)
        benchmark, dataset = fit_benchmark(saved.spec, benchmark, given.get("dataset"))
        options: dict[str, Any] = {**benchmark.policy_options, **given, "dataset": dataset}
        policy = Policy(saved, **options)
    return benchmark, policy


def _card(policy: Policy | RemotePolicy) -> Card:
    return policy.card if isinstance(policy, RemotePolicy) else Card.of(policy)


def _provenance(policy: Policy | RemotePolicy | None, benchmark: Benchmark) -> dict[str, Any]:
    if policy is None:
        return {}
    card = _card(policy)
    how = policy.details if isinstance(policy, RemotePolicy) else {"source": policy.saved.source}
    how = how | {"step": card.step, "device": card.device}
    if benchmark.conventions.scenes and card.scenes is not None:
        how |= {"training_scenes": card.scenes, "scripted_data": card.scripted_data}
    return how


def _identity(policy: Policy | RemotePolicy | None) -> dict[str, Any]:
    return {"weights": SCRIPTED} if policy is None else _card(policy).identity


def recorded_options(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `Policy.load` that give the policy which results describe."""
    return {key: identity[key] for key in ("dataset", "execute", "steps")} | {"ensemble": identity.get("ensemble", 0)}
