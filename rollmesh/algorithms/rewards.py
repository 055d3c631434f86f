"""What happens to rewards before any algorithm sees them: normalising, and choosing the groups to train on."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from rollmesh.algorithms import overlong
from rollmesh.algorithms.settings import AdvantageSettings
from rollmesh.config.schema import FilterConfig
from rollmesh.errors import InputError
from rollmesh.types import Episode, Group, Outcome

EPSILON = 1e-6
_ASYMMETRIC_BOUNDS = -1.0, 3.0


def all_equal(rewards: Sequence[float]) -> bool:
    # The same rewards summed in another order differ in the last bits. Adam would scale that noise up to a full step.
    return len(rewards) < 2 or max(rewards) - min(rewards) <= 1e-12 * max(1.0, *map(abs, rewards))


def normalise(rewards: Sequence[float], scale_by_std: bool = True) -> list[float]:
    """Rewards less their mean, over their sample standard deviation plus `EPSILON`."""
    if all_equal(rewards):
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    scale = statistics.stdev(rewards) + EPSILON if scale_by_std else 1.0
    return [(reward - mean) / scale for reward in rewards]


def turn_rewards(episode: Episode, penalties: bool = True) -> list[float]:
    """The final scoring counts as part of the last turn's reward."""

    def earned(outcome: Outcome) -> float:
        return outcome.reward if penalties else outcome.reward - outcome.penalty

    rewards = [earned(turn.outcome) for turn in episode.turns]
    if rewards and episode.final:
        rewards[-1] += earned(episode.final)
    return rewards


def scores(groups: Sequence[Group], totals: Sequence[Sequence[float]], config: AdvantageSettings) -> list[list[float]]:
    """Each episode's total, normalised as `config.reward` says. Its penalty is left out of that, and added after."""
    method = config.reward.normalize
    if method == "identity":
        return [list(own) for own in totals]
    pools: dict[Hashable, list[int]] = defaultdict(list)
    for number, group in enumerate(groups):
        pools[{"group": number, "task": group.spec.task, "batch": None}[config.reward.grouping]].append(number)
    scaled = config.algorithm.scale_by_std if method == "auto" else method != "mean"
    low, high = _ASYMMETRIC_BOUNDS if method == "asym_clip" else (-math.inf, math.inf)
    result: list[list[float]] = [[] for _ in groups]
    for numbers in pools.values():
        members = [
            (number, total, episode.penalty)
            for number in numbers
            for total, episode in zip(totals[number], groups[number].episodes, strict=True)
        ]
        values = normalise([total - penalty for _, total, penalty in members], scaled)
        for (number, _, penalty), value in zip(members, values, strict=True):
            result[number].append(min(max(value, low), high) + penalty)
    return result


def chosen(groups: Sequence[Group], config: FilterConfig) -> list[bool]:
    """Whether each group is trained on. A task keeps its share rounded down, and at least one; ties go to the first."""
    rewards = [[_measure(episode, config.metric) for episode in group.episodes] for group in groups]
    spreads = [0.0 if all_equal(own) else statistics.stdev(own) for own in rewards]
    kept: set[int] = set()
    for task in {group.spec.task for group in groups}:
        numbers = [number for number, group in enumerate(groups) if group.spec.task == task]
        count = max(1, math.floor(round(config.keep * len(numbers), 9)))
        eligible = [number for number in numbers if rewards[number] and (spreads[number] or not config.drop_equal)]
        kept.update(sorted(eligible, key=spreads.__getitem__, reverse=config.by == "std")[:count])
    return [number in kept for number in range(len(groups))]


def up_to(wanted: Counter[str], groups: Sequence[Group], kept: Sequence[bool]) -> tuple[list[bool], Counter[str]]:
    """Of each task's kept groups, the first that it has room for; and how many each task still lacks."""
    lacking, taken = wanted.copy(), []
    for group, on in zip(groups, kept, strict=True):
        taken.append(on and lacking[group.spec.task] > 0)
        lacking[group.spec.task] -= taken[-1]
    return taken, +lacking


def check_metric(groups: Sequence[Group], config: FilterConfig) -> None:
    """Refuse a component that a task does not report, since all of its groups would look alike."""
    if config.metric in ("reward", "success", "acc"):
        return
    reported: dict[str, set[str]] = defaultdict(set)
    for group in groups:
        for episode in group.episodes:
            reported[group.spec.task].update(episode.components)
    for task, names in reported.items():
        if config.metric not in names:
            raise InputError(
                f"filter.metric: no episode of task {task} has a component {config.metric!r}; it may be "
                + ", ".join(["reward", "success", *sorted(names)])
            )


def _measure(episode: Episode, metric: str) -> float:
    if metric == "reward":
        return episode.reward
    if metric == "acc" and metric not in episode.components:  # as in verl, where a reward is a plain number
        return episode.reward - episode.components.get(overlong.COMPONENT, 0.0)
    return float(episode.success) if metric == "success" else episode.components.get(metric, 0.0)
