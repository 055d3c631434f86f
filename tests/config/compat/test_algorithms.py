"""Launch lines for verl's algorithms resolve to those algorithms."""

import pytest

from rollmesh.config import load_config, resolve_config
from rollmesh.config.compat.rule import ACTOR, GYM, ROLLOUT
from rollmesh.errors import InputError
from tests.support.settings import settings

DATA = "data.train_files=a.parquet custom_reward_function.path=reward.py data.max_response_length=20480"
GRPO = f"{DATA} algorithm.adv_estimator=grpo {ROLLOUT}.n=16 data.train_batch_size=512"
GSPO = f"{GRPO} {ACTOR}.policy_loss.loss_mode=gspo"
FILTER = "algorithm.filter_groups"
REFILL = f"{GRPO} {FILTER}.enable=True"
BUFFER = "reward.reward_kwargs.overlong_buffer_cfg"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected", "without_effect"),
    [
        (GRPO, {"algorithm.name": "grpo", "algorithm.loss": "clip", "algorithm.dual_clip": 3}, []),
        (f"{GRPO} {ACTOR}.clip_ratio_c=10.0", {"algorithm.dual_clip": 10}, []),
        (f"algorithm.dual_clip=null {GRPO}", {"algorithm.dual_clip": None}, []),
        (f"algorithm.adv_estimator=grpo {GYM}.task_name=a", {"algorithm.dual_clip": None}, []),
        (
            f"{GSPO} {ACTOR}.loss_agg_mode=seq-mean-token-mean {ACTOR}.clip_ratio_low=3e-4 "
            f"{ACTOR}.clip_ratio_high=4e-4 {ACTOR}.clip_ratio_c=10.0",
            {
                "algorithm.loss": "gspo",
                "algorithm.loss_mean": "sequence",
                "algorithm.clip_low": 3e-4,
                "algorithm.clip_high": 4e-4,
                "algorithm.dual_clip": None,
            },
            ["clip_ratio_c"],
        ),
        (GSPO, {"algorithm.loss_mean": "sequence", "algorithm.dual_clip": None}, []),
        (f"{GSPO} {ACTOR}.loss_agg_mode=token-mean", {"algorithm.loss_mean": "sequence"}, ["loss_agg_mode"]),
        (f"algorithm.loss_mean=token {GSPO}", {"algorithm.loss_mean": "token"}, []),
        (
            f"{GRPO} {ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10 {ACTOR}.clip_ratio_high=0.2",
            {"algorithm.loss": "cispo", "algorithm.clip_low": 10, "algorithm.dual_clip": None},
            [],
        ),
        (
            f"{GRPO} algorithm.norm_adv_by_std_in_grpo=False {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm "
            f"{ACTOR}.loss_scale_factor=4096",
            {"algorithm.scale_by_std": False, "algorithm.loss_mean": "constant", "algorithm.loss_scale": 4096},
            [],
        ),
        (
            f"{GRPO} {ACTOR}.loss_agg_mode=seq-mean-token-sum {ACTOR}.loss_scale_factor=4096",
            {"algorithm.loss_mean": "sequence_sum", "algorithm.loss_scale": None},
            ["loss_scale_factor"],
        ),
        (
            f"{GRPO} algorithm.adv_estimator=rloo algorithm.use_kl_in_reward=True algorithm.kl_penalty=kl",
            {"algorithm.name": "rloo", "kl.where": "reward", "kl.coef": 0.001},
            [],
        ),
        (
            f"{DATA} algorithm.adv_estimator=reinforce_plus_plus",
            {"algorithm.name": "reinforce_pp", "algorithm.gamma": 1, "rollout.n": 1},
            [],
        ),
        (
            f"{GRPO} algorithm.adv_estimator=reinforce_plus_plus_baseline",
            {"algorithm.name": "reinforce_pp_baseline"},
            [],
        ),
        # Ten batches of three times the training size are the first and 29 more.
        (
            f"{REFILL} {FILTER}.metric=acc {FILTER}.max_num_gen_batches=10 data.gen_batch_size=1536",
            {"filter.drop_equal": True, "filter.metric": "acc", "filter.refill": 29, "rollout.groups": 512},
            [],
        ),
        (f"{REFILL} {FILTER}.max_num_gen_batches=10", {"filter.refill": 9, "filter.metric": "reward"}, []),
        (f"{REFILL} {FILTER}.max_num_gen_batches=0", {"filter.refill": 999}, []),
        (f"filter.refill=2 {REFILL}", {"filter.refill": 2}, []),
        (f"{REFILL} {FILTER}.metric=score", {"filter.metric": "compute_score"}, []),
        (f"{REFILL} {FILTER}.metric=seq_reward", {"filter.metric": "reward"}, []),
        (
            f"{GRPO} {FILTER}.enable=False {FILTER}.metric=acc",
            {"filter.drop_equal": False, "filter.metric": "reward"},
            ["metric"],
        ),
        (f"{GRPO} {BUFFER}.enable=False {BUFFER}.len=4096", {"reward.overlong_buffer": 0}, ["len"]),
        (
            f"{GRPO} reward.reward_manager.name=naive {BUFFER}.enable=True {BUFFER}.len=4096",
            {"reward.overlong_buffer": 0},
            ["name", "enable", "len"],
        ),
        (
            f"algorithm.adv_estimator=gigpo env.rollout.n=6 {ROLLOUT}.n=1 env.max_steps=50 "
            "algorithm.gigpo.step_advantage_w=0.5 algorithm.gigpo.mode=mean_norm",
            {
                "rollout.n": 6,
                "rollout.turn_limits": [50],
                "algorithm.step_weight": 0.5,
                "algorithm.scale_by_std": False,
            },
            ["n"],
        ),
    ],
)
def test_what_a_line_trains(line, expected, without_effect):
    resolved = resolve_config(overrides=line.split())
    found = settings(resolved.config)
    assert {key: found[key] for key in expected} == expected
    assert [key.rpartition(".")[2] for key in resolved.without_effect] == without_effect


@pytest.mark.slow
@pytest.mark.parametrize(
    ("manager", "buffer", "limit"),
    [
        ("reward.reward_manager.name", BUFFER, "reward.reward_kwargs.max_resp_len"),
        (
            "reward_model.reward_manager",
            "reward_model.reward_kwargs.overlong_buffer_cfg",
            "reward_model.reward_kwargs.max_resp_len",
        ),
        ("reward_model.reward_manager", "reward_model.overlong_buffer", None),
    ],
)
def test_dapos_length_penalty_in_each_spelling(manager, buffer, limit):
    line = f"{GRPO} {manager}=dapo +{buffer}.enable=True +{buffer}.len=4096 +{buffer}.penalty_factor=0.5".split()
    resolved = resolve_config(overrides=[*line, f"+{limit}=20000"] if limit else line)
    reward = resolved.config.reward
    assert (reward.overlong_buffer, reward.overlong_factor) == (4096, 0.5)
    assert reward.overlong_limit == (20000 if limit else None)
    assert not resolved.without_effect


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{ACTOR}.policy_loss.loss_mode=sapo", "the loss sapo is not built in.*algorithm.loss=module:function"),
        ("algorithm.adv_estimator=gpg", "the estimator gpg is not built in.*algorithm.name=module:function"),
        (f"{ACTOR}.loss_agg_mode=token-sum", "loss_agg_mode: should be 'token-mean'"),
        (f"{ACTOR}.clip_ratio_c=1", "clip_ratio_c: should be greater than 1"),
        ("data.gen_batch_size=1536", "gen_batch_size: without filter_groups"),
        (f"{BUFFER}.enable=True", "enable: needs len"),
        ("reward.reward_manager.name=gdpo", "the reward manager gdpo does not exist here"),
        ("algorithm.adv_estimator=gae algorithm.lam=0.95", "algorithm.lam: verl discounts from token to token"),
        ("algorithm.adv_estimator=reinforce_plus_plus algorithm.gamma=0.9", "algorithm.gamma: verl discounts"),
        ("env.rollout.n=4", "give one of the two"),
    ],
)
def test_what_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        load_config(overrides=f"{GRPO} {line}".split())
