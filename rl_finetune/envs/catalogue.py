"""A source of objects: their names, their splits, and how to read one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from datamodules.errors import InputError, unknown
from rl_finetune.envs.body import Body

EVERYTHING = "all"


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    source: str
    """For messages."""
    names: Sequence[str]
    splits: Mapping[str, Sequence[str]]
    training: str
    """The split that is used if none is named."""
    read: Callable[[str], Body]
    aliases: Mapping[str, str] = field(default_factory=dict)

    def select(self, name: str | None, split: str | None) -> Sequence[str]:
        if name is not None:
            if (name := self.aliases.get(name, name)) not in self.names:
                raise self._lacks("object", name, self.names)
            return [name]
        splits = {EVERYTHING: self.names, **self.splits}
        if (split := split or self.training) not in splits:
            raise self._lacks("split", split, list(splits))
        if missing := [name for name in splits[split] if name not in self.names]:
            raise InputError(
                f"The split {split} lists {len(missing)} objects that are not in {self.source}: {missing[0]}"
            )
        if not splits[split]:
            raise InputError(f"The split {split} of {self.source} is empty.")
        return splits[split]

    def _lacks(self, what: str, given: str, choices: Sequence[str]) -> InputError:
        return InputError(
            f"{unknown(what, given, choices)}\nThose are in {self.source}. "
            "--objects DIR reads others: a checkout of HACMan for the paper's, or a folder of meshes."
        )
