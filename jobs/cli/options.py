"""What the commands share: their config options, and the terminal."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from rollmesh.utils.redaction import guard

if TYPE_CHECKING:
    from rollmesh.config import Config
    from rollmesh.config.load import Resolved
    from rollmesh.utils.console import Console

Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Merged last, in order.")]
Files = Annotated[list[str] | None, typer.Option("--config", metavar="RECIPE|FILE", help="May be repeated.")]
PrintConfig = Annotated[bool, typer.Option("--print-config", help="Print the resolved config and exit.")]
Which = Annotated[str, typer.Option("--checkpoint", help="Which of the run's checkpoints: last, best or a step.")]


class Terminal:
    """The command's real output. Libraries and environments print to the process's own, which is diverted."""

    out: TextIO = sys.stdout
    err: TextIO = sys.stderr
    logs: Path | None = None
    _log = ExitStack()  # open until the process ends

    @classmethod
    def take(cls) -> None:
        cls.out, cls.err = (open(os.dup(fd), "w", buffering=1, errors="backslashreplace") for fd in (1, 2))  # noqa: SIM115
        os.dup2(2, 1)
        for stream in (cls.err, sys.stdout, sys.stderr):
            guard(stream)

    @classmethod
    def divert(cls, logs: Path) -> None:
        from rollmesh.utils.console import divert_output

        divert_output(logs / "driver.log")
        cls.logs = logs

    @classmethod
    def on_logs(cls, config: "Config") -> Callable[[Path], None]:
        """Where the user's code runs in this process, it keeps the terminal, for its prints and its debugger."""
        from rollmesh.utils.logs import logging_to

        def open_log(logs: Path) -> None:
            cls._log.enter_context(logging_to(logs / "driver.log"))
            cls.logs = logs

        return open_log if config.cluster.local else cls.divert

    @classmethod
    def say(cls, text: str) -> None:
        from rollmesh.utils.console import printable

        print(printable(text), file=cls.out, flush=True)


def resolve(
    files: list[str] | None,
    overrides: list[str] | None,
    show: bool,
    training: bool = False,
    stored: bool = False,
    plays: bool = True,
) -> "Config":
    """With `stored`, the config of a training run in run.dir goes beneath the given ones."""
    from rollmesh.config import dump_config, resolve_config
    from rollmesh.config.load import check_secrets
    from rollmesh.store.paths import stored_config

    files, overrides = files or [], overrides or []
    base = stored_config(files, overrides) if stored else None
    resolved = resolve_config([str(base), *files] if base else files, overrides, training=training)
    report(resolved)
    config = resolved.config
    if show:
        Terminal.out.buffer.write(dump_config(config).encode())  # as --config reads it, whatever the locale
        raise typer.Exit
    check_secrets(config, plays)
    return config


def report(resolved: "Resolved") -> None:
    """Say what became of the given keys, where that is not what they ask for."""
    for note in resolved.notes():
        _tell(note)


def with_hydra_flags(arguments: Sequence[str]) -> list[str]:
    """The command line, rearranged so that Typer hands on --config-name and its kin with the overrides."""
    if not any(argument.startswith(("--config-", "-c")) for argument in arguments):
        return list(arguments)
    from rollmesh.config.compat.hydra import flags_as_arguments

    return flags_as_arguments(arguments)


@cache  # a command may resolve its arguments more than once
def _tell(message: str) -> None:
    from rollmesh.utils.console import printable

    print(f"rollmesh: {printable(message)}", file=Terminal.err)


def console_for(config: "Config") -> "Console":
    from rollmesh.utils.console import Console

    return Console(Terminal.out, figures="console" in config.run.loggers)
