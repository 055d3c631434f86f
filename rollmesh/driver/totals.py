"""The figures of summary.json, which are kept up as rows are added."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollmesh.driver.diagnoses import TimeTally
from rollmesh.utils.metric_keys import by_task, components_of, pass_rates

Row = dict[str, Any]
_MEANS = "reward_mean", "success_rate"


class Totals:
    """Episodes and their means are training's, or else the evaluation's."""

    def __init__(self, training: bool) -> None:
        self.time = TimeTally()
        self._training, self._step = training, 0
        self._counts: Counter[str] = Counter()
        self._sums = dict.fromkeys(_MEANS, 0.0)
        self._latest: dict[str, Row] = {}

    def add(self, row: Row) -> None:
        self._step = row["step"]
        self.time.add(row)
        evaluated = by_task(row, "eval", "episodes")
        self._latest |= {task: _evaluation(row, f"eval/{task}") for task in evaluated}
        prefixes = ["rollout"] if "rollout/episodes" in row else []
        for prefix in prefixes + [f"eval/{task}" for task in evaluated]:
            self._counts.update(faults=row[f"{prefix}/faults"], dropped=row[f"{prefix}/dropped"])
            if (prefix == "rollout") == self._training and (episodes := row[f"{prefix}/episodes"]):
                self._counts["episodes"] += episodes
                for name in _MEANS:
                    self._sums[name] += episodes * row[f"{'train' if self._training else prefix}/{name}"]

    def figures(self) -> dict[str, Any]:
        episodes = self._counts["episodes"]
        return {
            "steps": self._step if self._training else 0,
            **{name: self._counts[name] for name in ("episodes", "faults", "dropped")},
            **{name: total / episodes if episodes else None for name, total in self._sums.items()},
            "eval": self._latest,
        }


class RunningTotals:
    """Of a list of rows that grows. Only its last row may still change; a run that goes back gets a new list."""

    def __init__(self, training: bool) -> None:
        self._training, self._rows = training, list[Row]()
        self._settled, self._count = Totals(training), 0

    def of(self, rows: list[Row]) -> Totals:
        if rows is not self._rows:
            self._rows, self._settled, self._count = rows, Totals(self._training), 0
        for row in rows[self._count : -1]:
            self._settled.add(row)
            self._count += 1
        found = copy.deepcopy(self._settled)
        if rows:
            found.add(rows[-1])
        return found


def totals(rows: Sequence[Row], training: bool) -> dict[str, Any]:
    return RunningTotals(training).of(list(rows)).figures()


def _evaluation(row: Row, prefix: str) -> Row:
    figures = {"step": row["step"]}
    figures |= {name: row.get(f"{prefix}/{name}") for name in ("episodes", "success_rate", "reward_mean")}
    figures |= {f"pass@{k}": rate for k, rate in pass_rates(row, prefix).items()}
    if components := components_of(row, prefix):
        figures["components"] = components
    return figures
