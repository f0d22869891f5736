"""`dtp describe`: what a folder holds, as plain data and as text."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.documents import read_json
from datamodules.errors import InputError
from datamodules.folder import Folder, folders_near, read_manifest
from datamodules.mixture import Mixture, find_datasets, open_mixture
from datamodules.shards.layout import SHARDS
from datamodules.shards.reader import Shards, finished_shards
from datamodules.storage import Location, is_local, locate
from datamodules.text import table
from dtp.evaluation.results import RESULTS, load_results
from dtp.policy.folders import LAST, POLICY, RUN

OUTLIER = 10
"""An action this far out, where the 1st and 99th percentiles are at 1, is reported."""


class Description(NamedTuple):
    facts: dict[str, Any]
    text: str


def describe(
    location: Location,
    *,
    weights: Mapping[str, float] | None = None,
    only: Sequence[str] | None = None,
    windows: int | None = None,
) -> Description:
    """For shards, `weights` and `only` give the mixture, and `windows` the length of a planned run."""
    path = locate(location)
    manifest = None if is_local(path) and path.is_file() else read_manifest(path)
    kind = manifest.kind if manifest else POLICY.name if is_local(path) and path.is_file() else SHARDS.name
    if kind == RESULTS.name:
        results = load_results(location)
        return Description({"kind": kind, "complete": results.complete} | results.summary, str(results))
    if kind == POLICY.name:
        return _policy(location)
    if kind == RUN.name:
        return _run(location)
    if manifest and kind != SHARDS.name:
        return _other(Folder(path, manifest))
    near = [] if manifest else folders_near(path)
    if near and not folders_near(path, SHARDS.name):
        raise InputError(f"{path} is not one of dtp's folders. Did you mean {' or '.join(map(str, near[:10]))}?")

    folders = {name: SHARDS.open(place, unfinished=True) for name, place in find_datasets(location).items()}
    unfinished = {
        name: len(finished_shards(folder.path)) for name, folder in folders.items() if not folder.manifest.complete
    }
    notes = [f"{folders[name].path} is unfinished. Shards written: {count}." for name, count in unfinished.items()]
    facts: dict[str, Any] = {"kind": kind, "complete": not unfinished, "unfinished": unfinished, "datasets": {}}
    if len(unfinished) == len(folders):
        return Description(facts, "\n".join(notes))
    if only is None and weights is None and unfinished:
        only = [name for name in folders if name not in unfinished]
    mixture = open_mixture(location, weights, only)
    parts = {name: _dataset(name, mixture, windows) for name in mixture.datasets}
    facts["datasets"] = {name: part.facts for name, part in parts.items()}
    plan = f"The mixture, {'as configured' if weights else 'in proportion to size'}:\n{mixture.plan(windows)}"
    return Description(facts, "\n\n".join([*(part.text for part in parts.values()), plan, *notes]))


def _dataset(name: str, mixture: Mixture, windows: int | None) -> Description:
    shards, share = mixture.datasets[name], mixture.probabilities[name]
    contents, conventions = shards.contents, shards.conventions
    statistics, outliers = contents.embodiment.action_statistics.plain(), _outliers(shards)
    facts = contents.model_dump(mode="json", include={"training", "held_out", "dropped"}) | contents.embodiment.plain()
    facts |= {
        "location": shards.location,
        "shards": len(shards.names),
        "bytes": sum(contents.tar_bytes.values()),
        "image_size": shards.settings["image_size"],
        "instructions": len(shards.catalogue.instruction_bytes),
        "outliers": outliers,
        "share": share,
        "passes": windows and share * windows / contents.training.frames,
    }
    cameras = ", ".join(
        f"{role} ({len(views)} views)" if len(views) > 1 else role for role, views in conventions.cameras.items()
    )
    rows = [
        [column, *(values[n] for values in statistics.values())] for n, column in enumerate(conventions.action.names)
    ]
    lines = [
        f"{name}: {conventions.robot} at {conventions.control_hz:g} Hz, {facts['instructions']:,} instructions",
        f"Cameras: {cameras}, at most {facts['image_size']} pixels a side ({conventions.resize}).",
        f"State: {conventions.state_size} numbers.",
        shards.summary(),
        f"\nActions ({conventions.action.units}; frame: {conventions.action.frame})",
        table(["", *statistics], rows),
        *(
            f"Outlier: {each['column']} is {each['value']:.4g}, or {each['normalised']:,.0f} normalised, "
            f"at {each['place']}."
            for each in outliers
        ),
        "Training clips outliers to [-1, 1]." if outliers else f"No action is beyond {OUTLIER} times its usual range.",
    ]
    return Description(facts, "\n".join(lines))


def _outliers(shards: Shards) -> list[dict[str, Any]]:
    embodiment, found = shards.contents.embodiment, []
    for end, places in shards.contents.extremes.items():
        values = getattr(embodiment.action_statistics, end)
        normalised = embodiment.action_normaliser(clip=False).normalise(np.array(values)).tolist()
        for column, value, scaled, place in zip(
            shards.conventions.action.names, values, normalised, places, strict=True
        ):
            if abs(scaled) > OUTLIER:
                found.append({"column": column, "value": value, "normalised": scaled, "place": place})
    return found


def _policy(location: Location) -> Description:
    from dtp.policy.saved import SavedPolicy  # Imports torch, which describing data does without.

    saved = SavedPolicy.read(location)
    spec, window = saved.spec, saved.spec.window
    parameters = sum(tensor.numel() for tensor in saved.weights.values())
    parts = ", ".join(f"{part} {spec.network[part]['class_path']}" for part in ("text", "vision", "head"))
    rows = [
        [
            name,
            own.conventions.robot,
            own.conventions.control_hz or "?",
            own.conventions.action.units,
            own.conventions.action.frame,
        ]
        for name, own in spec.embodiments.items()
    ]
    lines = [
        f"{saved.source}{f', step {saved.step}' if saved.step else ''}: "
        f"{parameters:,} parameters, SHA-256 {saved.digest[:16]}",
        f"Parts: {parts}",
        f"Reads {window.frames} frames at {window.image_size} pixels: {', '.join(window.inputs)}.",
        *spec.masked_inputs(),
        f"Predicts {window.horizon} actions of {spec.action_size} numbers, and executes {spec.execute}"
        f"{f', ensembled at {spec.ensemble}' if spec.ensemble else ''}.",
        table(["acts as", "robot", "Hz", "units", "frame"], rows),
    ]
    facts = {
        "kind": POLICY.name,
        "source": saved.source,
        "step": saved.step,
        "digest": saved.digest,
        "parameters": parameters,
    }
    return Description(facts | spec.plain(), "\n".join(lines))


def _run(location: Location) -> Description:
    folder = RUN.open(location, unfinished=True)
    checkpoints = sorted(f"{path.parent.name}/{path.name}" for path in folder.path.glob("*/*.ckpt"))
    complete, origin = folder.manifest.complete, folder.manifest.details.get("origin")
    facts = {
        "kind": RUN.name,
        "complete": complete,
        "checkpoints": checkpoints,
        "origin": origin,
    } | folder.manifest.settings
    lines = [
        f"{folder.path}: a {'finished' if complete else 'running or interrupted'} run, "
        f"from {origin['given'] if origin else 'scratch'}",
        f"Checkpoints: {', '.join(checkpoints) or 'none yet'}",
    ]
    if any(name.startswith("checkpoints/step-") for name in checkpoints):
        policy = _policy(location)
        facts["policy"] = policy.facts
        lines.append(policy.text)
    return Description(facts, "\n".join(lines))


def _other(folder: Folder) -> Description:
    """The folders of `dtp-rl`, whose code lies above this, by what they say of themselves."""
    manifest, path = folder.manifest, folder.path
    facts = {"kind": manifest.kind, "complete": manifest.complete} | manifest.settings | manifest.details
    if manifest.complete and (path / "summary.json").exists():
        facts |= read_json(path / "summary.json")
    if (path / LAST).exists():
        from dtp.policy.saved import read_torch_file

        facts["step"] = read_torch_file(Path(str(path / LAST))).get("global_step")
    lines = [
        f"{path}: {manifest.kind.replace('-', ' ')}, {'finished' if manifest.complete else 'running or interrupted'}"
    ]
    shown = {key: value for key, value in facts.items() if key not in ("kind", "complete")}
    for key, value in sorted(shown.items(), key=lambda item: isinstance(item[1], dict)):
        if words := ", ".join(_leaves(value)):
            lines.append(textwrap.fill(f"{key}: {words}", 120, subsequent_indent="  ", max_lines=6))
    return Description(facts, "\n".join(lines))


def _leaves(value: object, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, f"{name}.{key}" if name else key)
    elif value is not None:
        yield f"{name}={value}" if name else str(value)
