"""Whether one policy is really better than another: their results, paired episode by episode."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from datamodules.errors import InputError
from datamodules.folder import differences
from datamodules.storage import Location
from dtp.evaluation.results import Results
from dtp.evaluation.scores import mean_interval
from dtp.inspection.study import load_results


@dataclass(frozen=True, repr=False)
class Comparison:
    pairs: pd.DataFrame
    """The tasks solved in a row, `before` and `after`, for each episode that both have."""
    length: int
    same_starts: bool
    unlike: list[str]
    """How the two evaluations differed, other than in their weights."""

    @property
    def difference(self) -> float:
        """After minus before: in success rate, or for chains in average length."""
        return float((self.pairs.after - self.pairs.before).mean())

    @property
    def interval(self) -> tuple[float, float]:
        return mean_interval((self.pairs.after - self.pairs.before).to_numpy(), -self.length, self.length)

    @property
    def fixed(self) -> list[int]:
        """Episodes that went further. None, unless both had the same starts."""
        return self.pairs.index[(self.pairs.after > self.pairs.before) & self.same_starts].tolist()

    @property
    def broken(self) -> list[int]:
        return self.pairs.index[(self.pairs.after < self.pairs.before) & self.same_starts].tolist()

    @property
    def headline(self) -> str:
        low, high = self.interval
        name, form = ("success rate", "{:+.1%}") if self.length == 1 else ("average length", "{:+.2f}")
        verdict = "Better" if low > 0 else "Worse" if high < 0 else "No clear difference"
        numbers = f"{form.format(self.difference)} (95% interval {form.format(low)} to {form.format(high)})"
        return f"{verdict}: {name} {numbers}, over {len(self.pairs)} episodes."

    def __repr__(self) -> str:
        counts = f" Fixed: {len(self.fixed)}. Broken: {len(self.broken)}." * self.same_starts
        return self.headline + counts + "".join(f"\nNot run alike: {line}" for line in self.unlike)


def compare(before: Results | Location, after: Results | Location) -> Comparison:
    both = [each if isinstance(each, Results) else load_results(each) for each in (before, after)]
    require_one_benchmark(both)
    columns = [pd.Series(each.chain_score.solved, [outcome["episode"] for outcome in each.episodes]) for each in both]
    pairs = pd.concat(columns, axis=1, keys=["before", "after"], join="inner").rename_axis("episode")
    if pairs.empty:
        raise InputError(f"{both[0].path} and {both[1].path} have no episode in common.")
    same_starts = all(_start_alike(both[0], both[1], episode) for episode in pairs.index[:10])
    unlike = differences(_conditions(both[0]), _conditions(both[1]))
    if not same_starts:
        unlike.insert(0, "the episodes have different starts, so none is fixed or broken")
    if len(pairs) < max(map(len, columns)):
        unlike.append(f"episodes: {len(columns[0])} and {len(columns[1])}, of which {len(pairs)} are in both")
    return Comparison(pairs, both[0].chain_score.length, same_starts, unlike)


def require_one_benchmark(everything: list[Results]) -> None:
    names = sorted({results.settings["benchmark"]["name"] for results in everything})
    if len(names) != 1:
        raise InputError(f"Only the results of one benchmark can be compared, got: {', '.join(names) or 'none'}.")


def _start_alike(first: Results, second: Results, episode: int) -> bool:
    one, other = first.rollout(episode), second.rollout(episode)
    same_shape = one.states[0].shape == other.states[0].shape and one.tasks[0]["name"] == other.tasks[0]["name"]
    return same_shape and bool(np.allclose(one.states[0], other.states[0], atol=1e-4))


def _conditions(results: Results) -> dict[str, object]:
    settings = results.settings
    acting = {key: settings["policy"].get(key) for key in ("execute", "steps", "ensemble", "options")}
    machine = {key: results.details.get(key) for key in ("renderer", "device")}
    return {key: settings[key] for key in ("benchmark", "seed", "batch_size")} | acting | machine
