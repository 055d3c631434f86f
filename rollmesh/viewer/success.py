"""Which tasks report success. An environment that only gives rewards has no rate in its metrics, or one of 0."""

import re
from collections.abc import Sequence

from rollmesh.utils.metric_keys import split_component
from rollmesh.viewer.run import Curve, RunView

_RATE = re.compile(r"(?:train|eval)/(?:(.*)/)?(?:success_rate|pass@[0-9]+)", re.DOTALL)


def reports_success(run: RunView, task: str | None = None) -> bool:
    """Whether an episode of that task, or of any, has succeeded."""
    succeeded = {owner for key, owner in _rates(run).items() if any(run.curves[key].values)}
    succeeded |= {name for name, evaluated in run.summary.eval.items() if evaluated.success_rate}
    if task is None or len(run.tasks) == 1:
        return bool(succeeded)
    return task in succeeded


def shown_curves(runs: Sequence[RunView]) -> list[dict[str, Curve]]:
    """Each run's curves, less the rates of a task that succeeds in none of the runs."""
    rates = [_rates(run) for run in runs]
    tasks = {task for own in rates for task in own.values()}
    silent = {task for task in tasks if not any(reports_success(run, task) for run in runs)}
    return [
        {key: curve for key, curve in run.curves.items() if not (key in own and own[key] in silent)}
        for run, own in zip(runs, rates, strict=True)
    ]


def _rates(run: RunView) -> dict[str, str | None]:
    """The keys of its success rates, each with its task. That over all tasks has none."""
    matches = filter(None, map(_RATE.fullmatch, run.curves))
    return {match[0]: match[1] for match in matches if not split_component(match[0], run.curves)}
