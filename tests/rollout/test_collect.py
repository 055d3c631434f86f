"""A fault is never a reward: the episode is retried with the same seeds, then dropped and counted."""

import asyncio
import random

import pytest

from rollmesh import EnvFault, Observation, Outcome
from rollmesh.errors import Fault, SessionLost
from rollmesh.harness.guard import GuardedEnv
from rollmesh.types import GroupSpec, OpenGroup, Played, Stop
from tests.support.rig import Rig, configure, first, hang

WALK = "tests.support.rig:Walk"
PHASES = ["reset", "step", "finish"]
TROUBLES = [
    *((phase, hang, f"{WALK}.{phase} gave no answer within 0.1 s") for phase in PHASES),
    *((phase, KeyError("door"), f"{WALK}.{phase}: KeyError: 'door'") for phase in PHASES),
    ("step", SystemExit(3), f"{WALK}.step: SystemExit: 3"),
    ("step", asyncio.CancelledError(), f"{WALK}.step: CancelledError"),
    ("step", Outcome(Observation(""), float("nan")), f"{WALK}.step: the reward nan is not a finite number"),
    ("finish", Outcome(Observation(""), float("inf")), f"{WALK}.finish: the reward inf is not a finite number"),
    # The deadline on a reply is the Policy client's, so a hang reaches this layer as a fault too.
    ("generate", Fault("the Policy failed"), "the Policy failed"),
]


def troubled(phase, what, *when):
    limits = [f"tasks.walk.timeouts.{phase}=0.1"] if what is hang else []
    return Rig(configure(*limits, "faults.retries=1")).trouble(phase, what, *when)


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "what", "message"), TROUBLES)
async def test_a_passing_fault_is_retried_with_the_same_seeds(phase, what, message):
    calm = Rig(configure())
    expected = await calm.episode()
    rig = troubled(phase, what, first(1))
    group = await rig.group()
    assert (group.episodes, group.faults) == ((expected,), (message,))
    assert (rig.seen("reset"), len(rig.seen("close"))) == ([7, 7], 2)
    assert set(rig.seen("generate")) == set(calm.seen("generate"))


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "what", "message"), TROUBLES)
async def test_a_lasting_fault_is_dropped_and_counted(phase, what, message):
    rig = troubled(phase, what)
    group = await rig.group()
    assert (group.episodes, group.dropped, group.faults) == ((), 1, (message, message))
    assert (len(rig.seen("finish")), len(rig.seen("close"))) == (2 if phase == "finish" else 0, 2)


@pytest.mark.parametrize("what", [hang, KeyError("door")])
async def test_trouble_in_close_leaves_the_score(what):
    group = await troubled("close", what).group()
    assert ([episode.reward for episode in group.episodes], group.faults) == ([2.5], ())


async def test_trouble_in_close_does_not_hide_the_first_fault():
    group = await troubled("close", KeyError("door")).trouble("step", EnvFault("down")).group()
    assert group.faults == (f"{WALK}.step: down",) * 2


@pytest.mark.parametrize(
    ("on_crash", "error", "attempts", "scored"),
    [
        ("drop", KeyError("door"), 2, []),
        ("fail", KeyError("door"), 2, [(Stop.CRASH, 1.0, False, 2)]),
        ("fail", EnvFault("down"), 4, []),
        ("fail", ConnectionRefusedError(), 4, []),
        ("fail", TimeoutError(), 4, []),
    ],
)
async def test_a_crash_that_recurs_at_the_same_action_follows_on_crash(on_crash, error, attempts, scored):
    rig = Rig(configure(f"tasks.walk.on_crash={on_crash}", "faults.retries=3", "engine.replies=[go, jump]"))
    group = await rig.trouble("step", error, lambda _, reply: reply == "jump").group()
    assert [(one.stop, one.reward, one.success, len(one.turns)) for one in group.episodes] == scored
    assert len(group.faults) == attempts


@pytest.mark.parametrize(("phase", "calls"), [("step", {1, 3}), ("reset", {1, 2}), ("finish", {1, 2})])
async def test_a_crash_that_no_action_explains_is_never_scored(phase, calls):
    rig = Rig(configure("tasks.walk.on_crash=fail", "faults.retries=1"))
    group = await rig.trouble(phase, KeyError("door"), lambda count, _: count in calls).group()
    assert (group.episodes, len(group.faults)) == ((), 2)


async def test_a_lost_session_is_retried_in_a_process_of_its_own():
    rig = Rig(configure()).trouble("open", SessionLost("gone"), first(1))
    assert ((await rig.episode()).reward, rig.isolated) == (2.5, [False, True])


async def test_a_death_in_a_shared_process_and_one_crash_leave_the_last_retry(monkeypatch):
    rig, step = Rig(configure("tasks.walk.on_crash=fail", "faults.retries=2")), GuardedEnv.step

    async def dying_twice(*arguments):
        if len(rig.isolated) <= 2:
            raise SessionLost("gone")
        return await step(*arguments)

    monkeypatch.setattr(GuardedEnv, "step", dying_twice)
    assert ((await rig.episode()).reward, rig.isolated) == (2.5, [False, True, True])


@pytest.mark.parametrize("rate", [0.1, 0.3, 1.0])
async def test_every_episode_is_scored_whole_or_dropped(rate):
    rig, dice = Rig(configure()), random.Random(0)
    for phase in ("open", "reset", "generate", "step", "finish"):
        rig.trouble(phase, EnvFault("down"), lambda *_: dice.random() < rate)
    group = await rig.group(n=40)
    assert group.dropped > 0
    assert [episode.reward for episode in group.episodes] == [2.5] * (40 - group.dropped)
    assert len(rig.seen("open")) == len(group.episodes) + len(group.faults)
    assert len(rig.seen("close")) == len(rig.seen("reset"))


async def test_each_member_and_turn_has_its_own_sampling_seed():
    rig = Rig(configure())
    await rig.group(n=3)
    assert (rig.seen("reset"), len({request.seed for request in rig.seen("generate")})) == ([7, 7, 7], 6)


async def test_max_concurrent_bounds_open_sessions():
    rig = Rig(configure("tasks.walk.max_concurrent=2")).trouble("step", lambda: asyncio.sleep(0))
    await rig.group(n=5)
    now = most = 0
    for phase, _ in rig.events:
        now += {"open": 1, "close": -1}.get(phase, 0)
        most = max(most, now)
    assert most == 2


async def test_an_episode_keeps_its_slot_until_it_is_on_disk():
    rig, writes = Rig(configure("tasks.walk.max_concurrent=2")), asyncio.Queue()

    def report(place, entry):
        if isinstance(entry, Played):
            writes.put_nowait(written := asyncio.Future())
            return written

    playing = asyncio.create_task(rig.collection.play([OpenGroup(GroupSpec("walk", 7, 11, 3, 32, 1.0))], 0, report))
    first, _ = await writes.get(), await writes.get()
    await asyncio.sleep(0.05)
    assert (len(rig.seen("open")), len(rig.seen("close"))) == (2, 2)
    first.set_result(None)
    await playing
    assert len(rig.seen("open")) == 3


async def test_cancelling_a_batch_closes_its_environments():
    rig, stuck = Rig(configure()), asyncio.Barrier(4)

    async def stick():
        await stuck.wait()
        await hang()

    playing = asyncio.create_task(rig.trouble("step", stick).group(n=3))
    await stuck.wait()
    playing.cancel()
    with pytest.raises(asyncio.CancelledError):
        await playing
    assert (len(rig.seen("reset")), len(rig.seen("close"))) == (3, 3)


async def test_a_bug_in_the_sampler_is_not_taken_for_a_fault():
    with pytest.raises(ZeroDivisionError):
        await Rig(configure()).trouble("generate", ZeroDivisionError()).group(n=2)
