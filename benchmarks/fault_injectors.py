"""The faults of `benchmarks.survive`. Each lands in a request, an update or a save, and is seen to have hit."""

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
LIGHT = ["kill Session", "kill EnvProxy", "hang environment", "block environment"]
SLOW = ["kill Policy", "break engine"]
FATAL = {
    "kill Collector": "Collector",
    "kill WeightStore": "WeightStore",
    "kill Train worker": "Learner",
    "kill node": "Learner",
    "fill disk": "No space left",
}
"""These end the command, whose message must then hold the given words."""

Round = tuple[str, ...]
"""Faults that strike together."""

_TITLES = {
    "EnvProxy": ":EnvProxy",
    "Policy": ":Policy",
    "Collector": "ray::Collector",
    "WeightStore": "ray::WeightStore",
    "Train worker": "ray::RayTrainWorker",
}


class FaultInjector:
    """`struck` are the attempts that a fault has cut off, of which none may be scored."""

    def __init__(self, bed: Testbed, chance: random.Random) -> None:
        self.struck: set[str] = set()
        self._bed, self._chance = bed, chance

    def strike(self, faults: Round, command: Command, owner: str) -> float:
        """Returns when they hit, by the monotonic clock."""
        server = self._chance.choice([one for own in self._bed.servers.values() for one in own])
        operation = self._chance.choice(["reset", "step", "score"])
        pick, late = self._chance.random(), self._chance.random()
        hit: Future[tuple[float, Sequence[psutil.Process]]] = Future()

        def spring(work: Work) -> str | None:
            try:
                doomed = self._inject_all(faults, work, pick)
                hit.set_result((time.monotonic(), doomed))
            except Exception as error:
                hit.set_exception(error)
            if set(faults) & {*LIGHT, "kill Collector"}:
                self.struck.add(work.episode)
            time.sleep(0.8 * SETTLE * late)  # a machine goes on with a request whose sender has died
            return next((fault.partition(" ")[0] for fault in faults if fault.endswith("environment")), None)

        server.trap(operation, owner, spring)
        command.wait_until(hit.done)
        return self._seen(faults, *hit.result())

    def interrupt(self, faults: Round, command: Command, under_way: Callable[[], bool]) -> float:
        """As `strike`, for fatal faults. The driver is held still meanwhile, as a tiny model's phases are so short."""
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
            doomed = self._inject_all(faults, None, self._chance.random())
        finally:
            driver.resume()
        return self._seen(faults, time.monotonic(), doomed)

    def _inject_all(self, faults: Round, work: Work | None, pick: float) -> list[psutil.Process]:
        ordered = sorted(faults, key="kill node".__eq__)  # a Train worker could not be found after its node
        return [one for fault in ordered for one in self._inject(fault, work, pick)]

    def _seen(self, faults: Round, when: float, doomed: Sequence[psutil.Process]) -> float:
        wait_for(lambda: not running(doomed), 120)
        if "kill node" in faults:
            self._bed.add_node()
        return when

    def repair(self) -> None:
        (self._bed.disk / "ballast").unlink(missing_ok=True)

    def _inject(self, fault: str, work: Work | None, pick: float) -> Sequence[psutil.Process]:
        """Returns the processes that must now end: those that it killed, or those that rollmesh has to replace."""
        action, _, part = fault.partition(" ")
        if fault == "hang environment":
            return []
        if fault == "fill disk":
            return self._fill()
        if fault == "break engine":
            return [psutil.Process(_break_engine(pick))]
        if part in ("Session", "environment"):
            victims = [psutil.Process(work.pid)]
        elif part == "node":
            victims = running(self._bed.node.family())
            assert titled(victims, _TITLES["Policy"])
        else:
            found = titled(self._bed.processes(), _TITLES[part])
            victims = [found[int(pick * len(found))]]
        assert running(victims)
        for victim in victims if action == "kill" else ():
            with suppress(psutil.NoSuchProcess):  # a node's processes may be quick to follow its raylet
                victim.kill()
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
