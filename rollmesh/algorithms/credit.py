"""What the estimators take and give."""

from dataclasses import dataclass

from rollmesh.types import Episode, Reading


@dataclass(frozen=True)
class Scored:
    """An episode, with what the learner read in each call and each sampled token's KL penalty in the reward."""

    episode: Episode
    readings: tuple[Reading, ...]
    costs: tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Credit:
    """A call's advantage, for all of its tokens or for each, and the critic's targets."""

    advantage: float | tuple[float, ...]
    returns: tuple[float, ...] = ()


Credits = list[list[list[Credit]]]
"""By group, episode and call."""
