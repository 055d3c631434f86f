"""One member of a group replies "jump", which the environment does not survive. The others finish with -3.5."""

import httpx
import pytest

from rollmesh import Observation, Outcome
from rollmesh.driver import diagnoses
from rollmesh.driver.metrics import batch_metrics
from rollmesh.errors import EnvFault
from rollmesh.types import Completion, Stop
from tests.support.rig import Rig, configure, hang


class OneJumps(Rig):
    jumping = None

    async def sample(self, request, affinity=0):
        self.jumping = self.jumping or request.seed
        ids = self.renderer.encode("jump" if request.seed == self.jumping else "go") + self.renderer.model.stop_ids
        return Completion(ids, (-1.0,) * len(ids), request.min_version)


def http_error(status):
    request = httpx.Request("POST", "http://127.0.0.1/judge")
    return httpx.HTTPStatusError("refused", request=request, response=httpx.Response(status))


def rig_with(phase, error, *settings):
    rig = OneJumps(configure("tasks.walk.timeouts={step: 0.2}", *settings))
    jumped = {"step": lambda _, reply: reply == "jump", "finish": lambda *_: rig.seen("step")[-2] == "jump"}
    rig.trouble(phase, error, jumped[phase])

    async def penalty():
        return Outcome(Observation(""), -5.5)

    return rig.trouble("finish", penalty)


@pytest.mark.parametrize(
    ("phase", "error", "on_crash", "scored"),
    [
        ("step", KeyError("door"), "auto", True),
        ("finish", KeyError("door"), "auto", True),
        ("step", KeyError("door"), "fail", True),
        ("step", KeyError("door"), "drop", False),
        pytest.param("step", hang, "fail", True, marks=pytest.mark.slow),
        pytest.param("step", hang, "auto", False, marks=pytest.mark.slow),
        ("step", EnvFault("down"), "fail", False),
        ("finish", http_error(429), "auto", False),
        ("step", http_error(503), "fail", False),
        ("step", http_error(400), "auto", True),
    ],
)
async def test_an_episode_that_fails_by_its_replies_ranks_last_or_is_reported(phase, error, on_crash, scored):
    rig = rig_with(phase, error, f"tasks.walk.on_crash={on_crash}")
    group = await rig.group(n=3)
    expected = [(Stop.CRASH, -3.5)] * scored + [(Stop.DONE, -3.5)] * 2
    assert [(episode.stop, episode.reward) for episode in group.episodes] == expected
    found = diagnoses.of_steps([batch_metrics([group]) | {"time/step": 1, "time/collect": 1}], rig.config, 10)
    assert [diagnosis.name for diagnosis in found] == ([] if scored else ["dropped_by_replies"])


async def test_a_crash_that_every_episode_meets_is_no_score():
    group = await Rig(configure()).trouble("step", KeyError("a typo")).group(n=3)
    assert (group.episodes, group.dropped_by_replies) == ((), 0)


@pytest.mark.parametrize(("on_crash", "stops"), [("fail", [Stop.CRASH]), ("auto", []), ("drop", [])])
async def test_without_retries_fail_takes_the_first_crash(on_crash, stops):
    rig = Rig(configure(f"tasks.walk.on_crash={on_crash}", "faults.retries=0")).trouble("step", KeyError("door"))
    assert [episode.stop for episode in (await rig.group()).episodes] == stops
