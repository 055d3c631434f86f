"""Where `benchmarks.survive` runs its job: a head and a worker host, a small disk, and the environments' servers."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from rollmesh.cluster.connect import connected
from tests.support import hosts
from tests.support.commands import Cluster
from tests.support.machine import FakeMachine
from tests.support.processes import running, titled

CLEAN_SECONDS = 60
_RAYS_OWN = "IDLE", "DashboardAgent", "RuntimeEnvAgent", "ServeController", "_AutoscalingCoordinatorActor"
_LASTING = [f"ray::{title}" for title in (*_RAYS_OWN, "MachineLock")]


class Testbed:
    """The head has no CPUs, so that the Policy and the Learner lie on the worker host."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        os.environ["ROLLMESH_LOCK_DIR"] = str(folder / "locks")
        self.disk = folder / "disk"
        self._told: set[str] = set()
        self.disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", self.disk], check=True)
        self.servers = {
            task: [stack.enter_context(FakeMachine.started(step_seconds=0.02)) for _ in range(count)]
            for task, count in (("desk", 2), ("pool", 1))
        }
        hosts.make_network()
        self.cluster = stack.enter_context(Cluster(hosts.HEAD).started(cpus=0))
        self._hosting = stack.enter_context(ExitStack())
        self.replace_host()
        stack.enter_context(connected(self.cluster.address))

    @classmethod
    @contextmanager
    def started(cls, folder: Path) -> Iterator["Testbed"]:
        assert os.getppid() == 1, "it takes all processes for its own, and so needs a pid namespace"
        with ExitStack() as stack:
            yield cls(folder, stack)

    def replace_host(self) -> None:
        """As an autoscaler would, with one of two logical GPUs."""
        self._hosting.close()
        hidden = self.disk, self.cluster.scratch
        self.host = self._hosting.enter_context(hosts.Host().started(self.cluster, hidden, gpus=2))

    def host_is_given_up(self) -> bool:
        from rollmesh.actors import ray_compat

        return not any(node["Alive"] and node["NodeManagerAddress"] == self.host.address for node in ray_compat.nodes())

    def processes(self) -> list[psutil.Process]:
        return [*self.cluster.processes(), *self.host.command.family()]

    def leftovers(self) -> list[str]:
        """What is still there of a run, some time after its command has ended. Each is told once."""
        deadline = time.monotonic() + CLEAN_SECONDS
        while (found := {*self._stray_processes(), *self._held()} - self._told) and time.monotonic() < deadline:
            time.sleep(1)
        self._told |= found
        return sorted(found)

    def _stray_processes(self) -> Iterator[str]:
        """All but this one, Ray's daemons, and the workers that outlive a job on purpose."""
        nodes = set(self.processes())
        workers = set(titled(nodes, ""))
        lasting = {one for title in _LASTING for one in titled(workers, title)}
        for process in running(psutil.process_iter()):
            with suppress(psutil.NoSuchProcess):
                daemon = process in nodes and not any(one in workers for one in (process, *process.parents()))
                if not (daemon or process in lasting or process.pid in (1, os.getpid())):
                    yield f"process {' '.join(process.cmdline())[:80].strip()}"

    def _held(self) -> Iterator[str]:
        import ray
        from ray import serve

        from rollmesh.actors.machine_lock import stored_state

        yield from (f"Serve app {name}" for name in serve.status().applications)
        if cpus := round(ray.cluster_resources().get("CPU", 0) - ray.available_resources().get("CPU", 0), 3):
            yield f"a reservation of {cpus} CPUs"
        for index in range(len(self.servers["desk"])):
            if stored_state(f"vm-{index}").holder:
                yield f"a lease on vm-{index}"
