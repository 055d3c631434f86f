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

from rollmesh.types import Metrics
from rollmesh.utils.logs import LOG_FORMAT, BoundedLog
from rollmesh.utils.metric_keys import by_task, components_of, pass_rates
from rollmesh.utils.redaction import guard, redact

log = logging.getLogger(__name__)
log.addHandler(logging.NullHandler())  # else, until there is a log file, logging prints each warning a second time

_STEP_COLUMNS = {
    "train/reward_mean": "reward {:.3f}",
    "train/success_rate": "success {:4.0%}",
    "rollout/episode_length": "turns {:.1f}",
    "train/entropy": "entropy {:.2f}",
    "train/value_loss": "value loss {:.3f}",
    "train/imitation_loss": "imitation loss {:.3f}",
    "train/teacher_kl": "teacher kl {:.3f}",
    "train/kl": "kl {:.4f}",
    "train/grad_norm": "grad {:5.2f}",
    "train/logprob_gap": "gap {:.0e}",
    "time/step": "{:.1f} s",
}
_TROUBLE_COLUMNS = {"faults": "faults {}", "dropped": "dropped {}"}
_MAX_TASKS, _MAX_COMPONENTS, _MAX_NAME = 8, 6, 32


def printable(text: str) -> str:
    """Text from a model or an environment, without the control characters that a terminal would act on."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "\ufffd", text.replace("\r\n", "\n"))


class Console:
    def __init__(self, file: TextIO | None = None, figures: bool = True) -> None:
        self._out = rich.console.Console(
            file=file, force_jupyter=False, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._figures = figures
        self._bar: progress.Progress | None = None
        self._tasks: set[str] = set()  # all so far, since one step may hold only some
        self._succeeded: set[str] = set()  # the others may have no notion of success, so none is shown

    def say(self, text: str) -> None:
        log.info("%s", text := printable(redact(text)))
        self._out.print(text)

    def warn(self, text: str) -> None:
        log.warning("%s", text := printable(redact(text)))
        self._out.print(f"warning: {text}", style="yellow")

    @contextmanager
    def progress(self, done: int, steps: int) -> Iterator[None]:
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
        in_notebook = type(self._out.file).__module__.startswith("ipykernel")  # it takes colours, and has no cursor
        hidden = in_notebook or not (self._figures and self._out.is_terminal)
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
        tasks = sorted(by_task(metrics, "train", "reward_mean"))
        self._tasks.update(tasks)
        self._note_successes(metrics, "train")
        cells = {key: form.format(metrics[key]) for key, form in _STEP_COLUMNS.items() if key in metrics}
        if not (self._succeeded.intersection(tasks) or metrics.get("train/success_rate")):
            cells.pop("train/success_rate", None)
        if tasks and len(self._tasks) == 1:
            cells["train/reward_mean"] = _reward(metrics, f"train/{tasks[0]}")
        self._line(f"step {step:{len(str(steps))}}/{steps}", list(cells.values()), "rollout", metrics)
        if len(self._tasks) > 1 and self._figures:
            for line in _task_lines(metrics, tasks, self._succeeded):
                self.say(line)

    def evaluation(self, step: int, task: str, metrics: Metrics) -> None:
        prefix = f"eval/{task}"
        cells = [f"episodes {metrics[f'{prefix}/episodes']}"]
        self._note_successes(metrics, "eval")
        if f"{prefix}/reward_mean" in metrics:
            cells.append(_reward(metrics, prefix))
        if task in self._succeeded and f"{prefix}/success_rate" in metrics:
            cells.append(f"success {metrics[f'{prefix}/success_rate']:.0%}")
        rates = pass_rates(metrics, prefix)
        if task in self._succeeded or any(rates.values()):
            cells += [f"pass@{k} {rate:.0%}" for k, rate in rates.items() if k.bit_count() == 1 or k == max(rates)]
        self._line(f"eval {_one_line(task)} at step {step}", cells, prefix, metrics)

    def _note_successes(self, metrics: Metrics, side: str) -> None:
        self._succeeded.update(task for task, rate in by_task(metrics, side, "success_rate").items() if rate)

    def _line(self, head: str, cells: list[str], prefix: str, metrics: Metrics) -> None:
        if late := metrics.get(f"{prefix}/at_time_limit"):
            cells.append(f"out of time {late:.0%}")
        cells += [form.format(count) for key, form in _TROUBLE_COLUMNS.items() if (count := metrics[f"{prefix}/{key}"])]
        if self._figures:
            self.say("  ".join([head, *cells]))


def _reward(metrics: Metrics, prefix: str) -> str:
    """A task's mean reward, with its components in brackets."""
    text = f"reward {metrics[f'{prefix}/reward_mean']:.3f}"
    parts = [f"{_short(name)} {value:.3f}" for name, value in components_of(metrics, prefix).items()]
    if len(parts) > _MAX_COMPONENTS:
        parts[_MAX_COMPONENTS:] = [f"{len(parts) - _MAX_COMPONENTS} more"]
    return f"{text} ({', '.join(parts)})" if parts else text


def _task_lines(metrics: Metrics, tasks: list[str], succeeded: set[str]) -> Iterator[str]:
    shown = tasks[:_MAX_TASKS]
    width = max((len(_short(task)) for task in shown), default=0)
    for task in shown:
        success = f"success {metrics[f'train/{task}/success_rate']:4.0%}  " if task in succeeded else ""
        yield f"    {_short(task):{width}}  {success}{_reward(metrics, f'train/{task}')}"
    if len(tasks) > len(shown):
        yield f"    and {len(tasks) - len(shown)} more in metrics.jsonl"


def _one_line(name: str) -> str:
    return " ".join(name.splitlines())


def _short(name: str) -> str:
    """Secrets go first, since half of one would not be recognised. Long names tend to differ at either end."""
    name, half = _one_line(redact(name)), _MAX_NAME // 2
    return name if len(name) <= _MAX_NAME else f"{name[: half - 3]}...{name[-half:]}"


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
    BoundedLog(path).watch(sys.stdout, sys.stderr)
    guard_output()
    own = logging.getLogger("rollmesh")
    if not own.handlers:
        own.addHandler(handler := logging.StreamHandler())
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        own.setLevel(logging.INFO)
        own.propagate = False
