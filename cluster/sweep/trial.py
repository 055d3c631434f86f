"""A trial at work: `rollmesh train` as a child process, since a run needs a main thread and a Ray job of its own."""

import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from rollmesh.cluster.launch import SHARED_POLICY
from rollmesh.cluster.sweep.results import Trial
from rollmesh.cluster.watchdog import start_watchdog
from rollmesh.config.load import secret_variables
from rollmesh.store.files import read_versioned
from rollmesh.utils.process import LocalProcess

_TRAIN = (sys.executable, "-P", "-m", "rollmesh.jobs.cli", "train")
_SAVE_SECONDS = 600


class TrialProcess:
    """It starts at once, and ends with this process at the latest. It samples from the sweep's `policy`, if any."""

    def __init__(self, trial: Trial, config: Path, log: Path, address: str, policy: str | None = None) -> None:
        self.trial, self.log, self._began = trial, log, time.time()
        # With the script's folder on its path, it finds the same plug-ins as this process.
        path = os.pathsep.join(filter(None, [sys.path[0], os.environ.get("PYTHONPATH")]))
        variables = {"RAY_ADDRESS": address, "PYTHONPATH": path} | ({SHARED_POLICY: policy} if policy else {})
        with log.open("ab") as output:
            self._offset = output.tell()
            self._child = subprocess.Popen(
                [*_TRAIN, "--config", str(config)],
                env={**os.environ, **secret_variables(trial.config), **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C is for the sweep, which passes it on
            )
        self._watchdog = start_watchdog([self._child.pid])
        self.identity = LocalProcess.of(self._child.pid)
        self._stop_at: float | None = None
        self._signalled = self._up = False

    def up(self) -> bool:
        """Whether all of its parts hold their resources."""
        self._up = self._up or (self._summary().get("up_since") or 0) >= self._began  # and not of an earlier command
        return self._up

    def stop(self, delay: float = 0) -> None:
        """Have it save and end. `poll` sends the signal, unless one from elsewhere arrives within `delay` seconds."""
        self._stop_at = self._stop_at or time.monotonic() + delay

    def poll(self) -> int | None:
        """Its exit status, once it has ended."""
        if self._stop_at and (waited := time.monotonic() - self._stop_at) >= 0:
            if waited > self.trial.config.faults.learner_timeout + _SAVE_SECONDS:
                self._child.kill()
            elif not self._signalled and self._summary().get("status") != "stopped":  # a second would not save
                self._signalled = True
                self._child.terminate()
        if (status := self._child.poll()) is not None and self._watchdog.returncode is None:
            self._watchdog.communicate(timeout=30)
        return status

    def error(self) -> str:
        """Why it failed, in one line."""
        status = self._child.returncode
        messages = self._output().split("\nrollmesh: ")
        if status < 0 or len(messages) == 1:
            return f"ended by signal {-status}" if status < 0 else f"exit status {status}"
        return messages[-1].partition("\n")[0]

    def _summary(self) -> dict[str, Any]:
        try:
            return read_versioned(self.trial.folder / "summary.json")
        except (OSError, ValueError):
            return {}

    def _output(self) -> str:
        try:
            return "\n" + self.log.read_bytes()[self._offset :].decode(errors="replace")
        except OSError:
            return ""
