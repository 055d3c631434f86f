"""Each policy loss through a whole update in one process. test_sharding.py puts the same to two workers."""

from functools import cache

import pytest

from rollmesh.errors import InputError
from tests.support.learning import distance, first_gradient, make_batch, make_worker
from tests.support.models import load_model
from tests.support.objective import (
    EVERYTHING,
    LOSSES,
    Plain,
    moves_in_float64,
    moves_of_worker,
    read_and_differentiate,
)

HERE = "algorithm.loss=tests.learner.test_losses"


def policy_gradient(logprobs, advantages):
    return -logprobs * advantages


def scalar(logprobs):
    return logprobs.mean()


@cache
def expected(folder, loss):
    batch = make_batch(load_model(folder), still=[1])
    return batch, *moves_in_float64(folder, batch, LOSSES[loss][1])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["token_budget=4096", "token_budget=1", "packing=flat"])
@pytest.mark.parametrize("loss", LOSSES)
def test_epochs_of_minibatches_match_float64_in_any_layout(tiny, loss, layout):
    batch, moves, mean_loss = expected(tiny, loss)
    found, metrics = moves_of_worker(tiny, batch, [LOSSES[loss][0], f"learner.{layout}"])
    assert distance(found, moves) < 1e-4
    assert metrics["train/loss"] == pytest.approx(mean_loss, abs=1e-4)
    if loss == "a user's":
        assert "train/clip_fraction" not in metrics
    else:
        assert 0 < metrics["train/clip_fraction"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("models", [[], ["model.lora_rank=4", "learner.gradient_checkpointing=true"]], ids=str)
def test_a_users_loss_combines_with_stale_tokens_entropy_kl_and_a_value_head(tiny, models):
    plain = Plain(tiny, [*EVERYTHING, *models, f"{HERE}:policy_gradient", "learner.token_budget=60"])
    batch = plain.batch()
    _, gradient = read_and_differentiate(tiny, plain.settings, plain.chunks(), batch)
    assert distance(gradient, plain.gradient(batch)) < 1e-5


def test_a_constant_loss_gives_a_zero_gradient(tiny):
    worker = make_worker(tiny, "algorithm.loss=tests.support.objective:constant", "learner.token_budget=60")
    metrics = worker.update(make_batch(load_model(tiny)), lr=1e-3, seed=0)
    assert (metrics["train/grad_norm"], metrics["train/loss"]) == (0, pytest.approx(1))


def test_a_wrong_shape_is_refused_in_the_update_too(tiny):
    with pytest.raises(InputError, match=r"loss scalar returned the shape \(\)"):
        first_gradient(make_worker(tiny, f"{HERE}:scalar"), make_batch(load_model(tiny)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "repeats"),
    [
        ("algorithm={loss: clip, epochs: 2}", 0),
        ("algorithm={loss: cispo, epochs: 2}", 0),
        ("algorithm={loss: gspo, epochs: 1}", 0),
        ("algorithm={loss: gspo, epochs: 2}", 1),
        (f"{HERE}:policy_gradient", 1),
    ],
)
@pytest.mark.parametrize("budget", [60, 4096])
def test_passes_run_twice_only_where_the_loss_needs_it(tiny, setting, repeats, budget):
    worker, batch = make_worker(tiny, setting, f"learner.token_budget={budget}"), make_batch(load_model(tiny))
    forwards, passes = [], len(worker.plan(batch))
    worker.models.policy.network.register_forward_hook(lambda *_: forwards.append(None))
    worker.update(batch, lr=1e-3, seed=0)
    assert (passes == 1) == (budget == 4096)
    assert len(forwards) == passes * worker.config.algorithm.epochs + repeats * (passes - 1)
