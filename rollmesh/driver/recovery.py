"""Where a run goes on from, and which of its stored results still stand."""

from rollmesh.driver.run import Run
from rollmesh.store.episode_log import BatchId


def rewind(run: Run, saved: int) -> None:
    """To go on from the checkpoint of step `saved`; with 0, from the start.

    A later step keeps its row and its evaluation if its update will be redone as it was made, from the same episodes.
    Any other is taken again, with those of its episodes that still apply.
    """
    log, schedule, stands = run.folder.episode_log, run.schedule, run.logged.stands
    same = saved
    while same < schedule.steps and stands(BatchId("train", same + 1), run.experience.specs(same + 1)):
        same += 1
    for batch in log.batches():
        if batch.side == "eval" and batch.step > same:
            log.set_aside(batch)
    first = BatchId("eval", 0)
    kept = same or (first in log.batches() and stands(first, schedule.evaluation()))
    run.folder.rewind(saved, same if kept else -1)


def can_redo(run: Run, saved: int, step: int) -> bool:
    """Whether the log reaches back to the checkpoint of step `saved`."""
    return {BatchId("train", later) for later in range(saved + 1, step + 1)} <= set(run.folder.episode_log.batches())


def prune(run: Run) -> None:
    """Remove old checkpoints, and the log up to the oldest of the recent ones, which a damaged one falls back on."""
    settings, folder = run.config.run, run.folder
    checkpoints, log = folder.checkpoints, folder.episode_log
    checkpoints.prune(settings.keep, [folder.best_step(checkpoints.steps())] if settings.keep_best else [])
    oldest = min(checkpoints.steps()[-settings.keep :], default=-1)
    for batch in log.batches():
        if batch.step > oldest:
            continue
        if batch.side == "train" or folder.is_evaluated(batch.step):
            log.remove(batch)
        elif batch.step < oldest:  # it was begun, and the settings no longer asked for it
            log.set_aside(batch)
