"""Whatever happens, a complete checkpoint is left, and the same command resumes from it."""

import asyncio
import itertools
import json
import os
import re
import resource
import shutil
import signal
import sys
import traceback

import pytest

from rollmesh.errors import InputError, RunError
from rollmesh.store.checkpoints import Damaged
from rollmesh.store.files import read_lines
from rollmesh.store.folder import find_checkpoint
from tests.support.rig import Counter, Rig, configure, contents

CHANGES = {"os.mkdir", "os.chmod", "os.rename", "os.remove", "os.rmdir"}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def settings(folder):
    return lambda *overrides: configure(f"run.dir={folder}", "run.save_every=1", *overrides)


def train(config, width=1):
    """The rig, and the number of updates that the weights have had."""
    rig, learner = Rig(config), Counter(width)
    asyncio.run(rig.train(learner))
    return rig, learner.weight[0]


def saved(folder):
    return sorted(re.sub(r"^(\.saving-\d+)-.*", r"\1", name) for name in os.listdir(folder / "checkpoints"))


def in_child(work):
    """The exit code of a forked process that does the work."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    try:
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def killed_before_change(number, config):
    def work():
        changes = itertools.count()

        def watch(event, arguments):
            if event in CHANGES and next(changes) == number:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        train(config)

    code = in_child(work)
    assert code in (0, -signal.SIGKILL)
    return code != 0


FIRST_SAVE = [[], [".saving-1"], ["step-000001"]]
SAVE_AND_PRUNE = [
    ["step-000001"],
    [".saving-2", "step-000001"],
    ["step-000001", "step-000002"],
    [".removing-1", "step-000002"],
    ["step-000002"],
]


@pytest.mark.slow
@pytest.mark.parametrize(("step", "phases"), [(1, FIRST_SAVE), (2, SAVE_AND_PRUNE)])
@pytest.mark.extended
def test_a_kill_before_any_change_to_the_disk_loses_no_checkpoint(tmp_path, folder, settings, step, phases):
    Rig(config := settings(f"run.steps={step}", "run.keep=1"))  # so that each child finds the imports done
    folder.mkdir()
    if step > 1:
        train(settings())
    start, states = folder.rename(tmp_path / "start"), []
    for number in itertools.count():
        shutil.copytree(start, folder)
        if not killed_before_change(number, config):
            break
        states.append(saved(folder) if (folder / "checkpoints").exists() else [])
        lines = [line for path in folder.glob(f"episode-log/train-00000{step}*") for line in read_lines(path)]
        logged = 2 if f"step-00000{step}" in states[-1] else sum("episode" in line for line in lines)
        assert logged == 2 or states[-1] == phases[0]

        rig, updates = train(config)
        assert (updates, len(rig.seen("reset"))) == (step, 2 - logged)
        assert ([row["step"] for row in rig.rows], saved(folder)) == ([1, 2][:step], phases[-1])
        shutil.rmtree(folder)
    assert [state for state, _ in itertools.groupby(states)] == phases


def test_a_full_disk_keeps_the_last_good_checkpoint(folder, settings):
    train(settings("run.keep=1"), width=50_000)
    before = contents(folder / "checkpoints")

    def work():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        with pytest.raises(RunError, match=r"cannot save step 2 .* Earlier checkpoints stand"):
            train(settings("run.keep=1", "run.steps=2"))

    assert in_child(work) == 0
    assert contents(folder / "checkpoints") == before
    assert train(settings("run.steps=2"))[1] == 2


@pytest.mark.slow
def test_five_restarts_keep_only_what_was_asked_for(folder, settings):
    for steps in range(1, 6):
        train(settings(f"run.steps={steps}", "run.keep=2"))
        (folder / "checkpoints/notes").mkdir(exist_ok=True)
    assert saved(folder) == ["notes", "step-000004", "step-000005"]


def test_the_best_checkpoint_outlives_pruning_and_can_be_found(folder, settings):
    train(settings("run.steps=3", "run.keep=1", "eval.every=1"))
    assert saved(folder) == ["step-000001", "step-000003"]
    assert [find_checkpoint(folder, pytest.fail, which).step for which in ("best", "last", "1")] == [1, 3, 1]
    with pytest.raises(InputError, match="no checkpoint '2'; it has steps 1, 3"):
        find_checkpoint(folder, pytest.fail, "2")


def edit_manifest(**changes):
    def edit(path):
        manifest = path / "checkpoint.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))

    return edit


DAMAGE = {
    "no manifest": lambda path: (path / "checkpoint.json").unlink(),
    "torn manifest": lambda path: os.truncate(path / "checkpoint.json", 20),
    "odd manifest": edit_manifest(files=None),
    "no optimizer": lambda path: (path / "optimizer-00001.safetensors").unlink(),
    "short weights": lambda path: os.truncate(path / "model-00000.safetensors", 9),
    "zeroed weights": lambda path: (file := path / "model-00000.safetensors").write_bytes(bytes(file.stat().st_size)),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_with_a_warning(folder, settings, damage):
    train(settings("run.steps=2"))
    damage(folder / "checkpoints/step-000002")
    rig, updates = train(settings("run.steps=3"))
    assert "using step 1 instead" in rig.output.getvalue()
    assert (updates, [row["step"] for row in rig.rows]) == (3, [1, 2, 3])
    assert saved(folder) == ["damaged-1-step-000002", "step-000002", "step-000003"]


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (DAMAGE["short weights"], Damaged, "step-000001 is damaged"),
        (edit_manifest(format=3), InputError, "format 3, from a newer rollmesh"),
        (shutil.rmtree, InputError, "finished run whose checkpoints are gone"),
    ],
)
def test_without_a_usable_checkpoint_the_run_does_not_restart_from_zero(folder, settings, damage, error, message):
    train(settings())
    damage(folder / "checkpoints/step-000001")
    before = contents(folder)
    with pytest.raises(error, match=message):
        train(settings("run.steps=2"))
    assert contents(folder) == before
