"""Whatever an episode creates is labelled with the process that owns it, and is removed once that has gone.

Run as a program, this is the watcher that outlives its owner.
"""

import asyncio
import hashlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rollmesh.envs.terminal.engine import Engine
from rollmesh.errors import EnvFault
from rollmesh.utils.process import LocalProcess

OWNER_LABEL, IMAGE_LABEL = "rollmesh.owner", "rollmesh.image"
REPOSITORY = "localhost/rollmesh-task"
QUIET_SECONDS, PATIENCE_SECONDS = 5, 120
_KINDS = "container", "network", "volume"  # in the order in which they can go


@cache
def owner(pid: int) -> str:
    """host/boot/pid namespace/pid/start. One daemon may serve several hosts, and several containers of one."""
    host, boot, namespace = socket.gethostname(), "", ""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        namespace = str(os.stat("/proc/self/ns/pid").st_ino)
        host += "-" + hashlib.sha256(Path("/etc/machine-id").read_bytes()).hexdigest()[:8]
    return f"{host}/{boot}/{namespace}/{pid}/{LocalProcess.of(pid).started:.2f}"


def scratch_prefix(label: str | None = None) -> str:
    return f"rollmesh-{hashlib.sha256((label or owner(os.getpid())).encode()).hexdigest()[:12]}-"


def is_alive(label: str) -> bool | None:
    """None where this process cannot tell."""
    our_host, our_boot, our_namespace, *_ = owner(os.getpid()).split("/")
    try:
        host, boot, namespace, pid, started = label.split("/")
        if (host, boot, namespace) == (our_host, our_boot, our_namespace):
            return LocalProcess(int(pid), float(started)).alive()
    except ValueError:
        return None
    return False if host == our_host and boot != our_boot else None


@dataclass(frozen=True)
class Thing:
    kind: str
    name: str
    owner: str


async def things(engine: Engine) -> list[Thing]:
    found = []
    for kind in _KINDS:
        name, options = ("Names", ["--all"]) if kind == "container" else ("Name", [])
        label = f'index .Labels "{OWNER_LABEL}"' if engine.name == "podman" else f'.Label "{OWNER_LABEL}"'
        options += [f"--filter=label={OWNER_LABEL}", f"--format={{{{.{name}}}}} {{{{{label}}}}}"]
        lines = (await engine.run(kind, "ls", *options)).splitlines()
        found += [Thing(kind, *line.partition(" ")[::2]) for line in lines]
    # A container inherits the label from an image that somebody committed from one of ours.
    return [thing for thing in found if thing.name.startswith("rollmesh-")]


async def remove(engine: Engine, kind: str, names: list[str]) -> bool:
    """Whether the engine had no complaint."""
    options = ["--force", "--volumes", *["--time=0"] * (engine.name == "podman")] if kind == "container" else []
    return not names or (await engine.attempt(kind, "rm", *options, *names)).status == 0


async def sweep(engine: Engine, goes: Callable[[Thing], bool]) -> tuple[list[Thing], list[Thing]]:
    """What was chosen to go, and what is there afterwards."""
    there = await things(engine)
    chosen = list(filter(goes, there))
    for kind in _KINDS:
        await remove(engine, kind, [leftover.name for leftover in chosen if leftover.kind == kind])
    return chosen, await things(engine) if chosen else there


def is_abandoned(thing: Thing) -> bool:
    return is_alive(thing.owner) is False


async def remove_images(engine: Engine) -> list[str]:
    """Those that no container uses. An image that somebody built on one of ours has its label, but not its name."""
    listed = await engine.run("images", f"--filter=label={IMAGE_LABEL}", "--format={{.Repository}}:{{.Tag}}")
    used = (await engine.run("ps", "--all", "--format={{.Image}}")).split()
    ours = [name for name in listed.split() if name.startswith(f"{REPOSITORY}:") and name not in used]
    return [name for name in ours if (await engine.attempt("rmi", name)).status == 0]


_watchers: dict[tuple[object, ...], int] = {}


def tell_watcher(engine: Engine, opened: bool) -> None:
    """Count a sandbox as opened, or as removed. The first call starts the watcher."""
    key = engine.name, os.getpid(), os.environ.get("DOCKER_HOST")
    if key not in _watchers:
        theirs, _watchers[key] = os.pipe()
        # The shell leaves at once, so that the watcher is no descendant of ours, and is not killed along with us.
        command = ["sh", "-c", 'exec 3<&0; "$@" <&3 &', "sh", sys.executable, "-m", __name__, engine.name]
        quiet, home = subprocess.DEVNULL, Path(__file__).parents[3]
        subprocess.run(
            [*command, owner(os.getpid())], stdin=theirs, stdout=quiet, stderr=quiet, cwd=home, start_new_session=True
        )
        os.close(theirs)
    try:
        os.write(_watchers[key], b"+" if opened else b"-")
    except BrokenPipeError:  # somebody has killed it, and its count
        os.close(_watchers.pop(key))
        tell_watcher(engine, True)


async def _watch(engine: Engine, label: str) -> None:
    with suppress(EnvFault):  # what a reboot left, or a kill that took an earlier watcher too
        await sweep(engine, is_abandoned)
    told = sys.stdin.buffer.read()  # until the owner has gone
    if told.count(b"+") <= told.count(b"-"):
        return
    for scratch in Path(tempfile.gettempdir()).glob(f"{scratch_prefix(label)}*"):
        shutil.rmtree(scratch, ignore_errors=True)
    started = busy = time.monotonic()
    # The daemon may still be at work on the owner's last request.
    while time.monotonic() < min(busy + QUIET_SECONDS, started + PATIENCE_SECONDS):
        try:
            found = bool((await sweep(engine, lambda thing: thing.owner == label))[0])
        except EnvFault:
            found = True
        busy = time.monotonic() if found else busy
        await asyncio.sleep(2)


if __name__ == "__main__":
    asyncio.run(_watch(Engine(sys.argv[1]), sys.argv[2]))
