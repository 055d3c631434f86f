"""The real `rollmesh` and `ray` commands, run as a user runs them."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.processes import end_family, family, title, titled, wait_for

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
# `ray start` refuses to run without a token, and a new machine has none. Every command inherits this one.
os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


class Command:
    """A command in a session of its own, as in a terminal. It finds plug-ins in the checkout, its current folder."""

    def __init__(self, program, *arguments, cwd=ROOT, **variables):
        self._file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [BIN / program, *map(str, arguments)],
            cwd=cwd,
            env={**os.environ, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PYTHONUNBUFFERED": "1", **variables},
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

    def spin_until(self, condition):
        """For what is over before `wait_until` would look again, such as a tiny model's save."""
        deadline = time.monotonic() + 300
        while not condition():
            assert self.process.poll() is None and time.monotonic() < deadline, f"the run stands:\n{self.output}"
            time.sleep(0.001)

    def status(self, limit=380):
        return self.process.wait(limit)

    def family(self):
        return family(self.process.pid)


def run(program, *arguments, status=0, limit=380, **options):
    with Command(program, *arguments, **options) as command:
        assert command.status(limit) == status
        return command.output


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def ray_scratch():
    """A folder for Ray. pytest's own have names too long for a socket."""
    return tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)


def _free_ports(count):
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports


def head_variables(home):
    """A head without this file in its home asks three clouds' metadata services where it is."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    models = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    return LOOPBACK | {"HOME": home, "HF_HOME": models, "RAY_metrics_report_interval_ms": "2000"}


class Cluster:
    """`ray start --head` on loopback, or at a `host` address in a private namespace. Its GPUs are logical."""

    def __init__(self, host="127.0.0.1"):
        self._host = host
        names = "", "dashboard-", "ray-client-server-", "dashboard-agent-listen-", "metrics-export-"
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.address, self.jobs = f"{host}:{self._ports['']}", f"http://127.0.0.1:{self._ports['dashboard-']}"
        self.metrics = f"http://127.0.0.1:{self._ports['metrics-export-']}/metrics"

    @contextmanager
    def started(self, gpus=0, jobs=False, cpus=2):
        options = [f"--{name}port={port}" for name, port in self._ports.items()]
        options += ["--min-worker-port=0", "--max-worker-port=0", f"--node-ip-address={self._host}"]
        options += [f"--num-cpus={cpus}", f"--num-gpus={gpus}", f"--include-dashboard={jobs}"]
        with ray_scratch() as self.scratch:
            several = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(int(self._host != "127.0.0.1"))}
            self.variables = head_variables(self.scratch) | several
            options.append(f"--temp-dir={self.scratch}")
            with Command("ray", "start", "--head", "--block", *options, **self.variables) as self._head:
                self._head.wait_to_say("Ray runtime started")
                yield self

    def train(self, *arguments, **variables):
        return Command("rollmesh", "train", *arguments, RAY_ADDRESS=self.address, **variables)

    def job(self, action, *arguments, cwd=ROOT):
        return Command(
            "ray", "job", action, f"--address={self.jobs}", *arguments, cwd=cwd, RAY_ADDRESS=self.jobs, **LOOPBACK
        )

    def processes(self):
        return self._head.family()

    def wait_until_clean(self):
        """Until all that is left is Ray's own, and idle machine locks."""
        ours = "ServeReplica", "Session", "Collector", "WeightStore", "LearnerLink", "Janitor", "RayTrain", "TrainContr"

        def left():
            return [title(one).strip() for name in ours for one in titled(self.processes(), f"ray::{name}")]

        with suppress(AssertionError):
            wait_for(lambda: not left(), 90)
        assert not left(), f"left after 90 s: {left()}"
