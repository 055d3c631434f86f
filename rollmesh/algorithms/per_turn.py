"""`reward.per_turn`: each turn is a sample, as in verl-agent, so a longer episode weighs more in a baseline."""

from collections.abc import Sequence

from rollmesh.algorithms.advantage import Scored
from rollmesh.algorithms.rewards import normalise
from rollmesh.config.schema import RewardConfig
from rollmesh.types import Episode


def charges(episode: Episode, config: RewardConfig) -> list[float]:
    """What each turn is charged for being invalid. No other turn bears it."""
    return [0.0 if turn.outcome.valid else config.invalid_penalty for turn in episode.turns]


def compared(
    members: Sequence[Scored], config: RewardConfig, scale_by_std: bool, factor: float = 1.0
) -> list[list[float]]:
    """Each turn's score, which is its episode's reward less its own charge, against all of the group's turns."""
    episodes = [member.episode for member in members]
    scores = [episode.reward - episode.penalty - charge for episode in episodes for charge in charges(episode, config)]
    values = iter(normalise(scores, scale_by_std))
    return [
        [factor * next(values) + member.episode.penalty - sum(turn) for turn in member.kl_penalties]
        for member in members
    ]
