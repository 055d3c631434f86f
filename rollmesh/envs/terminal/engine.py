"""Docker's or podman's command line, with a deadline on each call and a bound on what it may print."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from filelock import lock_descriptor

from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.host_lock import lock_folder

CALL_SECONDS = 120
INSTALL = "install Docker (`apt-get install docker.io`, or Docker Desktop) or podman (`apt-get install podman`)"
_FLOOD = 2**20


class Output:
    """The start and the end of what a process has printed."""

    def __init__(self, limit: int) -> None:
        self._half, self._data, self.dropped = limit // 2, bytearray(), 0

    def add(self, chunk: bytes) -> None:
        self._data += chunk
        if (extra := len(self._data) - 2 * self._half) > 0:
            del self._data[self._half : self._half + extra]
            self.dropped += extra

    async def pace(self) -> None:
        """Endless output is read slowly, so that its writer waits and the host has time for other episodes."""
        await asyncio.sleep(0.01 if self.dropped > _FLOOD else 0)

    def take(self) -> bytes:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        data, self._data, self.dropped = self._data, bytearray(), 0
        return bytes(data[: self._half] + gap + data[self._half :])


@dataclass(frozen=True)
class Done:
    """`status` is None if time ran out. `whole` is false if some of `out` was left out."""

    status: int | None
    out: bytes
    errors: str
    whole: bool

    @property
    def text(self) -> str:
        return self.out.decode(errors="replace")


class Engine:
    def __init__(self, name: str) -> None:
        found = [program for program in (("docker", "podman") if name == "auto" else (name,)) if shutil.which(program)]
        if not found:
            raise InputError(
                f"{'neither docker nor podman is' if name == 'auto' else f'{name} is not'} on PATH: {INSTALL}"
            )
        self.name = found[0]

    async def spawn(self, *arguments: str, stderr: int = asyncio.subprocess.STDOUT) -> asyncio.subprocess.Process:
        pipe = asyncio.subprocess.PIPE
        try:
            # In a session of its own, or Ctrl-C would end a test early, which would be scored.
            return await asyncio.create_subprocess_exec(
                self.name, *arguments, stdin=pipe, stdout=pipe, stderr=stderr, start_new_session=True
            )
        except OSError as error:
            raise EnvFault(f"cannot run {self.name}: {error}") from None

    async def attempt(
        self, *arguments: str, given: bytes = b"", seconds: float = CALL_SECONDS, limit: int = 2**23
    ) -> Done:
        process = await self.spawn(*arguments, stderr=asyncio.subprocess.PIPE)
        out, errors, status = Output(limit), Output(4000), None

        async def feed() -> None:
            assert process.stdin
            # It may have ended already. uvloop, which Ray's actors run on, calls that a RuntimeError.
            with suppress(ConnectionError, RuntimeError):
                process.stdin.write(given)
                await process.stdin.drain()
            process.stdin.close()

        async def drain(stream: asyncio.StreamReader | None, into: Output) -> None:
            while stream and (chunk := await stream.read(2**16)):
                into.add(chunk)
                await into.pace()

        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await asyncio.gather(feed(), drain(process.stdout, out), drain(process.stderr, errors))
                    status = await process.wait()
        finally:
            await end(process)
        whole = not out.dropped
        return Done(status, out.take(), errors.take().decode(errors="replace").strip(), whole)

    async def run(self, *arguments: str, given: bytes = b"", seconds: float = CALL_SECONDS) -> str:
        """What it prints. A failure is a fault."""
        done = await self.attempt(*arguments, given=given, seconds=seconds)
        if done.status != 0:
            said = f"{done.text[-600:]}\n{done.errors[-600:]}".strip()
            problem = f"gave no answer within {seconds:g} s" if done.status is None else f"failed: {said}"
            raise EnvFault(f"`{self.name} {arguments[0]}` {problem}")
        return done.text.strip()

    async def greet(self) -> None:
        try:
            await self.run("ps", "--quiet", "--last=1", seconds=30)
        except EnvFault as fault:
            raise EnvFault(
                f"{fault}\nStart the daemon (`systemctl start docker`), and check that you may use it"
            ) from None


async def end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
    if process.stdin:
        process.stdin.close()
    # Its other pipes are closed only once they have been read to the end.
    with suppress(TimeoutError, ConnectionError):
        async with asyncio.timeout(5):
            for stream in filter(None, (process.stdout, process.stderr)):
                await stream.read()
            await process.wait()


@asynccontextmanager
async def slots(name: str, total: int, count: int = 1) -> AsyncIterator[None]:
    """Hold `count` of the `total` slots that all of this user's processes share. The kernel frees a dead one's."""
    folder = lock_folder().with_name(f"{lock_folder().name}-containers-{os.getuid()}")
    folder.mkdir(parents=True, exist_ok=True)
    while True:
        with ExitStack() as held:
            taken = 0
            for index in range(total if count else 0):
                file = held.enter_context((folder / f"{name}.{index}").open("a"))
                if lock_descriptor(file.fileno(), blocking=False):
                    taken += 1
                else:
                    file.close()
                if taken == count:
                    break
            if taken == count:
                yield
                return
        await asyncio.sleep(0.2)
