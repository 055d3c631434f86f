"""A key that would change what is learned is refused, unless its value asks for what happens anyway."""

import pytest

from rollmesh.config import load_config, resolve_config
from rollmesh.config.compat.rule import ACTOR, MODEL, REF, ROLLOUT
from rollmesh.errors import InputError

GRPO = "data.train_files=a.parquet algorithm.adv_estimator=grpo"
PPO = "data.train_files=a.parquet algorithm.adv_estimator=gae"
KL = f"{GRPO} algorithm.use_kl_in_reward=True"
TOOLS = f"{GRPO} tasks.dataset.config.tools=[mine:lookup]"
LORA = f"{GRPO} {MODEL}.lora_rank=8"
TURNS = f"{ROLLOUT}.multi_turn"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "key", "harmless", "refused", "remedy"),
    [
        (GRPO, "model_engine", "dp", "megatron", "FSDP launch line"),
        (GRPO, f"{ACTOR}.megatron.tensor_model_parallel_size", None, "2", "FSDP launch line"),
        (GRPO, "trainer.v1.trainer_mode", "sync", "separate_async", "rollout.max_staleness"),
        (GRPO, "trainer.resume_mode", "auto", "resume_path", "run.init_from"),
        (GRPO, "distillation.enabled", "False", "True", "teacher.path"),
        (GRPO, "data.shuffle", "True", "False", "always shuffled"),
        (GRPO, "data.train_max_samples", "-1", "100", "a smaller file"),
        (GRPO, "data.custom_cls.path", "null", "mine.py", "to a file"),
        (GRPO, f"{TURNS}.tool_config_path", "null", "tools.yaml", "tasks.dataset.config.tools"),
        (GRPO, f"{TURNS}.interaction_config_path", "null", "talk.yaml", "as an environment"),
        (TOOLS, f"{TURNS}.max_tool_response_length", "null", "256", "Shorten it in the tool"),
        (GRPO, f"{ROLLOUT}.agent.default_agent_loop", "tool_agent", "mine", "as an environment"),
        (GRPO, f"{ROLLOUT}.top_p", "1.0", "0.9", "whole distribution"),
        (GRPO, f"{ROLLOUT}.top_k", "-1", "50", "whole distribution"),
        (GRPO, f"{ROLLOUT}.ignore_eos", "False", "True", "stop token"),
        (GRPO, f"{ROLLOUT}.quantization", "null", "fp8", "quantized alone"),
        (f"{GRPO} {MODEL}.path=a", f"{MODEL}.tokenizer_path", "a", "b", "Save a copy"),
        (GRPO, f"{MODEL}.override_config.attention_dropout", "0.", "0.1", "Save a copy"),
        (GRPO, f"{MODEL}.custom_chat_template", "null", "text", "Save a copy"),
        (LORA, f"{MODEL}.exclude_modules", "null", "visual", "model.lora_targets"),
        (LORA, f"{MODEL}.lora_adapter_path", "null", "adapter", "run.init_from"),
        (GRPO, f"{REF}.model.path", "null", "other", "always model.path"),
        (GRPO, f"{ACTOR}.router_replay.mode", "disabled", "R3", "not replayed"),
        (GRPO, "reward_model.enable", "False", "True", "from a reward function"),
        (GRPO, "reward.reward_model.enable", "False", "True", "from a reward function"),
        (GRPO, "reward_manager", "naive", "mine", "custom_reward_function.path"),
        (GRPO, "reward.reward_manager.source", "register", "importlib", "custom_reward_function.path"),
        (GRPO, "reward.sandbox_fusion.url", "null", "sandbox", "from a reward function"),
        (GRPO, "algorithm.rollout_correction.rollout_is", "null", "token", "rollout_logprobs"),
        (GRPO, "algorithm.rollout_correction.bypass_mode", "false", "true", "rollout_logprobs"),
        (GRPO, "algorithm.use_pf_ppo", "False", "True", "filter.keep"),
        (KL, "algorithm.kl_ctrl.type", "fixed", "adaptive", "always fixed"),
        (KL, f"{ACTOR}.use_ref", "True", "False", "kl.coef=0"),
        (f"{GRPO} {ACTOR}.use_kl_loss=True", "algorithm.use_kl_in_reward", "False", "True", "one of the two"),
        (GRPO, f"{ACTOR}.optim.optimizer", "AdamW", "Muon", "always AdamW"),
        (GRPO, f"{ACTOR}.optim.override_optimizer_config", "{fused: true}", "{amsgrad: true}", "no amsgrad"),
        (f"{GRPO} trainer.total_epochs=2", f"{ACTOR}.optim.lr_warmup_steps_ratio", "0", "0.1", "Give lr_warmup_steps"),
        (PPO, "critic.enable", "True", "False", "needs its critic"),
        (f"{PPO} {ACTOR}.ppo_epochs=2", "critic.ppo_epochs", "2", "1", "the same value"),
        (PPO, "critic.optim.betas", "[0.9,0.999]", "[0.9,0.95]", "the same value"),
        (PPO, "critic.optim.weight_decay", "0.01", "0.1", "the same value"),
        ("", "filter.enable", "False", "True", "filter.keep"),
        ("", "trainer.concat_multi_turn", "True", "False", "own-agent"),
        ("", "env.env_name", None, "Sokoban", "Define a task"),
    ],
)
def test_the_value_decides(line, key, harmless, refused, remedy):
    plain = load_config(overrides=line.split())
    assert load_config(overrides=[*line.split(), f"{key}={harmless}"] if harmless else line.split()) == plain
    with pytest.raises(InputError) as caught:
        load_config(overrides=[*line.split(), f"{key}={refused}"])
    named, _, reason = str(caught.value).partition(": ")
    assert key.startswith(named) and remedy in reason and "\n" not in reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "argument"),
    [
        (GRPO, f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=4096"),
        (GRPO, f"{ROLLOUT}.val_kwargs.top_p=0.7"),
        (GRPO, f"{ACTOR}.fsdp_config.mixed_precision.reduce_dtype=bf16"),
        (GRPO, "reward.num_workers=8"),
        (GRPO, "critic.ppo_epochs=3"),
        (GRPO, "algorithm.kl_ctrl.type=adaptive"),
        (GRPO, f"{TURNS}.max_tool_response_length=256"),
        (PPO, "critic.fsdp.param_offload=True"),
        ("", "data.custom_cls.path=vagen/gym_agent_dataset.py"),
        ("", "data.truncation=left"),
    ],
)
def test_what_changes_no_update_is_reported_and_accepted(line, argument):
    resolved = resolve_config(overrides=[*line.split(), argument])
    (key,) = resolved.without_effect
    assert argument.startswith(key)
    assert resolved.config == load_config(overrides=line.split())


def test_the_optimizers_epsilon_is_passed_on():
    assert load_config(overrides=[f"{ACTOR}.optim.override_optimizer_config.eps=1e-15"]).optim.eps == 1e-15


def test_one_message_names_every_key_that_is_refused():
    line = f"{GRPO} {ROLLOUT}.top_p=0.9 {ROLLOUT}.top_k=20 data.shuffle=False"
    with pytest.raises(InputError) as caught:
        load_config(overrides=line.split())
    named = [row.partition(": ")[0] for row in str(caught.value).splitlines()]
    assert named == [f"{ROLLOUT}.top_p, {ROLLOUT}.top_k", "data.shuffle"]


def test_a_line_that_cannot_be_trained_can_still_be_evaluated():
    line = [*GRPO.split(), f"{ACTOR}.policy_loss.loss_mode=sapo", "filter.enable=True"]
    reasons = resolve_config(overrides=line, training=False).without_effect
    assert list(reasons.values()) == ["this command trains nothing"] * 2
    with pytest.raises(InputError, match="no reward models"):
        load_config(overrides=[*line, "reward_model.enable=True"], training=False)
