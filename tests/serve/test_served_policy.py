"""One real engine, lent to clients whose version numbers mean different weights."""

import asyncio
import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch

from rollmesh.actors.policy_lock import BASE_KEY
from rollmesh.config import load_config
from rollmesh.engines.sharing import settings_of, terms_of
from rollmesh.errors import Fault
from rollmesh.models.info import inspect_model
from rollmesh.models.lora import load_policy
from rollmesh.models.weights import to_chunks
from rollmesh.serve import policy, served_policy
from rollmesh.types import Request
from tests.support.engines import largest_gap
from tests.support.local import LocalWeights
from tests.support.models import load_model, make_model


@pytest.fixture
async def lend(tiny, monkeypatch):
    """Makes a replica whose lock is a dictionary of the attached clients' weights."""
    monkeypatch.setattr(policy, "keep_replica_on_loopback", lambda: None)
    monkeypatch.setattr(served_policy.ray, "get", lambda value, timeout: value)
    for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "")  # so that the replica's own values are undone afterwards
    replicas = []

    async def lend(stores, *overrides):
        settings = [f"model.path={tiny}", "model.stop_tokens=[]", "engine={name: transformers, cache_gib: 0.05}"]
        config = load_config([], [*settings, *overrides])
        lock = SimpleNamespace(source=SimpleNamespace(remote=stores.get))
        replicas.append(
            served_policy.ServedPolicy(
                config, inspect_model(config.model), policy.ReplicaPlacement("P", 1), lock, "", []
            )
        )
        await replicas[-1].ready()
        return replicas[-1]

    yield lend
    for replica in replicas:
        replica._runner.stop()


def published(version, tensors):
    (weights := LocalWeights()).publish(version, to_chunks(tensors))
    return weights


async def ask(replica, key, version):
    request = Request((5, 6, 7), 4, 1.0, 0, version)
    reply = dict(await replica.handle_one((key, request)))[0]
    return request, reply


@pytest.mark.slow
async def test_each_request_gets_the_weights_of_its_own_key_whatever_came_before(lend, tiny):
    models = {key: load_model(tiny) for key in ("first", "resumed", "next", BASE_KEY)}
    versions = {"first": 9, "resumed": 9, "next": 0, BASE_KEY: -1}
    stores = {}
    for factor, key in enumerate(["first", "resumed", "next"], 2):
        models[key].model.norm.weight.data *= factor
        stores[key] = published(versions[key], models[key].named_parameters())
    replica, order = await lend(stores), [*versions, "first", BASE_KEY]
    answers = await asyncio.gather(*(ask(replica, key, versions[key]) for key in order))
    for key, (request, reply) in zip(order, answers, strict=True):
        assert reply.version == versions[key] and largest_gap(models[key], [request], [reply]) < 1e-4


@pytest.mark.slow
async def test_a_request_of_a_client_that_has_gone_harms_no_other(lend):
    replica = await lend({})
    assert isinstance((await ask(replica, "gone", 3))[1], Fault)
    assert (await ask(replica, BASE_KEY, -1))[1].version == -1
    await replica.check_health()


@pytest.mark.slow
async def test_the_model_comes_back_after_an_adapter(lend, tiny):
    adapter = load_config([], ["model.lora_rank=4"]).model.adapter
    parameters = load_policy(tiny, torch.float32, adapter, torch.device("cpu")).named_parameters()
    noise = [(name, torch.full_like(one, 0.1)) for name, one in parameters if one.requires_grad]
    replica = await lend({"run": published(0, noise)}, "model.lora_rank=4")
    answers = [await ask(replica, "run", 0), await ask(replica, BASE_KEY, -1)]
    adapted, plain = (largest_gap(load_model(tiny), [request], [reply]) for request, reply in answers)
    assert plain < 1e-4 < 1e-2 < adapted


def terms(*overrides):
    config = load_config([], overrides)
    return terms_of(config, inspect_model(config.model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "setting",
    [
        "model.dtype=bfloat16",
        "model.max_context=100",
        "model.stop_tokens=[]",
        "model.lora_rank=4",
        "engine.deterministic=true",
    ],
)
def test_a_setting_that_changes_the_engine_changes_the_terms_and_is_spelled_out(tiny, setting):
    served = [f"model.path={tiny}", setting]
    assert terms(served[0]) != terms(*served) == terms(*shlex.split(settings_of(load_config([], served))))


def test_other_weights_at_the_same_path_are_another_model(tiny, tmp_path):
    setting = f"model.path={shutil.copytree(tiny, tmp_path / 'model')}"
    before = terms(setting)
    assert terms(setting, "model.freeze_vision=true", "engine.name=transformers") == before
    make_model(tmp_path / "model", seed=1)
    assert terms(setting) != before
