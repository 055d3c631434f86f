import pytest

from rollmesh.config import load_config
from rollmesh.config.load import resolve_config
from rollmesh.errors import InputError
from rollmesh.models.info import check_models, inspect_model
from tests.support.models import make_model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tasks.a.env=maze tasks.a/reward.env=maze", "would look like components of 'a'"),
        ("model.quantization=nf4", "needs model.lora_rank above 0"),
        ("model.lora_alpha=8", "model.lora_alpha needs model.lora_rank"),
        ("model.lora_targets=[q_proj]", "model.lora_targets needs model.lora_rank"),
        ("model.quantization=nf4 model.lora_rank=8 learner.backend=deepspeed", "needs learner.backend=fsdp"),
        ("model.quantization=nf4 model.lora_rank=8 learner.offload_parameters=true", "cannot move 4-bit weights"),
        ("learner.backend=deepspeed learner.offload_parameters=true", "needs learner.zero_stage=3"),
        ("learner.zero_stage=1", "learner.zero_stage: should be 2 or 3"),
        ("rollout.max_staleness=1 cluster.placement=colocated", "samples during the update"),
        ("algorithm.name=ppo rollout.n=1 reward.normalize=mean", "reward.normalize=mean compares the episodes"),
        ("algorithm.name=ppo rollout.n=1 filter.drop_equal=true", "the filter goes by how a group's rewards vary"),
        ("rollout.n=1 rollout.groups=1 reward.grouping=batch", "would compare an episode with itself"),
        ("algorithm.name=ppo reward.turn_discount=0.9", "ppo discounts by algorithm.gamma"),
        ("algorithm.name=ppo critic.lr=1e-5", "critic.lr needs critic.kind=separate"),
        ("algorithm.name=ppo critic.path=other", "critic.path needs critic.kind=separate"),
        ("algorithm.minibatches=2 algorithm.minibatch_episodes=4", "give one"),
        ("algorithm.name=rlo", "algorithm.name: should be 'grpo', 'gigpo', 'ppo', 'rloo',"),
        ("algorithm.loss=sapo", "algorithm.loss: should be 'clip', 'gspo', 'cispo' or module:function, not 'sapo'"),
        ("algorithm.dual_clip=1", "algorithm.dual_clip: should be greater than 1"),
        ("algorithm.loss=cispo algorithm.dual_clip=3", "algorithm.dual_clip is for the losses clip and gspo"),
        ("algorithm.loss_scale=100", "needs algorithm.loss_mean=constant"),
        ("algorithm.name=rloo rollout.n=1", "rloo compares the episodes of a group"),
        ("algorithm.name=reinforce_pp_baseline rollout.n=1", "reinforce_pp_baseline compares the episodes"),
        ("algorithm.name=rloo reward.normalize=mean_std", "rloo has a baseline of its own"),
        ("algorithm.name=reinforce_pp reward.grouping=task", "reinforce_pp has a baseline of its own"),
        ("algorithm.name=rloo algorithm.gamma=0.5", "rloo discounts by reward.turn_discount"),
        ("algorithm.name=reinforce_pp reward.turn_discount=0.5", "reinforce_pp discounts by algorithm.gamma"),
        ("filter.refill=2", "filter.refill needs filter.drop_equal=true"),
        ("filter.refill=2 filter.drop_equal=true filter.keep=0.5", "filter.keep trains on a part of it"),
        ("filter.metric=success", "filter.metric needs filter.drop_equal=true"),
        ("reward.overlong_limit=100", "reward.overlong_limit needs reward.overlong_buffer"),
        ("reward.overlong_factor=2", "reward.overlong_factor needs reward.overlong_buffer"),
        ("reward.overlong_buffer=2", "more than the longest reply of task maze"),
        ("reward.overlong_buffer=9 reward.overlong_limit=8", "more than reward.overlong_limit, 8"),
        ("run.steps=null", "needs run.epochs"),
        ("engine.url=http://127.0.0.1:1/v1", "engine.url is for evaluation"),
        ("engine.url=http://127.0.0.1:1/v1 engine.attach=a", "each name the sampler"),
        ("engine.attach=a cluster.placement=colocated", "a served Policy has GPUs of its own"),
        ("engine.deterministic=true rollout.max_staleness=1", "timing decides which weights a call gets"),
        ("engine.deterministic=true engine.url=http://127.0.0.1:1/v1", "batches requests as it likes"),
        ("eval.n=4", "set eval.temperature too"),
        ("eval.rows=train", "is for `rollmesh eval`"),
    ],
)
def test_what_cannot_work_is_refused_when_the_config_is_read(arguments, message):
    with pytest.raises(InputError) as caught:
        load_config([], arguments.split())
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "setting",
    [
        "algorithm.name=ppo",
        "reward.grouping=batch",
        "reward.normalize=identity",
        "algorithm.name=reinforce_pp",
        "algorithm.name=mine:advantages",
    ],
)
def test_groups_of_one_where_nothing_compares_within_a_group(setting):
    assert load_config([], ["rollout.n=1", setting]).rollout.n == 1


@pytest.mark.parametrize(("arguments", "steps"), [(["run.epochs=2"], None), (["run.steps=12", "run.epochs=2"], 12)])
def test_epochs_replace_the_default_steps_alone(arguments, steps):
    assert load_config([], arguments).run.steps == steps


@pytest.mark.parametrize(
    ("arguments", "idle"),
    [
        ("learner.zero_stage=3 critic.clip=1 algorithm.gamma=1", "learner.zero_stage critic.clip algorithm.gamma"),
        ("learner.zero_stage=3 critic.clip=1 algorithm.gamma=1 algorithm.name=ppo learner.backend=deepspeed", ""),
        ("algorithm.name=ppo reward.grouping=batch", "reward.grouping"),
        ("algorithm.scale_by_std=false reward.normalize=mean_std", "algorithm.scale_by_std"),
        ("algorithm.name=rloo algorithm.whiten=false algorithm.gamma=1", "algorithm.whiten algorithm.gamma"),
        ("algorithm.name=reinforce_pp algorithm.whiten=false algorithm.gamma=1 critic.clip=1", "critic.clip"),
        ("algorithm.name=reinforce_pp_baseline algorithm.scale_by_std=false", "algorithm.scale_by_std"),
        ("engine.replies=[a] engine.name=transformers engine.vllm.seed=1", "engine.replies engine.vllm"),
    ],
)
def test_a_key_that_nothing_reads_is_reported(arguments, idle):
    assert resolve_config([], arguments.split()).without_effect.keys() == set(idle.split())


def check(folder, *arguments):
    config = load_config([], [f"model.path={folder}", *arguments])
    check_models(config, inspect_model(config.model))


@pytest.mark.slow
def test_what_depends_on_the_model_is_refused_before_ray_starts(tiny, seeing, tmp_path):
    separate = "algorithm.name=ppo", "critic.kind=separate"
    short = make_model(tmp_path / "short", max_position_embeddings=64)
    for folder, arguments, message in [
        (tiny, ["model={lora_rank: 4, lora_targets: [qproj]}"], "no layer qproj; did you mean q_proj"),
        (tiny, [*separate, f"critic.path={tmp_path}/none"], "critic.path: .* is not a folder"),
        (tiny, [*separate, f"critic.path={short}"], "takes 64 tokens at most"),
        (tiny, [*separate, f"critic.path={seeing}"], "does not read images as|another tokenizer"),
    ]:
        with pytest.raises(InputError, match=message):
            check(folder, *arguments)
    check(seeing, "learner.backend=deepspeed", "model.lora_rank=4")
