"""Where the time went: episodes' phases on a common axis, and what each machine was leased for."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rollmesh.viewer.records import StoredEpisode, StoredFault, StoredSpan
from rollmesh.viewer.run import Batch, RunView

PHASES = ("waiting", "resetting", "generating", "stepping", "scoring")
WINDOW = 300
"""The machines' page goes back by whole batches until it has this many episodes."""


@dataclass(frozen=True)
class Axis:
    start: float
    seconds: float

    @classmethod
    def over(cls, spans: Iterable[StoredSpan]) -> "Axis":
        ends = [moment for span in spans for moment in (span.start, span.end) if math.isfinite(moment)] or [0.0]
        return cls(min(ends), max(max(ends) - min(ends), 1e-6))

    def place(self, span: StoredSpan) -> tuple[float, float]:
        """Its left edge and its width, in percent."""
        return 100 * (span.start - self.start) / self.seconds, 100 * max(span.seconds, 0) / self.seconds

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Each with its place, in percent."""
        units = (3600, "h"), (60, "min"), (1, "s")
        unit, name = next((unit for unit in units if self.seconds >= 2 * unit[0]), (1e-3, "ms"))
        length = self.seconds / unit
        power = 10.0 ** math.floor(math.log10(length / 8))
        gap = next(power * factor for factor in (1, 2, 5, 10, 20) if length / (power * factor) <= 8)
        return [(100 * k * gap / length, f"{k * gap:g} {name}") for k in range(math.ceil(0.96 * length / gap))]


def phase_totals(spans: Iterable[StoredSpan]) -> dict[str, float]:
    totals = dict.fromkeys(PHASES, 0.0)
    for span in spans:
        totals[span.name] = totals.get(span.name, 0.0) + span.seconds
    return totals


def with_the_rest(shares: Mapping[str, float]) -> dict[str, float]:
    """A summary's shares leave out what a step does between its timed parts."""
    rest = max(0.0, 1 - sum(shares.values()))
    return {**shares, "other": shares.get("other", 0.0) + rest}


def percentages(parts: Mapping[str, float]) -> dict[str, int]:
    """Whole numbers that add up to 100, unless every part is 0. Those with the largest remainders are rounded up."""
    sizes = {name: part if 0 < part < math.inf else 0.0 for name, part in parts.items()}
    if not (whole := sum(sizes.values())):
        return dict.fromkeys(parts, 0)
    exact = {name: 100 * (size / whole) for name, size in sizes.items()}
    rounded = {name: math.floor(value) for name, value in exact.items()}
    for name in sorted(exact, key=lambda name: rounded[name] - exact[name])[: 100 - sum(rounded.values())]:
        rounded[name] += 1
    return rounded


class LeaseSpan(NamedTuple):
    """`line` is that of the episode; a faulty attempt has none."""

    span: StoredSpan
    waited: float
    batch: Batch
    line: int | None
    attempt: StoredEpisode | StoredFault


@dataclass
class MachineUse:
    """`faults` counts those of the whole run."""

    leases: list[LeaseSpan] = field(default_factory=list)
    faults: int = 0

    @property
    def leased(self) -> float:
        return sum(lease.span.seconds for lease in self.leases)

    @property
    def wait(self) -> float | None:
        return statistics.fmean(lease.waited for lease in self.leases) if self.leases else None

    @property
    def success_rate(self) -> float | None:
        scored = [lease.attempt.success for lease in self.leases if isinstance(lease.attempt, StoredEpisode)]
        return statistics.fmean(scored) if scored else None


@dataclass(frozen=True)
class Fleet:
    """The machines over the batches of `window`, and the whole run's faults, the newest first."""

    window: list[Batch]
    machines: dict[str, MachineUse]
    faults: list[tuple[Batch, StoredFault]]

    @classmethod
    def of(cls, run: RunView, last: int | None) -> "Fleet":
        """The window ends with step `last`."""
        machines = {name: MachineUse() for name in _configured(run)}
        window: list[Batch] = []
        count = 0
        for batch in reversed([batch for batch in run.batches if last is None or batch.step <= last]):
            if count >= WINDOW and batch.step != window[0].step:
                break
            window.insert(0, batch)
            count += len(entries := run.entries(batch))
            for line, attempt in run.attempts(batch, [entry for entry in entries if entry.head.machine]):
                if attempt.machine and (lease := _lease(attempt.spans)):
                    machines.setdefault(attempt.machine, MachineUse()).leases.append(
                        LeaseSpan(*lease, batch, line, attempt)
                    )
        faults = [(batch, fault) for batch in reversed(run.faulty_batches) for fault in reversed(run.faults(batch))]
        for name, number in Counter(fault.machine for _, fault in faults).items():
            if name:
                machines.setdefault(name, MachineUse()).faults = number
        return cls(window, dict(sorted(machines.items())), faults)

    @property
    def axis(self) -> Axis:
        return Axis.over(lease.span for machine in self.machines.values() for lease in machine.leases)

    @property
    def causes(self) -> list[tuple[str, int]]:
        return Counter(fault.message for _, fault in self.faults).most_common(10)


def _lease(spans: Sequence[StoredSpan]) -> tuple[StoredSpan, float] | None:
    """It lasts from the end of the wait to the end of the last phase. Also returns the wait."""
    if not spans:
        return None
    waits = [span for span in spans if span.name == "waiting"]
    start, end = waits[0].end if waits else spans[0].start, max(span.end for span in spans)
    return StoredSpan("lease", start, end - start), sum(span.seconds for span in waits)


def _configured(run: RunView) -> list[str]:
    """So that a machine which never gets a lease shows too."""
    lists = [value for key, value in run.settings.items() if re.fullmatch(r"tasks\.[^.]+\.machines", key)]
    machines = [machine for listed in lists if isinstance(listed, list) for machine in listed]
    return [str(machine["name"]) for machine in machines if isinstance(machine, dict) and "name" in machine]
