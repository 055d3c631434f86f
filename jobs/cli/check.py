"""`rollmesh check`."""

import json
from typing import Annotated

import typer

from rollmesh.errors import InputError
from rollmesh.jobs.cli.doctor import Report, check_wait
from rollmesh.jobs.cli.options import Files, PrintConfig, resolve

Arguments = Annotated[
    list[str] | None,
    typer.Argument(metavar="[MODULE:CLASS] [KEY=VALUE]...", help="Without a class, the config's tasks are checked."),
]


def check(
    arguments: Arguments = None,
    config: Files = None,
    task: Annotated[str | None, typer.Option(help="Check this task of the config alone.")] = None,
    reply: Annotated[list[str] | None, typer.Option(help="A whole reply to play with. May be repeated.")] = None,
    wait: Annotated[float, typer.Option(help="Seconds to wait for a busy machine, before each episode.")] = 30,
    print_config: PrintConfig = False,
) -> None:
    """Check that an environment keeps the contract that training relies on."""
    import asyncio

    from rollmesh.doctor.conformance import examine, subject_for, task_name
    from rollmesh.rollout.play import choose_task

    check_wait(wait)
    envs = [argument for argument in arguments or () if "=" not in argument]
    overrides = [argument for argument in arguments or () if "=" in argument]
    if envs and task:
        raise InputError(f"give {envs[0]} or --task, not both")
    named = {task_name(env): {"env": env} for env in envs}
    if len(named) < len(envs):
        raise InputError("two of these environments have the same name; check them one at a time")
    resolved = resolve(config, [f"tasks={json.dumps(named)}", *overrides] if named else overrides, print_config)
    tasks = dict([choose_task(resolved, task)]) if task else {name: resolved.tasks[name] for name in named}
    subjects = [subject_for(name, task, reply or (), wait) for name, task in (tasks or resolved.tasks).items()]
    report = Report()

    async def run() -> None:
        for subject in subjects:
            async for finding in examine(subject):
                report.show(finding)

    asyncio.run(run())
    report.conclude()
