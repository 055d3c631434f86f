"""Ray Tune's part in a sweep: it asks for trials, gathers their scores and stops the poor ones.

Tune's actor for a trial only follows that trial's metrics, and reserves no CPU or GPU. If it reserved the trial's
resources, the Serve replicas and Train's workers, which are scheduled outside its group, would never get them.
"""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler

from rollmesh.actors.ray_compat import Searcher
from rollmesh.cluster.sweep.results import Objective, Trial, rows_in
from rollmesh.utils.console import Console

if TYPE_CHECKING:
    from rollmesh.cluster.sweep.pool import Pool

_NO_LAST_STEP = 10**9


@dataclass(frozen=True)
class Halving:
    """Trials are compared at steps `grace`, `grace * reduction` and so on. `steps` is each trial's length, by name."""

    grace: int
    reduction: int
    steps: Mapping[str, int]


def run_trials(
    pool: "Pool", trials: Sequence[Trial], objective: Objective, halving: Halving | None, console: Console, scratch: str
) -> None:
    """`trials` includes those that earlier commands ran. Tune's own state is thrown away with the cluster's scratch."""
    os.environ.update(TUNE_DISABLE_SIGINT_HANDLER="1", TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1")
    history = {trial.name: objective.standings(rows_in(trial.folder)) for trial in trials}
    judge = Judge(halving, objective, history) if halving else None
    here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    with suppress(_Drained):
        tune.run(
            _follow,
            name="sweep",
            search_alg=_Queue(pool, objective, history),
            scheduler=_Scheduler(pool, judge, console),
            callbacks=[_Watch(pool)],
            num_samples=-1,
            resources_per_trial=tune.PlacementGroupFactory([{"memory": 1}], bundle_label_selector=[here]),
            storage_path=f"{scratch}/rollmesh/{os.getpid()}",
            trial_dirname_creator=lambda trial: trial.trial_id,
            raise_on_failed_trial=False,
            verbose=0,
        )


class Judge:
    """Tune's ASHA, with trials known by name, so that it can be told again what earlier commands saw."""

    def __init__(self, halving: Halving, objective: Objective, history: Mapping[str, Mapping[int, float]]) -> None:
        self._steps = halving.steps
        self._asha = ASHAScheduler(
            time_attr="step",
            metric="score",
            mode="max" if objective.maximise else "min",
            max_t=max(_NO_LAST_STEP, halving.grace),  # each trial ends by itself
            grace_period=halving.grace,
            reduction_factor=halving.reduction,
            stop_last_trials=False,
        )
        for name, curve in history.items():
            self._asha.on_trial_add(None, SimpleNamespace(trial_id=name))
            for step, score in curve.items():
                self.stops(name, step, score)

    def stops(self, name: str, step: int, score: float) -> bool:
        verdict = self._asha.on_trial_result(None, SimpleNamespace(trial_id=name), {"step": step, "score": score})
        return verdict == ASHAScheduler.STOP and step < self._steps.get(name, 0)


def _follow(config: dict[str, Any]) -> None:
    """The trainable: reports each new score in a trial's metrics.jsonl, for as long as its process lives."""
    folder, reported, seen, alive = config["folder"], config["after"], None, True
    while alive:
        time.sleep(0.1)
        alive = config["process"].alive()  # before the file is read, so that its last row is not missed
        with suppress(FileNotFoundError):
            stat = (folder / "metrics.jsonl").stat()
            if seen != (seen := (stat.st_mtime_ns, stat.st_size)):
                objective, rows = config["objective"], rows_in(folder)
                for step, score in objective.standings(rows).items():
                    if step > reported:
                        reported = step
                        tune.report({"step": step, "score": score, "shown": objective.describe(rows, step)})


class _Queue(Searcher):
    """Suggests a trial only once the pool has started it."""

    def __init__(self, pool: "Pool", objective: Objective, history: Mapping[str, Mapping[int, float]]) -> None:
        super().__init__()
        self._pool, self._objective, self._history = pool, objective, history

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        self._pool.poll()  # with no trial of its own left, Tune calls nothing but this
        if self._pool.stopping or not self._pool.waiting:
            return Searcher.FINISHED
        if not (process := self._pool.start_next()):
            return None
        trial = process.trial
        after = max(self._history[trial.name], default=0)
        return {"folder": trial.folder, "process": process.identity, "objective": self._objective, "after": after}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The pool learns that from the process, which may still be saving."""


class _Scheduler(FIFOScheduler):
    def __init__(self, pool: "Pool", judge: Judge | None, console: Console) -> None:
        super().__init__()
        self._pool, self._judge, self._console = pool, judge, console

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if result.get("done") or "score" not in result:  # at its end, Tune repeats a trial's last result
            return self.CONTINUE
        name, step, score = trial.config["folder"].name, result["step"], result["score"]
        if name in self._pool.running:
            self._console.say(f"{name} step {step}  {result['shown']}")
        if self._judge and self._judge.stops(name, step, score) and self._pool.stop_early(name):
            self._console.say(f"{name} stopped early, since others did better by step {step}")
            return self.STOP
        return self.CONTINUE


class _Drained(Exception):
    """No trial runs, and none will start."""


class _Watch(tune.Callback):
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool

    def on_step_begin(self, iteration: int, trials: Any, **info: Any) -> None:
        pool = self._pool
        pool.poll()
        if not pool.running and (pool.stopping or not pool.waiting):
            raise _Drained
        pool.check_progress()
