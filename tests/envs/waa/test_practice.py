"""The client against a real X server."""

import json

import pytest

from rollmesh.config import Task
from rollmesh.envs.guard import GuardedEnv
from tests.support.desktop import practice_desktop


@pytest.mark.slow
async def test_text_arrives_past_the_fail_safe_and_is_saved_and_scored():
    with practice_desktop() as desktop:
        config = {"task_id": "type-note-{0..4}", "action_wait": 0, "setup_wait": 0}
        task = Task(env="waa", config=desktop.urls | config)
        rewards = []
        for seed, extra in [(0, "!"), *((seed, "") for seed in range(1, 5)), (0, "")]:
            env = GuardedEnv(task)
            text = (await env.reset(seed)).observation.text.partition("The text is: ")[2]
            desktop.act("pyautogui.moveTo(0, 0)")
            typing = f"TYPE(text={json.dumps(text + extra, ensure_ascii=False)})"
            for reply in ("CLICK(0.5, 0.5)", 'KEY("ctrl+a")', typing, "DONE()"):
                assert (await env.step(reply)).valid
            rewards.append((await env.finish()).reward)
            await env.close()
    assert rewards == [0, 1, 1, 1, 1, 1]
