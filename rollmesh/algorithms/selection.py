"""Chooses the items that are likeliest to give a group both successes and failures, as MoPPS does."""

from collections.abc import Sequence

import numpy as np

from rollmesh.types import GroupRecord

RECENT_GROUPS = 32


def choose_items(
    candidates: Sequence[int], past: Sequence[GroupRecord], count: int, decay: float, seed: int
) -> list[int]:
    """Draw a pass rate for each candidate from its record in `past`, and take those whose draws are nearest a half.

    MoPPS starts every item from Beta(1, 1). Here that prior has the task's recent pass rate as its mean. Else, where
    successes are rare, any item that was never played would look better than one that has passed.
    """
    recent = past[-RECENT_GROUPS:]
    rate = (sum(len(one.successes) for one in recent) + 1) / (sum(one.episodes for one in recent) + 2)
    records = {item: np.zeros(2) for item in candidates}
    for one in past:
        if one.item in records:
            records[one.item] = decay * records[one.item] + (len(one.successes), one.episodes - len(one.successes))
    passed, failed = np.array(list(records.values())).T
    draws = np.random.RandomState(seed % 2**32).beta(passed + 2 * rate, failed + 2 * (1 - rate))
    ranked = np.array(list(records))[np.argsort(np.abs(draws - 0.5), kind="stable")]
    return np.resize(ranked, count).tolist()
