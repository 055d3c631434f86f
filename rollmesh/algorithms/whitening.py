"""Gives a batch's advantages mean 0 and variance 1 over its tokens."""

from dataclasses import replace

import numpy as np

from rollmesh.algorithms.advantage import Advantage, BatchAdvantages
from rollmesh.algorithms.rewards import EPSILON, all_equal


def whitened(found: BatchAdvantages, uncharged: BatchAdvantages) -> BatchAdvantages:
    """Only calls with an advantage for each token take part. `uncharged` are the same advantages without KL.

    One episode alone is left as it is: centring it would erase whether it went well. What differs by KL alone is not
    scaled up, since that may be mere rounding between sampler and learner.
    """

    def flat(advantages: BatchAdvantages) -> list[float]:
        return [value for group in advantages for calls in group for call in calls for value in _by_token(call)]

    if sum(bool(calls and _by_token(calls[0])) for group in found for calls in group) < 2:
        return found
    values = np.array(flat(found))
    mean, factor = values.mean(), 1 / (values.std(ddof=1) + EPSILON)
    if all_equal(flat(uncharged)):
        factor = 0.0 if all_equal(values.tolist()) else 1.0

    def white(call: Advantage) -> Advantage:
        if not _by_token(call):
            return call
        return replace(call, advantage=tuple(((call.advantage - mean) * factor).tolist()))

    return [[list(map(white, calls)) for calls in group] for group in found]


def _by_token(call: Advantage) -> tuple[float, ...]:
    return call.advantage if isinstance(call.advantage, tuple) else ()
