"""The command line. Each command imports what it needs, so that --help and --print-config stay quick."""

import logging
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import typer

from rollmesh.errors import Fault, InputError, RunError
from rollmesh.jobs.cli.check import check
from rollmesh.jobs.cli.containers import clean, dataset
from rollmesh.jobs.cli.desktop import desktop
from rollmesh.jobs.cli.doctor import doctor
from rollmesh.jobs.cli.eval import evaluate
from rollmesh.jobs.cli.export import export
from rollmesh.jobs.cli.incident import incident
from rollmesh.jobs.cli.options import Terminal, with_hydra_flags
from rollmesh.jobs.cli.plan import plan
from rollmesh.jobs.cli.play import play
from rollmesh.jobs.cli.proxy import proxy
from rollmesh.jobs.cli.serve import serve
from rollmesh.jobs.cli.sweep import sweep
from rollmesh.jobs.cli.trace import trace
from rollmesh.jobs.cli.train import train
from rollmesh.jobs.cli.view import view
from rollmesh.utils.redaction import describe

app = typer.Typer(
    help="Train agents by multi-turn reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command()(train)
app.command()(play)
app.command("eval")(evaluate)
app.command()(sweep)
app.command()(serve)
app.command()(proxy)
app.command()(export)
app.command()(view)
app.command()(trace)
app.command()(plan)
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
    from rollmesh.utils.console import printable

    where = f"\nlogs: {Terminal.logs}" if status == 1 and Terminal.logs else ""
    print(f"rollmesh: {printable(message)}{where}", file=Terminal.err)
    return status
