"""A Collector as the driver sees it. One that dies or hangs is replaced, and the new one plays what is missing."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import ray

from rollmesh.actors.common import reply_of
from rollmesh.errors import Lost
from rollmesh.rollout.chat import Sampler
from rollmesh.rollout.openai_client import OpenAIClient
from rollmesh.serve.env_proxy import EnvProxyClient
from rollmesh.types import Completion, OpenGroup, Report, Request
from rollmesh.utils import tracing

log = logging.getLogger(__name__)
T = TypeVar("T")

PING_SECONDS = 2.0


class CollectorClient:
    """`start` makes an actor, with a suffix for its name. One that is silent for `limit` seconds hangs."""

    def __init__(self, start: Callable[[str], Any], on_loss: Callable[[Lost], None], limit: float) -> None:
        self._actors = map(start, itertools.chain([""], (f"-{number}" for number in itertools.count(2))))
        self._actor = next(self._actors)  # now, so that its process starts while the Serve app does
        self._on_loss, self._limit = on_loss, limit
        self._holds = 0
        self.connected, self.held = asyncio.Event(), asyncio.Event()

    async def keep_alive(self, sessions: EnvProxyClient, sampler: Sampler | OpenAIClient) -> NoReturn:
        """Calls are served for as long as this runs."""
        self._sampler = sampler
        while True:
            try:
                await reply_of("Collector", self._actor.connect.remote(sessions, self._sampler), max(self._limit, 120))
                self._actor.hold.remote(self.held.is_set())
                self.connected.set()
                while True:
                    await asyncio.sleep(PING_SECONDS)
                    await reply_of("Collector", self._actor.ping.remote(), self._limit)
            except Lost as lost:
                self._on_loss(lost)
                self.renew()
                await sessions.close_all()

    def switch(self, sampler: Sampler) -> None:
        """Requests that are under way are sent again, to this one."""
        self._sampler = sampler
        self._actor.switch.remote(sampler)

    def renew(self) -> None:
        """End the actor, with the episodes that are under way. Its successor waits for `keep_alive`."""
        self.stop()
        self._actor = next(self._actors)

    def stop(self) -> None:
        self.connected.clear()
        ray.kill(self._actor)

    @asynccontextmanager
    async def holding(self) -> AsyncIterator[None]:
        """Meanwhile episodes wait before their next request, and keep their machines."""
        self._holds += 1
        self.held.set()
        try:
            with suppress(Lost):  # its successor is told as it connects
                await reply_of("Collector", self._actor.hold.remote(True), 5)
            yield
        finally:
            self._holds -= 1
            if not self._holds:
                self.held.clear()
                self._actor.hold.remote(False)

    async def play(self, groups: Sequence[OpenGroup], version: int, report: Report) -> None:
        async def follow(actor: Any) -> None:
            places = [place for place, group in enumerate(groups) if not group.end]
            stream = actor.play.remote([groups[place] for place in places], version)
            try:
                async for reference in stream:
                    parcel, entries, events = await reference
                    tracing.adopt(events)
                    writes = [report(places[index], entry) for index, entry in entries]
                    written = asyncio.gather(*filter(None, writes))
                    written.add_done_callback(partial(_confirm, actor, parcel))
            except BaseException:
                ray.cancel(stream, recursive=False)
                raise

        await self._call(follow)

    async def probe(self, request: Request, replicas: Callable[[], int]) -> list[Completion]:
        return await self._call(lambda actor: actor.probe.remote(request, replicas()))

    async def _call(self, call: Callable[[Any], Awaitable[T]]) -> T:
        """A call is bounded by the deadlines within it, for as long as the Collector is there to keep them."""
        while True:
            while not self.connected.is_set():
                await self.connected.wait()
            actor = self._actor
            try:
                return await reply_of("Collector", call(actor))
            except Lost as lost:
                log.warning("%s", lost)
                if actor is self._actor:
                    self.stop()  # so that the next ping is sure to fail


def _confirm(actor: Any, parcel: int, _written: object) -> None:
    actor.confirm.remote(parcel)
