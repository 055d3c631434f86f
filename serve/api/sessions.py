"""Episodes that outside clients play call by call. Such a client may repeat itself, race itself or just leave."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from rollmesh.config import Task
from rollmesh.config.explain import nearest
from rollmesh.config.schema import Machine
from rollmesh.errors import EnvCrash, EnvTimeout, Fault, InputError, RunError
from rollmesh.harness.registry import machines_of, size_of, with_turn_limit
from rollmesh.rollout.collect import Sessions
from rollmesh.rollout.episode import Session
from rollmesh.types import Outcome, ResetResult, Stop
from rollmesh.web.server import Refusal

log = logging.getLogger(__name__)
_FAULT_CODES: dict[type, str] = {EnvCrash: "crash", EnvTimeout: "timeout"}


@dataclass(frozen=True)
class Offered:
    """A task, with what its environment says about it beforehand."""

    name: str
    task: Task
    size: int | None
    machines: list[Machine]

    @classmethod
    def of(cls, name: str, task: Task) -> "Offered":
        return cls(name, with_turn_limit(name, task), size_of(name, task), machines_of(name, task))


@dataclass(frozen=True)
class SessionProgress:
    """An episode after some call. `outcome` is that of the call, and `reward` and `components` are the sums so far."""

    outcome: Outcome | None = None
    turn: int = 0
    reward: float = 0.0
    success: bool = False
    stop: Stop | None = None
    finished: bool = False
    components: dict[str, float] = field(default_factory=dict)

    def plus(self, outcome: Outcome) -> "SessionProgress":
        components = dict(self.components)
        for name, value in outcome.components.items():
            components[name] = components.get(name, 0.0) + value
        return replace(self, outcome=outcome, reward=self.reward + outcome.reward, components=components)


@dataclass(frozen=True)
class _Step:
    turn: int
    reply: str


@dataclass(frozen=True)
class _Finish:
    pass


class HttpSession:
    """One episode. A single task makes all of its calls, so none overlaps another or ends with its HTTP request."""

    def __init__(self, offered: Offered, seed: int, idle: float, slot: AbstractAsyncContextManager[Session]) -> None:
        self.id = secrets.token_urlsafe(24)
        self.offered, self.seed, self.progress = offered, seed, SessionProgress()
        self.leaving = False
        self._idle, self._expires, self._deadline = idle, 0.0, 0.0
        self._has_slot = False
        self._asked: _Step | _Finish | None = None
        self._answer: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._woken = asyncio.Event()
        self.life = asyncio.create_task(self._live(slot))
        self.life.add_done_callback(lambda _: self._settle(Refusal(503, "closed", "the session ended during the call")))

    @property
    def busy(self) -> bool:
        return not self._answer.done()

    async def opened(self) -> ResetResult:
        return await self._answered()

    async def step(self, turn: int, reply: str) -> tuple[SessionProgress, bool]:
        """Also says whether this repeats the latest call, whose answer it then is."""
        if not (repeated := self._asked == _Step(turn, reply)):
            self._require_free()
            if self.progress.finished or self.progress.stop:
                raise Refusal(409, "ended", f"the episode takes no more steps ({self.progress.stop or 'finished'})")
            if turn != self.progress.turn + 1:
                raise Refusal(409, "wrong_turn", f"the next turn is {self.progress.turn + 1}, not {turn}")
            self._ask(_Step(turn, reply))
        return await self._answered(), repeated

    async def finish(self) -> SessionProgress:
        if self._asked != _Finish():
            self._require_free()
            self._ask(_Finish())
        return await self._answered()

    def require_sound(self) -> None:
        """What an episode earned before a fault is no score, so nothing reports it."""
        if not self.busy and isinstance(fault := self._answer.result(), Refusal):
            raise fault.with_traceback(None)

    def touch(self) -> None:
        """Past the episode's time limit only a real call counts, or a polling client could keep a machine for ever."""
        self._expires = max(self._expires, min(time.monotonic(), self._deadline) + self._idle)

    def leave(self) -> None:
        """A call that is under way runs to its end: cut short, it would cost the machine its `settle`."""
        if not (self._has_slot or self.leaving):
            self.life.cancel()
        self.leaving = True
        self._woken.set()

    def _require_free(self) -> None:
        self.require_sound()
        if self.busy:
            raise Refusal(409, "in_progress", "another call of this session is under way")

    def _ask(self, call: _Step | _Finish) -> None:
        self._asked, self._answer = call, asyncio.get_running_loop().create_future()
        self._woken.set()

    async def _answered(self) -> Any:
        if isinstance(answer := await asyncio.shield(self._answer), Refusal):
            raise answer.with_traceback(None)
        return answer

    def _settle(self, answer: Any) -> None:
        if self.busy:
            self._answer.set_result(answer)
            self._expires = time.monotonic() + self._idle

    async def _live(self, slot: AbstractAsyncContextManager[Session]) -> None:
        async with AsyncExitStack() as stack:
            try:
                session = await stack.enter_async_context(slot)
                self._has_slot = True
                await self._play(session)
            except Refusal as refusal:
                self._settle(refusal)
            except (Fault, InputError, RunError) as fault:
                log.warning("task %s, seed %d: %s", self.offered.name, self.seed, fault)
                self._settle(Refusal(502, _FAULT_CODES.get(type(fault), "fault"), str(fault)))
        await self._called()  # the machine is back, and the last answer stays for a client that missed it

    async def _play(self, session: Session) -> None:
        opening = await session.reset(self.seed)
        self._deadline = time.monotonic() + self.offered.task.timeouts.episode
        self._settle(opening)
        while not self.progress.finished and await self._called():
            if isinstance(self._asked, _Step):
                self.progress = self._after_step(await session.step(self._asked.reply))
            else:
                self.progress = self._after_finish(await session.finish())
            self._settle(self.progress)

    async def _called(self) -> bool:
        """Wait for the next call. False once the session is closed or has expired."""
        while not (self.busy or self.leaving):
            self._woken.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(self._expires - time.monotonic()):
                    await self._woken.wait()
            if not self.busy and time.monotonic() >= self._expires:
                log.info("a session of task %s expired", self.offered.name)
                self.leaving = True
        return not self.leaving

    def _after_step(self, outcome: Outcome) -> SessionProgress:
        turn = self.progress.turn + 1
        ends = {
            Stop.DONE: outcome.done,
            Stop.TURN_LIMIT: turn >= self.offered.task.max_turns,
            Stop.TIME_LIMIT: time.monotonic() > self._deadline,
        }
        stop = next((stop for stop, reached in ends.items() if reached), None)
        return replace(self.progress.plus(outcome), turn=turn, success=outcome.success, stop=stop)

    def _after_finish(self, final: Outcome | None) -> SessionProgress:
        before = replace(self.progress, outcome=final, finished=True)
        if final is None:
            return before
        return replace(before.plus(final), success=before.success or final.success)


class HttpSessions:
    """Every open session. One that hears nothing for `idle` seconds is closed."""

    def __init__(self, offered: Mapping[str, Offered], sessions: Sessions, idle: float) -> None:
        self.offered, self.idle = offered, idle
        self._proxy = sessions
        self._slots = {name: asyncio.Semaphore(offer.task.max_concurrent) for name, offer in offered.items()}
        self._open: dict[str, HttpSession] = {}
        self._stopping = False

    def open(self, task: str, seed: int, wait: float | None) -> HttpSession:
        if self._stopping:
            raise Refusal(503, "closed", "the proxy is stopping")
        if not (offered := self.offered.get(task)):
            raise Refusal(404, "no_task", f"no task is named {task!r}{nearest(task, self.offered)}")
        if offered.size is not None and seed >= offered.size:
            raise Refusal(422, "invalid", f"seed: task {task} has rows 0 to {offered.size - 1}")
        limit = offered.task.timeouts.lease
        session = HttpSession(offered, seed, self.idle, self._slot(task, min(wait or limit, limit)))
        self._open[session.id] = session
        session.life.add_done_callback(lambda _: self._open.pop(session.id))
        return session

    def find(self, session: str) -> HttpSession:
        found = self._open.get(session)
        if found is None or found.leaving:
            raise Refusal(404, "no_session", f"no such session; it may be closed, or was idle for {self.idle:g} s")
        found.touch()
        return found

    async def stop(self, grace: float, limit: float) -> None:
        """Close them all. Calls that are under way get `grace` seconds, and closing gets `limit` more."""
        self._stopping = True
        if sessions := list(self._open.values()):
            for session in sessions:
                session.leave()
            await asyncio.wait([session.life for session in sessions], timeout=grace)
            for session in sessions:
                if session.busy:
                    session.life.cancel()
            await asyncio.wait([session.life for session in sessions], timeout=limit)

    @asynccontextmanager
    async def _slot(self, task: str, wait: float) -> AsyncIterator[Session]:
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(wait):
                    await stack.enter_async_context(self._slots[task])
                    session = await self._proxy.open(task, False)
            except TimeoutError:
                raise Refusal(503, "busy", f"task {task} had no free machine or slot within {wait:g} s") from None
            try:
                yield session
            finally:
                try:
                    await session.close()
                except Fault as fault:  # the score, or the fault that came first, stands
                    log.warning("task %s: %s", task, fault)
