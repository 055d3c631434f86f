"""Builds each image once. It is named by a hash of all that goes into it, so an edited task gets a new one."""

import asyncio
import hashlib
import re
import shutil
import tempfile
import time
from pathlib import Path

from rollmesh.envs.terminal.compose import Build, Service
from rollmesh.envs.terminal.engine import Engine, slots
from rollmesh.envs.terminal.files import digest, walk
from rollmesh.envs.terminal.leftovers import IMAGE_LABEL, REPOSITORY, scratch_prefix
from rollmesh.envs.terminal.task import TerminalTask
from rollmesh.errors import EnvFault

RETRY_SECONDS = 30
_names: dict[str, str] = {}
_failures: dict[str, tuple[float, str]] = {}


async def image_for(engine: Engine, task: TerminalTask, service: Service, max_builds: int) -> str:
    """The name of the service's image, which is then there."""
    builders = [one for one in task.compose.services.values() if one.build and one.image == service.image]
    service = service if service.build or not builders else builders[0]
    if service.build and (key := repr((service.build, service.platform))) not in _names:
        _names[key] = await asyncio.to_thread(_name, task, service.build, service.platform)
    name = _names[key] if service.build else str(service.image)
    if await _exists(engine, name):
        return name
    async with slots(f"image-{hashlib.sha256(name.encode()).hexdigest()[:24]}", 1):
        when, problem = _failures.get(name, (0, ""))
        if problem and time.monotonic() < when + RETRY_SECONDS:  # or each episode of a group would build it in turn
            raise EnvFault(problem)
        if not await _exists(engine, name):
            await engine.greet()
            try:
                async with slots("build", max_builds):
                    await _obtain(engine, task, service, name)
            except EnvFault as fault:
                _failures[name] = time.monotonic(), f"the image of {task.name}: {fault}"
                raise EnvFault(_failures[name][1]) from None
    return name


async def _exists(engine: Engine, name: str) -> bool:
    return (await engine.attempt("image", "inspect", "--format={{.Id}}", name)).status == 0


async def _obtain(engine: Engine, task: TerminalTask, service: Service, name: str) -> None:
    options = [f"--platform={service.platform}"] if service.platform else []
    if not (build := service.build):
        await engine.run("pull", "--quiet", *options, name, seconds=task.build_timeout)
        return
    options += [f"--build-arg={key}={value}" for key, value in build.args.items()]
    options += [f"--target={build.target}"] if build.target else []
    with tempfile.TemporaryDirectory(prefix=scratch_prefix()) as scratch:
        await asyncio.to_thread(_stage, task, build, Path(scratch))
        options += ["--force-rm", f"--label={IMAGE_LABEL}=1", f"--tag={name}", f"--file={scratch}/Dockerfile"]
        await engine.run("build", *options, f"{scratch}/context", seconds=task.build_timeout)


def _context(task: TerminalTask, build: Build) -> dict[str, Path]:
    """Without the tests and the solution, which `COPY . .` would hand over, unless the Dockerfile names them."""
    root, text = Path(build.context), Path(build.dockerfile).read_text(errors="replace").replace("\\\n", " ")
    lines = re.findall(r"^\s*(?:COPY|ADD)\s+(.*)", text, re.MULTILINE | re.IGNORECASE)
    sources = [word for line in lines for word in re.findall(r'[^\s",\[\]]+', line)[:-1]]
    named = {Path(word.lstrip("/")).parts[:1] for word in sources}
    hidden = [secret for secret in task.secrets if secret.parent == root and (secret.name,) not in named]
    return {str(entry.relative_to(root)): entry for entry in walk(root) if not any(map(entry.is_relative_to, hidden))}


def _name(task: TerminalTask, build: Build, platform: str | None) -> str:
    files = digest({"": Path(build.dockerfile)} | _context(task, build))
    return f"{REPOSITORY}:{hashlib.sha256(repr((files, build.args, build.target, platform)).encode()).hexdigest()[:24]}"


def _stage(task: TerminalTask, build: Build, scratch: Path) -> None:
    shutil.copyfile(build.dockerfile, scratch / "Dockerfile")
    (scratch / "context").mkdir()
    for name, path in _context(task, build).items():
        if path.is_dir() and not path.is_symlink():
            (scratch / "context" / name).mkdir()
        else:
            shutil.copy2(path, scratch / "context" / name, follow_symlinks=False)
