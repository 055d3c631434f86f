"""The real `rollmesh` and `ray` commands, run as a user runs them."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.processes import end_family, family, running, wait_for

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
DRY = ["engine.name=scripted", "engine.replies=[north]", "eval.every=0"]


class Command:
    """A command in a session of its own, as in a terminal. It finds plug-ins in the checkout, its current folder."""

    def __init__(self, program, *arguments, cwd=ROOT, **variables):
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [BIN / program, *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", **variables},
            stdin=subprocess.DEVNULL,
            stdout=self._file,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.output)
        if self.process.poll() is None:
            end_family(self.process.pid)
            self.process.wait()
        self._file.close()

    @property
    def output(self):
        return Path(self._file.name).read_text(errors="replace")

    def wait_until(self, condition):
        def met():
            ended, value = self.process.poll() is not None, condition()
            assert value or not ended, "the command ended early"
            return value

        return wait_for(met, 300)

    def wait_to_say(self, text):
        self.wait_until(lambda: text in self.output)

    def status(self):
        return self.process.wait(380)

    def family(self):
        return family(self.process.pid)


def run(program, *arguments, status=0, **options):
    with Command(program, *arguments, **options) as command:
        assert command.status() == status
        return command.output


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def _free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


class Cluster:
    """`ray start` on loopback, with a node for each (CPUs, GPUs). The GPUs are logical."""

    def __init__(self):
        self.port, self._dashboard = _free_ports(2)
        self.address, self.jobs = f"127.0.0.1:{self.port}", f"http://127.0.0.1:{self._dashboard}"
        self.nodes = []

    @contextmanager
    def started(self, *sizes, jobs=False):
        with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:  # short, for sockets
            head = ["--head", f"--port={self.port}", f"--temp-dir={scratch}", f"--include-dashboard={jobs}"]
            head += [f"--dashboard-port={self._dashboard}", f"--ray-client-server-port={_free_ports(1)[0]}"]
            try:
                for cpus, gpus in sizes:
                    self._add_node(head if not self.nodes else [f"--address={self.address}"], cpus, gpus)
                yield self
            finally:
                for node in self.nodes:
                    node.__exit__()

    def _add_node(self, role, cpus, gpus):
        ports = [f"--dashboard-agent-listen-port={_free_ports(1)[0]}", "--min-worker-port=0", "--max-worker-port=0"]
        size = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", "--object-store-memory=1000000000"]
        variables = {**LOOPBACK, "HOME": os.environ["HOME"], "PYTHONUNBUFFERED": "1"}
        node = Command("ray", "start", "--block", "--node-ip-address=127.0.0.1", *role, *ports, *size, **variables)
        self.nodes.append(node)
        node.wait_to_say("Ray runtime started")

    def train(self, *arguments, **variables):
        return Command("rollmesh", "train", *arguments, RAY_ADDRESS=self.address, **variables)

    def job(self, action, *arguments, cwd=ROOT):
        return Command(
            "ray", "job", action, f"--address={self.jobs}", *arguments, cwd=cwd, RAY_ADDRESS=self.jobs, **LOOPBACK
        )

    def processes(self):
        return [process for node in self.nodes for process in node.family()]

    def actors(self):
        """The titles of the live actors' processes."""
        titles = []
        for process in running(self.processes()):
            try:
                titles.append(" ".join(process.cmdline()).strip())
            except psutil.NoSuchProcess:
                continue
        return [title.removeprefix("ray::") for title in titles if title.startswith("ray::")]

    def wait_until_clean(self):
        """Until all that is left is Ray's own, and idle machine locks."""
        ours = "ServeReplica", "Session", "Collector", "WeightStore", "LearnerLink", "Janitor", "RayTrain", "TrainContr"
        wait_for(lambda: not [title for title in self.actors() if title.startswith(ours)], 90)
