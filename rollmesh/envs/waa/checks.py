"""What can be found out about a WAA set-up without touching the desktop."""

from contextlib import aclosing
from pathlib import Path

from rollmesh.envs.waa.desktop import Desktop
from rollmesh.envs.waa.evaluator import Evaluator
from rollmesh.envs.waa.pool import as_machines, distinct
from rollmesh.envs.waa.scoring import scoring_problem
from rollmesh.envs.waa.settings import Settings
from rollmesh.envs.waa.tasks import catalogue, read_task
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.env import Check

_TIMEOUT = 10
_MAX_LOOKUPS = 200
_NAMED = 3

_DESKTOP_REMEDY = (
    "Check that the VM runs, that `docker ps` on it shows the WAA container, and that server_url reaches port 5000."
)
_EVALUATOR_REMEDY = (
    "Check that evaluate_server.py runs in the container, and that evaluate_url reaches it: port 5050, or 5051 "
    "through a socat bridge, which must be set up again after the container restarts."
)
_LOOKUP_REMEDY = "Give the stem of the task's JSON file as task_id, suffix included, or the file itself as task_files."
_SCORING_REMEDY = "Choose other tasks, or use an evaluate server that calls getters and metrics as WAA's own does."


async def check(settings: Settings) -> list[Check]:
    found: list[Check] = []
    for machine in as_machines(distinct(settings)):
        hurry = {"request_timeout": min(settings.request_timeout, _TIMEOUT)}
        found += await _check_machine(Settings.of(settings.model_dump() | machine["config"] | hurry))
    if not settings.evaluate_at_done:
        found.append(("scoring is on", "evaluate_at_done is false, so every reward is 0", "Set it to true."))
    return found


def file_problems(rows: list[Path | str]) -> str | None:
    """What is wrong with the scoring of the tasks in local files, which needs no server. A broken file is an error."""
    tasks = [read_task(row) for row in rows if isinstance(row, Path)]
    return _summary([f"{task.id}: {problem}" for task in tasks if (problem := scoring_problem(task))])


async def _check_machine(settings: Settings) -> list[Check]:
    async with aclosing(Desktop(settings)) as desktop:
        try:
            await desktop.probe()
            problem = None
        except EnvFault as fault:
            problem = str(fault)
    found: list[Check] = [(f"desktop server {desktop.name}", problem, _DESKTOP_REMEDY)]
    label = f"evaluate server of {desktop.name}"
    try:
        async with aclosing(await Evaluator.find(settings)) as evaluator:
            await evaluator.probe()
            return [*found, (label, None, _EVALUATOR_REMEDY), *await _check_tasks(settings, evaluator)]
    except EnvFault as fault:
        found.append((label, str(fault), _EVALUATOR_REMEDY))
        if problem := file_problems(catalogue(settings)):
            found.append(("task scoring", problem, _SCORING_REMEDY))
        return found


async def _check_tasks(settings: Settings, evaluator: Evaluator) -> list[Check]:
    rows = catalogue(settings)
    sample = rows if len(rows) <= _MAX_LOOKUPS else [*rows[: _MAX_LOOKUPS // 2], *rows[-_MAX_LOOKUPS // 2 :]]
    missing, unsound = [], []
    for row in sample:
        try:
            task = await evaluator.task(row)
        except (EnvFault, InputError) as error:
            missing.append(str(error))
            await evaluator.probe()  # or a server that has stopped answering would cost a timeout for each row
            continue
        if problem := scoring_problem(task):
            unsound.append(f"{task.id}: {problem}")
    scope = f"on {evaluator.name} ({len(sample)} of {len(rows)})"
    found: list[Check] = [(f"task lookup {scope}", _summary(missing), _LOOKUP_REMEDY)]
    if len(missing) < len(sample):
        found.append((f"task scoring {scope}", _summary(unsound), _SCORING_REMEDY))
    return found


def _summary(problems: list[str]) -> str | None:
    more = [f"and {len(problems) - _NAMED} more"] * (len(problems) > _NAMED)
    return "; ".join([*problems[:_NAMED], *more]) or None
