"""GiGPO: GRPO's advantage, plus how each action's return compares with the others taken from the same state."""

from collections import defaultdict
from collections.abc import Hashable

from rollmesh.algorithms import grpo
from rollmesh.config.schema import AlgorithmConfig
from rollmesh.types import Episode, Group, Observation


def advantages(group: Group, config: AlgorithmConfig) -> list[list[float]]:
    """The episode term counts each episode once, as in the paper, however many turns it has."""
    values = grpo.advantages(group, config)
    returns = [_returns(episode, config.gamma) for episode in group.episodes]
    visits: dict[Hashable, list[tuple[int, int]]] = defaultdict(list)
    for member, episode in enumerate(group.episodes):
        seen = [episode.opening.observation, *(turn.outcome.observation for turn in episode.turns)]
        for turn, observation in enumerate(seen[:-1]):
            visits[_anchor(observation)].append((member, turn))
    for places in visits.values():
        terms = grpo.normalise([returns[member][turn] for member, turn in places], config.scale_by_std)
        for (member, turn), term in zip(places, terms, strict=True):
            values[member][turn] += config.step_weight * term
    return values


def _returns(episode: Episode, gamma: float) -> list[float]:
    """The final scoring counts as part of the last turn's reward."""
    returns, ahead = [], episode.final.reward if episode.final else 0.0
    for turn in reversed(episode.turns):
        returns.append(turn.outcome.reward + ahead)
        ahead = gamma * returns[-1]
    return returns[::-1]


def _anchor(observation: Observation) -> Hashable:
    return (observation.text, tuple(observation.images)) if observation.state_key is None else observation.state_key
