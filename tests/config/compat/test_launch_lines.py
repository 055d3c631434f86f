"""Whole launch lines of VAGEN, AgentGym-RL and GRL: all that each one changes, and all that it cannot."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
import yaml

from rollmesh.config import load_config, resolve_config
from rollmesh.errors import InputError
from tests.support.agentgym import Gym
from tests.support.commands import ROOT
from tests.support.local import LocalMesh
from tests.support.models import make_model
from tests.support.settings import settings
from tests.support.vision import make_vision_model
from tests.support.waa import UUID, replaying

ARR = "actor_rollout_ref"
VAGEN = f"""
    --config-path=vagen/configs --config-name=vagen_multiturn
    data.train_files=train_waa.yaml data.val_files=val_waa.yaml data.train_batch_size=1
    data.max_prompt_length=2048 data.max_response_length=512 data.return_raw_chat=True
    data.return_multi_modal_inputs=True algorithm.adv_estimator=grpo algorithm.kl_ctrl.kl_coef=0.0
    {ARR}.model.path=Qwen/Qwen2.5-VL-3B-Instruct {ARR}.model.enable_gradient_checkpointing=True
    {ARR}.actor.optim.lr=1e-6 {ARR}.actor.ppo_mini_batch_size=1 {ARR}.actor.ppo_micro_batch_size_per_gpu=1
    {ARR}.actor.fsdp_config.param_offload=True {ARR}.actor.fsdp_config.optimizer_offload=True
    {ARR}.rollout.name=vllm {ARR}.rollout.mode=async {ARR}.rollout.n=4 {ARR}.rollout.tensor_model_parallel_size=1
    {ARR}.rollout.gpu_memory_utilization=0.5 {ARR}.rollout.enforce_eager=True {ARR}.rollout.enable_chunked_prefill=True
    {ARR}.rollout.multi_turn.enable=True {ARR}.rollout.agent.agent_loop_config_path=vagen/configs/agent.yaml
    {ARR}.ref.fsdp_config.param_offload=True trainer.n_gpus_per_node=4 trainer.nnodes=1
    trainer.total_training_steps=10 trainer.test_freq=5 trainer.save_freq=10 trainer.val_before_train=True
    trainer.logger=[console,wandb] trainer.project_name=openadapt-waa-rl trainer.experiment_name=grpo_waa_smoke
""".split()
WAA_CONFIG = {"server_url": "http://127.0.0.1:5000", "task_id": "notepad", "max_steps": 15, "evaluate_at_done": True}
WAA_ENTRY = {"name": "WAADesktop", "n_envs": 1, "data_source": "waa", "seed": [1, 100, 1], "max_turns": 15}
WAA_FILE = yaml.safe_dump({"envs": [WAA_ENTRY | {"response_length_per_turn": 512, "config": WAA_CONFIG}]})

AGENTGYM = f"""
    algorithm.adv_estimator=grpo algorithm.rounds_ctrl.type=scaling_inter_stepwise
    algorithm.rounds_ctrl.steps_scaling_inter=80 algorithm.rounds_ctrl.rounds=[8,12,15]
    data.train_file=AgentItemId/webarena_train.json data.train_batch_size=32 data.max_prompt_length=750
    data.max_response_length=14098 {ARR}.agentgym.task_name=webarena {ARR}.agentgym.env_addr=http://127.0.0.1:36005
    {ARR}.agentgym.timeout=600 {ARR}.model.path=models/Qwen2.5-7B-Instruct {ARR}.actor.use_kl_loss=True
    {ARR}.actor.kl_loss_coef=0.001 {ARR}.actor.kl_loss_type=low_var_kl {ARR}.rollout.gpu_memory_utilization=0.7
    {ARR}.rollout.n=4 {ARR}.rollout.max_model_len=32768 {ARR}.rollout.max_tokens=512
    {ARR}.rollout.tensor_model_parallel_size=1 {ARR}.actor.ppo_epochs=2 {ARR}.actor.optim.lr=1e-6
    {ARR}.actor.ppo_mini_batch_size=4 {ARR}.actor.ppo_micro_batch_size_per_gpu=1
    {ARR}.rollout.rollout_log_dir=saves/test/executer_logs algorithm.kl_ctrl.kl_coef=0.001
    trainer.default_local_dir=saves/test trainer.project_name=xxx trainer.experiment_name=test trainer.save_freq=25
    trainer.total_epochs=25
""".split()

GRL_FILE = """
defaults: [agents, ppo_trainer, _self_]
model_path: Qwen/Qwen2.5-0.5B-Instruct
max_response_length: 400
ppo_mini_batch_size: 32
ppo_micro_batch_size_per_gpu: 4
micro_batch_size_per_gpu: 4
total_training_steps: 200
experiment_name: boxes
system: {CUDA_VISIBLE_DEVICES: 0}
data: {train_batch_size: 128, max_prompt_length: 4096, max_response_length: "${max_response_length}"}
rollout:
  training: [small]
  agent_group_num: [8]
  agent_group_size: [16]
  validation: [small, large]
  validation_agent_group_num: [256, 128]
  validation_agent_group_size: [1, 1]
  validation_seed: 123
  reward_normalization: {method: identity, grouping: state}
  rollout_filter_type: std
  rollout_filter_ratio: 0.25
algorithm:
  {adv_estimator: gae, gamma: 1.0, lam: 1.0, use_kl_in_reward: True, kl_penalty: kl, kl_ctrl: {kl_coef: 0.001}}
critic: {model: {path: "${model_path}"}, ppo_mini_batch_size: "${ppo_mini_batch_size}"}
actor_rollout_ref:
  model: {path: "${model_path}"}
  rollout: {max_model_len: 8192, gpu_memory_utilization: 0.5, val_kwargs: {do_sample: False, temperature: 0}}
  actor:
    ppo_mini_batch_size: ${ppo_mini_batch_size}
    ppo_micro_batch_size_per_gpu: ${micro_batch_size_per_gpu}
    clip_ratio_high: 0.28
    entropy_coeff: 0.001
    use_kl_loss: False
    kl_loss_coef: 0.5
trainer:
  {total_training_steps: "${total_training_steps}", experiment_name: "${experiment_name}", n_gpus_per_node: 1,
   save_freq: -1, test_freq: 10}
"""
GRL_TASKS = "{small: {env: maze}, large: {env: maze, max_turns: 5}}"


def changes(config):
    """All that differs from the defaults, tasks aside."""
    found, defaults = settings(config), settings(load_config())
    return {key: value for key, value in found.items() if key not in defaults or defaults[key] != value}


def task_of(config, name):
    return config.tasks[name].model_dump(exclude_defaults=True)


@pytest.fixture
def files(here):
    here("train_waa.yaml", WAA_FILE)
    here("val_waa.yaml", WAA_FILE)
    here("configs/base.yaml", GRL_FILE)
    here("agents.yaml", GRL_TASKS)


@pytest.mark.slow
def test_vagens_line(files):
    resolved = resolve_config(overrides=VAGEN)
    assert changes(resolved.config) == {
        "model.path": "Qwen/Qwen2.5-VL-3B-Instruct",
        "model.max_context": 2048 + 512,
        "data.train": ["waa"],
        "data.eval": [{"task": "waa", "groups": 1}],
        "rollout.n": 4,
        "rollout.groups": 1,
        "rollout.max_tokens": 512,
        "engine.name": "vllm",
        "engine.replicas": 4,
        "engine.gpu_memory_utilization": 0.5,
        "engine.vllm.enforce_eager": True,
        "engine.vllm.enable_chunked_prefill": True,
        "algorithm.dual_clip": 3.0,
        "algorithm.minibatch_episodes": 4,
        "optim.lr": 1e-6,
        "optim.weight_decay": 0.01,
        "learner.workers": 4,
        "learner.offload_optimizer": True,
        "learner.offload_parameters": True,
        "learner.gradient_checkpointing": True,
        "eval.every": 5,
        "cluster.placement": "colocated",
        "run.dir": "runs/grpo_waa_smoke",
        "run.steps": 10,
        "run.loggers": ["console", "wandb"],
        "run.project": "openadapt-waa-rl",
    }
    assert resolved.config.tasks == load_config(["train_waa.yaml"]).tasks
    assert list(resolved.without_effect) == [
        "--config-path",
        "--config-name",
        "data.return_raw_chat",
        "data.return_multi_modal_inputs",
        f"{ARR}.actor.ppo_micro_batch_size_per_gpu",
        f"{ARR}.rollout.mode",
        f"{ARR}.rollout.multi_turn.enable",
        f"{ARR}.rollout.agent.agent_loop_config_path",
        f"{ARR}.ref.fsdp_config",
    ]
    assert resolved.assumed == {"optim.weight_decay": 0.01, "algorithm.dual_clip": 3.0}


def test_agentgyms_line(here):
    resolved = resolve_config(overrides=AGENTGYM)
    assert changes(resolved.config) == {
        "model.path": "models/Qwen2.5-7B-Instruct",
        "model.max_context": 750 + 14098,
        "data.train": ["webarena"],
        "data.eval": ["webarena"],
        "rollout.n": 4,
        "rollout.groups": 32,
        "rollout.max_tokens": 512,
        "rollout.turn_limits": [8, 12, 15],
        "engine.replicas": 8,
        "engine.gpu_memory_utilization": 0.7,
        "algorithm.entropy_coef": 0.001,
        "algorithm.epochs": 2,
        "algorithm.minibatch_episodes": 16,
        "kl.coef": 0.001,
        "optim.lr": 1e-6,
        "optim.weight_decay": 0.01,
        "learner.workers": 8,
        "learner.gradient_checkpointing": True,
        "cluster.placement": "colocated",
        "run.dir": "saves/test",
        "run.steps": None,
        "run.epochs": 25,
        "run.save_every": 25,
        "run.name": "test",
    }
    assert list(resolved.config.tasks) == ["webarena"]
    assert task_of(resolved.config, "webarena") == {
        "env": "agentgym",
        "config": {"name": "webarena", "url": "http://127.0.0.1:36005", "items": "AgentItemId/webarena_train.json"},
        "timeouts": {"reset": 600, "step": 600},
    }
    assert list(resolved.without_effect) == [
        f"{ARR}.rollout.max_model_len",
        f"{ARR}.actor.ppo_micro_batch_size_per_gpu",
        f"{ARR}.rollout.rollout_log_dir",
        "algorithm.kl_ctrl.kl_coef",
        "trainer.project_name",
    ]
    assert os.listdir() == []


@pytest.mark.slow
def test_verls_default_logger_is_not_assumed_and_one_that_is_asked_for_takes_effect(here):
    assert "add trainer.logger=" in resolve_config(overrides=AGENTGYM).without_effect["trainer.project_name"]
    asked = ["trainer.logger=[wandb,tensorboard,mlflow]", "trainer.log_val_generations=7"]
    resolved = resolve_config(overrides=[*AGENTGYM, *asked])
    run = resolved.config.run
    assert run.loggers == ["wandb", "tensorboard", "console"]
    assert (run.project, run.name, run.sample_episodes) == ("xxx", "test", 7)
    assert [key for key in resolved.without_effect if key.startswith("trainer.")] == ["trainer.logger=mlflow"]


@pytest.mark.parametrize(("named", "flags"), [(["configs/base.yaml"], []), ([], ["--config-name", "base"])])
@pytest.mark.slow
def test_grls_file(files, named, flags):
    resolved = resolve_config(named, [*flags, "tasks=agents.yaml"])
    assert changes(resolved.config) == {
        "model.path": "Qwen/Qwen2.5-0.5B-Instruct",
        "model.max_context": 8192,
        "data.train": [{"task": "small", "groups": 8, "n": 16}],
        "data.eval": [{"task": "small", "groups": 256, "n": 1}, {"task": "large", "groups": 128, "n": 1}],
        "rollout.n": 16,
        "rollout.groups": 8,
        "rollout.max_tokens": 400,
        "engine.gpu_memory_utilization": 0.5,
        "algorithm.name": "ppo",
        "algorithm.gamma": 1.0,
        "algorithm.lam": 1.0,
        "algorithm.clip_high": 0.28,
        "algorithm.dual_clip": 3.0,
        "algorithm.entropy_coef": 0.001,
        "algorithm.minibatch_episodes": 32,
        "reward.normalize": "identity",
        "filter.keep": 0.25,
        "kl.coef": 0.001,
        "kl.where": "reward",
        "kl.estimator": "kl",
        "critic.kind": "separate",
        "critic.lr": 1e-5,
        "critic.clip": 0.5,
        "optim.lr": 1e-6,
        "optim.weight_decay": 0.01,
        "learner.gradient_checkpointing": True,
        "cluster.placement": "colocated",
        "run.dir": "runs/boxes",
        "run.steps": 200,
        "run.save_every": 0,
    }
    assert set(resolved.without_effect) == {
        "defaults: agents",
        "defaults: ppo_trainer",
        "ppo_micro_batch_size_per_gpu",
        "micro_batch_size_per_gpu",
        "system.CUDA_VISIBLE_DEVICES",
        "data.train_batch_size",
        "data.max_prompt_length",
        "rollout.validation_seed",
        "rollout.reward_normalization.grouping",
        "critic.ppo_mini_batch_size",
        f"{ARR}.actor.ppo_micro_batch_size_per_gpu",
        f"{ARR}.actor.kl_loss_coef",
    }


def test_grls_file_takes_the_tasks_beside_it(files, here):
    here("configs/agents.yaml", "{small: {agent_type: sokobanAgent}, large: {agent_type: tetrisAgent}}")
    resolved = resolve_config(["configs/base.yaml"])
    assert {name: task.env for name, task in resolved.config.tasks.items()} == {"small": "sokoban", "large": "tetris"}
    assert "defaults: agents" not in resolved.without_effect


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("model.path=a model_path=b", {"model.path": "b", "critic.path": None}),
        ("model_path=b model.path=a", {"model.path": "a", "critic.path": None}),
        ("trainer.total_training_steps=7", {"run.steps": 7}),
        ("rollout.n=2", {"rollout.n": 2, "data.train": [{"task": "small", "groups": 8}]}),
        ("eval.episodes=2", {"data.eval": [{"task": "small", "n": 1}, {"task": "large", "n": 1}]}),
        (
            'rollout.training=["small","large"] rollout.agent_group_num=[2,3] rollout.agent_group_size=[4,5]',
            {"data.train": [{"task": "small", "groups": 2, "n": 4}, {"task": "large", "groups": 3, "n": 5}]},
        ),
        ("algorithm.adv_estimator=grpo", {"algorithm.name": "grpo", "reward.normalize": "auto", "critic.lr": None}),
        ("critic.kind=head", {"algorithm.name": "ppo", "critic.kind": "head", "critic.lr": None}),
        (
            "rollout.reward_normalization.method=asym_clip rollout.reward_normalization.grouping=inductive "
            "rollout.rollout_filter_type=std_rev",
            {"reward.normalize": "asym_clip", "reward.grouping": "task", "filter.by": "std_rev"},
        ),
    ],
)
def test_overrides_over_grls_file(files, overrides, expected):
    config = load_config(["configs/base.yaml"], ["tasks=agents.yaml", *overrides.split()])
    assert settings(config).items() >= expected.items()


@pytest.mark.parametrize(
    ("recipe", "line", "elsewhere"),
    [
        ("scaling_inter", AGENTGYM, {"model.path", "run.dir", "run.name", "algorithm.epochs"}),
        (
            "grl_ppo",
            ["--config-name=base", "tasks=agents.yaml"],
            {"run.dir", "reward.normalize", "cluster.placement", "eval.episodes", "algorithm.dual_clip"},
        ),
    ],
)
def test_a_recipe_trains_as_its_launch_line_does(files, recipe, line, elsewhere):
    ours, theirs = changes(load_config([recipe])), changes(load_config(overrides=line))
    differing = {key for key in ours | theirs if ours.get(key) != theirs.get(key)}
    assert differing == {"data.train", "data.eval", "rollout.max_concurrent", *elsewhere}


@pytest.mark.parametrize("line", [VAGEN, AGENTGYM], ids=["vagen", "agentgym"])
@pytest.mark.slow
def test_the_command_prints_our_keys_alone_and_reports_beside_them(files, here, line):
    here("shadow/ray.py", "raise ImportError")
    here("shadow/torch.py", "raise ImportError")
    command = [sys.executable, ROOT / "jobs/grpo.py", *line, "--print-config"]
    variables = os.environ | {"PYTHONPATH": f"shadow{os.pathsep}{ROOT}"}
    done = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=60)
    assert done.returncode == 0, done.stderr
    resolved, again = resolve_config(overrides=line), resolve_config([here("printed.yaml", done.stdout)])
    assert (again.config, again.without_effect, again.assumed) == (resolved.config, {}, {})
    *reports, assumed = done.stderr.splitlines()
    assert reports == [f"rollmesh: no effect: {key}: {reason}" for key, reason in resolved.without_effect.items()]
    assert assumed.startswith("rollmesh: assumed, as in verl: optim.weight_decay=0.01")


@pytest.mark.slow
def test_vagens_line_trains_a_tiny_model_on_a_recorded_vm(files, tmp_path):
    with (
        replaying("waa_server.json", unknown="no evaluate route") as vm,
        replaying("waa_evaluate_server.json", unknown="task id without suffix") as judge,
    ):
        # The first answer is for the evaluation before training.
        judge.script("/evaluate", "true zero", {"success": True, "score": 1.0, "reason": "Score: 1.00"}, "true zero")
        urls = f"server_url: '{vm.url}', evaluate_url: '{judge.url}'"
        smaller = [
            f"tasks.waa.config={{{urls}, task_id: {UUID}, action_wait: 0, setup_wait: 0}}",
            "tasks.waa={max_turns: 2, max_tokens: 4, system_prompt: Act., images: {max_side: 64}}",
            f"{ARR}.model.path={make_vision_model(tmp_path / 'model', 'qwen2_5_vl')}",
            *(f"{ARR}.rollout.name=hf", "engine.cache_gib=0.05", "trainer.total_training_steps=1"),
        ]
        config = load_config(overrides=[*VAGEN, *smaller])
        before, after = asyncio.run(LocalMesh(config).train())
    assert (before["eval/waa/success_rate"], after["train/success_rate"]) == (0, 0.25)
    assert after["train/grad_norm"] > 0 and len(judge.sent("/evaluate")) == 1 + 4 + 1
    stored = resolve_config(["runs/grpo_waa_smoke/config.yaml"])
    assert (settings(stored.config), list(stored.without_effect)) == (settings(config), ["engine.vllm"])


@pytest.mark.slow
def test_agentgyms_line_trains_a_tiny_model_on_a_stand_in_server(here, tmp_path):
    here("AgentItemId/webarena_train.json", json.dumps([{"item_id": f"webarena_{item}"} for item in range(10, 20)]))
    make_model("models/Qwen2.5-7B-Instruct", max_position_embeddings=32768)
    with Gym("webarena") as server:
        smaller = ["data.train_batch_size=1", "rollout.max_tokens=2", "rollout.n=2", "run.steps=1", "eval.every=0"]
        line = [
            *AGENTGYM,
            f"{ARR}.agentgym.env_addr={server.url}",
            *smaller,
            "engine={name: transformers, cache_gib: 0.05}",
        ]
        (row,) = asyncio.run(LocalMesh(load_config(overrides=line)).train())
    assert (row["rollout/episode_length"], row["rollout/faults"]) == (8, 0)
    assert row["train/grad_norm"] > 0
    assert {one["idx"] for one in server.sent("/reset")} < set(range(10, 20))
    assert (tmp_path / "saves/test/checkpoints").is_dir()


@pytest.mark.parametrize("key", ["data.train_batch_size", "run.steps", "optim.warmup_steps"])
def test_an_integer_that_no_float_can_hold_is_refused(key):
    with pytest.raises(InputError, match=f"{key}: should be less than"):
        load_config(overrides=[f"{key}={10**400}"])


@pytest.mark.parametrize(
    ("keys", "limit", "long_prompts"),
    [
        ("", None, "error"),
        ("data.max_prompt_length=900", 900, "error"),
        ("data.truncation=left", 512, "error"),
        ("data.filter_overlong_prompts=True data.truncation=error data.max_prompt_length=900", 900, "skip"),
    ],
)
def test_a_limit_on_prompts_becomes_the_tasks(keys, limit, long_prompts):
    task = load_config(overrides=["data.train_files=train.parquet", *keys.split()]).tasks["dataset"]
    assert (task.max_prompt_tokens, task.long_prompts) == (limit, long_prompts)
