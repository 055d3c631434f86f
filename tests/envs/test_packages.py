"""Gymnasium, Reasoning Gym and TextArena, each against its real package."""

import random
import re
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rollmesh.config import Task
from rollmesh.envs.reasoning_gym import EVALUATED, PARSED, is_inert
from rollmesh.errors import InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import row_ids, size_of, with_turn_limit

pytestmark = pytest.mark.slow


async def start(env, seed=0, **config):
    started = GuardedEnv(Task(env=env, config=config))
    return started, await started.reset(seed)


class Painter(gymnasium.Env):
    metadata: ClassVar = {"render_modes": []}
    action_space = spaces.Text(5)
    observation_space = spaces.Dict(canvas=spaces.Box(0, 255, (20, 30, 3), np.uint8), word=spaces.Text(5))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"canvas": np.zeros((20, 30, 3), np.uint8), "word": "red"}, {}

    def step(self, action):
        return self.reset()[0], 0.5, True, False, {"is_success": action == "red"}


gymnasium.register("Painter-v0", Painter)


def position(observation):
    return f"You are at {observation}."


async def test_frozen_lake_is_drawn_and_crossed():
    env, opening = await start("gymnasium", id="FrozenLake-v1", kwargs={"is_slippery": False})
    assert opening.observation.text == "[S]FFF\nFHFH\nFFFH\nHFFG" and "left, down, right, up" in opening.system_prompt
    assert [(await env.step(reply)).valid for reply in ("sideways", "left or right", "upward")] == [False] * 3
    outcomes = [
        await env.step(reply) for reply in ("Down.", "<think>up?</think>down", "right", "down", "right", "right")
    ]
    assert [(one.reward, one.done, one.success) for one in outcomes] == [(0, False, False)] * 5 + [(1, True, True)]
    assert with_turn_limit("lake", env.task).max_turns == 100


@pytest.mark.parametrize(("name", "words"), [("Blackjack-v1", ["stick", "hit"]), ("CartPole-v1", ["0", "1"])])
async def test_an_episode_is_the_packages_own_for_that_seed(name, words):
    for seed in range(5):
        env, _ = await start("gymnasium", seed, id=name, success_return=9)
        plain, done, total = gymnasium.make(name), False, 0
        plain.reset(seed=seed)
        while not done:
            seen, reward, done, _, _ = plain.step(1)
            outcome, total = await env.step(words[1]), total + reward
            numbers = [float(text) for text in re.findall(r"-?[\d.]+", outcome.observation.text)]
            assert (outcome.reward, outcome.done, outcome.success) == (reward, done, done and total >= 9)
            assert numbers == pytest.approx(list(seen), abs=1e-3)


async def test_a_pole_that_falls_is_no_success():
    env, _ = await start("gymnasium", id="CartPole-v1")
    while not (outcome := await env.step("1")).done:
        pass
    assert (outcome.reward, outcome.success) == (1, False)


async def test_pictures_text_actions_and_a_users_own_description():
    env, opening = await start("gymnasium", id="Painter-v0")
    assert (opening.observation.text, opening.observation.images[0].size) == ("word: red", (30, 20))
    assert not (await env.step("much too long")).valid and (await env.step(" red\n")).success
    _, opening = await start("gymnasium", id="FrozenLake-v1", describe="tests.envs.test_packages:position")
    assert opening.observation.text == "You are at 0."


async def test_reasoning_gym_scores_the_last_answer_as_the_package_does():
    from reasoning_gym import create_dataset

    row = create_dataset("chain_sum", size=9, seed=0, max_terms=2)[2]
    config = {"tasks": ["leg_counting", "chain_sum"], "size": 10, "kwargs": {"chain_sum": {"max_terms": 2}}}
    for reply, reward in ((f"<answer>x</answer> <answer> {row['answer']}</answer>", 1), (row["answer"], 1), ("no", 0)):
        env, opening = await start("reasoning_gym", 5, **config)
        outcome = await env.step(reply)
        assert opening.observation.text == row["question"] == list(row_ids("sums", env.task))[5]
        assert (outcome.reward, outcome.success, outcome.components) == (reward, reward == 1, {"chain_sum": reward})


@pytest.mark.parametrize("name", sorted(EVALUATED | PARSED))
async def test_no_answer_is_run_as_a_program_and_the_right_ones_still_pass(name, tmp_path):
    for seed in range(4):
        env, _ = await start("reasoning_gym", seed, tasks=name, size=4)
        await env.step(f"open('{tmp_path}/ran', 'w')")
        assert not (tmp_path / "ran").exists()
        assert (await env.step(env._env._row["answer"])).success


def test_the_tasks_that_run_answers_are_all_known():
    runs = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    files = Path(find_spec("reasoning_gym").origin).parent.rglob("*.py")
    assert {file.stem for file in files if runs.search(file.read_text())} == EVALUATED | PARSED
    assert not any(is_inert("countdown", text) for text in ("9**9**9**9", "x.func", "exit()", "9 ** (9**9)"))
    assert not any(is_inert("simple_integration", text) for text in ("9**(999*999*999)", "((9**99)**99)**99"))
    assert is_inert("simple_integration", "x**3/3 + 2**x/log(2)") and not is_inert("n_queens", "len([])" + "+1" * 9000)


async def test_textarena_games_that_take_turns_do_not_change_each_other():
    async def play(disturb):
        env, opening = await start("textarena", 3, id="2048-v0")
        seen = [opening.observation.text]
        for move in ("left", "[up]", "right", "down"):
            if disturb:
                await start("textarena", 4, id="2048-v0")
            seen.append((await env.step(move)).observation.text)
        return seen

    before = random.getstate()
    assert await play(False) == await play(True) and random.getstate() == before


async def test_a_textarena_game_is_won_by_bisection_and_lost_by_invalid_moves():
    env, opening = await start("textarena", id="GuessTheNumber-v0")
    assert "1 and 20" in opening.observation.text
    low, high = 1, 20
    while not (outcome := await env.step(str(guess := (low + high) // 2))).done:
        assert "1 and 20" not in outcome.observation.text and outcome.valid
        low, high = (guess + 1, high) if "higher" in outcome.observation.text else (low, guess - 1)
    assert (outcome.reward, outcome.success) == (1, True)
    env, _ = await start("textarena", id="GuessTheNumber-v0")
    outcomes = [await env.step("what?") for _ in range(2)]
    assert [(one.valid, one.done, one.success) for one in outcomes] == [(False, False, False), (False, True, False)]


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ("gymnasium", {"id": "FrozenLak-v1"}, "no id 'FrozenLak-v1'.*FrozenLake-v1"),
        ("gymnasium", {"id": "Pendulum-v1"}, "discrete and text actions.*register a wrapper"),
        ("gymnasium", {"id": "FrozenLake-v1", "actions": ["a", "b"]}, "4 different names"),
        ("gymnasium", {"id": "CartPole-v1", "observe": "ansi"}, "no render mode ansi"),
        ("reasoning_gym", {"tasks": "chain_sun"}, "no 'chain_sun'.*chain_sum"),
        ("reasoning_gym", {"tasks": "chain_sum", "kwargs": {"max_terms": {}}}, "not among the tasks"),
        ("textarena", {"id": "GuessNumber-v0"}, "no id.*GuessTheNumber-v0"),
        ("textarena", {"id": "TicTacToe-v0"}, "choose a game for one player"),
    ],
)
def test_a_wrong_config_is_refused_at_the_start(env, config, message):
    with pytest.raises(InputError, match=message):
        size_of("mine", Task(env=env, config=config))


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.setattr("rollmesh.harness.settings.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install 'rollmesh\[textarena\]'"):
        size_of("mine", Task(env="textarena", config={"id": "2048-v0"}))
