"""`rollmesh plan`."""

import os
from typing import Annotated

import typer

from rollmesh.errors import InputError, RunError
from rollmesh.jobs.cli.options import Files, Overrides, PrintConfig, Terminal, resolve
from rollmesh.utils.redaction import describe


def plan(
    gpus: Annotated[str, typer.Option(metavar="COUNTxCARD", help="Each node's GPUs, such as 4xA10G or 1x24GB.")],
    overrides: Overrides = None,
    config: Files = None,
    nodes: Annotated[int, typer.Option(help="How many such nodes there are.")] = 1,
    host_gib: Annotated[float | None, typer.Option(help="Each node's memory; without it, any amount fits.")] = None,
    print_config: PrintConfig = False,
) -> None:
    """Work out whether training fits these GPUs, from the model's config alone."""
    from rollmesh.sizing.hardware import Hardware

    hardware = Hardware.named(gpus, nodes, host_gib)
    resolved = resolve(config, overrides, print_config, training=True, plays=False)
    if resolved.dry_run:
        raise InputError("engine.name=scripted loads no model, so there is nothing to plan")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from rollmesh.cluster.memory import placement_on
    from rollmesh.models.info import outline_model
    from rollmesh.sizing.assess import assess
    from rollmesh.sizing.job import Job

    placement = placement_on(resolved, hardware)
    job = Job.of(resolved, outline_model(resolved.model), placement)
    try:
        report = assess(job, hardware)
    except Exception as error:
        raise RunError(f"this model's memory could not be counted: {describe(error):.300}") from None
    for line in [*report.lines, "", report.verdict, *report.remedy.splitlines()]:
        Terminal.say(line)
    if not report.fits:
        raise RunError("the run does not fit")
