"""The actor in which environments live. It is the only part of the mesh that runs the user's code.

That code runs on the main thread, as under `rollmesh play`, since signals work nowhere else. Ray would run an async
actor on another thread, so a Session is a plain one, and takes its calls over a socket on the EnvProxy's own node.
"""

import asyncio
import logging
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, assert_never

import ray

from rollmesh.actors import messages
from rollmesh.actors.common import Process, log_to, this_node
from rollmesh.actors.lease import Lease
from rollmesh.actors.machine_lock import lock_client
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.data.stamps import Stamps, check_unchanged
from rollmesh.errors import EnvFault, Fault, InputError, RunError, SessionLost
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import find_env
from rollmesh.harness.stopwatch import busy_seconds, time_tasks_and_threads
from rollmesh.old_names.session_calls import OldCall, to_session
from rollmesh.utils import redaction, tracing
from rollmesh.utils.batched_rpc import Answers, answer
from rollmesh.utils.frames import FrameBuffer, read_frames
from rollmesh.utils.functions import Shipment

log = logging.getLogger(__name__)

BLOCKED_SECONDS, BLOCKED_EPISODES = 0.1, 3
"""A task blocks once so many of its episodes, and most of them, have held the event loop idle for so long."""
QUICK_SECONDS = 0.005
"""Steps as quick as this are answered together. Answered singly, a batch would go round the mesh in ever more pieces.

Other answers leave at once, since the next call may block or end the process: the EnvProxy moves its deadlines by what
a slow call reports, and a final score outlives the process.
"""


@dataclass(frozen=True)
class RuntimeEnv:
    """The driver's folder, import path, variables and functions, which an environment should find in any Session.

    `data` has each task's files as the driver found them. On another `node`, variables that are set there stay.
    """

    folder: str
    import_path: tuple[str, ...]
    variables: Mapping[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)
    functions: Shipment = field(default_factory=Shipment.of, repr=False)
    data: Mapping[str, Stamps] = field(default_factory=dict, repr=False)
    node: str | None = None

    @classmethod
    def current(cls) -> "RuntimeEnv":
        variables = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "CUDA_"))}
        return cls(os.getcwd(), tuple(map(os.path.abspath, sys.path)), variables, redaction.known())

    def enter(self) -> None:
        elsewhere = self.node is not None and self.node != this_node()
        if not elsewhere or os.path.isdir(self.folder):
            os.chdir(self.folder)
        os.environ.update({**self.variables, **(os.environ if elsewhere else {})})
        redaction.remember(self.secrets)
        # Ahead of what Ray set, which on a shared cluster is the path of whichever job started Serve.
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        self.functions.unpack()


@ray.remote
class Session:
    """Holds any number of episodes; or, while it holds a machine, one."""

    def __init__(self, tasks: Mapping[str, Task], home: RuntimeEnv, logs: str) -> None:
        home.enter()
        log_to(logs, "sessions")
        self._episodes = Episodes(tasks, home.data, job=os.path.dirname(logs))
        self._runner = asyncio.Runner()

    def identify(self) -> Process:
        return Process.current()

    def listen(self, path: str) -> None:
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(1)

    def serve(self) -> None:
        """Answers the one client that connects, until it has gone."""
        with self._listener:
            connection, _ = self._listener.accept()
        self._runner.run(self._episodes.serve(connection))

    def handle(self, calls: list[messages.ToSession | OldCall]) -> Iterator[Answers]:
        """For a client without a socket. The next calls wait until these have been answered."""

        async def all_answers() -> list[Answers]:
            return [answers async for answers in answer(list(map(to_session, calls)), self._episodes.handle)]

        yield from self._runner.run(all_answers())

    def handle_one(self, call: messages.ToSession | OldCall) -> Answers:
        (answers,) = self.handle([call])
        return answers


class Episodes:
    """What a Session holds, and what it does with each message."""

    def __init__(self, tasks: Mapping[str, Task], data: Mapping[str, Stamps], job: str) -> None:
        self._tasks, self._unchecked, self._job = tasks, dict(data), job
        self._envs: dict[str, tuple[str, GuardedEnv]] = {}
        self._busy: dict[str, asyncio.Task[Any] | None] = {}
        self._lease: Lease | None = None
        self._closed: Counter[tuple[str, bool]] = Counter()  # by task, and by whether they blocked
        self._blocking: frozenset[str] = frozenset()

    async def serve(self, connection: socket.socket) -> None:
        time_tasks_and_threads()  # before an environment's import can set an executor of its own
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        replies = FrameBuffer(writer)

        async def reply(number: int, message: messages.ToSession) -> None:
            began = time.monotonic()
            try:
                result = await self.handle(message)
            except (Fault, InputError, RunError) as error:
                result = error
            except Exception as error:
                log.exception("%s failed", message.name)
                result = EnvFault(f"{message.name}: {redaction.describe(error)}")
            replies.add(messages.SessionReply(number, result, tracing.drain(), busy_seconds(), self._blocking))
            stepped = isinstance(message, messages.Step) and not isinstance(result, Exception)
            if not stepped or time.monotonic() - began > QUICK_SECONDS:
                replies.flush()

        async with asyncio.TaskGroup() as replying:
            async for number, message in read_frames(reader):
                replying.create_task(reply(number, message))

    async def handle(self, message: messages.ToSession) -> object:
        with tracing.span(message.first.name if isinstance(message, messages.CreateEnv) else message.name):
            return await self._dispatch(message)

    async def _dispatch(self, message: messages.ToSession | messages.EpisodeCall) -> object:
        match message:
            case messages.LoadEnv(task):
                find_env(self._tasks[task].env)
            case messages.CreateEnv(task, machine, first):
                self._envs[first.session] = task, GuardedEnv(self._tasks[task], machine)
                result = await self._dispatch(first)
                check_unchanged(self._unchecked.get(task, {}))  # by now this process has loaded the rows
                self._unchecked.pop(task, None)
                return result
            case messages.Reset(session, seed, progress):
                return await self._interruptible(session, self._env(session).reset(seed, progress))
            case messages.Step(session, reply):
                return await self._interruptible(session, self._env(session).step(reply))
            case messages.Watch(session):
                return await self._env(session).given_up()
            case messages.Finish(session):
                return await self._interruptible(session, self._env(session).finish())
            case messages.ScoreGroup(session, seed, episodes, progress):
                return await self._interruptible(session, self._env(session).score_group(seed, episodes, progress))
            case messages.CloseEnv(session):
                return await self._close(session)
            case messages.AcquireMachine(task, machine, ticket):
                return await self._acquire(task, machine, ticket)
            case messages.ProbeMachine(task, machine):
                await GuardedEnv(self._tasks[task], machine).probe()
            case messages.ReleaseMachine():
                await self._release()
            case messages.Ping():
                pass
            case _:
                assert_never(message)
        return None

    async def _close(self, session: str) -> bool:
        if call := self._busy.get(session):
            call.cancel()
            await asyncio.wait([call])
        if session not in self._envs:
            return True
        task, env = self._envs.pop(session)
        self._closed[task, env.blocked > BLOCKED_SECONDS] += 1
        if self._closed[task, True] >= max(BLOCKED_EPISODES, self._closed[task, False]):
            self._blocking |= {task}
        await env.close()
        return env.answered

    async def _acquire(self, task: str, machine: Machine, ticket: str) -> bool:
        limits = self._tasks[task].timeouts
        self._lease = Lease(machine, ticket, self._job, lock_client(machine.name, limits.silence))
        return await self._lease.acquire(limits.lease)

    async def _release(self) -> None:
        lease, self._lease = self._lease, None
        if lease:
            await lease.release()

    def _env(self, session: str) -> GuardedEnv:
        if session not in self._envs:
            raise SessionLost("the session is closed")
        return self._envs[session][1]

    async def _interruptible(self, session: str, work: Awaitable[object]) -> object:
        """Each call runs in a task of its own, which `_close` cancels."""
        self._busy[session] = asyncio.current_task()
        try:
            return await work
        except asyncio.CancelledError:
            raise EnvFault("the session was closed during the call") from None
        finally:
            del self._busy[session]
