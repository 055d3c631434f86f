"""`rollmesh doctor`."""

from collections import Counter
from functools import partial
from typing import Annotated

import typer

from rollmesh.doctor.findings import Finding, Verdict
from rollmesh.errors import InputError, RunError
from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, resolve

_MAX_WAIT = 86_400


def doctor(
    overrides: Overrides = None,
    config: Files = None,
    reply: Annotated[str, typer.Option(help="The whole reply for the one step that is tried.")] = "WAIT",
    wait: Annotated[float, typer.Option(help="Seconds to wait for a busy machine before it is skipped.")] = 30,
    print_config: PrintConfig = False,
) -> None:
    """Check that this config can train here, and show who holds its machines."""
    check_wait(wait)
    resolved = resolve(config, overrides, print_config)
    import asyncio

    from rollmesh.cluster.connect import find_cluster
    from rollmesh.cluster.doctor_checks import check_cluster
    from rollmesh.doctor.examine import Examination

    report = Report()
    show = report.show
    try:
        resolve(config, overrides, False, training=True)
    except InputError as error:
        show(
            Finding(
                Verdict.FAILED, "config", str(error), "Change the setting that this names, unless you only evaluate."
            )
        )
    address = None
    try:
        address = find_cluster()
    except InputError as error:
        show(Finding(Verdict.FAILED, "RAY_ADDRESS", str(error), "Start that cluster, or unset the variable."))
    asyncio.run(
        Examination(resolved, show, partial(check_cluster, address), joining=address is not None).run(reply, wait)
    )
    report.conclude()


def check_wait(wait: float) -> None:
    if not 0 <= wait <= _MAX_WAIT:
        raise InputError(f"--wait is {wait:g}; give seconds, from 0 to {_MAX_WAIT}")


class Report:
    """Findings on the terminal, and the exit status that follows from them."""

    def __init__(self) -> None:
        self._counts: Counter[Verdict] = Counter()

    def show(self, finding: Finding) -> None:
        from rollmesh.utils.redaction import redact

        self._counts[finding.verdict] += 1
        Terminal.say(redact(str(finding)))

    def conclude(self) -> None:
        skipped = f", {self._counts[Verdict.SKIPPED]} skipped" if self._counts[Verdict.SKIPPED] else ""
        if self._counts[Verdict.FAILED]:
            raise RunError(f"{self._counts[Verdict.FAILED]} check(s) failed{skipped}")
        print(f"no check failed{skipped}", file=Terminal.out)
