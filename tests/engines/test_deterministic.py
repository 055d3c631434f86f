import itertools

import pytest

from rollmesh.config import load_config
from rollmesh.errors import Fault
from tests.support.engines import answers_by_company
from tests.support.local import LocalMesh, tiny_run
from tests.support.repeats import content, differences
from tests.support.rig import Rig, configure, first


@pytest.mark.slow
def test_no_bit_of_a_completion_depends_on_other_requests(tiny):
    assert len(answers_by_company(tiny, "engine.name=transformers", "engine.deterministic=true")) == 1
    assert len(answers_by_company(tiny, "engine.name=transformers")) > 1


@pytest.mark.slow
async def test_retries_and_a_resume_leave_the_same_tensors(tiny, tmp_path):
    def mesh_of(name, *settings):
        task = "tasks.parity.env=tests.support.repeats:Dawdling"
        own = [task, "engine.deterministic=true", "faults.retries=20", "run.save_every=2", *settings]
        return LocalMesh(load_config([], [*tiny_run(tiny, tmp_path / name), *own]))

    await mesh_of("unbroken").train()
    await mesh_of("broken", "run.steps=2").train()
    mesh, calls = mesh_of("broken"), itertools.count()
    sample = mesh.sampler.sample

    async def flaky(request, affinity):
        if next(calls) % 5 == 0:
            raise Fault("the replica died")
        return await sample(request)

    mesh.sampler.sample = flaky
    assert (await mesh.train())[-1]["rollout/faults"]
    expected = content(tmp_path / "unbroken/run")
    assert content(tmp_path / "broken/run") == expected

    await mesh_of("other", "run.steps=2", "optim.lr=1.001e-3").train()
    found = differences(content(tmp_path / "other/run"), expected)
    assert "the tensors of step-000002 differ" in found and not any("tasks" in one for one in found)


@pytest.mark.parametrize(("retries", "warned"), [(0, True), (1, False)])
async def test_a_dropped_episode_gets_a_warning_that_the_run_may_not_repeat(tmp_path, retries, warned):
    rig = Rig(configure(f"run.dir={tmp_path}", "engine.deterministic=true", f"faults.retries={retries}"))
    await rig.trouble("step", Fault("down"), first(1)).train()
    assert ("another run may not repeat this one" in rig.output.getvalue()) == warned
