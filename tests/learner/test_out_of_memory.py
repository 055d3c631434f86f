"""A worker that runs out of memory makes all of them try again with smaller passes, and nothing else shows it."""

import itertools
import weakref
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollmesh.cluster.local_learner import ThreadTransport
from rollmesh.config import load_config
from rollmesh.driver.diagnoses import out_of_memory
from rollmesh.errors import RunError
from rollmesh.learner.backend import rank_and_size
from rollmesh.learner.microbatches import plan_passes, split_minibatches
from rollmesh.learner.settings import LearnerSettings
from rollmesh.models.info import inspect_model
from tests.support.learning import distance, make_batch, make_worker, tensors
from tests.support.models import load_model
from tests.support.objective import flat

BUDGET = 128
PPO = ["algorithm.name=ppo", "kl.coef=0.3"]
SEPARATE = [*PPO, "critic.kind=separate"]
STEPS = ["algorithm={epochs: 2, minibatches: 2}"]
REMEDIES = "offload_optimizer.*max_context.*gradient_checkpointing.*workers.*LoRA.*`rollmesh plan`"


@pytest.fixture(scope="module")
def batch(tiny):
    samples = make_batch(load_model(tiny), (12, 3, 20, 9, 15, 6, 18, 4), members=6, turns=3)
    for half in split_minibatches(samples, 2, seed=0):  # the cases count on it
        assert len(plan_passes(half, BUDGET, True, 1, 2, torch.device("cpu"))) == 2
    return [replace(one, returns=(1.0,) * len(one.sampled)) for one in samples]


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory")


def in_first_block(backend):
    return backend.network.model.get_decoder().layers[0].post_attention_layernorm


def sabotage(layer, where, *numbers):
    """In these of its forward or backward passes."""
    calls = itertools.count(1)

    def count(*_):
        if next(calls) in numbers:
            fail()

    def watch(module, inputs, output):
        if where == "forward":
            count()
        elif output.requires_grad:
            output.register_hook(count)

    layer.register_forward_hook(watch)


class FailingAllocation(TorchDispatchMode):
    """Fails the operation with this number among those that may allocate, which include FSDP's own."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "aten" and function.__name__.startswith(("empty", "mm", "resize")):
            self.left -= 1
            if self.left == 0:
                fail()
        return function(*args, **kwargs or {})


def start(folder, settings):
    limits = "optim={grad_clip: 0, eps: 1e-2}", "learner.max_logprob_gap.float32=9"
    return make_worker(folder, f"learner.token_budget={BUDGET}", *limits, *settings)


def learn(worker, batch, during=None):
    """The readings, Adam's first moments, which sum the gradients, and the metrics."""
    readings = worker.forward(batch)
    batch = [replace(one, reading=reading) for one, reading in zip(batch, readings, strict=True)]
    with during or nullcontext():
        metrics = worker.update(batch, lr=3e-3, seed=0)
    state = tensors([*worker.state("optimizer"), *(worker.state("critic") if worker.models.critic else ())])
    return flat(readings), {name: value for name, value in state.items() if name.endswith("/exp_avg")}, metrics


def clean_and_troubled(folder, batch, settings, model, where, numbers, ranks=(1,)):
    worker = start(folder, settings)
    if rank_and_size()[0] in ranks:
        sabotage(in_first_block(getattr(worker.models, model)), where, *numbers)
    return learn(start(folder, settings), batch), learn(worker, batch)


def assert_same(clean, troubled, budget=BUDGET // 2):
    assert troubled[0] == pytest.approx(clean[0], abs=1e-4)
    assert distance(troubled[1], clean[1]) < 1e-4
    assert clean[2]["train/token_budget"] == BUDGET
    assert troubled[2] == pytest.approx(clean[2] | {"train/token_budget": budget}, rel=1e-4, abs=1e-5)


CASES = {
    "forward": ([], "policy", "forward", [1]),
    "backward": ([], "policy", "backward", [1]),
    "a later forward": ([], "policy", "forward", [2]),
    "a later backward": ([], "policy", "backward", [2]),
    "recomputing": (["learner.gradient_checkpointing=true"], "policy", "forward", [2]),
    "checkpointed, lora": (["learner.gradient_checkpointing=true", "model.lora_rank=4"], "policy", "forward", [3]),
    "old log-probs": (STEPS, "policy", "forward", [1]),
    "a later mini-batch": (STEPS, "policy", "backward", [4]),
    "a later epoch": (STEPS, "policy", "backward", [6]),
    "a loss over all passes": ([*STEPS, "algorithm.loss=gspo"], "policy", "backward", [3]),
    "reference": (PPO, "reference", "forward", [2]),
    "reference under lora": (["kl.coef=0.3", "model.lora_rank=4"], "policy", "forward", [1]),
    "values": (SEPARATE, "critic", "forward", [1]),
    "critic": (SEPARATE, "critic", "backward", [2]),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_one_of_two_workers_fails_and_both_end_as_in_a_clean_update(on_both, tiny, batch, case):
    for clean, troubled in on_both(clean_and_troubled, tiny, batch, *CASES[case]):
        assert_same(clean, troubled)


@pytest.mark.slow
@pytest.mark.parametrize(("numbers", "ranks", "budget"), [([2], (0, 1), 64), ([1, 3], (0,), 32)], ids=["both", "twice"])
def test_more_than_one_failure(on_both, tiny, batch, numbers, ranks, budget):
    for clean, troubled in on_both(clean_and_troubled, tiny, batch, [], "policy", "backward", numbers, ranks):
        assert_same(clean, troubled, budget)


def with_failing_allocations(folder, batch, numbers):
    modes = (FailingAllocation(number) if rank_and_size()[0] else None for number in numbers)
    return [learn(start(folder, []), batch, mode) for mode in (None, *modes)]


@pytest.mark.slow
@pytest.mark.extended
def test_any_allocation_may_fail(on_both, tiny, batch):
    for clean, *others in on_both(with_failing_allocations, tiny, batch, range(1, 180, 11)):
        for troubled in others:
            assert_same(clean, troubled)


def test_a_lone_worker_tries_again_and_keeps_the_smaller_budget(tiny, batch, caplog):
    worker = start(tiny, [])
    sabotage(in_first_block(worker.models.policy), "backward", 2)
    assert_same(learn(start(tiny, []), batch), learn(worker, batch))
    assert "the token budget is 64 from now on" in caplog.text
    assert max(len(one.tree) for one in worker.plan(batch)) <= 64


def test_a_budget_that_no_pass_reaches_is_halved_until_it_splits_one(tiny, batch):
    worker = start(tiny, ["learner.token_budget=65536"])
    (whole,) = worker.plan(batch)
    sabotage(in_first_block(worker.models.policy), "forward", 1)
    assert len(whole.tree) / 2 <= learn(worker, batch)[2]["train/token_budget"] < len(whole.tree)


def test_the_failed_pass_is_freed_before_the_next_try(tiny, batch):
    worker, outputs, alive = start(tiny, []), [], []

    def watch(module, inputs, output):
        alive.append(sum(reference() is not None for reference in outputs))
        outputs.append(weakref.ref(output))

    worker.models.policy.network.model.get_input_embeddings().register_forward_hook(watch)
    sabotage(in_first_block(worker.models.policy), "forward", 1)
    learn(worker, batch)
    assert alive[:2] == [0, 0]


def error_of(folder, batch, where):
    worker = start(folder, [])
    if rank_and_size()[0] == 1 and where == "step":
        worker.models.policy._optimizer.register_step_pre_hook(fail)
    elif rank_and_size()[0] == 1:
        sabotage(in_first_block(worker.models.policy), where, *range(100))
    weights = tensors(worker.state("model"))
    with pytest.raises(RunError, match=REMEDIES) as raised:
        learn(worker, batch)
    if where != "step":
        assert distance(tensors(worker.state("model")), weights) == 0
    return str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize(("where", "reason"), [("backward", "one call of 3"), ("step", "the optimizer's step")])
def test_where_halving_cannot_help_both_workers_say_what_can(on_both, tiny, batch, where, reason):
    for message in on_both(error_of, tiny, batch, where):
        assert reason in message
        assert out_of_memory(message)


def error_under_deepspeed(folder, batch):
    worker = start(folder, ["learner={backend: deepspeed, zero_stage: 2}"])
    sabotage(in_first_block(worker.models.policy), "forward", 1)
    with pytest.raises(RunError) as raised:
        learn(worker, batch)
    return str(raised.value)


@pytest.mark.slow
def test_deepspeed_does_not_try_again(on_both, tiny, batch):
    for message in on_both(error_under_deepspeed, tiny, batch):
        assert "only learner.backend=fsdp tries again" in message


async def test_local_mode_says_what_helps_outside_an_update(tiny):
    config, transport = load_config([], [f"model.path={tiny}"]), ThreadTransport()
    await transport.start(LearnerSettings.of(config), inspect_model(config.model))
    with pytest.raises(RunError, match=f"out of GPU memory in publish.*{REMEDIES}"):
        await transport.call("publish", fail)
    await transport.stop()


def test_an_allocation_outside_torch_is_tried_again_and_other_errors_are_not(tiny, batch):
    def failing_once(error):
        worker, errors = start(tiny, []), [error]

        def hook(*_):
            if errors:
                raise errors.pop()

        in_first_block(worker.models.policy).register_forward_hook(hook)
        return learn(worker, batch)

    cublas = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    assert_same(learn(start(tiny, []), batch), failing_once(cublas))
    for error in (RuntimeError("device-side assert"), torch.distributed.DistBackendError("CUDA error: out of memory")):
        with pytest.raises(type(error), match=str(error)):
            failing_once(error)
