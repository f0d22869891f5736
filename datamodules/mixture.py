"""The datasets of a run, and the share of the windows that each one gets."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from datamodules.errors import InputError, unknown
from datamodules.folder import read_manifest
from datamodules.recipes.table import find_recipe
from datamodules.shards.layout import SHARDS
from datamodules.shards.reader import Shards, conventions_of
from datamodules.storage import Location, locate, names_in
from datamodules.text import table

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mixture:
    datasets: dict[str, Shards]
    probabilities: dict[str, float]

    def plan(self, windows: int | None = None) -> str:
        """A table of the shares, and of the passes that a run of so many windows makes over each dataset."""
        header = [
            "dataset",
            "episodes",
            "windows",
            "held out",
            "share",
            "passes" if windows else "passes per 1M windows",
        ]
        rows = []
        for name, shards in self.datasets.items():
            training, share = shards.contents.training, self.probabilities[name]
            passes = share * (windows or 10**6) / training.frames
            rows.append(
                [
                    name,
                    training.episodes,
                    training.frames,
                    shards.contents.held_out.frames,
                    f"{share:.2%}",
                    f"{passes:,.2f}",
                ]
            )
        return table(header, rows)


def find_datasets(root: Location) -> dict[str, str]:
    """The shard folders in `root`, or `root` itself, each under its dataset's name.

    Folders that hold the same dataset go by their own names instead.
    """
    path = locate(root)
    children = [path / name for name in names_in(path) if not name.startswith(".")]
    found = (
        [path]
        if read_manifest(path)
        else [child for child in children if (held := read_manifest(child)) and held.kind == SHARDS.name]
    )
    folders = [SHARDS.open(child, unfinished=True) for child in found or [path]]
    names = [conventions_of(folder).name for folder in folders]
    uses = Counter(
        names + [folder.path.name for name, folder in zip(names, folders, strict=True) if name != folder.path.name]
    )
    return dict(
        sorted(
            (name if uses[name] == 1 else folder.path.name, str(folder.path))
            for name, folder in zip(names, folders, strict=True)
        )
    )


def open_mixture(
    root: Location, weights: Mapping[str, float] | None = None, only: Sequence[str] | None = None
) -> Mixture:
    """Without `weights`, every dataset in `root` in proportion to its size. `only` lists the ones to use."""
    found = find_datasets(root)
    folder_names = {location.rpartition("/")[2]: name for name, location in found.items()}

    def resolve(name: str) -> str:
        """A dataset may be called by its name, its folder's name, or an alias of its recipe."""
        if name in found or name in folder_names:
            return name if name in found else folder_names[name]
        return recipe.name if (recipe := find_recipe(name)) else name

    if weights is not None:
        if not weights or not all(0 <= weight < float("inf") for weight in weights.values()):
            raise InputError(f"The mixture's weights must be finite and not negative, got {dict(weights)}.")
        weights = {resolve(name): weight for name, weight in weights.items()}
    listed = list(weights or found)
    if only is None and weights and list(found.values()) == [str(locate(root))] and listed != list(found):
        log.info("%s is a single dataset, so it is the whole mixture.", root)
        weights, listed = None, list(found)
    if only is not None:
        for name in only:
            if resolve(name) not in listed:
                raise unknown("dataset of this mixture", name, listed)
        listed = [name for name in listed if name in map(resolve, only)]
    listed = [name for name in listed if weights is None or weights[name] > 0]
    if not listed:
        raise InputError("The mixture has no dataset with a weight above zero.")
    if missing := [name for name in listed if name not in found]:
        present = ",".join(name for name in listed if name in found)
        advice = f", or list the ones to use: --data.datasets '[{present}]'" if present else ""
        raise InputError(
            f"{root} lacks {len(missing)} of the mixture's datasets: {', '.join(missing)}.\n"
            f"It has: {', '.join(found)}. Convert the others into it{advice}"
        )
    datasets = {name: Shards.open(found[name]) for name in sorted(listed)}
    shares = {name: weights[name] if weights else shards.contents.training.frames for name, shards in datasets.items()}
    return Mixture(datasets, {name: share / sum(shares.values()) for name, share in shares.items()})
