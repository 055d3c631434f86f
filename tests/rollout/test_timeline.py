import asyncio
import itertools
import pickle

from rollmesh.config.schema import Machine
from rollmesh.errors import EnvFault
from rollmesh.harness.guard import GuardedEnv
from rollmesh.store.files import read_lines
from tests.support.rig import Rig, configure, first


async def test_an_episode_s_phases_follow_one_another(tmp_path):
    rig = Rig(configure(f"run.dir={tmp_path}"))
    rig.trouble("open", lambda: asyncio.sleep(0.03)).trouble("reset", lambda: asyncio.sleep(0.02))
    episode = await rig.episode()
    turns = ["generating", "stepping"] * len(episode.turns)
    assert [span.name for span in episode.spans] == ["waiting", "resetting", *turns, "scoring"]
    assert episode.spans[0].seconds >= 0.029 and episode.spans[1].seconds >= 0.019
    assert all(a.start + a.seconds <= b.start + 1e-4 for a, b in itertools.pairwise(episode.spans))


async def test_a_fault_is_stored_with_its_machine_and_phases_and_forgotten_with_its_step(tmp_path):
    rig = Rig(configure(f"run.dir={tmp_path}", "run.steps=1", "eval.every=0"))
    rig.trouble("step", EnvFault("down"), first(1))

    async def on_machine(task, isolated):
        return GuardedEnv(rig.config.tasks[task], Machine(name="vm-a"))

    rig.open = on_machine
    await rig.train()
    (fault,) = read_lines(path := tmp_path / "episodes" / "faults-train-000001.jsonl")
    assert (fault["machine"], fault["spans"][-1]["name"], fault["message"][-4:]) == ("vm-a", "stepping", "down")
    assert {record["machine"] for record in read_lines(tmp_path / "episodes" / "train-000001.jsonl")} == {"vm-a"}
    rig.run.folder.rewind(0)
    assert not path.exists()


async def test_a_fault_keeps_its_phases_between_processes(tmp_path):
    group = await Rig(configure(f"run.dir={tmp_path}")).trouble("open", EnvFault("no slot"), first(1)).group()
    (fault,) = pickle.loads(pickle.dumps(group)).faults
    assert (fault, [span.name for span in fault.spans]) == ("no slot", ["waiting"])
