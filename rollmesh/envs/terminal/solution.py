"""Runs a task's own solution in a sandbox."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from rollmesh.envs.terminal import files
from rollmesh.envs.terminal.compose import fill_templates
from rollmesh.envs.terminal.formats import read_keys
from rollmesh.envs.terminal.sandbox import Sandbox
from rollmesh.envs.terminal.settings import Settings
from rollmesh.envs.terminal.shell import Shell
from rollmesh.envs.terminal.task import Role, TerminalTask
from rollmesh.errors import EnvFault


def solution_of(task: TerminalTask) -> Path | None:
    names = ["solution/solve.sh"] if task.harbor else ["solution.sh", "solution.yaml"]
    return next((task.folder / name for name in names if (task.folder / name).is_file()), None)


@asynccontextmanager
async def solved(sandbox: Sandbox, solution: Path, settings: Settings) -> AsyncIterator[None]:
    """Its shell stays open meanwhile, as an agent's does."""
    solver = sandbox.task.solver
    role = Role(solver.user, fill_templates(solver.variables, settings.variables))
    shell = await Shell.open(sandbox, role, settings.output)
    try:
        await (_type(solution, shell) if solution.suffix == ".yaml" else _run(solution, sandbox, shell))
        yield
    finally:
        await shell.close()


async def _run(script: Path, sandbox: Sandbox, shell: Shell) -> None:
    name = f"solution/{script.name}"
    if not await sandbox.put(
        files.load(script.parent, "solution") if sandbox.task.harbor else files.load(script, name)
    ):
        raise EnvFault("the solution could not be copied into the container")
    shell.start(f"{sandbox.shell} /{name} </dev/null")
    await shell.wait(sandbox.task.agent_timeout)


async def _type(path: Path, shell: Shell) -> None:
    for keys in read_keys(path):
        if not shell.busy:
            shell.start(keys.command)
        elif keys.command == "C-c":
            await shell.interrupt()
        else:
            shell.type(keys.command + "\n" * keys.append_enter)
        await shell.wait(keys.max_timeout_sec if keys.block else max(keys.min_timeout_sec, 2))
