"""Groups made from plain rewards, and the path that the loop takes from them to samples."""

from dataclasses import replace
from functools import cache

from rollmesh.algorithms import estimate, to_samples
from rollmesh.algorithms.rewards import chosen
from rollmesh.config import load_config
from rollmesh.types import Call, Episode, Group, GroupSpec, Observation, Outcome, ResetResult, Stop, Turn


def episode(rewards, lengths=None, final=None):
    """Every sampled token has the log-prob -1."""
    turns = tuple(Turn("", Outcome(Observation(str(index)), reward)) for index, reward in enumerate(rewards))
    calls = tuple(Call(None, 0, (9,), (1,) * n, (-1.0,) * n, 0, 1.0) for n in lengths or [1] * len(rewards))
    return Episode(ResetResult(Observation("")), calls, turns, Stop.DONE, final and Outcome(Observation(""), final))


def group(*episodes, task="task"):
    """A number stands for an episode of one turn."""
    made = tuple(one if isinstance(one, Episode) else episode([one]) for one in episodes)
    return Group(GroupSpec(task, 0, 0, len(made), 1, 1.0), made)


@cache
def _config(settings):
    return load_config([], settings)


def estimated(groups, *settings, readings=None):
    """The samples, and the advantages as they are stored."""
    config = _config(settings)
    samples = to_samples(groups, chosen(groups, config.filter), version=0)
    if readings:
        samples = [replace(sample, reading=reading) for sample, reading in zip(samples, readings, strict=True)]
    return estimate(groups, samples, config)


def advantages(groups, *settings, readings=None):
    return [sample.advantage for sample in estimated(groups, *settings, readings=readings)[0]]
