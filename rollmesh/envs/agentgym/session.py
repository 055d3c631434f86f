"""One episode's use of one server: getting an instance there, playing on it, and leaving none behind."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import aclosing, closing
from typing import Any

from pydantic import ValidationError

from rollmesh.envs.agentgym.dialects import ServerState
from rollmesh.envs.agentgym.instances import InstanceRegistry, InstanceStatus, Record
from rollmesh.envs.agentgym.settings import Settings
from rollmesh.errors import EnvFault
from rollmesh.harness.http_client import JsonServer, Refusal

log = logging.getLogger(__name__)

CREATE_SECONDS = 3600  # a late instance is still closed
CLOSE_SECONDS = 45  # WebArena's server gives up after 30

_background: set[asyncio.Task[Any]] = set()


def _detached(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Work that goes on when its caller is cancelled."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return task


class ServerSession:
    def __init__(self, url: str, settings: Settings, instances: InstanceRegistry) -> None:
        self.instances = instances
        self._server = JsonServer(url, settings.max_response_bytes)
        self._dialect, self._reclaim = settings.dialect, settings.reclaim
        self._records: list[Record] = []  # the last is played on
        self._chores: list[asyncio.Task[Any]] = []
        self._creating: asyncio.Task[None] | None = None
        self._answered = True

    async def reset(self, item: int) -> ServerState:
        if self._reclaim and self._take_over():
            try:
                return await self._reset(item)
            except Refusal as refusal:
                log.info("%s; trying a new instance", refusal)
        # Cut short, the request would still make an instance, and nobody would know its id.
        self._creating = _detached(self._create())
        await asyncio.shield(self._creating)
        state = await self._reset(item)
        if len(self._records) > 1:  # the item is sound, so the old instance is not, and is never used again
            self._chores.append(_detached(self._dispose(self._records.pop(0), quiet=True, keep=False)))
        return state

    async def step(self, action: str) -> ServerState:
        return await self._exchange("/step", {"action": action}, self._dialect.stepped)

    def leave(self) -> asyncio.Task[None]:
        return _detached(self._leave())

    def _take_over(self) -> bool:
        """Take an idle instance if there is one, and start closing those that were left behind."""
        for record in self.instances.unheld():
            if record.status == InstanceStatus.IDLE and not self._records:
                record.write(InstanceStatus.ABANDONED)
                self._records.append(record)
            elif record.status == InstanceStatus.ABANDONED or (
                record.status == InstanceStatus.RESTING and record.rested
            ):
                self._chores.append(_detached(self._dispose(record, quiet=record.status == InstanceStatus.RESTING)))
            else:
                record.close()
        return bool(self._records)

    async def _create(self) -> None:
        answer = await self._server.ask("POST", "/create", self._dialect.create_body, CREATE_SECONDS)
        instance = answer.get(self._dialect.id_key) if isinstance(answer, dict) else answer
        if type(instance) is not int:
            raise Refusal(f"{self._server.name} answered /create with no {self._dialect.id_key}: {answer!r:.200}")
        self._records.append(self.instances.add(instance))

    async def _reset(self, item: int) -> ServerState:
        dialect = self._dialect
        state = await self._exchange("/reset", {**dialect.reset_body, dialect.item_key: item}, dialect.started)
        return await self._exchange("/observation", None, dialect.observed) if dialect.opens_with_observation else state

    async def _exchange(
        self, path: str, body: dict[str, Any] | None, read: Callable[[Any], ServerState]
    ) -> ServerState:
        key, instance = self._dialect.id_key, self._own().id
        self._answered = False
        try:
            if body is None:
                answer = await self._server.ask("GET", f"{path}?{key}={instance}")
            else:
                answer = await self._server.ask("POST", path, {key: instance, **body})
        except Refusal:
            self._answered = True
            raise
        self._answered = True
        self._own()
        try:
            return read(answer)
        except ValidationError:
            problem = f"another shape than this task's `name` calls for: {answer!r}"
        except ValueError as error:
            problem = f"a failure: {error}"
        raise Refusal(f"{self._server.name} answered {path} with {problem:.300}")

    def _own(self) -> Record:
        if (record := self._records[-1]).superseded:
            raise Refusal(f"{self._server.name} has restarted, and instance {record.id} is now another episode's")
        return record

    async def _leave(self) -> None:
        async with aclosing(self._server):
            if self._creating:
                await asyncio.gather(self._creating, return_exceptions=True)
            await asyncio.gather(*(self._dispose(record, self._answered) for record in self._records), *self._chores)

    async def _dispose(self, record: Record, quiet: bool, keep: bool = True) -> None:
        """Close the instance, or else leave it to a later episode. `quiet`: no request can be at work on it."""
        with closing(record):
            if record.superseded:
                return
            try:
                answer = await self._server.ask("POST", "/close", {self._dialect.id_key: record.id}, CLOSE_SECONDS)
            except EnvFault as fault:
                problem, quiet = str(fault), quiet and isinstance(fault, Refusal)
            else:
                if self._dialect.closed(answer):
                    return record.remove()
                problem, quiet = f"{self._server.name} answered /close with {answer!r:.200}", False
            log.info("instance %d stays open: %s", record.id, problem)
            if keep:
                record.write(InstanceStatus.IDLE if quiet else InstanceStatus.RESTING)
            else:
                record.remove()
