"""Episodes a second on 1, 2 and 4 machines, and the time that a clean hand-over takes, from the machines' own logs.

Run it from the checkout's root, as `python -m benchmarks.machines`.
"""

import argparse
import contextlib
import io
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence

from tests.support.commands import DRY, Cluster
from tests.support.machine import FakeMachine, MachineSession, interleavings

STEP_SECONDS = 0.2


def measure(cluster: Cluster, count: int, jobs: int, options: argparse.Namespace) -> list[list[MachineSession]]:
    """Each machine's episodes, from when every job has had every machine."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        machines = [stack.enter_context(FakeMachine.started(STEP_SECONDS)) for _ in range(count)]
        listed = [{"name": f"vm-{one.port}", "config": {"port": one.port}} for one in machines]
        task = {"env": "tests.support.machine:Driven", "max_turns": options.turns, "machines": listed}
        settings, owners = [*DRY, f"tasks.desk={json.dumps(task)}", "run.steps=100000"], list(map(str, range(jobs)))
        commands = [
            stack.enter_context(
                cluster.train(*settings, f"run.dir={folder}/{owner}", OWNER=owner, ROLLMESH_LOCK_DIR=f"{folder}/locks")
            )
            for owner in owners
        ]
        commands[0].wait_until(lambda: all(one.scored(owner=owner) for one in machines for owner in owners))
        since = time.monotonic()
        time.sleep(options.seconds)
        played = [machine.scored(since) for machine in machines]
        for command in commands:
            command.process.terminate()
        for command in commands:
            command.status()
        assert not any(interleavings(machine.log) for machine in machines)
    return played


def rate(played: Sequence[Sequence[MachineSession]]) -> float:
    return sum((len(own) - 1) / (own[-1].start - own[0].start) for own in played)


def hand_overs(played: Sequence[Sequence[MachineSession]]) -> str:
    """From the end of one episode's last request to the start of the next episode's first."""
    gaps = [1000 * (later.start - earlier.end) for own in played for earlier, later in itertools.pairwise(own)]
    tenths = statistics.quantiles(gaps, n=10)
    return f"hand-over median {tenths[4]:.0f} ms, 90th percentile {tenths[8]:.0f} ms, of {len(gaps)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="for each row")
    parser.add_argument("--turns", type=int, default=2, help="steps in an episode")
    options = parser.parse_args()
    out, single = sys.stdout, None
    with contextlib.redirect_stdout(io.StringIO()), Cluster().started() as cluster:  # commands print as they end
        for count, jobs in (1, 1), (2, 1), (4, 1), (1, 2):
            played = measure(cluster, count, jobs, options)
            single = single or rate(played)
            speed = f"{rate(played):.2f} episodes/s, {rate(played) / single / count:.2f}x linear"
            print(f"{count} machine(s), {jobs} job(s): {speed}; {hand_overs(played)}", file=out, flush=True)


if __name__ == "__main__":
    main()
