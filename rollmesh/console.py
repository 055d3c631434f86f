"""What a person sees: what is starting, then a progress bar and a line for each step."""

import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import rich.console
from rich import progress

from rollmesh.redaction import guard, redact
from rollmesh.types import Metrics

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # else, until there is a log file, logging prints each warning a second time

_STEP_COLUMNS = {
    "train/reward_mean": "reward {:.3f}",
    "train/success_rate": "success {:4.0%}",
    "rollout/episode_length": "turns {:.1f}",
    "train/entropy": "entropy {:.2f}",
    "train/value_loss": "value loss {:.3f}",
    "train/kl": "kl {:.4f}",
    "train/grad_norm": "grad {:5.2f}",
    "train/logprob_gap": "gap {:.0e}",
    "time/step": "{:.1f} s",
}
_TROUBLE_COLUMNS = {"faults": "faults {}", "dropped": "dropped {}"}


def printable(text: str) -> str:
    """Text from a model or an environment, without the control characters that a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text.replace("\r\n", "\n"))


class Console:
    def __init__(self, file: TextIO | None = None, figures: bool = True) -> None:
        self._out = rich.console.Console(file=file, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._figures = figures
        self._bar: progress.Progress | None = None

    def say(self, text: str) -> None:
        log.info("%s", text := printable(redact(text)))
        self._out.print(text)

    def warn(self, text: str) -> None:
        log.warning("%s", text := printable(redact(text)))
        self._out.print(f"warning: {text}", style="yellow")

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        hidden = not (self._figures and self._out.is_terminal)
        bar = progress.Progress(
            *columns, console=self._out, transient=True, redirect_stdout=False, redirect_stderr=False, disable=hidden
        )
        bar.add_task("", total=steps, completed=done)
        self._bar = bar
        with bar:
            yield

    def step(self, step: int, steps: int, metrics: Metrics) -> None:
        if self._bar:
            self._bar.advance(self._bar.task_ids[0])
        cells = [form.format(metrics[key]) for key, form in _STEP_COLUMNS.items() if key in metrics]
        self._line(f"step {step:{len(str(steps))}}/{steps}", cells, "rollout", metrics)

    def evaluation(self, step: int, task: str, metrics: Metrics) -> None:
        prefix = f"eval/{task}"
        cells = [f"episodes {metrics[f'{prefix}/episodes']}"]
        if f"{prefix}/success_rate" in metrics:
            cells += [
                f"reward {metrics[f'{prefix}/reward_mean']:.3f}",
                f"success {metrics[f'{prefix}/success_rate']:.0%}",
            ]
        ks = [int(key.rpartition("@")[2]) for key in metrics if key.startswith(f"{prefix}/pass@")]
        cells += [f"pass@{k} {metrics[f'{prefix}/pass@{k}']:.0%}" for k in ks if k.bit_count() == 1 or k == max(ks)]
        self._line(f"eval {task} at step {step}", cells, prefix, metrics)

    def _line(self, head: str, cells: list[str], prefix: str, metrics: Metrics) -> None:
        cells += [form.format(count) for key, form in _TROUBLE_COLUMNS.items() if (count := metrics[f"{prefix}/{key}"])]
        if self._figures:
            self.say("  ".join([head, *cells]))


def guard_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream:
            guard(stream)


def divert_output(path: Path) -> None:
    """Send all that this process and its libraries print or log to a file."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
        stream.flush()
        os.dup2(fd, number)
    os.close(fd)
    guard_output()
    own = logging.getLogger("rollmesh")
    if not own.handlers:
        own.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        own.setLevel(logging.INFO)
        own.propagate = False
