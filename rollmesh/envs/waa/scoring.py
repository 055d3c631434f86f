"""Scores an episode, making up for what the evaluate server leaves out."""

import statistics
from typing import Any

from rollmesh.envs.waa.desktop import Desktop
from rollmesh.envs.waa.evaluator import Evaluator
from rollmesh.envs.waa.stock_server import unusable_part
from rollmesh.envs.waa.tasks import DesktopTask
from rollmesh.errors import EnvFault

_RUN_BY_EVALUATE = {"sleep", "activate_window", "open"}


def scoring_problem(task: DesktopTask) -> str | None:
    """Why this task's score cannot be trusted, as far as its JSON shows."""
    if not task.evaluator:
        return "it has no evaluator, so it always scores 0"
    if part := unusable_part(task.evaluator):
        return f"the stock evaluate server cannot run its {part}, so a solved task scores 0"
    options = task.evaluator.get("options")
    if any(options if isinstance(options, list) else [options]):
        return "its evaluator needs options, which the stock evaluate server drops, so a solved task may score 0"
    return None


async def score(task: DesktopTask, gave_up: bool, desktop: Desktop, evaluator: Evaluator) -> tuple[float, list[str]]:
    """The score, and the types of the post-steps that could not be run."""
    await desktop.probe()
    # WAA's own rule, which the evaluate server lacks: FAIL is the answer to an infeasible task, and to no other.
    infeasible = task.evaluator.get("func") == "infeasible"
    if infeasible or gave_up:
        return float(infeasible and gave_up), []

    source, skipped = task.source, []
    if any(step["type"] not in _RUN_BY_EVALUATE for step in task.post_steps):
        # /evaluate would pass over the step that saves the document. /setup runs them all, and in order.
        skipped = await evaluator.run(task.post_steps)
        source = {**source, "evaluator": {**task.evaluator, "postconfig": []}}
    return await _confirmed(await evaluator.score(source), desktop), skipped


def separate_checks(task: DesktopTask) -> list[dict[str, Any]]:
    """An evaluator for each check, without post-steps; none unless the task needs several to pass."""
    whole = task.evaluator
    if not isinstance(names := whole.get("func"), list) or len(names) < 2 or whole.get("conj") == "or":
        return []
    parts = {key: whole[key] for key in ("func", "result", "expected", "options") if key in whole}
    lists = {key: part for key, part in parts.items() if isinstance(part, list)}
    if any(len(part) != len(names) for part in lists.values()):
        return []
    return [parts | {key: part[place] or {} for key, part in lists.items()} for place in range(len(names))]


async def share_passed(task: DesktopTask, desktop: Desktop, evaluator: Evaluator) -> float:
    """The mean score of its `separate_checks`. Scoring the whole task has already run the post-steps."""
    scores = [await evaluator.score({**task.source, "evaluator": check}) for check in separate_checks(task)]
    return await _confirmed(statistics.fmean(scores), desktop)


async def _confirmed(result: float, desktop: Desktop) -> float:
    if result < 1:
        try:
            await desktop.probe()
        except EnvFault as fault:  # the server gives a VM that it cannot reach the same 0 as a miss
            raise EnvFault(f"the VM went down during scoring, so the score of {result:g} is void: {fault}") from None
    return result
