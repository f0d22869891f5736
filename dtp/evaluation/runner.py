"""The evaluation loop: simulators in parallel processes, served in batches by one policy."""

from __future__ import annotations

import hashlib
import json
import logging
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

from datamodules.errors import InputError, require_at_least, unknown
from datamodules.executor import available_cores
from datamodules.folder import read_manifest
from datamodules.order import mix
from datamodules.storage import Location, locate, locate_on_disk
from datamodules.text import progress
from dtp.evaluation.benchmark import Benchmark
from dtp.evaluation.registry import describe_benchmark, find_benchmark, require_expert
from dtp.evaluation.results import RESULTS, Results, finish_results, stored_episodes, write_rollout
from dtp.evaluation.rollout import Needs, Request, Rollout
from dtp.evaluation.workers import Worker

if TYPE_CHECKING:
    from dtp.policy.policy import Memory, Policy
    from dtp.policy.saved import PolicySpec

log = logging.getLogger(__name__)

SCRIPTED = "scripted"
BATCH_SIZE = 32


def evaluate(
    benchmark: Benchmark | str,
    policy: Policy | Location,
    out: Location,
    *,
    episodes: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    batch_size: int | None = None,
    **loading: Any,
) -> Results:
    """Scores a policy, or `"scripted"` for the benchmark's expert. `loading` goes to `Policy.load`."""
    benchmark, path = find_benchmark(benchmark), locate_on_disk(out, "Results")
    count = benchmark.episodes if episodes is None else episodes
    if batch_size is None:
        earlier = read_manifest(locate(path))
        batch_size = (earlier and earlier.settings.get("batch_size")) or min(count, BATCH_SIZE)
    require_at_least(1, episodes=count, batch_size=batch_size, workers=workers)
    require_at_least(0, seed=seed)
    loaded = _load(benchmark, policy, loading)
    settings = {
        "benchmark": describe_benchmark(benchmark),
        "policy": _identity(loaded),
        "seed": seed,
        "batch_size": batch_size,
    }

    with RESULTS.claim(path, settings) as folder:
        stored = stored_episodes(path)
        if stored and max(stored) >= count:
            raise InputError(
                f"{path} already has episodes up to {max(stored)}. "
                f"Ask for at least {max(stored) + 1}, or use another folder."
            )
        remaining = sorted(set(range(count)) - set(stored))
        if stored:
            log.info("Episodes already played, and kept: %d of %d.", len(stored), count)
        if remaining:
            how = (
                {"source": loaded.saved.source, "step": loaded.saved.step, "device": str(loaded.device)}
                if loaded
                else {}
            )
            folder.update(complete=False, episodes=count, dtp=version("dtp"), **how)
            with closing(
                play(benchmark, loaded, remaining, seed=seed, batch_size=batch_size, workers=workers)
            ) as rollouts:
                for rollout in progress(rollouts, "Evaluating", count, unit="episode", done=len(stored)):
                    write_rollout(path, rollout)
        results = finish_results(folder)
    log.info("%s", results)
    return results


def play(
    benchmark: Benchmark,
    policy: Policy | None,
    episodes: Sequence[int],
    *,
    seed: int,
    batch_size: int,
    workers: int | None,
) -> Generator[Rollout, None, None]:
    """Yields the episodes as they finish.

    Episode n always takes row n % batch_size of a full batch, so even its rounding is the same whichever other
    episodes are running, in however many processes.
    """
    needs = Needs(policy.window, policy.execute) if policy else None
    queues: dict[int, list[int]] = {}
    for episode in episodes:
        queues.setdefault(episode % batch_size, []).append(episode)
    memories: dict[int, Memory] = {}
    rows = list(queues.items())
    count = min(workers or available_cores(), len(rows))
    with ExitStack() as stack:
        pool = [
            stack.enter_context(closing(Worker(benchmark, seed, needs, dict(rows[n::count])))) for n in range(count)
        ]
        while True:
            requests: dict[int, Request] = {}
            for worker in pool:
                reply = worker.receive()
                requests |= reply.requests
                yield from reply.finished
            if not requests:
                return
            chunks = _answer(policy, requests, memories, seed, batch_size) if policy else dict.fromkeys(requests)
            for worker in pool:
                worker.send(chunks)


def _answer(
    policy: Policy, requests: dict[int, Request], memories: dict[int, Memory], seed: int, batch_size: int
) -> dict[int, np.ndarray | None]:
    for row, request in requests.items():
        if request.is_first:
            memories[row] = policy.begin(noise_seed(seed, request.episode, request.task))
        for images, state in request.observations:
            policy.observe(memories[row], images, request.instruction, state)
    chunks = policy.plan([memories[row] if row in requests else None for row in range(batch_size)])
    return {row: chunks[row] for row in requests}


def noise_seed(seed: int, episode: int, task: int = 0) -> int:
    """The seed of the policy's noise for one task, as `Policy.reset` takes it."""
    return mix(seed, episode, task)


def choose_dataset(spec: PolicySpec, benchmark: Benchmark, dataset: str | None = None) -> str:
    """The policy's dataset to act in. Refuses a policy that does not fit the benchmark, naming each mismatch."""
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
    compared = {"robot": (own.robot, wanted.robot), "control rate": (own.control_hz, wanted.control_hz)}
    compared |= {f"action {key}": (value, getattr(wanted.action, key)) for key, value in own.action}
    if spec.window.state:
        compared["state size"] = (own.state_size, wanted.state_size)
    problems = [
        f"{name}: the policy has {ours}, the benchmark {theirs}"
        for name, (ours, theirs) in compared.items()
        if ours != theirs
    ]
    problems += [
        f"camera: the policy reads {camera}, the benchmark has {', '.join(wanted.cameras)}"
        for camera in spec.window.cameras
        if camera not in wanted.cameras
    ]
    if problems:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"A policy trained on {dataset} does not fit {wanted.name}:{listed}")
    return dataset


def _load(benchmark: Benchmark, policy: Policy | Location, loading: dict[str, Any]) -> Policy | None:
    given = [name for name, value in loading.items() if value is not None and value is not False]
    if policy == SCRIPTED:
        if given:
            raise InputError(f"{given[0]} does not apply to the scripted expert.")
        require_expert(benchmark)
        return None
    from dtp.policy.policy import Policy  # Imports torch, which the expert does without.
    from dtp.policy.saved import SavedPolicy

    if isinstance(policy, Policy):
        if given:
            raise InputError(f"{given[0]} cannot be set on a policy that is already loaded.")
        choose_dataset(policy.saved.spec, benchmark, policy.dataset)
        return policy
    saved = SavedPolicy.read(policy)
    loading["dataset"] = choose_dataset(saved.spec, benchmark, loading.get("dataset"))
    return Policy(saved, **loading)


def _identity(policy: Policy | None) -> dict[str, Any]:
    if policy is None:
        return {"weights": SCRIPTED}
    return {
        "weights": policy.saved.digest,
        "spec": hashlib.sha256(json.dumps(policy.saved.spec.plain(), sort_keys=True).encode()).hexdigest()[:16],
        "dataset": policy.dataset,
        "execute": policy.execute,
        "steps": getattr(policy.config.head, "steps", None),
    }
