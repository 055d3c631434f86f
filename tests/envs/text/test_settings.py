"""How a text task's settings and data reach its environment, however they were written."""

from fractions import Fraction

import pytest

from rollmesh import Observation, Outcome
from rollmesh.config import load_config
from rollmesh.driver.preflight import run_preflight
from rollmesh.envs.text.gsm8k_numbers import last_number
from rollmesh.errors import InputError
from rollmesh.harness.registry import find_env, size_of
from rollmesh.harness.rules import Rules
from rollmesh.harness.tagged_actions import with_agent

DRY = "engine={name: scripted, replies: [a]}"


def task_of(*overrides):
    return load_config([], overrides).tasks["a"]


@pytest.mark.parametrize("other", ["{}", "{config: {max_steps: 5}}", "{holdout: 1}"])
def test_a_task_on_the_same_data_is_not_evaluated_on_training_rows(other):
    line = ["tasks={a: {env: gsm8k}, b: {env: gsm8k}}", f"tasks.b={other}", "data={train: [a], eval: [b]}", DRY]
    config = load_config([], [*line, "eval.episodes=999"])
    trained = set(run_preflight(config, training=True).schedule.training_rows("a"))
    for training in (True, False):
        items = {spec.item for spec in run_preflight(config, training).schedule.evaluation()}
        assert (len(items), len(items & trained)) == (12, 0)


def test_a_task_that_is_held_out_whole_may_be_as_large_as_the_training_data(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + f"{name}?,1\n" * 10)
    line = [f"tasks.{name}={{env: gsm8k, config: {{dataset_path: {tmp_path}/{name}.csv}}}}" for name in "ab"]
    config = load_config([], [*line, "tasks.b.holdout=1", "data={train: [a], eval: [b]}", DRY])
    assert len(run_preflight(config, training=True).schedule.evaluation()) == 10


def test_the_tasks_turn_limit_bounds_the_rooms_that_sokoban_deals():
    task = task_of("tasks.a={env: sokoban, max_turns: 1}")
    assert find_env(task.env)(task.config).env.action_budget == 5


@pytest.mark.parametrize("order", [1, -1])
def test_the_later_override_wins_in_either_spelling(order):
    ours = "tasks.a.config={num_boxes: 1, agent_config: {max_tokens: 1}}"
    theirs = "tasks.a={env_config: {num_boxes: 2}, agent_config: {max_tokens: 2}}"
    last = 2 if order == 1 else 1
    config = task_of("tasks.a.env=sokoban", *[ours, theirs][::order]).config
    assert config == {"num_boxes": last, "agent_config": {"max_tokens": last}}


def test_a_prompt_on_the_command_line_stays_whole():
    config = task_of("tasks.a.env=sokoban", "tasks.a.agent_config.prompt=Walls: # and more").config
    assert config["agent_config"]["prompt"] == "Walls: # and more"


def test_agent_settings_without_the_layer_are_refused():
    with pytest.raises(InputError, match="give agent_type in place of env"):
        size_of("a", task_of("tasks.a={env: 'tests.support.plugins:Parity', agent_config: {max_turns: 2}}"))


async def test_an_environments_own_penalty_passes_the_layer():
    class Fined(Rules):
        def start(self, seed):
            return Observation("Go.")

        def act(self, action):
            return Outcome(Observation("Gone."), reward=2, penalty=-1)

    env = with_agent(Fined)({"agent_config": {"enable_think": False}})
    await env.reset(0)
    outcome = await env.step("<answer>a</answer>")
    assert (outcome.reward, outcome.penalty) == (2, -1)


@pytest.mark.parametrize(
    ("reply", "mark", "value"),
    [
        ("#### Step 2: Total\n48+24 = 72\nThe answer is 72.", ".", "72"),
        ("#### 2. Total\nThe answer is 72.", ".", "72"),
        ("#### -$72 after 3 days", ".", "-72"),
        ("Es sind 2,5.", ",", "2.5"),
        ("1.234,5", ",", "1234.5"),
        ("2.5", ",", "2.5"),
    ],
)
def test_headings_and_decimal_commas_in_a_reply(reply, mark, value):
    assert last_number(reply, mark) == Fraction(value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": "question,answer,notes\nPrice?,1,234,\nSum?,5,\n"}, "line 2: the row has more cells"),
        ({"a.tsv": 'question\tanswer\n"Two" is a word\t2\n'}, "line 2: text follows a quote"),
        ({"a.csv": "question,answer\nSum?,5\n", "b.jsonl": '{"question": "Sum?", "answer": 5}'}, "mixes"),
    ],
)
def test_data_that_would_be_misread_is_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        size_of("a", task_of(f"tasks.a={{env: gsm8k, config: {{dataset_path: {tmp_path}}}}}"))
