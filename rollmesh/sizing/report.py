"""A plan in words."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """`lines` are for the terminal. A run with less than a tenth to spare has a `remedy`.

    A `hopeless` one cannot make an update, however short its episodes are.
    """

    lines: list[str]
    verdict: str
    remedy: str
    fits: bool
    hopeless: bool
    budget: int
