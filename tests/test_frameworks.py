"""Four agent frameworks, from their own packages and on their defaults, each through a training step."""

import ipaddress
import os
import socket
from importlib import import_module

import pytest

import rollmesh
from rollmesh.store.files import read_lines
from rollmesh.types import GroupSpec
from tests.support.agents import AgentRig
from tests.support.commands import ROOT
from tests.support.models import load_model, make_model, reference_logits

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """smolagents' system prompt is several thousand of this tokenizer's tokens."""
    return make_model(tmp_path_factory.mktemp("model"), max_position_embeddings=16384)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Frameworks upload traces where the environment has a key or a switch for that. Any try is blocked, and fails."""
    for name in list(os.environ):
        if name.upper().startswith(("OPENAI_", "LANGSMITH_", "LANGCHAIN_", "LOGFIRE_")) or name.upper().endswith(
            "_PROXY"
        ):
            monkeypatch.delenv(name)
    connect, look_up, others = socket.socket.connect, socket.getaddrinfo, []

    def check(host):
        try:
            local = ipaddress.ip_address(host.decode() if isinstance(host, bytes) else host).is_loopback
        except ValueError:
            local = host == "localhost"
        if not local:
            others.append(host)
            raise OSError(f"a test may not reach {host}")

    def checked_connect(self, address):
        if isinstance(address, tuple):
            check(address[0])
        return connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", checked_connect)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *more, **keys: check(host) or look_up(host, *more, **keys))
    yield
    assert others == []


def stock_gap(model, calls):
    """The largest difference between the stored log-probs of an episode and the stock model's."""
    sequences, gaps = [], []
    for call in calls:
        context = ([] if call["parent"] is None else sequences[call["parent"]][: call["shared"]]) + call["prompt"]
        forced = call.get("forced") or {"ids": call["sampled"], "places": range(len(call["sampled"]))}
        sequences.append(context + forced["ids"])
        expected = reference_logits(model, context, forced["ids"]).log_softmax(-1)
        draws = zip(forced["places"], call["sampled"], call["logprobs"], strict=True)
        gaps += [abs(expected[place, token].item() - logprob) for place, token, logprob in draws]
    return max(gaps)


@pytest.mark.parametrize(
    "name", ["agents_sdk", "pydantic_ai", "langchain", pytest.param("smolagents", marks=pytest.mark.extended)]
)
def test_a_framework_completes_a_training_step(name, model, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "frameworks")
    settings = [
        f"model.path={model}",
        f'tasks.exit={{env: "with_{name}:play", max_turns: 3, max_tokens: 128}}',
        f"run={{dir: {tmp_path}/run, steps: 1}}",
        "rollout={n: 4, groups: 2}",
        "eval.every=0",
        "engine.cache_gib=0.1",
        "algorithm.entropy_coef=0.01",  # a gradient, also where a random model earns nothing
        "cluster.local=true",
    ]
    row = rollmesh.train(settings).metrics[-1]
    assert (row["rollout/episodes"], row["rollout/faults"]) == (8, 0)
    assert row["train/logprob_gap"] < 1e-3 and row["train/grad_norm"] > 0

    episodes = read_lines(tmp_path / "run/episodes/train-000001.jsonl")
    assert all("forced" in episode["calls"][0] for episode in episodes)
    assert row["train/tokens"] == sum(len(call["sampled"]) for episode in episodes for call in episode["calls"])
    assert stock_gap(load_model(model), episodes[0]["calls"]) < 1e-3


async def test_episodes_of_the_agents_sdk_leave_nothing_in_the_connection_pool_that_they_share(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples" / "frameworks")
    replies = ['<tool_call>{"name": "look", "arguments": {}}</tool_call>', '{"way": "south"}']
    rig = AgentRig(import_module("with_agents_sdk").play, "faults.retries=0", replies=replies)
    for seed in range(3):
        (group,) = await rig.collection.collect([GroupSpec("walk", 7, seed, 6, 200, 1.0)], 0)
        assert (group.faults, [episode.reward for episode in group.episodes]) == ((), [1] * 6)
