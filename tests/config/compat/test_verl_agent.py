"""verl-agent's launch lines, whose keys look like verl's and count other things."""

import pyarrow
import pyarrow.parquet
import pytest

from rollmesh.config import load_config, resolve_config
from rollmesh.config.compat.rule import ACTOR
from rollmesh.errors import InputError
from tests.support.settings import settings

LINE = f"""
    algorithm.adv_estimator=gigpo data.train_files=train.parquet data.val_files=test.parquet data.train_batch_size=16
    data.val_batch_size=128 data.max_prompt_length=1024 data.max_response_length=512 data.filter_overlong_prompts=True
    data.truncation=error {ACTOR}.ppo_mini_batch_size=256 env.env_name=Sokoban env.rollout.n=8
    env.sokoban.mode=rgb_array trainer.total_epochs=150
"""
TASK = "tasks.boxes.env=sokoban"


def found(line, *keys):
    values = settings(load_config(overrides=line.split()))
    return [values[key] for key in keys]


@pytest.mark.slow
def test_a_line_trains_the_task_that_takes_its_environments_place():
    resolved = resolve_config(overrides=f"{LINE} {TASK}".split())
    expected = {
        "run.steps": 150,
        "run.epochs": None,
        "rollout.groups": 16,
        "rollout.n": 8,
        "rollout.max_tokens": 512,
        "rollout.turn_limits": [50],
        "eval.episodes": 128,
        "algorithm.minibatch_turns": 256,
        "algorithm.minibatch_episodes": None,
        "algorithm.scale_by_std": False,
        "algorithm.gamma": 1,
        "algorithm.entropy_coef": 0.001,
        "reward.per_turn": True,
        "reward.invalid_penalty": 0.1,
    }
    assert {key: settings(resolved.config)[key] for key in expected} == expected
    assert list(resolved.config.tasks) == ["boxes"]
    assert {"env.env_name", "env.sokoban", "data.train_files", "data.val_files"} <= set(resolved.without_effect)


@pytest.mark.slow
def test_an_epoch_has_as_many_steps_as_the_placeholders_fill(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [""] * 40}), file := tmp_path / "rows.parquet")
    assert found(f"{LINE} {TASK} data.train_files={file}", "run.steps") == [300]


@pytest.mark.parametrize(
    ("line", "penalty"),
    [
        (f"env.rollout.n=8 {ACTOR}.use_invalid_action_penalty=True", 0.1),
        (f"{ACTOR}.invalid_action_penalty_coef=0.01 {ACTOR}.use_invalid_action_penalty=True", 0.01),
        (f"{LINE} {TASK} {ACTOR}.use_invalid_action_penalty=False {ACTOR}.invalid_action_penalty_coef=0.5", 0),
    ],
)
@pytest.mark.slow
def test_the_penalty(line, penalty):
    assert found(line, "reward.per_turn", "reward.invalid_penalty") == [True, penalty]


@pytest.mark.slow
def test_each_estimator_reads_only_its_own_key_for_scaling():
    both = f"{LINE} {TASK} algorithm.gigpo.mode=mean_std_norm algorithm.norm_adv_by_std_in_grpo=False"
    assert found(both, "algorithm.scale_by_std") == [True]
    assert found(f"{both} algorithm.adv_estimator=grpo", "algorithm.scale_by_std") == [False]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", "in place of Sokoban: tasks.sokoban.env=sokoban"),
        (f"{TASK} {ACTOR}.policy_loss.loss_mode=gspo", "a sequence is a turn in verl-agent"),
        (f"{TASK} {ACTOR}.loss_agg_mode=seq-mean-token-mean", "a sequence is a turn in verl-agent"),
    ],
)
@pytest.mark.slow
def test_what_is_refused(more, message):
    with pytest.raises(InputError, match=message):
        load_config(overrides=f"{LINE} {more}".split())
