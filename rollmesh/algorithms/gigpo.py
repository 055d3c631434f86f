"""GiGPO: GRPO's advantage, plus how each action's return compares with the others taken from the same state."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from rollmesh.algorithms import grpo, per_turn
from rollmesh.algorithms.advantage import Advantage, BatchAdvantages, Scored
from rollmesh.algorithms.rewards import normalise, turn_rewards
from rollmesh.algorithms.settings import AdvantageSettings
from rollmesh.types import Group, Observation


def compute_advantages(
    groups: Sequence[Group], scored: Sequence[Sequence[Scored]], config: AdvantageSettings
) -> BatchAdvantages:
    """The episode term counts each episode once, as in the paper, unless `reward.per_turn` is set."""
    values = grpo.advantages(groups, scored, config)
    for own, members in zip(values, scored, strict=True):
        _add_turn_terms(own, members, config)
    return [[list(map(Advantage, by_call)) for by_call in own] for own in values]


def _add_turn_terms(values: list[list[float]], members: Sequence[Scored], config: AdvantageSettings) -> None:
    returns = [_returns(member, config.algorithm.gamma) for member in members]
    charges = [per_turn.charges(member.episode, config.reward) for member in members]
    visits: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for member, one in enumerate(members):
        seen = [one.episode.opening.observation, *(turn.outcome.observation for turn in one.episode.turns)]
        for turn, observation in enumerate(seen[:-1]):
            visits[_anchor(observation)].append((member, turn))
    for places in visits.values():
        found = [returns[member][turn] - charges[member][turn] for member, turn in places]
        terms = normalise(found, config.algorithm.scale_by_std)
        for (member, turn), term in zip(places, terms, strict=True):
            values[member][turn] += config.algorithm.step_weight * term


def _returns(one: Scored, gamma: float) -> list[float]:
    """Penalties and KL are left out, since these returns get normalised. The episode term holds them."""
    returns, ahead = [], 0.0
    for reward in reversed(turn_rewards(one.episode, penalties=False)):
        returns.append(reward + ahead)
        ahead = gamma * returns[-1]
    return returns[::-1]


def _anchor(observation: Observation) -> Hashable:
    return (observation.text, tuple(observation.images)) if observation.state_key is None else observation.state_key
