"""The reward. Nothing is earned unless every service is healthy at the end."""

import re
from collections.abc import Sequence

from rollmesh.envs.incident.faults import KINDS, Fault

REPAIR, DIAGNOSIS = 0.6, 0.4
STRAY_WRITE = 0.1
"""So that rolling everything back pays less than finding out what broke."""
LEAST = 0.1
"""However clumsy, a repair is worth more than none."""
INVALID = -0.02


def causes_in(text: str) -> list[str]:
    spaced = re.sub(r"[\s_-]+", " ", text.lower())
    return [name for name in KINDS if re.search(rf"\b{name.replace('_', ' ')}\b", spaced)]


def stray_writes(fault: Fault, writes: Sequence[str]) -> int:
    return sum(target not in (fault.target, *KINDS[fault.name].also) for target in writes)


def reward(repaired: bool, diagnosed: bool, strays: int, grade: float = 1.0) -> float:
    """A judge's `grade` decides half of the diagnosis, so the most that fooling it can gain is that."""
    if not repaired:
        return 0.0
    return round(max(LEAST, REPAIR + diagnosed * DIAGNOSIS * (1 + grade) / 2 - STRAY_WRITE * strays), 6)
