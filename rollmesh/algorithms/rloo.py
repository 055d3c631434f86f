"""RLOO: an episode's advantage is its reward, less the mean of the others in its group."""

from collections.abc import Sequence

from rollmesh.algorithms.advantage import Scored
from rollmesh.algorithms.rewards import normalise


def advantages(scored: Sequence[Sequence[Scored]]) -> list[list[float]]:
    """KL is part of the reward here, since nothing scales it up. An episode alone in its group gets 0."""
    found = []
    for members in scored:
        rewards = [member.episode.reward - member.episode.penalty - member.kl_penalty for member in members]
        centred = normalise(rewards, False)
        factor = len(members) / max(len(members) - 1, 1)
        found.append([value * factor + member.episode.penalty for value, member in zip(centred, members, strict=True)])
    return found
