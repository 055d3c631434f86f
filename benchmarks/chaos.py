"""Kills and freezes the parts of two jobs that share one machine, and judges from that machine's own log.

Run it from the checkout's root, as `python -m benchmarks.chaos`. It exits with 1 if a guarantee was broken.
"""

import argparse
import statistics
import sys
from collections import Counter
from pathlib import Path

from benchmarks.report import reported, say
from tests.support import chaos as harness
from tests.support.chaos import JOB_FAULTS, LOCK_FAULTS, PRIVATE_FAULTS, VISITOR_FAULTS, Chaos
from tests.support.machine import interleavings


def run(folder: Path, options: argparse.Namespace) -> list[str]:
    pool = [*JOB_FAULTS, *LOCK_FAULTS, *VISITOR_FAULTS, *(PRIVATE_FAULTS if options.private else ())]
    with Chaos.started(folder, options.private, options.seed, not options.unlocked, options.settle) as chaos:
        passes = 0
        while passes < options.passes or len(chaos.machine.scored()) < options.episodes:
            for faults in [(one,) for one in options.fault] or chaos.draw(pool):
                # The first pass is the harshest; later ones also strike and thaw at any moment.
                aimed, brief = not passes or chaos.random.random() < 0.5, passes and chaos.random.random() < 0.5
                one = chaos.play(faults, aimed, brief)
                say(f"{' + '.join(faults):38} idle {one.outage:4.1f} s   both jobs back in {one.returned:4.1f} s")
            passes += 1
        violations = chaos.violations()
        owners = Counter(session.owner for session in chaos.machine.scored())
        say(f"\n{owners.total()} scored episodes: {', '.join(f'{n} by {who}' for who, n in sorted(owners.items()))}")
        say(f"{sum(len(one.faults) for one in chaos.rounds)} faults in {len(chaos.rounds)} rounds")
        say(f"{interleavings(chaos.machine.log)} interleaved episodes")
        for count in sorted({len(one.faults) for one in chaos.rounds}):
            idle = [one.outage for one in chaos.rounds if len(one.faults) == count]
            figures = f"median {statistics.median(idle):.1f} s, longest {max(idle):.1f} s"
            say(f"idle after {count} fault(s): {figures}; the bound is {count * harness.BOUND} s")
        say(f"both jobs back within {max(one.returned for one in chaos.rounds):.1f} s")
    return violations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=500, help="the fewest scored episodes")
    parser.add_argument("--passes", type=int, default=2, help="the fewest times that each fault is tried")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--private", action="store_true", help="give each job a private cluster")
    parser.add_argument("--fault", action="append", default=[], help="try only this fault; may be repeated")
    parser.add_argument("--unlocked", action="store_true", help="a control: each job names the machine differently")
    parser.add_argument("--settle", type=float, default=harness.SETTLE, help="a control, if below the late request's 2")
    options = parser.parse_args()
    with reported("chaos-") as folder:
        violations = run(folder, options)
    sys.exit("\n".join(violations) or None)


if __name__ == "__main__":
    main()
