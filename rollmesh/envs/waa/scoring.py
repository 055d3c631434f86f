"""Scores an episode, making up for what the evaluate server leaves out."""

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
    result = await evaluator.score(source)
    if result < 1:
        try:
            await desktop.probe()
        except EnvFault as fault:  # the server gives a VM that it cannot reach the same 0 as a miss
            raise EnvFault(f"the VM went down during scoring, so the score of {result:g} is void: {fault}") from None
    return result, skipped
