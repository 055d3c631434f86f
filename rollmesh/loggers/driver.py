"""The driver's side: starts the loggers' processes, passes on what they say, and ends them in time."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from rollmesh.config import Config
from rollmesh.loggers.cursor import STARTS, UploadCursor
from rollmesh.loggers.job import Job
from rollmesh.store.folder import RunFolder
from rollmesh.store.names import group_name, run_name
from rollmesh.utils import redaction
from rollmesh.utils.console import Console

CLOSE_SECONDS = 30.0
_TITLES = {"wandb": "W&B", "tensorboard": "TensorBoard"}


@contextmanager
def logged(config: Config, folder: RunFolder, console: Console, training: bool = True) -> Iterator[None]:
    """Enter it once the folder is rewound and holds its config; leave it once the summary is final."""
    run, path = config.run, folder.path
    # Also without W&B this time: what is done again now must be sent again later.
    if "wandb" in run.loggers or (training and (path / STARTS).exists()):
        UploadCursor.begin(path, folder.rows, resumes=training)
    name = run_name(run.name or os.environ.get("WANDB_NAME"), path)
    group = run.group or os.environ.get("WANDB_RUN_GROUP") or group_name(path)
    job = Job(str(path), "train" if training else "eval", name, run.project, group, run.sample_episodes)
    loggers = []
    try:
        for logger in _TITLES.keys() & run.loggers:
            try:
                loggers.append(_Logger(logger, job, console))
            except OSError as error:
                console.warn(f"{_TITLES[logger]} is off: {error}")
        yield
    finally:
        deadline = time.monotonic() + CLOSE_SECONDS
        for one in loggers:
            one.ask_to_end()
        for one in loggers:
            one.wait(deadline)
        redaction.scrub(path / "logs")


class _Logger:
    def __init__(self, name: str, job: Job, console: Console) -> None:
        self._title, self._console, self._given_up = _TITLES[name], console, False
        self._log = Path(job.folder) / "logs" / f"{name}.log"
        command = [sys.executable, "-P", "-m", "rollmesh.loggers", name, json.dumps(asdict(job))]
        with self._log.open("ab") as log:
            pipe = subprocess.PIPE
            # In a session of its own, it outlasts Ctrl-C and sends the last steps.
            self._child = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True)
        self._forwarder = threading.Thread(target=self._pass_on, daemon=True)
        self._forwarder.start()

    def ask_to_end(self) -> None:
        assert self._child.stdin
        with suppress(OSError):
            self._child.stdin.write(b".")

    def wait(self, deadline: float) -> None:
        try:
            self._child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._given_up = True
            self._console.warn(
                f"{self._title} did not take everything within {CLOSE_SECONDS:g} s. "
                "It is all in metrics.jsonl, from where the same `rollmesh train` sends it"
            )
        finally:
            self._kill()
        self._forwarder.join(5)

    def _kill(self) -> None:
        if self._child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for member in psutil.Process(self._child.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            self._child.kill()
        assert self._child.stdin
        self._child.stdin.close()

    def _pass_on(self) -> None:
        assert self._child.stdout
        with self._child.stdout as lines:
            for line in lines:
                with suppress(ValueError, TypeError):  # something printed while Python was starting
                    kind, text = json.loads(line)
                    tell = self._console.say if kind == "say" else self._console.warn
                    tell(f"{self._title}{' is off' if kind == 'failed' else ''}: {text}")
        if (status := self._child.wait()) and not self._given_up:
            self._console.warn(f"{self._title} is off: its process ended with status {status}; see {self._log}")
