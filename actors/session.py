"""The actor in which environments live. It is the only part of the mesh that runs the user's code."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Mapping
from dataclasses import dataclass, field
from typing import Any, assert_never

import ray

from rollmesh.actors import messages
from rollmesh.actors.common import Process, log_to
from rollmesh.actors.lease import Lease
from rollmesh.actors.machine_lock import lock_client
from rollmesh.config import Task
from rollmesh.config.schema import Machine
from rollmesh.errors import EnvFault, SessionLost
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import find_env
from rollmesh.old_names.session_calls import OldCall, to_session
from rollmesh.utils import redaction, tracing
from rollmesh.utils.batched_rpc import Answers, answer
from rollmesh.utils.functions import Shipment


@dataclass(frozen=True)
class RuntimeEnv:
    """The driver's folder, import path, variables and functions, which an environment should find in any Session."""

    folder: str
    import_path: tuple[str, ...]
    variables: Mapping[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)
    functions: Shipment = field(default_factory=Shipment.of, repr=False)

    @classmethod
    def current(cls) -> "RuntimeEnv":
        variables = {key: value for key, value in os.environ.items() if not key.startswith(("RAY_", "CUDA_"))}
        return cls(os.getcwd(), tuple(map(os.path.abspath, sys.path)), variables, redaction.known())

    def enter(self) -> None:
        os.chdir(self.folder)
        os.environ.update(self.variables)
        redaction.remember(self.secrets)
        # Ahead of what Ray set, which on a shared cluster is the path of whichever job started Serve.
        sys.path[:] = dict.fromkeys([*self.import_path, *sys.path])
        self.functions.unpack()


@ray.remote(max_concurrency=100_000)
class Session:
    """Holds any number of episodes; or, while it holds a machine, one."""

    def __init__(self, tasks: Mapping[str, Task], home: RuntimeEnv, logs: str) -> None:
        home.enter()
        log_to(logs, "sessions")
        self._tasks, self._job = tasks, os.path.dirname(logs)
        self._envs: dict[str, GuardedEnv] = {}
        self._busy: dict[str, asyncio.Task[Any] | None] = {}
        self._lease: Lease | None = None

    async def identify(self) -> Process:
        return Process.current()

    async def handle(self, calls: list[messages.ToSession | OldCall]) -> AsyncIterator[Answers]:
        async for answers in answer(calls, self._traced):
            yield answers

    async def handle_one(self, call: messages.ToSession | OldCall) -> Answers:
        """For a call that travels alone, as all do on a machine: a plain reply costs far less than a stream."""
        (answers,) = [answers async for answers in answer([call], self._traced)]
        return answers

    async def _traced(self, call: messages.ToSession | OldCall) -> object:
        message = to_session(call)
        with tracing.span(message.first.name if isinstance(message, messages.CreateEnv) else message.name):
            return await self._dispatch(message)

    async def _dispatch(self, message: messages.ToSession | messages.EpisodeCall) -> object:
        match message:
            case messages.LoadEnv(task):
                find_env(self._tasks[task].env)
            case messages.CreateEnv(task, machine, first):
                self._envs[first.session] = GuardedEnv(self._tasks[task], machine)
                return await self._dispatch(first)
            case messages.Reset(session, seed, progress):
                return await self._interruptible(session, self._env(session).reset(seed, progress))
            case messages.Step(session, reply):
                return await self._interruptible(session, self._env(session).step(reply))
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
        env = self._envs.pop(session, None)
        if env:
            await env.close()
        return env is None or env.answered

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
        return self._envs[session]

    async def _interruptible(self, session: str, work: Awaitable[object]) -> object:
        """Each call runs in a task of its own, which `_close` cancels."""
        self._busy[session] = asyncio.current_task()
        try:
            return await work
        except asyncio.CancelledError:
            raise EnvFault("the session was closed during the call") from None
        finally:
            del self._busy[session]
