"""RLOO: an episode's advantage is its reward, less the mean of the others in its group."""

from collections.abc import Sequence

from rollmesh.algorithms import per_turn
from rollmesh.algorithms.advantage import Advantage, BatchAdvantages, Scored
from rollmesh.algorithms.rewards import normalise
from rollmesh.algorithms.settings import AdvantageSettings


def compute_advantages(
    scored: Sequence[Sequence[Scored]], config: AdvantageSettings
) -> BatchAdvantages | list[list[float]]:
    if not config.reward.per_turn:
        return advantages(scored)
    found = []
    for members in scored:
        turns = sum(len(member.episode.turns) for member in members)
        values = per_turn.compared(members, config.reward, False, factor=turns / max(turns - 1, 1))
        found.append([list(map(Advantage, by_call)) for by_call in values])
    return found


def advantages(scored: Sequence[Sequence[Scored]]) -> list[list[float]]:
    """KL is part of the reward here, since nothing scales it up. An episode alone in its group gets 0."""
    found = []
    for members in scored:
        rewards = [member.episode.reward - member.episode.penalty - member.kl_penalty for member in members]
        centred = normalise(rewards, False)
        factor = len(members) / max(len(members) - 1, 1)
        found.append([value * factor + member.episode.penalty for value, member in zip(centred, members, strict=True)])
    return found
