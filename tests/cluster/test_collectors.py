import asyncio
from unittest.mock import Mock

import pytest

from rollmesh.cluster import collectors
from rollmesh.config import load_config
from rollmesh.rollout.schedule import Schedule
from rollmesh.serve.policy import PolicyClient
from rollmesh.types import OpenGroup


def tasks_of(**settings):
    overrides = [f"tasks.{name}={{env: maze, {own}}}" for name, own in settings.items()]
    return {name: task for name, task in load_config([], overrides).tasks.items() if name in settings}


def slots(shares):
    return [{name: task.max_concurrent for name, task in share.tasks.items()} for share in shares]


def test_the_shares_add_up_to_each_tasks_limit():
    tasks = tasks_of(a="max_concurrent: 4", b="max_concurrent: 1", far="max_concurrent: 2, placement: {collectors: 3}")
    shares = collectors.shares_of(tasks, 3)
    assert slots(shares) == [{"a": 2, "b": 1}, {"a": 1}, {"a": 1}, {"far": 1}, {"far": 1}]
    assert [share.index for share in shares if share.placement] == [0, 1]


def test_one_stays_on_the_drivers_node_even_without_a_task():
    shares = collectors.shares_of(tasks_of(far="max_concurrent: 8, placement: {collectors: 1}"), 2)
    assert slots(shares) == [{}, {"far": 8}] and not shares[0].placement


class Client:
    """Reports each group's item, with its own name."""

    held = None

    def __init__(self, start, on_loss, limit):
        self.name, self.on_loss = start(""), on_loss

    def switch(self, sampler):
        self.sampler = sampler

    async def play(self, groups, version, report):
        if version < 0:
            await asyncio.sleep(0 if self.name == "1" else 60)
            raise ValueError
        for place, group in reversed(list(enumerate(groups))):
            report(place, (self.name, group.spec.item))


async def test_groups_go_round_and_are_reported_by_their_own_places(monkeypatch):
    monkeypatch.setattr(collectors, "CollectorClient", Client)
    config, reported = load_config([], ["rollout.groups=5"]), {}
    groups = [OpenGroup(spec) for spec in Schedule(config, {"maze": 432}).training(1)]
    shares = collectors.shares_of({"maze": config.tasks["maze"]}, 2)
    both = collectors.Collectors(shares, lambda _, suffix: suffix, None, 1)
    await both.play(groups, 0, reported.__setitem__)
    assert reported == {place: (["", "1"][place % 2], group.spec.item) for place, group in enumerate(groups)}
    with pytest.raises(ValueError):  # and the other is cancelled
        await asyncio.wait_for(both.play(groups, -1, None), 30)


def four(monkeypatch, restarts=None):
    monkeypatch.setattr(collectors, "CollectorClient", Client)
    return collectors.Collectors(collectors.shares_of(tasks_of(a="max_concurrent: 8"), 4), Mock(), restarts, 60)


def test_their_groups_reach_all_replicas(monkeypatch):
    (together := four(monkeypatch)).switch(PolicyClient(range(8), 1))
    assert [client.sampler._place(seed) for client in together._clients for seed in (1, 2)] == list(range(8))


def test_those_that_are_lost_together_cost_one_restart(monkeypatch):
    together, spent = four(monkeypatch, restarts := Mock()), []
    for number in 0, 1, 2, 1, 0, 1:
        together._clients[number].on_loss(None)
        spent.append(restarts.spend.call_count)
    assert spent == [1, 1, 1, 2, 2, 3]
