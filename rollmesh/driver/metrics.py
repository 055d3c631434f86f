"""Figures about the episodes of a batch."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rollmesh.algorithms.rewards import all_equal
from rollmesh.driver.diagnoses import SHORT_ANSWER, out_of_memory
from rollmesh.driver.totals import totals as totals
from rollmesh.types import Episode, FailureRecord, Group, Metrics, Span, Stop
from rollmesh.utils.metric_keys import COMPONENT

_PHASES = {"waiting": {"waiting"}, "generating": {"generating"}, "environment": {"resetting", "stepping", "scoring"}}


def batch_metrics(groups: Sequence[Group]) -> Metrics:
    """Means are over scored episodes, and are left out where there are none."""
    episodes = [episode for group in groups for episode in group.episodes]
    metrics = _counts("rollout", groups) | _scores("train", groups)
    if episodes:
        rewards = [episode.reward for episode in episodes]
        metrics["train/reward_std"] = statistics.pstdev(rewards)
        metrics["train/reward_max"] = max(rewards)
        metrics["rollout/episode_length"] = statistics.fmean(len(episode.turns) for episode in episodes)
        metrics["rollout/at_turn_limit"] = statistics.fmean(episode.stop is Stop.TURN_LIMIT for episode in episodes)
        metrics["rollout/at_time_limit"] = statistics.fmean(episode.stop is Stop.TIME_LIMIT for episode in episodes)
        for name, phases in _PHASES.items():
            seconds = sum(span.seconds for episode in episodes for span in episode.spans if span.name in phases)
            metrics[f"time/episode_{name}"] = seconds / len(episodes)
    if compared := [[episode.reward for episode in group.episodes] for group in groups if len(group.episodes) > 1]:
        metrics["train/varied_groups"] = statistics.fmean(not all_equal(item) for item in compared)
    if count := sum(out_of_memory(fault) for group in groups for fault in group.faults):
        metrics["rollout/out_of_memory"] = count
    if count := sum(group.dropped_by_replies for group in groups):
        metrics["rollout/dropped_by_replies"] = count
    if turns := [turn for episode in episodes for turn in episode.turns]:
        metrics["rollout/valid_actions"] = statistics.fmean(turn.outcome.valid for turn in turns)
        calls = [call for episode in episodes for call in episode.calls]
        metrics["rollout/cut_replies"] = statistics.fmean(call.cut for call in calls)
        metrics["rollout/long_cut_replies"] = statistics.fmean(
            call.cut and len(call.sampled) > SHORT_ANSWER for call in calls
        )
    return metrics | _traffic(groups) | task_metrics("train", groups)


def task_metrics(side: str, groups: Sequence[Group]) -> Metrics:
    """Each task's scores and components. A component's mean is over the episodes that have it."""
    metrics: Metrics = {}
    for task, own in _split_by_task(groups).items():
        metrics |= _scores(f"{side}/{task}", own)
        components = [episode.components for group in own for episode in group.episodes]
        for name in sorted({name for component in components for name in component}):
            values = [component[name] for component in components if name in component]
            metrics[f"{side}/{task}{COMPONENT}{name}"] = statistics.fmean(values)
    return metrics


def eval_metrics(groups: Sequence[Group]) -> Metrics:
    metrics: Metrics = {}
    for task, own in _split_by_task(groups).items():
        metrics |= task_metrics("eval", own) | _counts(f"eval/{task}", own) | _actions(f"eval/{task}", own)
        late = [episode.stop is Stop.TIME_LIMIT for group in own for episode in group.episodes]
        if any(late):
            metrics[f"eval/{task}/at_time_limit"] = statistics.fmean(late)
        if any(len(group.episodes) > 1 for group in own):
            metrics |= {f"eval/{task}/pass@{k}": value for k, value in pass_at_k(own).items()}
    return metrics


def pass_at_k(groups: Sequence[Group]) -> dict[int, float]:
    """For each k, the chance that k episodes on an item hold a success, by the unbiased estimator.

    Only scored episodes count, so an item with fewer than k of them has no part in that k's mean.
    """
    counts = [(len(group.episodes), sum(not episode.success for episode in group.episodes)) for group in groups]
    return {
        k: statistics.fmean(1 - math.comb(failed, k) / math.comb(n, k) for n, failed in counts if n >= k)
        for k in range(1, max(n for n, _ in counts) + 1)
    }


def _split_by_task(groups: Sequence[Group]) -> dict[str, list[Group]]:
    split: dict[str, list[Group]] = {}
    for group in groups:
        split.setdefault(group.spec.task, []).append(group)
    return split


def _traffic(groups: Sequence[Group]) -> Metrics:
    """Rates and shares are over the time in which the batch was played. Faulty attempts queue and lease too."""
    tokens = sum(len(call.sampled) for group in groups for episode in group.episodes for call in episode.calls)
    metrics: Metrics = {"rollout/tokens": tokens} if tokens else {}
    attempts = (attempt for group in groups for attempt in (*group.episodes, *group.faults))
    tried = [attempt for attempt in attempts if isinstance(attempt, Episode | FailureRecord) and attempt.spans]
    spans = [span for attempt in tried for span in attempt.spans]
    if not spans or (seconds := _time_in_play([attempt.spans for attempt in tried])) <= 0:
        return metrics
    metrics["time/tokens_per_second"] = tokens / seconds
    metrics["time/queue_depth"] = sum(span.seconds for span in spans if span.name == "waiting") / seconds
    if leased := [attempt for attempt in tried if attempt.machine]:
        waits = [attempt.spans[0].seconds for attempt in leased]
        held = sum(_extent(attempt.spans) for attempt in leased) - sum(waits)
        metrics["time/lease_wait"] = statistics.fmean(waits)
        metrics["time/machine_use"] = held / seconds / len({attempt.machine for attempt in leased})
    return metrics


def _extent(spans: Sequence[Span]) -> float:
    return max(span.start + span.seconds for span in spans) - min(span.start for span in spans)


def _time_in_play(attempts: Sequence[Sequence[Span]]) -> float:
    """Without the gaps between attempts, such as the night before a run was resumed."""
    seconds, until = 0.0, -math.inf
    for start, length in sorted((min(span.start for span in spans), _extent(spans)) for spans in attempts):
        seconds += max(start + length - max(start, until), 0)
        until = max(until, start + length)
    return seconds


def _counts(prefix: str, groups: Sequence[Group]) -> Metrics:
    return {
        f"{prefix}/episodes": sum(len(group.episodes) for group in groups),
        f"{prefix}/faults": sum(len(group.faults) for group in groups),
        f"{prefix}/dropped": sum(group.dropped for group in groups),
    } | _different_starts(prefix, groups)


def _different_starts(prefix: str, groups: Sequence[Group]) -> Metrics:
    """The groups whose episodes began in different states, although they had one seed."""

    def start(episode: Episode) -> object:
        seen = episode.opening.observation
        return seen.state_key or tuple((message.text, tuple(message.images)) for message in seen.messages)

    count = sum(len(set(map(start, group.episodes))) > 1 for group in groups)
    return {f"{prefix}/different_starts": count} if count else {}


def _actions(prefix: str, groups: Sequence[Group]) -> Metrics:
    """What the agent layer says of each turn, as a mean over episodes."""
    episodes = [[turn.outcome.info for turn in episode.turns] for group in groups for episode in group.episodes]
    flags = "action_is_valid", "action_is_effective"

    def is_layered(info: Mapping[str, Any]) -> bool:
        return isinstance(info.get("actions"), list) and all(isinstance(info.get(flag), int | float) for flag in flags)

    episodes = [infos for infos in episodes if infos and all(map(is_layered, infos))]
    if not episodes:
        return {}
    counts = [sum(len(info["actions"]) for info in infos) for infos in episodes]
    return {f"{prefix}/num_actions": statistics.fmean(counts)} | {
        f"{prefix}/{flag}": statistics.fmean(statistics.fmean(info[flag] for info in infos) for infos in episodes)
        for flag in flags
    }


def _scores(prefix: str, groups: Sequence[Group]) -> Metrics:
    episodes = [episode for group in groups for episode in group.episodes]
    if not episodes:
        return {}
    return {
        f"{prefix}/reward_mean": statistics.fmean(episode.reward for episode in episodes),
        f"{prefix}/success_rate": statistics.fmean(episode.success for episode in episodes),
    }
