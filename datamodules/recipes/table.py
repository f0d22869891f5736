"""Finds recipes: by name, in a user's YAML file, or from a dataset's schema."""

import functools
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

import yaml

from datamodules.documents import parse_yaml, read_yaml
from datamodules.errors import InputError, unknown
from datamodules.recipes.recipe import Recipe
from datamodules.sources.schema import Schema
from datamodules.storage import Location, locate

RESIZED_COPY = (256, 256)
"""`rlds_dataset_mod` stretches every frame to this size and corrects BGR, under the same name and version."""


@functools.cache
def built_in_recipes() -> dict[str, Recipe]:
    table = parse_yaml((files(__package__) / "open_x.yaml").read_text("utf-8"), "open_x.yaml")
    return {name: Recipe.parse({"name": name} | entry, name) for name, entry in table.items()}


def find_recipe(name: str) -> Recipe | None:
    return next((recipe for recipe in built_in_recipes().values() if name in (recipe.name, *recipe.aliases)), None)


def load_recipe(name_or_file: Location) -> Recipe:
    """A built-in recipe, or the one in a YAML file."""
    if recipe := find_recipe(str(name_or_file)):
        return recipe
    path = locate(name_or_file)
    if path.suffix.lower() not in (".yaml", ".yml") and not path.is_file():
        raise unknown("recipe", str(name_or_file), built_in_recipes())
    table = read_yaml(path)
    match list(table.items()) if isinstance(table, dict) else None:
        case [(name, dict(entry))]:
            return Recipe.parse(_with_base(entry) | {"name": str(name)}, path)
    raise InputError(f"{path} must hold one entry: the dataset's name, with its recipe indented under it.")


def _with_base(entry: dict[str, Any]) -> dict[str, Any]:
    if "base" not in entry:
        return entry
    name = str(entry.pop("base"))
    if (base := find_recipe(name)) is None:
        raise unknown("base recipe", name, built_in_recipes())
    return base.plain() | {"aliases": (), "url": None} | entry


def misfits(recipe: Recipe, schema: Schema) -> list[str]:
    """What the recipe reads that the data does not have."""
    needs: Mapping[str, tuple[str, ...]] = {
        **{f"steps/{key}": ("number",) for key in recipe.numeric_keys},
        **{f"steps/{key}": ("image",) for key in recipe.image_keys},
        f"steps/{recipe.instruction}": ("text", "number"),
        **{rule.key: ("number" if isinstance(rule.equals, int) else "text",) for rule in recipe.drop},
    }
    return [f"{key} ({kinds[0]})" for key, kinds in needs.items() if key not in schema or schema[key].kind not in kinds]


def recognise(schema: Schema, declared_name: str) -> Recipe:
    """The built-in recipe for this schema. The name in `dataset_info.json` only settles what the schema cannot."""
    fitting = [
        recipe
        for recipe in built_in_recipes().values()
        if not misfits(recipe, schema)
        and all(f"steps/{key}" in schema and schema[f"steps/{key}"].size == n for key, n in recipe.signature.items())
    ]
    named = [recipe for recipe in fitting if declared_name in (recipe.name, *recipe.aliases)]
    certain = named or [recipe for recipe in fitting if not recipe.common_schema]
    if len(certain) == 1:
        return certain[0]
    if fitting:
        names = ", ".join(recipe.name for recipe in fitting)
        advice = f"It has the fields of {names}, but so do other datasets. If it is one of those, pass --recipe NAME."
    else:
        advice = "No built-in recipe fits it."
    fields = "".join(f"\n  {key}: {field}" for key, field in sorted(schema.items()))
    raise InputError(
        f"Cannot tell what the fields of {declared_name!r} mean. {advice}\n\nIts fields:{fields}\n\n"
        f"A recipe to start from. Check each line, save it, and pass --recipe FILE:\n\n{_draft(schema, declared_name)}"
    )


def adapt_to_copy(recipe: Recipe, schema: Schema) -> Recipe:
    """The recipe for this copy of the data, whose frames may have been stretched and their colours corrected."""
    height, width = schema[f"steps/{recipe.image_keys[0]}"].shape[:2]
    if recipe.frame_size in (None, (height, width)) or height is None or width is None:
        return recipe
    if (height, width) == RESIZED_COPY:
        return recipe.model_copy(update={"resize": "stretch", "colour_order": "rgb"})
    if recipe.colour_order == "bgr":
        raise InputError(
            f"{recipe.name} is published in BGR at {recipe.frame_size}, but this copy is {(height, width)}, so its "
            "colours may have been corrected. Look at a frame, then pass --recipe with a file such as:\n\n"
            f"{recipe.name}: {{base: {recipe.name}, frame_size: [{height}, {width}], colour_order: rgb}}"
        )
    return recipe.model_copy(update={"resize": "stretch"}) if height == width else recipe


def _draft(schema: Schema, name: str) -> str:
    steps = {key.removeprefix("steps/"): field for key, field in sorted(schema.items()) if key.startswith("steps/")}
    images = [key for key, field in steps.items() if field.kind == "image" and field.shape[-1] == 3]
    numbers = [key for key, field in steps.items() if field.kind == "number"]
    wrists = [key for key in images if "wrist" in key or "hand" in key]
    outside = [key for key in images if key not in wrists]
    actions = [key for key in numbers if key.split("/")[0] == "action"]
    entry = {
        "robot": "NAME THE ROBOT",
        "control_hz": "GIVE THE RATE",
        "cameras": dict(zip(["primary", "wrist"], outside[:1] + wrists[:1], strict=False)),
        "instruction": next((key for key, field in steps.items() if field.kind == "text"), "NAME THE FIELD"),
        "action": [{"key": key} for key in actions or ["NAME THE FIELD"]],
        "action_space": {"names": [f"a{column}" for column in range(sum(steps[key].size for key in actions))]},
        "state": [{"key": key} for key in numbers if key.endswith("/state")],
    }
    return yaml.safe_dump({name: entry}, sort_keys=False, default_flow_style=None, allow_unicode=True)
