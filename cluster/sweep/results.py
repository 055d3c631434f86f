"""A sweep's trials, how they are scored, and the table that ranks them."""

import csv
import io
import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from rollmesh.cluster.sweep.space import Point
from rollmesh.config import Config
from rollmesh.config.explain import nearest
from rollmesh.errors import InputError
from rollmesh.store.files import read_lines
from rollmesh.utils.metric_keys import COMPONENT, by_task, without_components

HELD_OUT_SUCCESS, TRAINING_REWARD = "eval/*/success_rate", "train/reward_mean"


class TrialStatus(StrEnum):
    """In the order of the table."""

    FINISHED = "finished"
    STOPPED_EARLY = "stopped early"
    UNFINISHED = "unfinished"
    FAILED = "failed"
    WAITING = "waiting"


@dataclass
class Trial:
    """`folder` is an ordinary run folder."""

    point: Point
    config: Config
    folder: Path
    status: TrialStatus = TrialStatus.WAITING
    error: str = ""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def settled(self) -> bool:
        return self.status in (TrialStatus.FINISHED, TrialStatus.STOPPED_EARLY)


def rows_in(folder: Path) -> list[dict[str, Any]]:
    """A damaged file is for its own trial to report; it must not end the sweep."""
    try:
        return read_lines(folder / "metrics.jsonl")
    except (InputError, OSError):
        return []


@dataclass(frozen=True)
class Objective:
    """`metric` is a key of metrics.jsonl. A `*` in it makes it the mean of the keys that match.

    Components match only a `metric` that says `/reward/`.
    """

    metric: str
    maximise: bool = True

    @classmethod
    def choose(cls, metric: str | None, maximise: bool, configs: Sequence[Config]) -> "Objective":
        evaluated = [[entry.task for entry in config.data.eval] if config.eval.every else [] for config in configs]
        objective = cls(metric or (HELD_OUT_SUCCESS if all(evaluated) else TRAINING_REWARD), maximise)
        if "/" not in objective.metric:
            raise InputError(
                f"--metric {metric}: give a key of metrics.jsonl, as {TRAINING_REWARD} or {HELD_OUT_SUCCESS}"
            )
        for tasks in evaluated if objective.held_out else ():
            rest = objective.metric.removeprefix("eval/")
            # A task's name may hold slashes, and so may a component's.
            meant = [rest[: match.start()] for match in re.finditer(f"(?={COMPONENT})", rest)]
            meant.append(rest.rpartition("/")[0])
            if not tasks:
                raise InputError(f"--metric {metric} needs evaluation in every trial; see eval.every and data.eval")
            if not any(_matches(task, name) for task in meant for name in tasks):
                raise InputError(
                    f"--metric {metric}: give eval/TASK/NAME, with an evaluated task{nearest(meant[0], tasks)}"
                )
        return objective

    @property
    def held_out(self) -> bool:
        return self.metric.startswith("eval/")

    @property
    def by_reward(self) -> "Objective | None":
        """What decides between equal success rates, as all are where an environment never reports a success."""
        if not self.metric.endswith("/success_rate"):
            return None
        return Objective(self.metric.removesuffix("success_rate") + "reward_mean", self.maximise)

    def standings(self, rows: Sequence[dict[str, Any]]) -> dict[int, float]:
        """The `curve` as ASHA compares it, where the reward counts for less than any difference in success."""
        rewards = self.by_reward.curve(rows) if self.by_reward else {}
        return {step: score + 1e-7 * math.asinh(rewards.get(step, 0)) for step, score in self.curve(rows).items()}

    def describe(self, rows: Sequence[dict[str, Any]], step: int) -> str:
        """The score at a step; or the reward, for as long as there has been no success."""
        by_reward = self.by_reward
        shown = (
            by_reward if by_reward and step in by_reward.curve(rows) and not any(self.curve(rows).values()) else self
        )
        return f"{shown.metric} {shown.curve(rows)[step]:.4g}"

    def curve(self, rows: Sequence[dict[str, Any]]) -> dict[int, float]:
        """The score at each step that has one. Step 0 is the same model in every trial, and is left out."""
        if COMPONENT not in self.metric:
            rows = [without_components(row) for row in rows]
        keys = [key for key in dict.fromkeys(key for row in rows for key in row) if _matches(self.metric, key)]
        found = {row["step"]: [row[key] for key in keys if isinstance(row.get(key), int | float)] for row in rows}
        return {step: statistics.fmean(values) for step, values in found.items() if step and values}


@dataclass(frozen=True)
class LeaderboardRow:
    """`score` is the trial's last, and `mean` that of all its scores. Beside a success rate, `rewards` has both."""

    trial: Trial
    steps: int
    score: float | None
    mean: float | None
    note: str
    rewards: tuple[float | None, float | None] = None, None

    @classmethod
    def of(cls, trial: Trial, objective: Objective) -> "LeaderboardRow":
        rows = rows_in(trial.folder)
        dropped = sum(map(_dropped, rows))
        note = trial.error or (f"{dropped} episode(s) dropped" if dropped else "")
        score, mean = _last_and_mean(objective.curve(rows))
        rewards = _last_and_mean(objective.by_reward.curve(rows) if objective.by_reward else {})
        return cls(trial, rows[-1]["step"] if rows else 0, score, mean, note, rewards)

    @property
    def ranked(self) -> bool:
        return self.trial.settled and self.score is not None


def rank(leaderboard: Sequence[LeaderboardRow], objective: Objective) -> list[LeaderboardRow]:
    """Finished trials come first. Of equal success rates, the one reached sooner wins, and then the higher reward."""

    def key(row: LeaderboardRow) -> tuple[Any, ...]:
        sign = -1 if objective.maximise else 1
        scores = (math.inf if value is None else sign * value for value in (row.score, row.mean, *row.rewards))
        return not row.ranked, list(TrialStatus).index(row.trial.status), *scores

    return sorted(leaderboard, key=key)


def as_text(leaderboard: Sequence[LeaderboardRow], objective: Objective) -> str:
    rows = _cells(leaderboard, objective, "{:.4g}", "-")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_csv(leaderboard: Sequence[LeaderboardRow], objective: Objective) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(_cells(leaderboard, objective, "{}", ""))
    return text.getvalue()


def _cells(leaderboard: Sequence[LeaderboardRow], objective: Objective, form: str, blank: str) -> list[list[str]]:
    keys = list(leaderboard[0].trial.point)
    rewarded = any(row.rewards[0] is not None for row in leaderboard)
    by_reward = objective.by_reward if rewarded and not any(row.mean for row in leaderboard) else None
    rows = [["rank", "trial", *keys, (by_reward or objective).metric, "mean", "steps", "status", "note"]]
    for position, row in enumerate(leaderboard, 1):
        trial = row.trial
        values = row.rewards if by_reward else (row.score, row.mean)
        scores = [blank if value is None else form.format(value) for value in values]
        head = [str(position) if row.ranked else blank, trial.name, *(trial.point[key] for key in keys)]
        rows.append([*head, *scores, str(row.steps), trial.status, row.note])
    return rows


def _last_and_mean(curve: dict[int, float]) -> tuple[float | None, float | None]:
    scores = list(curve.values())
    return (scores[-1], statistics.fmean(scores)) if scores else (None, None)


def _dropped(row: dict[str, Any]) -> int:
    return row.get("rollout/dropped", 0) + sum(by_task(row, "eval", "dropped").values())


def _matches(pattern: str, text: str) -> bool:
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text) is not None
