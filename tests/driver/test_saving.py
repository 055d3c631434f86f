"""Training goes on while a checkpoint is written, and no checkpoint counts before it is whole."""

import itertools
import threading

import pytest

import rollmesh
from rollmesh.errors import RunError
from rollmesh.learner import saving
from rollmesh.learner.worker import LearnerWorker
from rollmesh.store.checkpoints import Checkpoint, Checkpoints
from tests.support.learning import distance, tensors
from tests.support.local import tiny_run
from tests.support.processes import wait_for

pytestmark = pytest.mark.slow


def train(tiny, folder, *callbacks):
    settings = ["cluster.local=true", "run={save_every: 2, keep_best: false, viewer: false}", "eval.every=0"]
    rollmesh.train([*tiny_run(tiny, folder), *settings], callbacks=callbacks)
    return Checkpoints(folder / "run/checkpoints")


def test_a_checkpoint_holds_its_own_step_however_late_it_is_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(saving.ShardWriter, "start", lambda *_: False)
    by_driver = train(tiny, tmp_path / "driver")
    monkeypatch.undo()
    write, allowed, seen = saving.write_chunk, threading.Event(), {}
    monkeypatch.setattr(saving, "write_chunk", lambda *given: allowed.wait(60) and write(*given))

    def release(step):
        seen[step] = Checkpoints(tmp_path / "run/checkpoints").steps()
        if step == 3:
            allowed.set()

    behind = train(tiny, tmp_path, release)
    assert seen == {1: [], 2: [], 3: [], 4: [2, 4]}
    for step in 2, 4:
        found, expected = (tensors(Checkpoint.open(one.path(step)).chunks("")) for one in (behind, by_driver))
        assert distance(found, expected) < 1e-4


def test_a_save_that_fails_behind_the_training_ends_the_run_and_leaves_nothing(tiny, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("Input/output error")

    monkeypatch.setattr(saving, "write_chunk", fail)
    with pytest.raises(RunError, match=r"cannot save step 2 in .*Input/output error"):
        train(tiny, tmp_path)
    assert not list((tmp_path / "run/checkpoints").iterdir())


def test_a_checkpoint_counts_while_the_next_update_is_still_running(tiny, tmp_path, monkeypatch):
    update, updates = LearnerWorker.update, itertools.count(1)

    def slow_update(*given):
        if next(updates) == 3:
            allowed.set()
            wait_for(Checkpoints(tmp_path / "run/checkpoints").steps, 30)
        return update(*given)

    write, allowed = saving.write_chunk, threading.Event()
    monkeypatch.setattr(saving, "write_chunk", lambda *given: allowed.wait(60) and write(*given))
    monkeypatch.setattr(LearnerWorker, "update", slow_update)
    assert train(tiny, tmp_path).steps() == [2, 4]
