"""One worker, in a child process. test_sharding.py has what only two workers show."""

import importlib
import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from rollmesh.errors import RunError
from rollmesh.learner.deepspeed_compat import import_deepspeed, relink_optimizer_state
from tests.support.learning import make_worker, tensors
from tests.support.remote import Child


@pytest.fixture(scope="module")
def child():
    with Child() as process:
        process.submit(join_group_of_one).result()
        yield process


def join_group_of_one():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def globals_of_the_communication_backend():
    import_deepspeed(torch.device("cpu"))
    return importlib.import_module("deepspeed.comm.torch").TorchBackend.__init__.__code__.co_names


@pytest.mark.slow
def test_deepspeed_still_calls_the_builder_that_is_replaced(child):
    assert "build_shm_op" in child.submit(globals_of_the_communication_backend).result()


def names_that_were_restored(folder, stage):
    """The value head is in the optimizer's second group."""
    worker = make_worker(folder, "algorithm.name=ppo", f"learner={{backend: deepspeed, zero_stage: {stage}}}")
    changed = {name: value + 1 for name, value in tensors(worker.state("critic")).items()}
    worker.restore({name: value.numpy() for name, value in changed.items()})
    return {name for name, value in tensors(worker.state("critic")).items() if value.equal(changed[name])}


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_master_weights_and_optimizer_state_can_be_read_and_set(child, tiny, stage):
    keys = "", "/step", "/exp_avg", "/exp_avg_sq"
    expected = {f"critic.value_head.{name}{key}" for name in ("weight", "bias") for key in keys}
    assert child.submit(names_that_were_restored, tiny, stage).result() == expected


def test_a_renamed_flag_is_an_error():
    optimizer = SimpleNamespace(_lazy_init_hp_params_optimizer_state=lambda: None)
    with pytest.raises(RunError, match="has no _hp_optimizer_states_linked"):
        relink_optimizer_state(optimizer)
