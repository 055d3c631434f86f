import asyncio
import json
import threading
import time
from functools import partial

import numpy as np
import pytest
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from rollmesh import InputError
from rollmesh.rollout import collect
from tests.support.chat_server import chat_server, completion, failure
from tests.support.datasets import Played, exact

CHAT = [{"prompt": [{"role": "user", "content": "2+3?"}], "answer": "5"}]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(collect, "SCORING_PAUSE", 0)


def config(**keys):
    return {"tasks": {"dataset": {"config": keys}}}


def test_the_reward_is_the_weighted_sum_and_each_function_is_a_component():
    async def brief(completion):
        return {"score": np.float32(-len(completion)), "words": len(completion.split()), "exact": 9, "note": "n"}

    def longest(completions):
        return [len(one) == max(map(len, completions)) for one in completions]

    played = Played(["5", "so 6"], config(weights=[2, 0.25, 10]), rewards=[exact, brief, longest])
    right, wrong = played.episodes
    assert (played.rewards, right.success, wrong.success) == ([1.75, 9], True, False)
    assert wrong.components == {"exact": 0, "brief": -4, "words": 2, "brief.exact": 9, "longest": 1}
    assert wrong.final.info == {"note": "n"}


def test_an_episodes_reward_gets_what_it_names():
    seen = {}

    def look(completion, prompt, messages, row, answer, step, scale, absent=4):
        seen.update(locals())
        return 0

    Played(["5"], dataset=CHAT, rewards=partial(look, scale=2))
    messages = [*CHAT[0]["prompt"], {"role": "assistant", "content": "5"}]
    expected = {"completion": "5", "prompt": CHAT[0]["prompt"], "messages": messages, "row": CHAT[0], "answer": "5"}
    assert seen.items() >= (expected | {"step": 3, "scale": 2, "absent": 4}).items()


def test_trls_own_rewards_work_unchanged():
    rewards = [think_format_reward, get_soft_overlong_punishment(max_completion_len=24, soft_punish_cache=8)]
    played = Played(["<think>a</think>5", "5"], dataset=CHAT, rewards=rewards)
    assert played.rewards == [1 - (18 - 16) / 8, 0]  # a token for each byte, and one to stop
    assert [episode.success for episode in played.episodes] == [True, False]


def test_a_groups_reward_gets_what_trl_gives():
    seen = {}

    def look(prompts, completions, **kwargs):
        seen.update(kwargs, prompts=prompts, completions=completions)
        kwargs["log_extra"]("parsed", completions)
        kwargs["log_metric"]("share", 0.5)
        return np.array([1, 2])

    first, second = Played(["a", "b"], rewards=look).episodes
    assert (seen["prompts"], seen["completions"], seen["answer"]) == (["2+3?"] * 2, ["a", "b"], ["5", "5"])
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (2, 9)
    assert seen["completion_ids"] == [list(one.calls[0].sampled) for one in (first, second)]
    assert (second.components, second.final.info) == ({"look": 2, "share": 0.5}, {"parsed": "b"})


def test_none_means_that_a_reward_does_not_apply_and_an_episode_without_any_is_dropped():
    rewards = [lambda completions: [None, 0.5, None], lambda completions: [1, 2, None]]
    played = Played(["a", "b", "c"], rewards=rewards)
    assert [episode.components for episode in played.episodes] == [{"lambda_2": 1}, {"lambda": 0.5, "lambda_2": 2}]
    assert (played.rewards, played.group.dropped) == ([1, 2.5], 1) and "every reward gave None" in played.faults[0]


def spin(completion):
    while True:
        time.sleep(0.01)


async def sleep(completions):
    await asyncio.Event().wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completion: int(completion), "reward lambda raised ValueError"),
        (lambda completion: exit(), "reward lambda raised SystemExit"),
        (lambda completion: None, "should return a finite number, or a mapping with one under 'score', not None"),
        (lambda completion: "1", "not '1'"),
        (lambda completion: float("nan"), "not nan"),
        (lambda completion: {"reward": 1}, "under 'score', not {'reward': 1}"),
        (lambda completions: 1 / 0, "reward lambda raised ZeroDivisionError"),
        (lambda completions: [1], "should return 2 scores, one for each, not [1]"),
        (spin, "gave no answer within 1 s"),
        (sleep, "gave no answer within 1 s"),
    ],
)
def test_a_reward_that_fails_is_a_fault_and_no_score(reward, message):
    limit = 1 if "no answer" in message else 60
    before = set(threading.enumerate())
    played = Played(["a", "b"], f"tasks.dataset.timeouts.finish={limit}", "faults.retries=0", rewards=reward)
    assert not played.episodes and all(message in fault for fault in played.faults) and played.faults
    for thread in (one for one in set(threading.enumerate()) - before if one.name != "tqdm_monitor"):
        thread.join(10)
        assert not thread.is_alive()


def test_after_a_fault_a_group_is_scored_again_and_not_played_again():
    results = iter([None, [1, 2]])
    played = Played(["a", "b"], rewards=lambda completions: next(results))
    assert (played.rewards, len(played.faults), len(played.contexts)) == ([1, 2], 1, 2)


def test_a_reward_that_blocks_holds_up_no_other():
    everyone = threading.Barrier(4, timeout=30)
    assert sorted(Played(list("abcd"), rewards=lambda completion: everyone.wait()).rewards) == [0, 1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rewards", "keys", "message"),
    [
        (lambda completion, target: 0, {}, "reward lambda: nothing fills its parameter 'target'; it may take"),
        (lambda solution_str, ground_truth: 0, {}, "nothing fills its parameter 'ground_truth'"),
        (lambda completion, completions: 0, {}, "nothing fills its parameter 'completion'"),
        (lambda **kwargs: 0, {}, "should name completion, or completions"),
        (lambda completion, /: 0, {}, "'completion' is positional"),
        ([exact], {"weights": [1, 2]}, r"weights has 2 number\(s\), and rewards 1"),
        ([exact], {"reward_kwargs": {"bonus": 1}}, "reward_kwargs.bonus: no reward has a parameter of that name"),
        ("absent.py:exact", {}, "cannot load reward 'absent.py:exact': there is no file"),
        ("json:absent", {}, "cannot load reward 'json:absent'"),
        ("json:__name__", {}, "is no function, but str"),
        ("exact", {}, "should be module:function or file.py:function"),
        (None, {}, "a data set needs a reward"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_anything_starts(rewards, keys, message):
    with pytest.raises(InputError, match=message):
        Played(["x"], config(**keys), rewards=rewards)


def test_a_judge_ranks_a_group_in_one_request_and_decides_no_success(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-the-judge")
    with chat_server(lambda body: completion('I think {"scores": [1, 0.25]}'), key="key-of-the-judge") as server:
        judge = {"url": server.url, "model": "big", "rubric": "Politeness {x}.", "weight": 2, "max_characters": 40}
        played = Played(["6, dear", "5" + "!" * 100 + "?"], config(judge=judge), rewards=exact)
        alone = Played(["a", "b"], config(judge=judge))
    assert played.rewards == [2, 1.5] and [episode.success for episode in played.episodes] == [False, True]
    assert alone.rewards == [2, 0.5] and not any(episode.success for episode in alone.episodes)
    instructions, case = server.requests[0]["messages"]
    attempts = ["assistant: 6, dear", "assistant: 5!!!!!!!! [...] " + "!" * 19 + "?"]
    assert json.loads(case["content"]) == {"task": "user: 2+3?", "attempts": attempts}
    assert "Politeness {x}." in instructions["content"] and len(server.requests) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        failure(503, "busy"),
        completion("Both are fine."),
        completion('{"scores": [1]}'),
        completion('{"scores": [7, 3]}'),
        completion('{"scores": ["1", 0]}'),
        completion(None),
    ],
)
def test_without_a_ranking_the_group_is_dropped(answer):
    with chat_server(lambda body: answer) as server:
        played = Played(["a", "b"], config(judge={"url": server.url, "model": "big"}), rewards=exact)
    assert not played.episodes and len(played.faults) == 3 and "the judge" in played.faults[0]
