"""DAPO's length penalty, which grows from 0 to `reward.overlong_factor` over the last tokens before the limit."""

from collections.abc import Sequence
from dataclasses import replace

from rollmesh.config.schema import RewardConfig
from rollmesh.types import Episode, Group, Observation, Outcome

COMPONENT = "overlong_penalty"


def with_length_penalty(groups: Sequence[Group], config: RewardConfig) -> list[Group]:
    """It joins each episode's final scoring, so it is stored, reported and normalised with the rest of the reward."""
    if not config.overlong_buffer:
        return list(groups)
    return [
        replace(group, episodes=tuple(_penalised(episode, group.spec.max_tokens, config) for episode in group.episodes))
        for group in groups
    ]


def _penalised(episode: Episode, max_tokens: int, config: RewardConfig) -> Episode:
    lengths = [len(call.reply) for call in episode.calls]
    # A task's turn limit may be far above what its episodes use, so the limit that always applies is a reply's.
    room = config.overlong_limit - sum(lengths) if config.overlong_limit else max_tokens - max(lengths, default=0)
    penalty = min(0.0, config.overlong_factor * (room - config.overlong_buffer) / config.overlong_buffer)
    final = episode.final or Outcome(Observation(""), done=True)
    final = replace(final, reward=final.reward + penalty, components={**final.components, COMPONENT: penalty})
    return replace(episode, final=final)
