"""The command line. Each command imports what it needs, so that --help and --print-config stay quick."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from rollmesh.errors import Fault, InputError, RunError, describe
from rollmesh.jobs.checking import check
from rollmesh.jobs.common import Files, Overrides, PrintConfig, Terminal, console_for, resolve, with_hydra_flags
from rollmesh.jobs.containers import clean, dataset
from rollmesh.jobs.desktop import desktop
from rollmesh.jobs.doctor import doctor
from rollmesh.jobs.evaluate import evaluate
from rollmesh.jobs.export import export
from rollmesh.jobs.incident import incident
from rollmesh.jobs.proxying import proxy
from rollmesh.jobs.serving import serve
from rollmesh.jobs.trace import trace
from rollmesh.jobs.tuning import sweep
from rollmesh.jobs.viewing import view

app = typer.Typer(
    help="Train agents by multi-turn reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def train(overrides: Overrides = None, config: Files = None, print_config: PrintConfig = False) -> None:
    """Train; or go on from the last checkpoint in run.dir."""
    resolved = resolve(config, overrides, print_config, training=True)
    from rollmesh.cluster import launch

    launch.train(resolved, console_for(resolved), Terminal.on_logs(resolved))


@app.command()
def play(
    overrides: Overrides = None,
    config: Files = None,
    task: Annotated[str | None, typer.Option(help="The first training task by default.")] = None,
    seed: Annotated[int, typer.Option(help="The episode's seed, or its row.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Read JSON strings, and print JSON objects.")] = False,
    print_config: PrintConfig = False,
) -> None:
    """Play one episode yourself."""
    import asyncio

    from rollmesh.play import Player, choose_task, play

    resolved = resolve(config, overrides, print_config)
    logging.getLogger("rollmesh").addHandler(logging.NullHandler())
    # Never closed, since that would wait for a thread that is still reading.
    replies = open(0, encoding="utf-8" if json else None, errors="replace", closefd=False)  # noqa: SIM115
    asyncio.run(play(*choose_task(resolved, task), seed, Player(replies, Terminal.out, json)))


app.command("eval")(evaluate)
app.command()(sweep)
app.command()(serve)
app.command()(proxy)
app.command()(export)
app.command()(view)
app.command()(trace)
app.command()(doctor)
app.command()(check)
app.command()(desktop)
app.add_typer(incident, name="incident")
app.command()(dataset)
app.command()(clean)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Exits with 0 when done, 2 on bad input and 1 on anything else."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and "--help" not in arguments:
        Terminal.take()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    status = 0
    try:
        app(with_hydra_flags(arguments), prog_name="rollmesh")
    except SystemExit as leaving:
        status = leaving.code if leaving.code in (0, 2) else _report("stopped on request", 1)
    except InputError as error:
        status = _report(str(error), 2)
    except (RunError, Fault, OSError) as error:
        if Terminal.logs:
            logging.getLogger("rollmesh").exception("the command has failed")
        status = _report(describe(error), 1)
    except Exception:
        status = _report(f"internal error\n{traceback.format_exc()}", 1)
    for stream in (Terminal.out, Terminal.err, sys.stdout, sys.stderr):
        with suppress(OSError):  # the reader has left, as `head` does
            stream.flush()
    os._exit(int(status))  # threads that are still inside Ray or an environment must not hold up the exit


def _report(message: str, status: int) -> int:
    from rollmesh.console import printable

    where = f"\nlogs: {Terminal.logs}" if status == 1 and Terminal.logs else ""
    print(f"rollmesh: {printable(message)}{where}", file=Terminal.err)
    return status


if __name__ == "__main__":
    main()
