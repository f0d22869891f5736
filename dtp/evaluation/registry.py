"""Finds benchmarks by name, and describes them in plain data from which they can be made again."""

import dataclasses
import json
import pkgutil
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from datamodules.errors import InputError, unknown
from dtp.evaluation.benchmark import Benchmark, Simulator

BUILT_IN = {"calvin": "dtp.evaluation.calvin.Calvin", "tabletop": "dtp.evaluation.tabletop.Tabletop"}


def find_benchmark(benchmark: Benchmark | str, settings: Mapping[str, Any] | None = None) -> Benchmark:
    """A built-in name or a class's import path, with values for the fields of its dataclass."""
    if isinstance(benchmark, Benchmark):
        return benchmark
    if benchmark not in BUILT_IN and "." not in benchmark:
        raise unknown("benchmark", benchmark, BUILT_IN)
    try:
        kind = pkgutil.resolve_name(BUILT_IN.get(benchmark, benchmark))
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"The benchmark {benchmark} cannot be imported: {error}. Name it as module.Class.") from None
    if not (isinstance(kind, type) and issubclass(kind, Benchmark)):
        raise InputError(f"{benchmark} is not a subclass of dtp.evaluation.Benchmark.")
    names: list[str] = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    for name in settings or ():
        if name not in names:
            raise unknown(f"setting of {benchmark}", name, names)
    try:
        return TypeAdapter(kind).validate_python(settings or {}) if names else kind()
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, each['loc']))} {each['msg']}".strip() for each in error.errors())
        raise InputError(
            f"The settings of {benchmark} are not valid: {problems.replace('Value error, ', '')}"
        ) from None


def describe_benchmark(benchmark: Benchmark) -> dict[str, Any]:
    kind = type(benchmark)
    built_in = (name for name, path in BUILT_IN.items() if kind.__module__.startswith(path.rpartition(".")[0] + "."))
    fields: tuple[dataclasses.Field, ...] = dataclasses.fields(benchmark) if dataclasses.is_dataclass(benchmark) else ()
    values: dict[str, Any] = dataclasses.asdict(benchmark) if dataclasses.is_dataclass(benchmark) else {}
    settings = {field.name: values[field.name] for field in fields if field.compare}
    return {
        "name": next(built_in, f"{kind.__module__}.{kind.__qualname__}"),
        "settings": json.loads(json.dumps(settings, default=str)),
        "version": benchmark.version(),
    }


def require_expert(benchmark: Benchmark) -> None:
    if type(benchmark.simulator()).expert_action is Simulator.expert_action:
        raise InputError(f"{benchmark.conventions.name} has no scripted expert: its simulator lacks `expert_action`.")
