"""verl's data files and reward function become one task."""

import json

import pytest

from rollmesh.config import load_config, resolve_config
from rollmesh.errors import InputError

FILES = "data.train_files=train.parquet data.val_files=test.parquet"
REWARD = "custom_reward_function.path=reward.py"


def resolved(line):
    return load_config(overrides=line.split())


@pytest.mark.parametrize("reward", [REWARD, f"reward.{REWARD}"])
def test_two_files_and_a_reward_are_one_task_that_is_trained_and_evaluated_whole(reward):
    found = resolve_config(overrides=[*FILES.split(), reward])
    config = found.config
    assert {name: task.model_dump(exclude_defaults=True) for name, task in config.tasks.items()} == {
        "dataset": {
            "env": "dataset",
            "config": {"path": "train.parquet", "eval_path": "test.parquet", "rewards": ["reward.py:compute_score"]},
        }
    }
    assert [entry.task for entry in (*config.data.train, *config.data.eval)] == ["dataset", "dataset"]
    assert config.eval.episodes >= 10**9
    assert config.max_tokens(config.data.train[0]) == config.max_tokens(config.data.eval[0]) == 400
    assert (found.without_effect, found.assumed) == ({}, {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ("data.train_files=[a.jsonl,b.csv,rows/,part-*.json]", {"path": ["a.jsonl", "b.csv", "rows/", "part-*.json"]}),
        ("reward.custom_reward_function.name=exact", {"rewards": ["reward.py:exact"]}),
        ("custom_reward_function.path=pkg://mine/scores", {"rewards": ["mine.scores:compute_score"]}),
        ("+custom_reward_function.reward_kwargs.strict=True", {"reward_kwargs": {"strict": True}}),
        ("data.prompt_key=q data.image_key=i", {"prompt_key": "q", "image_key": "i"}),
        ("data.reward_fn_key=origin", {"data_source_key": "origin"}),
        ("tasks.dataset.config.rewards=[a:b,a:c]", {"rewards": ["a:b", "a:c"], "path": "train.parquet"}),
    ],
)
def test_what_reaches_the_task(more, expected):
    assert resolved(f"{FILES} {REWARD} {more}").tasks["dataset"].config.items() >= expected.items()


def test_the_default_image_column_need_not_exist():
    assert "image_key" not in resolved(f"{FILES} data.image_key=images").tasks["dataset"].config


@pytest.mark.parametrize(
    ("limits", "turns"),
    [(["assistant_turns=4"], 4), (["user_turns=4"], 5), (["assistant_turns=9", "user_turns=2"], 3)],
)
def test_the_limits_on_turns_bound_the_tool_loop(limits, turns):
    keys = " ".join(f"actor_rollout_ref.rollout.multi_turn.max_{limit}" for limit in limits)
    assert resolved(f"{FILES} {keys}").tasks["dataset"].max_turns == turns


@pytest.mark.slow
@pytest.mark.parametrize("line", ["{} " + FILES, FILES + " {}"])
def test_a_limit_of_the_users_holds_wherever_it_stands(line):
    for limit in ("eval.episodes=7", "data.val_max_samples=7"):
        assert resolved(line.format(limit)).eval.episodes == 7
    for limit in ("rollout.max_tokens=9", "data.max_response_length=9", "tasks.dataset.max_tokens=9"):
        config = resolved(line.format(limit))
        assert config.max_tokens(config.data.train[0]) == 9


def test_validation_files_alone_can_be_evaluated():
    config = load_config(overrides=["data.val_files=test.parquet", REWARD], training=False)
    task = config.tasks["dataset"]
    assert (task.config["path"], task.holdout, config.data.eval[0].task) == ("test.parquet", 1, "dataset")


def test_a_json_file_is_vagens_only_if_it_lists_environments(here):
    here("envs.json", json.dumps({"envs": [{"name": "maze", "n_envs": 4}]}))
    here("rows.json", json.dumps([{"prompt": "Name two envs."}]))
    assert list(resolved("data.train_files=envs.json").tasks) == ["maze"]
    assert list(resolved("data.train_files=rows.json").tasks) == ["dataset"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (REWARD, "custom_reward_function.path: a reward function needs a data set"),
        (f"data.train_files=envs.yaml reward.{REWARD}", "a reward function needs a data set"),
        (f"{FILES} custom_reward_function.name=exact", "needs custom_reward_function.path"),
        ("tasks.a.env=dataset data.prompt_key=question", "A task of your own takes config.prompt_key"),
        ("data.val_files=test.parquet", "data.val_files: needs data.train_files"),
        ("data.train_files=envs.yaml data.val_files=test.parquet", "mixes data files with VAGEN's"),
    ],
)
def test_what_is_refused(here, line, message):
    here("envs.yaml", "envs: [{name: maze, n_envs: 4}]")
    with pytest.raises(InputError, match=message):
        resolved(line)
