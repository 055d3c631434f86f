"""The EnvProxy's side of one Session: connecting to it, and holding it to deadlines."""

import asyncio
import itertools
import os
import tempfile
from typing import Any

import ray
from ray.exceptions import RayError

from rollmesh.actors.common import Process, brief
from rollmesh.actors.messages import LoadEnv, Ping, RemoteCall, Reply, SessionReply
from rollmesh.errors import EnvTimeout, SessionLost
from rollmesh.harness.host_lock import BEATS
from rollmesh.utils import tracing
from rollmesh.utils.frames import read_frames, write_frame

START_SECONDS = 300
GRACE_SECONDS = 2
"""How long after a deadline a Session may take to report the timeout itself, before it is taken for blocked."""
_CAUSE_SECONDS = 1.0


class SessionProcess:
    """One Session actor, on the EnvProxy's own node. `blocking` are the tasks that it has found to block.

    `singly` has no effect, since every call travels alone.
    """

    def __init__(self, actor: Any, singly: bool = False) -> None:
        self.alive = True
        self.blocking: frozenset[str] = frozenset()
        self.process: Process | None = None
        self._actor = actor
        self._connecting: asyncio.Task[asyncio.StreamWriter] | None = None
        self._loaded: dict[str, asyncio.Task[None]] = {}
        self._numbers = itertools.count()
        self._unanswered: dict[int, asyncio.Future[Any]] = {}
        self._busy = 0.0
        self._gone: str | None = None

    async def load(self, task: str) -> None:
        """Wait until the process is up and has imported the task's environment."""
        if task not in self._loaded:
            label = f"importing the environment of task {task}"
            self._loaded[task] = asyncio.create_task(self.send(label, START_SECONDS, LoadEnv(task)))
        await asyncio.shield(self._loaded[task])

    async def send(self, label: str, limit: float, message: RemoteCall[Reply]) -> Reply:
        """The limit grows by the time that the Session reports to have spent on other calls meanwhile."""
        self._connecting = self._connecting or asyncio.create_task(self._connect())
        writer = await asyncio.shield(self._connecting)
        number, busy, left = next(self._numbers), self._busy, limit + GRACE_SECONDS
        reply = self._unanswered[number] = asyncio.get_running_loop().create_future()
        try:
            if self._gone:
                raise SessionLost(f"{label}: {self._gone}")
            write_frame(writer, (number, message))
            while not (await asyncio.wait([reply], timeout=left))[0]:
                left, busy = self._busy - busy, self._busy
                if left <= 0:
                    await self.kill()
                    raise EnvTimeout(f"{label} gave no answer within {limit:g} s, and its process was blocked")
        finally:
            del self._unanswered[number]
        if isinstance(result := reply.result(), SessionLost):
            raise SessionLost(f"{label}: {result}")
        if isinstance(result, Exception):
            raise result
        return result

    async def send_with_pings(self, label: str, limit: float, silence: float, message: RemoteCall[Reply]) -> Reply:
        """For a call that runs none of the user's code, so that a process which falls silent can only be frozen."""
        waiting = asyncio.create_task(self.send(label, limit, message))
        try:
            while not (await asyncio.wait([waiting], timeout=silence / BEATS))[0]:
                await self.send(label, silence, Ping())
        except EnvTimeout:
            raise SessionLost(f"{label}: its process froze") from None
        finally:
            waiting.cancel()
        return waiting.result()

    async def kill(self) -> None:
        self.alive = False
        if self.process:
            await asyncio.to_thread(self.process.kill)
        ray.kill(self._actor)

    async def _connect(self) -> asyncio.StreamWriter:
        try:
            async with asyncio.timeout(START_SECONDS):
                self.process = await self._actor.identify.remote()
                with tempfile.TemporaryDirectory(prefix="rollmesh-") as folder:  # which only this user may enter
                    await self._actor.listen.remote(path := os.path.join(folder, "session"))
                    reader, writer = await asyncio.open_unix_connection(path)
        except (RayError, OSError) as error:
            await self.kill()
            raise SessionLost(f"no Session started: {brief(error)}") from None
        self._watching = asyncio.create_task(self._watch(reader, writer))
        return writer

    async def _watch(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """The socket tells of a death first, unless a forked child keeps it open. Ray tells the cause."""
        reading, serving = asyncio.create_task(self._read(reader)), asyncio.create_task(self._cause_of_end())
        await asyncio.wait([reading, serving], return_when=asyncio.FIRST_COMPLETED)
        self.alive = False
        await asyncio.wait([reading, serving], timeout=_CAUSE_SECONDS)
        cause = serving.result() if serving.done() else "it closed its socket"
        reading.cancel()
        serving.cancel()
        writer.close()
        await self.kill()
        self._gone = f"its process is gone ({cause})"
        for reply in self._unanswered.values():
            if not reply.done():
                reply.set_result(SessionLost(self._gone))

    async def _cause_of_end(self) -> str:
        try:
            await self._actor.serve.remote()
        except RayError as error:
            return brief(error)
        return "it ended"

    async def _read(self, reader: asyncio.StreamReader) -> None:
        reply: SessionReply
        async for reply in read_frames(reader):
            self._busy, self.blocking = reply.busy, reply.blocking
            tracing.adopt(reply.events)
            if reply.number in self._unanswered:
                self._unanswered[reply.number].set_result(reply.result)
