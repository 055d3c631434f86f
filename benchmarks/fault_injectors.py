"""The faults of `benchmarks.survive`. Each lands in a request, an update, a save or a recovery, and is seen to hit."""

import errno
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress

import psutil

from benchmarks.testbed import Testbed
from tests.support.commands import Command
from tests.support.machine import Work
from tests.support.processes import running, titled, wait_for

SETTLE = 1.0
OF_AN_EPISODE = ["kill Session", "kill EnvProxy", "hang environment", "block environment"]
LIGHT = [*OF_AN_EPISODE, "kill Collector", "kill WeightStore", "drop link", "fill disk"]
SLOW = ["kill Policy", "break engine", "freeze Collector", "freeze WeightStore"]
OF_THE_LEARNER = ["kill Train worker", "freeze Train worker", "kill node", "preempt node", "cut link"]
IN_A_RECOVERY = ["kill Collector", "kill WeightStore", "kill Train worker", "kill node", "drop link"]
BRIEF_SECONDS = 5
"""That a dropped link or a full disk lasts. A link that is cut stays so, and its host is replaced."""

Round = tuple[str, ...]
"""A fault, and any that strikes while the run recovers from it."""

_TITLES = {
    "EnvProxy": ":EnvProxy",
    "Policy": ":Policy",
    "Collector": "ray::Collector",
    "WeightStore": "ray::WeightStore",
    "Train worker": "ray::RayTrainWorker",
}


class FaultInjector:
    """`struck` are the attempts that a fault has cut off, of which none may be scored.

    Its methods return when the fault hit, by the monotonic clock.
    """

    def __init__(self, bed: Testbed, chance: random.Random) -> None:
        self.struck: set[str] = set()
        self._bed, self._chance = bed, chance

    def strike(self, fault: str, command: Command, owner: str) -> float:
        """During a request to an environment's server."""
        server = self._chance.choice([one for own in self._bed.servers.values() for one in own])
        operation = self._chance.choice(["reset", "step", "score"])
        pick, late = self._chance.random(), self._chance.random()
        hit: Future[tuple[float, Sequence[psutil.Process]]] = Future()

        def spring(work: Work) -> str | None:
            try:
                doomed = self._inject(fault, work, pick)
                hit.set_result((time.monotonic(), doomed))
            except Exception as error:
                hit.set_exception(error)
            if fault in (*OF_AN_EPISODE, "kill Collector"):
                self.struck.add(work.episode)
            time.sleep(0.8 * SETTLE * late)  # a machine goes on with a request whose sender has died
            return fault.partition(" ")[0] if fault.endswith("environment") else None

        server.trap(operation, owner, spring)
        command.wait_until(hit.done)
        return self._seen(fault, *hit.result())

    def interrupt(self, fault: str, command: Command, under_way: Callable[[], bool]) -> float:
        """During a phase of the driver's, which is held still meanwhile, as a tiny model's phases are so short."""
        driver = psutil.Process(command.process.pid)

        def caught() -> bool:
            if under_way():
                driver.suspend()
                wait_for(lambda: driver.status() == psutil.STATUS_STOPPED, 10)
                if under_way():
                    return True
                driver.resume()
            return False

        command.spin_until(caught)
        try:
            doomed = self._inject(fault, None, self._chance.random())
        finally:
            driver.resume()
        return self._seen(fault, time.monotonic(), doomed)

    def now(self, fault: str) -> float:
        """As soon as its part is there."""
        doomed = self._inject(fault, None, self._chance.random())
        return self._seen(fault, time.monotonic(), doomed)

    def _seen(self, fault: str, when: float, doomed: Sequence[psutil.Process]) -> float:
        bed = self._bed
        if fault in ("drop link", "fill disk"):
            time.sleep(BRIEF_SECONDS)
            bed.host.set_link(up=True)
            (bed.disk / "ballast").unlink(missing_ok=True)
        if fault in ("cut link", "preempt node"):
            wait_for(bed.host_is_given_up, 180)
        wait_for(lambda: not running(doomed), 180)
        if fault in ("kill node", "preempt node", "cut link"):
            bed.replace_host()
        return when

    def _inject(self, fault: str, work: Work | None, pick: float) -> Sequence[psutil.Process]:
        """Returns the processes that must now end: those that it killed, or those that rollmesh has to replace."""
        action, _, part = fault.partition(" ")
        if fault == "hang environment":
            return []
        if fault == "fill disk":
            return self._fill()
        if part == "link":
            self._bed.host.set_link(up=False)
            return []
        if fault == "preempt node":  # Ray announces it, as it does for a spot machine
            self._bed.host.command.process.terminate()
            return []
        if fault == "break engine":
            return [psutil.Process(_break_engine(pick))]
        if part in ("Session", "environment"):
            victims = [psutil.Process(work.pid)]
        elif part == "node":
            victims = running(self._bed.host.command.family())
        else:
            found = wait_for(lambda: titled(self._bed.processes(), _TITLES[part]))
            victims = [found[int(pick * len(found))]]
        assert victims
        for victim in victims if action != "block" else ():
            with suppress(psutil.NoSuchProcess):  # a node's processes may be quick to follow its raylet
                (victim.kill if action == "kill" else victim.suspend)()
        return victims

    def _fill(self) -> Sequence[psutil.Process]:
        try:
            with (self._bed.disk / "ballast").open("wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(2**20))
        except OSError as error:
            assert error.errno == errno.ENOSPC
        return []


def _break_engine(pick: float) -> int:
    """The engine has no process of its own to kill, so its next step fails inside the replica. Returns that pid."""
    import ray

    def sabotage(_replica: object) -> int:
        import gc
        import os

        from rollmesh.engines.runner import EngineRunner

        def step() -> None:
            raise RuntimeError("the device was lost")

        gc.unfreeze()  # Serve has put the replica out of the collector's sight
        (runner,) = (one for one in gc.get_objects() if type(one) is EngineRunner)
        runner._engine.step = step
        return os.getpid()

    replicas = sorted(
        (one for one in ray.util.list_named_actors(all_namespaces=True) if "#Policy" in one["name"]),
        key=lambda one: one["name"],
    )
    return ray.get(ray.get_actor(**replicas[int(pick * len(replicas))]).__ray_call__.remote(sabotage), timeout=30)
