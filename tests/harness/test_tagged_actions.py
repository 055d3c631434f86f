"""The agent layer around rules and around a plain environment, and agents.yaml as a task file."""

import asyncio
import io
import json
import threading
import time

import pytest

from rollmesh import Env, Observation, Outcome, Rules
from rollmesh.config import Task, load_config
from rollmesh.config.compat.grl import AgentConfig
from rollmesh.config.load import dump_config
from rollmesh.errors import InputError
from rollmesh.harness.answer_tags import actions_in
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import find_env, size_of, with_turn_limit
from rollmesh.rollout.play import Player, choose_task, play
from tests.support.games import state_in, tagged
from tests.support.rig import Rig, configure


class Sum(Rules):
    """Adds numbers, each of which is its own reward, until they make ten."""

    agent_defaults = {"prompt": "Make ten.", "max_turns": 4, "max_actions_per_turn": 3}  # noqa: RUF012
    gate = threading.Event()

    def start(self, seed):
        self.total = 0
        return Observation("0")

    def act(self, action):
        if action == "wait":
            assert self.gate.wait(10)
        if not action.isdigit():
            return Outcome(Observation(str(self.total)), valid=False)
        self.total += int(action)
        return Outcome(Observation(str(self.total)), int(action), done=self.total == 10, success=self.total == 10)


class Echo(Env):
    async def reset(self, seed):
        return Observation(f"seed {seed} of {self.config}")

    def step(self, reply):
        return Outcome(f"heard {reply}", 1)

    async def finish(self):
        return Outcome(Observation("scored"), 0.5)

    def system_prompt(self):
        return "Its own."

    @classmethod
    def size(cls, config):
        return 30


async def started(**agent):
    env = GuardedEnv(Task(env=f"{__name__}:Sum", config={"agent_config": agent}))
    return env, await env.reset(0)


@pytest.mark.parametrize(
    ("settings", "reply", "actions"),
    [
        ({}, "<think>a</think>\n <answer> x || || y </answer> more", ["x", "y"]),
        ({}, "a</think><answer>x</answer><answer>y</answer>", ["x"]),
        ({}, "<answer>no</answer></think><answer>x</answer>", ["x"]),
        ({}, "a</think> so <answer>x</answer>", []),
        ({}, "<answer>x</answer>", []),
        ({}, "a</think><answer>x", []),
        ({}, "a</think><answer>1||2||3||4</answer>", ["1", "2", "3"]),
        ({"use_think_answer_token": False}, "a</think><answer>x</answer>", []),
        ({"enable_think": False}, "x</answer>", ["x"]),
        ({"enable_think": False}, "<think>a</think><answer>x</answer>", ["x"]),
        ({"enable_think": False, "action_separator": "."}, "x.y||z</answer>", ["x", "y||z"]),
        ({"use_custom_prompt": True}, "It is 7", ["It is 7"]),
        ({"use_custom_prompt": True}, "<answer>7</answer>, not 8", ["7"]),
    ],
)
def test_the_actions_in_a_reply(settings, reply, actions):
    assert actions_in(reply, AgentConfig(max_actions_per_turn=3, **settings)) == actions


def test_an_answer_may_be_one_action_whatever_it_holds():
    assert actions_in("</think><answer>'a' || 'b'</answer>", AgentConfig(), split=False) == ["'a' || 'b'"]


@pytest.mark.parametrize("piece", ["<think>", "</think>", "</think><answer>", "</think>" + " " * 999, "<answer>"])
def test_a_reply_of_endless_tags_is_read_quickly(piece):
    started = time.process_time()
    for think in True, False:
        assert actions_in(piece * (2_000_000 // len(piece)), AgentConfig(enable_think=think)) == []
    assert time.process_time() - started < 1


@pytest.mark.parametrize(
    ("settings", "prefix", "asked"),
    [
        ({}, "<think>", True),
        ({"enable_think": False}, "<answer>", False),
        ({"use_think_answer_token": False}, "", True),
    ],
)
async def test_the_opening(settings, prefix, asked):
    _, opening = await started(system_prompt="Be ${exact}.", max_tokens=77, max_actions_all_turns=9, **settings)
    text = opening.observation.text
    assert (opening.system_prompt, opening.reply_prefix, "<think>" in text) == ("Be ${exact}.", prefix, asked)
    assert text.startswith("Make ten.\n") and all(part in text for part in ("Turn 1", "9 actions", "77 tokens", "||"))


async def test_a_custom_prompt_stands_alone_with_the_state():
    env, opening = await started(use_custom_prompt=True)
    outcome = await env.step("4")
    assert (opening.observation.text, outcome.observation.text, outcome.reward) == ("Make ten.\n0", "4", 4)


async def test_a_turn_is_penalised_once_and_its_good_actions_count():
    env, _ = await started(format_penalty=-0.5, max_actions_all_turns=9)
    outcomes = [await env.step(reply) for reply in (tagged("x", "2", "y"), "no tags", tagged("0"))]
    assert [(one.reward, one.penalty, one.valid) for one in outcomes] == [
        (1.5, -0.5, False),
        (-0.5, -0.5, False),
        (0, 0, True),
    ]
    assert [one.info["action_is_effective"] for one in outcomes] == [True, False, False]
    assert outcomes[0].observation.text.startswith("Reward: 1.5\nTurn 2:\nState:\n2\nYou have 8 actions left")
    assert {one.observation.state_key for one in outcomes} == {"2"}


@pytest.mark.parametrize(
    ("settings", "totals"),
    [({"max_actions_all_turns": 4}, ["3", "4"]), ({"max_turns": 2}, ["3", "6"]), ({}, ["3", "6", "9", "10"])],
)
async def test_an_episode_ends_at_a_limit_or_a_win_and_no_action_later(settings, totals):
    env, _ = await started(**settings)
    outcomes = [await env.step(tagged(*"11111")) for _ in totals]
    assert [state_in(one.observation.text) for one in outcomes] == totals
    assert [one.done for one in outcomes] == [False] * (len(totals) - 1) + [True]


async def test_rules_that_block_leave_the_event_loop_free():
    env, _ = await started()
    step = asyncio.create_task(env.step(tagged("wait", "1")))
    await asyncio.sleep(0.01)
    Sum.gate.set()
    assert (await step).info["actions"] == ["1"]


@pytest.mark.parametrize(
    ("own", "reply"), [([], "<think>go"), (["tasks.walk.reply_prefix=<think>Well, "], "<think>Well, go")]
)
async def test_the_model_continues_the_prefill_unless_the_task_has_its_own(own, reply):
    rig = Rig(configure(f"tasks.walk.env={__name__}:Sum", *own))
    episode = await rig.episode()
    assert rig.renderer.decode(rig.seen("generate")[0].prompt, ()).endswith(f"assistant: {reply[:-2]}")
    assert [turn.reply for turn in episode.turns] == [reply] * 4
    assert (episode.reward, episode.penalty) == pytest.approx((-0.4, -0.4))


AGENTS = f"""
tiny:
  agent_type: "sokobanAgent"
  agent_config:
    prompt: "Push, at ${{cost}}."
    enable_think: True
    max_turns: 2
    max_actions_all_turns: 3
  env_config:
    dim_room: [5, 6]
    grid_lookup: {{0: "#", 1: "."}}
    render_mode: "text"
mine:
  agent_type: {__name__}:Echo
  agent_config: {{enable_think: false, max_turns: 3, max_actions_per_turn: 2}}
  env_config: {{level: 2}}
elsewhere:
  agent_type: chessAgent
  agent_config: {{clock: 5}}
  env_config:
"""


@pytest.fixture
def agents(tmp_path):
    (tmp_path / "agents.yaml").write_text(AGENTS)
    return f"tasks={tmp_path}/agents.yaml"


async def by_json(config, name, *replies):
    out = io.StringIO()
    await play(*choose_task(config, name), 5, Player(io.StringIO("\n".join(map(json.dumps, replies))), out, True))
    return [json.loads(line) for line in out.getvalue().splitlines()]


async def test_an_agents_file_is_a_task_file(agents):
    config = load_config([], [agents, "data.train=[tiny]"])
    first, *steps = await by_json(config, None, tagged("jump"), "</think><answer>Up</answer>", tagged("Up"))
    assert first["observation"].startswith("Push, at ${cost}.")
    assert [len(row) for row in state_in(first["observation"]).split("\n")] == [6] * 5
    assert [(step["valid"], step["done"]) for step in steps] == [(False, False), (True, True)]


async def test_a_plain_environment_gets_the_same_layer(agents):
    config = load_config([], [agents])
    first, step, final = await by_json(config, "mine", "a || b || c</answer>")
    assert state_in(first["observation"]) == "seed 5 of {'level': 2}"
    assert (state_in(step["observation"]), step["reward"], final["reward"]) == ("heard b", 2, 0.5)
    task = config.tasks["mine"]
    assert (size_of("mine", task), (await GuardedEnv(task).reset(0)).system_prompt) == (30, "Its own.")


@pytest.mark.parametrize("key", ["max_turns", "agent_config.max_turns", "config.agent_config.max_turns"])
def test_overrides_reach_an_entry_and_survive_being_stored(agents, key, tmp_path):
    overrides = [f"tasks.tiny.{key}=9", "tasks.tiny.env_config.num_boxes=2", "tasks.tiny.config.dim_room=[7,7]"]
    config = load_config([], [agents, *overrides])
    task = config.tasks["tiny"]
    env = find_env(task.env)(task.config)
    assert (with_turn_limit("tiny", task).max_turns, env.agent.max_turns, env.agent.max_actions_all_turns) == (9, 9, 3)
    assert (env.env.settings.num_boxes, env.env.settings.dim_room) == (2, (7, 7))
    (tmp_path / "stored.yaml").write_text(dump_config(config))
    assert load_config([str(tmp_path / "stored.yaml")]) == config


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("elsewhere", "run.seed=0", "task elsewhere: unknown environment 'chessAgent'"),
        ("tiny", "tasks.tiny.agent_config.max_turn=1", "unknown key agent_config.max_turn; did you mean max_turns"),
        ("tiny", "tasks.tiny.agent_config.action_separator=''", "agent_config.action_separator: "),
        ("tiny", "tasks.tiny.env_config=[1]", "tasks.tiny: env_config should be a mapping"),
    ],
)
def test_a_bad_entry_is_named(agents, name, override, message):
    with pytest.raises(InputError, match=message):
        size_of(name, load_config([], [agents, override]).tasks[name])


@pytest.mark.parametrize(
    ("overrides", "tokens"),
    [
        (["tasks.a.env=tetris"], 400),
        (["tasks.a.env=tetris", "rollout.max_tokens=32"], 32),
        (["tasks.a.env=tetris", "data.max_response_length=50"], 50),
        (["tasks.a.env=tetris", "data.train=[maze]"], 32),
    ],
)
def test_replies_get_room_to_think_unless_they_are_limited(overrides, tokens):
    assert load_config([], overrides).rollout.max_tokens == tokens
