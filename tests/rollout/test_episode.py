"""How an episode ends, and what it is then worth."""

from types import SimpleNamespace

import PIL.Image
import pytest

from rollmesh import Observation, Outcome
from rollmesh.types import Stop
from tests.support.rig import Rig, configure


@pytest.mark.parametrize(
    ("max_turns", "turns", "stop", "reward", "success"),
    [(1, 1, Stop.TURN_LIMIT, 1.5, False), (2, 2, Stop.DONE, 2.5, True), (3, 2, Stop.DONE, 2.5, True)],
)
async def test_finish_is_called_once_and_then_close(max_turns, turns, stop, reward, success):
    rig = Rig(configure(f"tasks.walk.max_turns={max_turns}"))
    episode = await rig.episode()
    assert [phase for phase, _ in rig.events] == ["open", "reset", *["generate", "step"] * turns, "finish", "close"]
    assert (episode.stop, episode.reward, episode.success) == (stop, reward, success)


async def test_a_spent_time_budget_is_scored_and_waiting_for_replies_spends_none(monkeypatch):
    rig = Rig(configure("tasks.walk.timeouts.episode=100", "tasks.walk.config.sights=[a, b, c, d, e]"))
    clock = SimpleNamespace(monotonic=lambda: 60 * len(rig.seen("step")) + 1000 * len(rig.seen("generate")))
    clock.thread_time = clock.monotonic
    monkeypatch.setattr("rollmesh.harness.stopwatch.time", clock)
    monkeypatch.setattr("rollmesh.harness.stopwatch._busy", 0)
    group = await rig.group()
    assert [(episode.stop, episode.reward) for episode in group.episodes] == [(Stop.TIME_LIMIT, 2.5)]
    assert (group.faults, len(rig.seen("finish"))) == ((), 1)


async def test_an_invalid_action_is_scored():
    rig = Rig(configure("tasks.walk.max_turns=1")).trouble("step", Outcome(Observation("what?"), -1, valid=False))
    episode = await rig.episode()
    assert (episode.reward, episode.turns[0].outcome.valid) == (-0.5, False)


async def test_the_final_scoring_can_declare_success():
    rig = Rig(configure("tasks.walk.max_turns=1")).trouble("finish", Outcome(Observation(""), 4, success=True))
    episode = await rig.episode()
    assert (episode.reward, episode.success) == (5, True)


async def test_the_prompt_holds_the_system_prompt_the_role_and_the_prefix():
    rig = Rig(configure("tasks.walk.system_prompt=Walk.", "tasks.walk.reply_prefix=I ", "tasks.walk.max_turns=1"))
    await rig.trouble("reset", Observation("42", role="tool")).episode()
    prompt = rig.renderer.decode(rig.seen("generate")[0].prompt, ())
    assert (prompt, rig.seen("step")) == ("system: Walk.<|end|>tool: 42<|end|>assistant: I ", ["I go"])


async def test_a_dry_run_takes_images_and_the_suffix_ends_each_reply():
    rig = Rig(configure("tasks.walk.reply_suffix=!", "tasks.walk.max_turns=2"))
    await rig.trouble("reset", Observation("look", images=[PIL.Image.new("RGB", (4, 2))])).episode()
    request = rig.seen("generate")[1]
    assert rig.renderer.decode(request.prompt, ()).startswith("user: <|image|>look<|end|>assistant: go!<|end|>")
    assert ([image.size for image in request.images], rig.seen("step")) == ([(4, 2)], ["go!", "go!"])
