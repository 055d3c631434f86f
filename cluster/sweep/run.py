"""Runs a sweep from start to end: checks, folder, cluster, trials and results."""

import io
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from rollmesh.cluster.connect import connected, find_cluster
from rollmesh.cluster.launch import OnLogs
from rollmesh.cluster.sweep.folder import SweepFolder
from rollmesh.cluster.sweep.results import LeaderboardRow, Objective, Trial, TrialStatus, as_csv, as_text, rank, rows_in
from rollmesh.cluster.sweep.space import Candidate, naming, spell
from rollmesh.config.explain import nearest
from rollmesh.driver.start import check_training
from rollmesh.errors import InputError, Interrupted, RunError
from rollmesh.models.info import ModelInfo
from rollmesh.store.folder import RunFolder
from rollmesh.store.paths import with_absolute_paths
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import StopHandler


@dataclass(frozen=True)
class SweepOptions:
    """`grace` and `reduction` are ASHA's."""

    objective: Objective
    concurrency: int | None = None
    asha: bool = False
    grace: int | None = None
    reduction: int = 2


class Checked(NamedTuple):
    steps: int
    model: ModelInfo


def sweep(
    candidates: Sequence[Candidate], folder: SweepFolder, options: SweepOptions, console: Console, on_logs: OnLogs
) -> None:
    """Run the trials that the folder does not hold yet, and rank them all."""
    unsettled = _unsettled(folder.trials(candidates), options)
    address = find_cluster(unsettled[0].config.engine.attach) if unsettled else None
    found = _check(unsettled)

    with folder.claimed():
        on_logs(folder.logs)
        trials = folder.trials(candidates, console.warn)  # again, now that no other command can change them
        unsettled = _unsettled(trials, options)
        console.say(f"sweep folder: {folder.path}")
        console.say(f"{len(trials)} trial(s), {len(unsettled)} to run, ranked by {options.objective.metric}")
        results = _Results(trials, folder, options.objective, console)
        try:
            if unsettled:
                _run(unsettled, found, address, results, options)
        except InputError:
            raise
        except BaseException:
            results.show()
            raise
        results.show()
        results.conclude()


def _unsettled(trials: Sequence[Trial], options: SweepOptions) -> list[Trial]:
    """Without ASHA, trials that it stopped in an earlier command go on."""
    for trial in trials:
        if trial.status == TrialStatus.STOPPED_EARLY and not options.asha:
            trial.status = TrialStatus.UNFINISHED
    return [trial for trial in trials if not trial.settled]


def _check(trials: Sequence[Trial]) -> dict[str, Checked]:
    """Refuse what `rollmesh train` would refuse before Ray starts."""
    checked: dict[str, Checked] = {}
    by_name = {}
    for trial in trials:
        # Reading a tokenizer and sizing a data set take seconds, and these keys bear on neither.
        key = repr(trial.config.model_dump(exclude={"optim": True, "run": {"dir"}}))
        if key not in checked:
            with naming(trial.point):
                config = with_absolute_paths(trial.config, trial.folder)
                found, _ = check_training(config, RunFolder(trial.folder), Console(io.StringIO()))
                model = next((one.model for one in checked.values() if one.model == found.model), found.model)
                checked[key] = Checked(found.schedule.steps, model)  # a tokenizer takes megabytes
        by_name[trial.name] = checked[key]
    return by_name


def _run(
    trials: Sequence[Trial], found: dict[str, Checked], address: str | None, results: "_Results", options: SweepOptions
) -> None:
    steps = {name: checked.steps for name, checked in found.items()}
    console, objective = results.console, options.objective
    console.say(f"joining Ray at {address}" if address else "starting a private Ray cluster")
    dashboard = any(trial.config.cluster.dashboard for trial in trials)
    with connected(address, f"sweep {results.folder.path.name}", dashboard) as cluster, ExitStack() as exits:
        from rollmesh.cluster.sweep.shared_policy import shared_policy

        models = {name: checked.model for name, checked in found.items()}
        policy = exits.enter_context(shared_policy(trials, models, options.concurrency, results.folder.logs, console))
        if dashboard:
            console.say(cluster.describe_dashboard())
        from rollmesh.cluster.sweep.pool import Pool
        from rollmesh.cluster.sweep.tune import Halving, run_trials

        halving, longest = None, max(steps.values(), default=1)
        if options.asha:
            every = max(trial.config.eval.every for trial in results.trials) if objective.held_out else 1
            grace = options.grace or (every if objective.held_out else max(1, longest // 4))
            halving = Halving(grace, options.reduction, steps)
            if max(grace, every) >= longest:
                console.warn("no trial is scored before its last step, so ASHA stops none; see --grace and eval.every")
        pool = Pool(trials, results.folder, console, options.concurrency, results.update, policy)
        with StopHandler(pool.stop).installed() as signals:
            try:
                run_trials(pool, results.trials, objective, halving, console, cluster.scratch)
            except Exception:
                if not signals.received:  # else the signal hit Ray's processes too
                    raise
            finally:
                pool.close()
        if signals.received:
            raise Interrupted("stopped on request; the same command goes on")


class _Results:
    """Keeps the folder's record and table up to date, so that both are there after a kill."""

    def __init__(self, trials: Sequence[Trial], folder: SweepFolder, objective: Objective, console: Console) -> None:
        self.trials, self.folder, self.console, self._objective = trials, folder, console, objective
        self._leaderboard = {trial.name: LeaderboardRow.of(trial, objective) for trial in trials}
        folder.record(trials)

    def update(self, trial: Trial) -> None:
        self.folder.record([trial])
        self._leaderboard[trial.name] = LeaderboardRow.of(trial, self._objective)
        self.folder.write_table(as_csv(self._ranking(), self._objective))
        if trial.status == TrialStatus.FINISHED and self._leaderboard[trial.name].score is None:
            self.console.warn(self._unscored(trial))

    def show(self) -> None:
        self._leaderboard = {trial.name: LeaderboardRow.of(trial, self._objective) for trial in self.trials}
        path = self.folder.write_table(as_csv(self._ranking(), self._objective))
        self.console.say(f"\n{as_text(self._ranking(), self._objective)}\n\ntable: {path}")

    def conclude(self) -> None:
        best = self._ranking()[0]
        finished = [trial for trial in self.trials if trial.status == TrialStatus.FINISHED]
        if not finished:
            raise RunError("no trial finished")
        if not (best.ranked and best.trial.status == TrialStatus.FINISHED):
            raise InputError(self._unscored(finished[0]))
        self.console.say(f"best: {best.trial.name}, with {spell(best.trial.point)}; its run is {best.trial.folder}")
        self.console.say(f"to train it again: rollmesh train --config {self.folder.write_best(best.trial)}")

    def _ranking(self) -> list[LeaderboardRow]:
        return rank(list(self._leaderboard.values()), self._objective)

    def _unscored(self, trial: Trial) -> str:
        metric, known = self._objective.metric, {key for row in rows_in(trial.folder) for key in row}
        return f"{trial.name} has no {metric} (another --metric repeats no trial){nearest(metric, known)}"
