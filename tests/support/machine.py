"""A machine on loopback that checks no lock and logs whom it works for, and the environment that drives it."""

import asyncio
import itertools
import os
import signal
import socketserver
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from rollmesh import Env, Observation, Outcome


@dataclass
class Work:
    """One request, as the machine saw it. `owner` is the OWNER variable of the command that sent it."""

    operation: str
    owner: str
    episode: str
    pid: int
    start: float
    end: float | None = None


@dataclass(frozen=True)
class MachineSession:
    """All the work for one episode, or one probe."""

    owner: str
    start: float
    end: float
    scored: bool


def sessions(log):
    """In order of their start."""
    by_episode = {}
    for work in log:
        by_episode.setdefault(work.episode, []).append(work)
    found = [
        MachineSession(
            own[0].owner,
            own[0].start,
            max(work.end or time.monotonic() for work in own),
            own[-1].operation == "score" and own[-1].end is not None,
        )
        for own in by_episode.values()
    ]
    return sorted(found, key=lambda session: session.start)


def interleavings(log):
    """The number of sessions that began before an earlier one had ended."""
    found = sessions(log)
    latest_ends = itertools.accumulate((session.end for session in found), max)
    return sum(session.start < end for session, end in zip(found[1:], latest_ends, strict=False))


class FakeMachine(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, step_seconds):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port, self.step_seconds = self.server_address[1], step_seconds
        self.log = []
        self._traps = {}

    @classmethod
    @contextmanager
    def started(cls, step_seconds=0.0):
        with cls(step_seconds) as machine:
            threading.Thread(target=machine.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield machine
            finally:
                machine.shutdown()

    def scored(self, since=0.0, owner=None):
        found = sessions(list(self.log))
        return [one for one in found if one.scored and one.start > since and owner in (None, one.owner)]

    def trap(self, operation, owner, action):
        """Call `action(work)` while at work on that owner's next such request. Any text from it is the answer.

        Returns a function that waits for that, and gives the work.
        """
        sprung = SimpleQueue()
        self._traps[operation, owner] = action, sprung

        def wait(seconds=120):
            try:
                return sprung.get(timeout=seconds)
            except Empty:
                raise AssertionError(f"{owner} sent no {operation} within {seconds} s") from None

        return wait

    def work(self, operation, owner, episode, pid):
        self.log.append(work := Work(operation, owner, episode, int(pid), time.monotonic()))
        answer = None
        if trap := self._traps.pop((operation, owner), None):
            answer = trap[0](work)
            trap[1].put(work)
        time.sleep(self.step_seconds if operation == "step" else 0)
        work.end = time.monotonic()
        return answer if isinstance(answer, str) else "ok"


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            if line := self.rfile.readline().decode():
                while self.rfile.readline().strip():
                    pass
                answer = self.server.work(*line.split()[1].strip("/").split("/"))
                self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{answer}".encode())


class Driven(Env):
    """An episode on the machine at `port`. Told "freeze", it stops its process just before its next request."""

    def __init__(self, config):
        self.port, self.episode, self.told = config["port"], uuid.uuid4().hex, None

    async def send(self, operation):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        try:
            if self.told == "freeze":
                signal.raise_signal(signal.SIGSTOP)
            path = f"/{operation}/{os.environ.get('OWNER')}/{self.episode}/{os.getpid()}"
            writer.write(f"POST {path} HTTP/1.0\r\n\r\n".encode())
            self.told = (await reader.read()).decode().rpartition("\n")[2]
        finally:
            writer.close()

    @classmethod
    async def probe(cls, config):
        await cls(config).send("probe")

    async def reset(self, seed):
        await self.send("reset")
        return Observation("Go.")

    async def step(self, reply):
        await self.send("step")
        return Outcome(Observation("Go on."))

    async def finish(self):
        await self.send("score")
