"""What the estimators take and give."""

from dataclasses import dataclass

from rollmesh.types import Episode, ForwardResult


@dataclass(frozen=True)
class Scored:
    """An episode, with what the learner read in each call and each sampled token's KL penalty in the reward.

    An episode of a filtered group is not `trained` on, and the learner has read nothing in it.
    """

    episode: Episode
    readings: tuple[ForwardResult, ...]
    kl_penalties: tuple[tuple[float, ...], ...]
    trained: bool = True

    @property
    def kl_penalty(self) -> float:
        """The KL penalty of the whole episode."""
        return sum(map(sum, self.kl_penalties))


@dataclass(frozen=True)
class Advantage:
    """A call's advantage, for all of its tokens or for each, and the critic's targets."""

    advantage: float | tuple[float, ...]
    returns: tuple[float, ...] = ()


BatchAdvantages = list[list[list[Advantage]]]
"""By group, episode and call."""


def by_turn(score: float, episode: Episode, discount: float) -> list[float]:
    """The last turn gets the whole score, and each one before it `discount` times as much as the next."""
    return [score * discount**later for later in reversed(range(len(episode.calls)))]
