"""The meaning of single verl-style keys, their order among ours, and what is refused."""

import pytest
import yaml

from rollmesh.config import Config, load_config, resolve_config
from rollmesh.config.compat.hydra import flags_as_arguments
from rollmesh.config.compat.rule import ACTOR, GYM, MODEL, ROLLOUT
from rollmesh.config.compat.table import SHORT_NAMES, TABLE
from rollmesh.config.compat.tasks import ROUNDS
from rollmesh.driver.preflight import run_preflight
from rollmesh.errors import InputError
from tests.support.settings import settings

GAE = "algorithm.adv_estimator=gae"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected", "without_effect"),
    [
        # Order
        (f"rollout.n=2 {ROLLOUT}.n=3", {"rollout.n": 3}, []),
        (f"{ROLLOUT}.n=3 rollout.n=2", {"rollout.n": 2}, []),
        (f"+{ROLLOUT}.n=3 rollout.n=2 ++{ROLLOUT}.n=5 +run.seed=${{rollout.n}}", {"rollout.n": 5, "run.seed": 5}, []),
        (f"{ACTOR}.ppo_mini_batch_size=2 {ROLLOUT}.n=3 rollout.n=5", {"algorithm.minibatch_episodes": 10}, []),
        ("trainer.total_training_steps=3 trainer.total_training_steps=null", {"run.steps": 12}, [0]),
        # Sizes
        ("ppo_mini_batch_size=2", {"algorithm.minibatch_episodes": 2}, []),
        ("tasks.a.env=x tasks.b.env=x data.train_batch_size=6", {"rollout.groups": 3}, []),
        ("data.max_response_length=99", {"rollout.max_tokens": 99, "model.max_context": None}, []),
        (
            f"data.max_prompt_length=9 data.max_response_length=99 {ROLLOUT}.max_tokens=7 {ROLLOUT}.max_model_len=50",
            {"rollout.max_tokens": 7, "model.max_context": 50},
            [0, 1],
        ),
        (f"{ACTOR}.ppo_max_token_len_per_gpu=99", {"learner.token_budget": None}, [0]),
        (f"{ACTOR}.ppo_max_token_len_per_gpu=99 {ACTOR}.use_dynamic_bsz=True", {"learner.token_budget": 99}, [1]),
        # Turns
        (f"{ROUNDS}.rounds=[2,3]", {"rollout.turn_limits": [2, 3]}, []),
        (
            f"{ROUNDS}.type=fixed {ROUNDS}.rounds=5 {ROUNDS}.steps_scaling_inter=9",
            {"rollout.turn_limits": [5]},
            [2],
        ),
        (
            f"{ROUNDS}.rounds=[2,3] {ROUNDS}.steps_scaling_inter=9",
            {"rollout.turn_limit_every": 9},
            [],
        ),
        # KL
        ("algorithm.kl_ctrl.kl_coef=0.1", {"kl.coef": 0}, [0]),
        ("algorithm.kl_ctrl.kl_coef=0.1 algorithm.use_kl_in_reward=True", {"kl.coef": 0.1, "kl.where": "reward"}, []),
        (f"algorithm.kl_ctrl.kl_coef=0.1 {GYM}.task_name=a", {"kl.coef": 0.1, "kl.where": "reward"}, []),
        (
            f"{ACTOR}.kl_loss_coef=0.2 {ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k1 "
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.kl_coef=0",
            {"kl.coef": 0.2, "kl.where": "loss", "kl.estimator": "kl"},
            [3, 4],
        ),
        (f"kl.coef=0.3 {ACTOR}.use_kl_loss=False", {"kl.coef": 0}, []),
        (f"kl.coef=0.3 kl.where=reward {ACTOR}.use_kl_loss=False", {"kl.coef": 0.3}, [2]),
        # The objective
        (
            f"{ACTOR}.clip_ratio_high=0.3 {ACTOR}.clip_ratio=0.1",
            {"algorithm.clip_low": 0.1, "algorithm.clip_high": 0.3},
            [],
        ),
        (f"{ACTOR}.loss_agg_mode=seq-mean-token-mean", {"algorithm.loss_mean": "sequence"}, []),
        ("critic.optim.lr=0.1 critic.model.path=c", {"critic.lr": None, "critic.path": None}, [0, 1]),
        (f"critic.optim.lr=0.1 critic.model.path=1.10 {GAE}", {"critic.lr": 0.1, "critic.path": "1.10"}, []),
        (f"{MODEL}.lora_alpha=8", {"model.lora_alpha": None}, [0]),
        (
            f"{MODEL}.target_modules=all-linear {MODEL}.lora_rank=4",
            {"model.lora_rank": 4, "model.lora_targets": None},
            [],
        ),
        (f"{ACTOR}.optim.lr_warmup_steps_ratio=0.25 run.steps=40", {"optim.warmup_steps": 10}, []),
        # Hardware
        (
            f"trainer.nnodes=2 trainer.n_gpus_per_node=4 {ROLLOUT}.tensor_model_parallel_size=2",
            {"learner.workers": 8, "engine.replicas": 4, "engine.tensor_parallel": 2, "cluster.placement": "colocated"},
            [],
        ),
        (
            "trainer.n_gpus_per_node=4 trainer.n_gpus_per_node=0",
            {"learner.workers": 1, "cluster.placement": "auto"},
            [],
        ),
        (f"{ROLLOUT}.name=sglang {ROLLOUT}.mode=async", {"engine.name": "auto", "rollout.max_staleness": 0}, [0, 1]),
        # Evaluation
        ("trainer.test_freq=-1 trainer.val_before_train=True", {"eval.every": 0}, [1]),
        ("trainer.val_before_train=False", {"eval.at_start": False}, []),
        (f"{ROLLOUT}.val_kwargs.temperature=0.6 {ROLLOUT}.val_kwargs.do_sample=False", {"eval.temperature": 0}, [0]),
        (f"{ROLLOUT}.val_kwargs.temperature=0.6 {ROLLOUT}.val_kwargs.do_sample=True", {"eval.temperature": 0.6}, []),
        # The other system's defaults
        (f"{ROLLOUT}.n=3", {"optim.lr": 2e-5}, []),
        (f"optim.lr=0.1 {GAE}", {"optim.lr": 0.1, "optim.weight_decay": 0.01, "rollout.n": 1, "algorithm.lam": 1}, []),
        (f"{GAE} {GYM}.task_name=a learner.workers=2", {"engine.replicas": 1, "cluster.placement": "auto"}, []),
    ],
)
def test_what_keys_mean(line, expected, without_effect):
    """`without_effect` holds positions in the line."""
    arguments = line.split()
    resolved = resolve_config(overrides=arguments)
    found = settings(resolved.config)
    assert {key: found[key] for key in expected} == expected
    assert list(resolved.without_effect) == [arguments[index].split("=")[0] for index in without_effect]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trainer.test_frq=1", "unknown key trainer.test_frq; did you mean trainer.test_freq?"),
        ("trainr.nnodes=1", "unknown key trainr; did you mean trainer?"),
        (f"{ACTOR}.optm.lr=1", f"unknown key {ACTOR}.optm; did you mean {ACTOR}.optim?"),
        (f"{ACTOR}.lr=1", f"unknown key {ACTOR}.lr; did you mean {ACTOR}.optim.lr?"),
        ("data.train_batchsize=1", "did you mean data.train_batch_size?"),
        ("data.trian=[maze]", "did you mean data.train?"),
        ("algorithm.kl_coef=1", "did you mean algorithm.kl_ctrl.kl_coef?"),
        ("data.train_files=[]", "data.train_files: should not be empty"),
        ("trainer=3", "trainer: should be a mapping"),
        (f"{ROLLOUT}.n=many", f"{ROLLOUT}.n: should be a valid integer, not 'many'"),
        ("gpu_memory_utilization=2", "gpu_memory_utilization: should be less than or equal to 1"),
        ("algorithm.adv_estimator=remax", "algorithm.adv_estimator: the estimator remax is not built in"),
        (f"{ROLLOUT}.n=1", f"needs at least 2 (rollout.n is set by {ROLLOUT}.n)"),
        ("rollout.training=[mase]", "did you mean maze? (data.train is set by rollout.training)"),
        ("rollout.training=[maze] rollout.agent_group_num=[1,2]", "lists 1 task(s), and rollout.agent_group_num 2"),
        ("rollout.agent_group_size=[2,4]", "needs rollout.training"),
        ("data.val_files=missing.yaml", "data.val_files: missing.yaml: No such file"),
        ("data.train_file=items.json", f"data.train_file: needs {GYM}.task_name"),
        (f"{ROUNDS}.type=fixed {ROUNDS}.rounds=[2,3]", f"need {ROUNDS}.type="),
        ("trainer.n_gpus_per_node=3 engine.tensor_parallel=2", "3 GPU(s) cannot be divided into replicas of 2"),
        ("trainer.val_only=True", "rollmesh eval"),
        ("--config-name=bsae", "--config-name bsae: there is no bsae.yaml or configs/bsae.yaml"),
        ("--config-name", "--config-name needs a value"),
    ],
)
def test_what_is_refused(here, line, message):
    with pytest.raises(InputError) as caught:
        load_config(overrides=line.split())
    assert message in str(caught.value)


def test_no_key_of_the_table_is_hidden_by_one_of_ours_or_by_another():
    for key in (*TABLE, *SHORT_NAMES):
        section, name, *_ = (*key.split("."), "")
        assert section not in Config.model_fields or name not in Config.model_fields[section].annotation.model_fields
        assert not any(other.startswith(f"{key}.") for other in TABLE)
    assert set(SHORT_NAMES.values()) <= set(TABLE)


@pytest.mark.slow
def test_our_key_wins_within_a_file_and_a_later_file_wins_over_it(here):
    one = here("one.yaml", "rollout: {n: 2}\nactor_rollout_ref: {rollout: {n: 3, _target_: a.B}}")
    two = here("two.yaml", "size: 4\nactor_rollout_ref: {rollout: {n: '${size}'}}")
    assert [load_config(files).rollout.n for files in ([one], [one, two], [two, one])] == [2, 4, 2]
    assert load_config([two], ["rollout.n=5", "size=6"]).rollout.n == 6
    assert list(resolve_config([one]).without_effect) == [f"{ROLLOUT}._target_"]


@pytest.mark.parametrize(("defaults", "steps"), [("[other]", 1), ("[other, _self_]", 1), ("[_self_, other]", 2)])
def test_a_defaults_list_brings_in_the_files_beside_it(here, defaults, steps):
    here("in/other.yaml", "trainer: {total_training_steps: 2, test_freq: 3}\nhydra: {run: {dir: '${now:%H}'}}")
    here("in/main.yaml", f"defaults: {defaults}\ntrainer: {{total_training_steps: 1}}")
    resolved = resolve_config(overrides=["-cp", "in", "-cn", "main.yaml"])
    assert (resolved.config.run.steps, resolved.config.eval.every) == (steps, 3)
    assert list(resolved.without_effect) == ["hydra"]


@pytest.mark.parametrize(
    ("defaults", "message"), [("[main]", "lead back"), ("[gone]", "gone.yaml: No such"), ("a", "list")]
)
def test_a_broken_defaults_list(here, defaults, message):
    with pytest.raises(InputError, match=message):
        load_config([here("main.yaml", f"defaults: {defaults}")])


def test_hydras_flags_pass_the_command_lines_parser_as_arguments():
    typed = ["train", "--config-name", "base", "--config", "ppo", "-cp=in", "a=1", "--", "b=2"]
    assert flags_as_arguments(typed) == [
        *("train", "--config", "ppo", "a=1", "--"),
        *("--config-name=base", "--config-path=in", "b=2"),
    ]


@pytest.mark.parametrize(
    ("difference", "name", "trained", "evaluated"),
    [
        ({}, "walk", 18, 2),
        ({"seed": [21, 25, 1], "n_envs": 5}, "walk-val", 20, 5),
        ({"max_turns": 9}, "walk-val", 18, 2),
    ],
)
def test_validation_is_never_on_a_training_row(here, difference, name, trained, evaluated):
    entry = {"name": "tests.support.plugins:Logged", "data_source": "walk", "n_envs": 20, "seed": [1, 20, 1]}
    here("train.yaml", yaml.safe_dump({"envs": [entry]}))
    here("val.yaml", yaml.safe_dump({"envs": [entry | difference]}))
    line = ["data.train_files=train.yaml", "data.val_files=[val.yaml]", "data.train_batch_size=1"]
    config = load_config(overrides=[*line, "engine={name: scripted, replies: [a]}"])
    schedule = run_preflight(config, training=True).schedule
    assert [[one.task for one in side] for side in (config.data.train, config.data.eval)] == [["walk"], [name]]
    assert len({schedule.training(step)[0].item for step in range(1, 41)}) == trained
    assert len(schedule.evaluation()) == evaluated


def test_other_seeds_do_not_make_an_environments_own_rows_unseen(here):
    entry = {"name": "tests.support.plugins:Parity", "data_source": "own", "n_envs": 20, "seed": [1, 20, 1]}
    here("train.yaml", yaml.safe_dump({"envs": [entry]}))
    here("val.yaml", yaml.safe_dump({"envs": [entry | {"seed": [21, 40, 1]}]}))
    line = ["data.train_files=train.yaml", "data.val_files=val.yaml", "engine={name: scripted, replies: [a]}"]
    with pytest.raises(InputError, match="no held-out row"):
        run_preflight(load_config(overrides=line), training=True)
    schedule = run_preflight(load_config(overrides=[*line, "tasks.own.holdout=0.25"]), training=True).schedule
    trained = {spec.item for step in range(1, 41) for spec in schedule.training(step)}
    assert (len(trained), len({spec.item for spec in schedule.evaluation()} - trained)) == (30, 10)
