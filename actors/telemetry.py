"""The metrics that a run exports to Prometheus, through Ray. Each is named `ray_rollmesh_NAME` there."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rollmesh.actors.ray_compat import Counter, Gauge, Histogram
from rollmesh.utils.metric_keys import by_task
from rollmesh.utils.redaction import redact

REPORT_SECONDS = 2
"""Ray forgets a gauge that is not set again within two of its export periods."""

OF_STEP = {
    "step": "step",
    "reward_mean": "train/reward_mean",
    "reward_std": "train/reward_std",
    "reward_max": "train/reward_max",
    "success_rate": "train/success_rate",
    "entropy": "train/entropy",
    "logprob_gap": "train/logprob_gap",
    "episode_length": "rollout/episode_length",
    "tokens_per_second": "time/tokens_per_second",
    "machine_use": "time/machine_use",
    "step_seconds": "time/step",
}
"""Gauges that hold a figure of the last step."""

METRICS: dict[str, tuple[Any, str, tuple[str, ...]]] = {
    **{name: (Gauge, f"{key} of the last step", ()) for name, key in OF_STEP.items()},
    "eval_success_rate": (Gauge, "Of the last evaluation", ("task",)),
    "queue_depth": (Gauge, "Episodes that wait for a slot or a lease, or requests at a Policy", ("queue",)),
    "machine_busy": (Gauge, "1 while an episode of this run plays on the machine", ("machine",)),
    "lease_wait_seconds": (Histogram, "From asking for a machine to getting one", ()),
    "sampled_tokens": (Counter, "Tokens that the Policy has sampled", ()),
    "faults": (Counter, "Faulty attempts at an episode", ("task",)),
}
"""The kind, the description and the labels beside `run`."""

_BOUNDARIES = [0.01, 0.1, 1, 3, 10, 30, 100, 300, 1000, 3600]


class Meter:
    """For one process of an app, which is named `rollmesh-RUN-ID`. The label `run` stays the same across resumes."""

    def __init__(self, app: str) -> None:
        self._run = app.removeprefix("rollmesh-").rpartition("-")[0] or app
        self._made: dict[str, Any] = {}

    def set(self, name: str, value: float, **labels: str) -> None:
        self._metric(name).set(value, self._labels(labels))

    def add(self, name: str, value: float, **labels: str) -> None:
        if value > 0:
            self._metric(name).inc(value, self._labels(labels))

    def observe(self, name: str, value: float) -> None:
        self._metric(name).observe(value, self._labels({}))

    def set_latest(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """From the rows of metrics.jsonl."""
        for name, key in OF_STEP.items():
            if rows and (value := rows[-1].get(key)) is not None:
                self.set(name, value)
        evaluations = (row for row in reversed(rows) if any(key.startswith("eval/") for key in row))
        for task, value in by_task(next(evaluations, {}), "eval", "success_rate").items():
            self.set("eval_success_rate", value, task=task)

    def _labels(self, labels: Mapping[str, str]) -> dict[str, str]:
        return {"run": self._run} | {key: redact(value) for key, value in labels.items()}

    def _metric(self, name: str) -> Any:
        if name not in self._made:
            kind, description, labels = METRICS[name]
            options = {"boundaries": _BOUNDARIES} if kind is Histogram else {}
            self._made[name] = kind(f"rollmesh_{name}", description, tag_keys=("run", *labels), **options)
        return self._made[name]


def keep_reporting(report: Callable[[], None]) -> asyncio.Task[None]:
    async def repeat() -> None:
        while True:
            report()
            await asyncio.sleep(REPORT_SECONDS)

    return asyncio.create_task(repeat())
