"""Episodes as stored: one JSON object each."""

from collections.abc import Iterator, Sequence
from typing import Any

from rollmesh.algorithms import Advantages
from rollmesh.store.files import FORMAT
from rollmesh.types import Group, Outcome


def outcome_record(outcome: Outcome) -> dict[str, Any]:
    return {
        "observation": outcome.observation.text,
        "reward": outcome.reward,
        "done": outcome.done,
        "success": outcome.success,
        "valid": outcome.valid,
        "info": outcome.info,
    }


def episode_records(step: int, groups: Sequence[Group], advantages: Advantages | None) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        for index, episode in enumerate(group.episodes):
            by_call = advantages[number][index] if advantages else [None] * len(episode.calls)
            yield {
                "format": FORMAT,
                "step": step,
                "task": group.spec.task,
                "item": group.spec.item,
                "group": number,
                "reward": episode.reward,
                "success": episode.success,
                "stop": episode.stop,
                "system_prompt": episode.opening.system_prompt,
                "tools": episode.opening.tools,
                "observation": episode.opening.observation.text,
                "turns": [{"reply": turn.reply, **outcome_record(turn.outcome)} for turn in episode.turns],
                "final": episode.final and outcome_record(episode.final),
                "calls": [{**vars(call), "advantage": a} for call, a in zip(episode.calls, by_call, strict=True)],
            }
