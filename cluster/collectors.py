"""A run's Collectors as one. Each plays whole groups, within its share of the task's `max_concurrent`."""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from rollmesh.cluster.collector_client import CollectorClient
from rollmesh.config import Task
from rollmesh.config.schema import Placement
from rollmesh.driver.restarts import Restarts
from rollmesh.errors import Lost
from rollmesh.rollout.chat import Sampler
from rollmesh.rollout.openai_client import OpenAIClient
from rollmesh.serve.env_proxy import EnvProxyClient
from rollmesh.serve.policy import PolicyClient
from rollmesh.types import Completion, OpenGroup, Report, Request
from rollmesh.utils.waiting import all_or_error

T = TypeVar("T")


@dataclass(frozen=True)
class Share:
    """What one Collector plays. It is number `index` of those with this `placement`, or of the driver's node."""

    tasks: Mapping[str, Task]
    placement: Placement | None = None
    index: int = 0


def shares_of(tasks: Mapping[str, Task], on_drivers_node: int) -> list[Share]:
    """The first is on the driver's node, even if it has no task."""
    placed = {name: task.placement for name, task in tasks.items() if task.placement and task.placement.collectors}
    shares = _split({name: task for name, task in tasks.items() if name not in placed}, on_drivers_node, None)
    for name, placement in placed.items():
        shares += _split({name: tasks[name]}, placement.collectors, placement)
    return [shares[0], *(share for share in shares[1:] if share.tasks)]


def _split(tasks: Mapping[str, Task], count: int, placement: Placement | None) -> list[Share]:
    shares = []
    for index in range(count):
        slots = {name: len(range(index, task.max_concurrent, count)) for name, task in tasks.items()}
        own = {name: tasks[name].model_copy(update={"max_concurrent": size}) for name, size in slots.items() if size}
        shares.append(Share(own, placement, index))
    return shares


class Collectors:
    """`start` makes the actor for a share, with a suffix for its name."""

    def __init__(
        self, shares: Sequence[Share], start: Callable[[Share, str], Any], restarts: Restarts, limit: float
    ) -> None:
        def start_numbered(number: int, suffix: str) -> Any:
            return start(shares[number], f"{number or ''}{suffix}")

        self._restarts, self._limit = restarts, limit
        self._lost_together: set[int] = set()
        self._lost_at = -math.inf
        self._clients = [
            CollectorClient(partial(start_numbered, number), partial(self._count_loss, number), limit)
            for number in range(len(shares))
        ]
        playing = defaultdict(list)
        for share, client in zip(shares, self._clients, strict=True):
            for task in share.tasks:
                playing[task].append(client)
        self._turns = {task: itertools.cycle(clients) for task, clients in playing.items()}
        self.held = self._clients[0].held

    async def keep_alive(self, sessions: EnvProxyClient, sampler: Sampler | OpenAIClient) -> None:
        keeping = [
            client.keep_alive(sessions.owned_by(f"{number}-"), self._own(sampler, number))
            for number, client in enumerate(self._clients)
        ]
        await all_or_error(keeping)

    async def connected(self) -> None:
        for client in self._clients:
            await client.connected.wait()

    def switch(self, sampler: Sampler) -> None:
        for number, client in enumerate(self._clients):
            client.switch(self._own(sampler, number))

    def renew(self) -> None:
        for client in self._clients:
            client.renew()

    def stop(self) -> None:
        for client in self._clients:
            client.stop()

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as holds:
            for client in self._clients:
                await holds.enter_async_context(client.holding())
            yield

    async def play(self, groups: Sequence[OpenGroup], version: int, report: Report) -> None:
        async def play_on(client: CollectorClient, places: list[int]) -> None:
            await client.play([groups[place] for place in places], version, lambda at, entry: report(places[at], entry))

        dealt = defaultdict(list)
        for place, group in enumerate(groups):
            if not group.end:
                dealt[next(self._turns[group.spec.task])].append(place)
        await all_or_error(list(itertools.starmap(play_on, dealt.items())))

    async def probe(self, request: Request, replicas: Callable[[], int]) -> list[Completion]:
        return await self._clients[0].probe(request, replicas)

    def _own(self, sampler: T, number: int) -> T:
        return cast(T, sampler.for_caller(number, len(self._clients))) if isinstance(sampler, PolicyClient) else sampler

    def _count_loss(self, number: int, lost: Lost) -> None:
        """Those that go together, as with their node, count as one restart."""
        if number in self._lost_together or time.monotonic() - self._lost_at > self._limit:
            self._restarts.spend(lost)
            self._lost_together, self._lost_at = set(), time.monotonic()
        self._lost_together.add(number)
