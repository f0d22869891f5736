"""YAML and JSON as people's editors save them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from upath import UPath

from datamodules.errors import InputError

MAX_YAML_BYTES = 2**24
MAX_YAML_VALUES = 1_000_000
"""With every alias written out."""
MAX_DEPTH = 64


def decode_text(data: bytes, source: object) -> str:
    """From UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source} is not UTF-8 text, at line {line}. Save it with that encoding.") from None


def read_text(path: Path | UPath, limit: int = -1) -> str:
    try:
        with path.open("rb") as stream:
            data = stream.read(limit)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{path} does not exist.") from error
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Give a file.") from None
    if len(data) == limit:
        raise InputError(f"{path} has {limit:,} bytes or more, which is too many. Is it the right file?")
    return decode_text(data, path)


def read_json(path: Path | UPath) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, source: object) -> Any:
    def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise ValueError(f"{key!r} is given twice. Keep one")
        return found

    try:
        return json.loads(text, object_pairs_hook=mapping)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}.") from None


def read_yaml(path: Path | UPath) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path)


def parse_yaml(text: str, source: object) -> Any:
    try:
        _check_shape(text)
        return yaml.load(text, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if mark := error.problem_mark:
            line = "".join(text.split("\n")[mark.line : mark.line + 1]).rstrip()
            advice = "\nIndent with spaces: YAML takes no tabs." * line.lstrip(" ").startswith("\t")
            problem = f"{problem}, at line {mark.line + 1}: {line!r:.100}{advice}"
        raise InputError(f"{source} is not valid YAML: {problem}") from None
    except Exception as error:  # A date or a tagged value that cannot be built raises nearly anything.
        raise InputError(f"{source} is not valid YAML: {error}") from None


@dataclass
class _Collection:
    anchor: str | None
    values_before: int
    keys: set[str] | None
    """Of a mapping."""
    children: int = 0


def _check_shape(text: str) -> None:
    """Refuses what PyYAML would accept at a price: of two equal keys it drops one, and aliases can fill any memory."""
    enclosing, sizes, values = list[_Collection](), dict[str | None, int](), 0
    for event in yaml.parse(text, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            ended = enclosing.pop()
            sizes[ended.anchor] = values - ended.values_before
        if not isinstance(event, yaml.NodeEvent):
            continue
        problem = None
        if enclosing and (keys := enclosing[-1].keys) is not None:
            enclosing[-1].children += 1
            if enclosing[-1].children % 2 and isinstance(event, yaml.ScalarEvent) and event.value != "<<":
                if event.value in keys:
                    problem = f"{event.value!r:.80} is given twice, and one would be ignored"
                keys.add(event.value)
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append(
                _Collection(event.anchor, values, set() if type(event) is yaml.MappingStartEvent else None)
            )
            sizes[event.anchor] = MAX_YAML_VALUES  # Until it ends, an alias of it would be endless.
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if values > MAX_YAML_VALUES or len(enclosing) > MAX_DEPTH:
            problem = f"with its aliases written out, it has over {MAX_YAML_VALUES:,} values or {MAX_DEPTH} levels"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
