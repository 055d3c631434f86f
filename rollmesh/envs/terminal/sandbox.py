"""The containers of one episode, with the networks and volumes that they need."""

import asyncio
import json
import os
import re
import time
import uuid
from contextlib import AsyncExitStack
from datetime import datetime
from pathlib import Path
from typing import Any

from rollmesh.envs.terminal import files
from rollmesh.envs.terminal.compose import Service
from rollmesh.envs.terminal.engine import Done, Engine, slots
from rollmesh.envs.terminal.images import image_for
from rollmesh.envs.terminal.leftovers import OWNER_LABEL, owner, remove, sweep, tell_watcher
from rollmesh.envs.terminal.settings import Settings
from rollmesh.envs.terminal.task import Role, TerminalTask
from rollmesh.errors import EnvCrash, EnvFault

ROOT = Role("0")
MAX_STARTS = 8
HEALTH_SECONDS = 180
DISK_CHECK_SECONDS = 10
_MAX_CHANGES = 2**28
_LOGS = "/logs/agent /logs/artifacts /agent-logs"
_PREPARE = f"mkdir -p {_LOGS}; chmod 777 {_LOGS}; command -v bash || command -v sh"


class Sandbox:
    """`shell` is bash, or sh in an image without it."""

    def __init__(self, task: TerminalTask, settings: Settings) -> None:
        self.task, self.engine, self.shell = task, Engine(settings.engine), "sh"
        self._settings = settings
        self._prefix = f"rollmesh-{re.sub(r'[^a-zA-Z0-9]+', '-', task.name)[-24:].strip('-')}-{uuid.uuid4().hex[:10]}"
        self.main = self._name(task.main)
        self._label = f"--label={OWNER_LABEL}={owner(os.getpid())}"
        self._made: dict[str, list[str]] = {"container": [], "network": [], "volume": []}
        self._held = AsyncExitStack()
        self._image = ""
        self._sidecars = [name for name in task.compose.services if name != task.main]  # but for those that are done
        self._opened = self._creating = self._overfull = self._restarted = False

    async def start(self) -> None:
        compose, settings = self.task.compose, self._settings
        self._opened = True
        tell_watcher(self.engine, True)
        services = compose.services
        images = {
            name: await image_for(self.engine, self.task, services[name], settings.max_builds) for name in services
        }
        self._image = images[self.task.main]
        networks = sorted({network for service in services.values() for network in compose.links(service)})
        if len(networks) > settings.max_networks:
            raise EnvFault(f"{self.task.name} needs {len(networks)} networks, which is more than max_networks")
        # Docker's address pools hold about 30 networks.
        await self._held.enter_async_context(slots("network", settings.max_networks, len(networks)))
        for network in networks:
            internal = compose.is_internal(network) or not self.task.network
            await self._create("network", network, *["--internal"] * internal)
        for volume in compose.volumes:
            await self._create("volume", volume)
        for name in compose.order():
            for other, dependency in services[name].depends_on.items():
                await self._await(other, dependency.condition)
            async with slots("start", MAX_STARTS):
                await self._start(name, services[name], images[name])
        await self._await(self.task.main, "service_healthy" if services[self.task.main].healthcheck else "")
        self.shell = (await self.engine.run(*self.command(ROOT, "sh", "-c", _PREPARE))).splitlines()[-1]
        self._held.callback(asyncio.create_task(self._watch_disk()).cancel)

    async def close(self) -> None:
        try:
            clean = [await remove(self.engine, kind, names) for kind, names in self._made.items()]
            if not all(clean):  # perhaps it was never made, or is gone already
                _, left = await sweep(self.engine, lambda thing: thing.name.startswith(self._prefix))
                if any(thing.name.startswith(self._prefix) for thing in left):
                    raise EnvFault(f"{self.engine.name} did not remove all of {self._prefix}")
            if self._opened and not self._creating:  # a request that was cut off may yet be carried out
                tell_watcher(self.engine, False)
            self._made, self._opened = {}, False
        finally:
            await self._held.aclose()

    def command(self, role: Role, *command: str) -> list[str]:
        """The engine's arguments that run a command in the main container."""
        options = [f"--env={name}={value}" for name, value in role.variables.items()]
        return ["exec", "--interactive", *options, *[f"--user={role.user}"] * bool(role.user), self.main, *command]

    async def script(self, role: Role, script: str, *arguments: str, given: bytes = b"", seconds: float = 30) -> Done:
        command = self.command(role, self.shell, "-c", f"exec 2>&1; {script}", "sh", *arguments)
        return await self.engine.attempt(*command, given=given, seconds=seconds)

    async def put(self, content: files.Files) -> bool:
        """Copying in and out is the daemon's work, and relies on no program in the container."""
        return (await self.engine.attempt("cp", "-", f"{self.main}:/", given=files.pack(content))).status == 0

    async def get(self, folder: str, limit: int, from_image: bool = False) -> dict[str, bytes]:
        """A folder's plain files, each named from the folder's own name on. There are none past the limit."""
        container = self._name("_image") if from_image else self.main
        if container not in self._made["container"] and from_image:  # it is never started
            await self._create("container", "_image", "--pull=never", "--network=none", self._image, "true")
        done = await self.engine.attempt("cp", f"{container}:{folder}", "-", limit=limit)
        if done.status is None and done.whole:
            raise EnvFault(f"`{self.engine.name} cp` gave no answer in time")
        return files.unpack(done.out) if done.status == 0 and done.whole else {}

    async def changes(self) -> dict[str, str]:
        """The paths in which the main container differs from its image: A for added, C for changed, D for deleted."""
        done = await self.engine.attempt("diff", self.main, limit=_MAX_CHANGES)
        if done.status != 0:
            raise EnvFault(f"`{self.engine.name} diff` failed: {done.errors or 'it gave no answer in time'}")
        return {line[2:]: line[0] for line in done.text.splitlines() if line}

    async def check_sidecars(self) -> None:
        """Tests that fail for want of another service say nothing of the agent. A service may end with status 0."""
        for name in list(self._sidecars):
            if (state := await self._inspect(self._name(name), "State"))["Running"]:
                continue
            await self._check_outside(self._name(name), state, f"service {name}")
            if state["ExitCode"]:
                how = "ran out of memory" if state.get("OOMKilled") else f"ended with status {state['ExitCode']}"
                raise EnvCrash(f"service {name} of {self.task.name} {how}")
            self._sidecars.remove(name)

    async def damage(self) -> str | None:
        """How the agent has wrecked its container, if it has. What was done to it from outside is a fault."""
        state = await self._inspect(self.main, "State")
        if self._overfull:
            return f"The container wrote more than {self.task.storage_mb} MB, and was stopped."
        if state["Running"]:
            return None
        if not self._restarted:
            await self._check_outside(self.main, state, "the container")
        return "The container ran out of memory." if state.get("OOMKilled") else "The container has stopped."

    async def restart(self) -> None:
        """End every process in the main container. Its files stay."""
        self._restarted = True
        await self.engine.attempt("restart", "-t", "0", self.main)  # the agent may have removed its first program

    async def check_disk(self) -> None:
        """Few storage drivers have quotas, so the size is measured."""
        size = await self.engine.attempt("container", "inspect", "--size", "--format={{json .SizeRw}}", self.main)
        if size.text.strip().isdigit() and int(size.text) > self.task.storage_mb * 2**20:
            self._overfull = True
            await self.engine.attempt("kill", self.main)

    async def _check_outside(self, container: str, state: dict[str, Any], title: str) -> None:
        """Raises if it was stopped from outside, as far as the engine tells."""
        if self.engine.name != "docker":
            return
        ended = datetime.fromisoformat(state["FinishedAt"]).timestamp() + 1  # a kill is logged after it has worked
        since = [f"--since={state['StartedAt']}", f"--until={ended:.9f}"]
        killed = await self.engine.run("events", *since, f"--filter=container={container}", "--filter=event=kill")
        # A daemon forgets its events when it starts, but makes its default network anew.
        bridge = (await self.engine.attempt("network", "inspect", "--format={{json .Created}}", "bridge")).text
        started = datetime.fromisoformat(state["StartedAt"])
        if killed or (bridge.strip() and datetime.fromisoformat(json.loads(bridge)) > started):
            raise EnvFault(f"{title} was stopped from outside, {'by a command' if killed else 'with its daemon'}")

    async def _watch_disk(self) -> None:
        while not self._overfull:
            await asyncio.sleep(DISK_CHECK_SECONDS)
            await self.check_disk()

    def _name(self, part: str) -> str:
        return f"{self._prefix}-{part}"

    async def _inspect(self, container: str, field: str) -> Any:
        return json.loads(await self.engine.run("container", "inspect", f"--format={{{{json .{field}}}}}", container))

    async def _create(self, kind: str, part: str, *options: str) -> None:
        self._made[kind].append(name := self._name(part))
        self._creating = True
        arguments = [f"--name={name}", *options] if kind == "container" else [*options, name]
        await self.engine.run(kind, "create", self._label, *arguments)
        self._creating = False

    async def _start(self, name: str, service: Service, image: str) -> None:
        compose, container = self.task.compose, self._name(name)
        own = {name, service.container_name or name, service.hostname or name}
        links = [(self._name(peer), own | set(link.aliases)) for peer, link in compose.links(service).items()]
        if links:
            network = [f"--network={links[0][0]}", *(f"--network-alias={alias}" for alias in links[0][1])]
        else:
            internal = all(map(compose.is_internal, service.networks or ["default"]))
            network = ["--network=none"] * (internal or service.network_mode == "none" or not self.task.network)
        entry = service.entrypoint
        network += [] if entry is None else [f"--entrypoint={entry[0] if entry else ''}"]
        command = [*(entry or [])[1:], *(service.command or [])]
        await self._create("container", name, *self._options(service), *network, image, *command)
        for other, aliases in links[1:]:
            await self.engine.run("network", "connect", *(f"--alias={alias}" for alias in aliases), other, container)
        for mount in service.volumes:
            if mount.type == "bind":  # a copy, so that nothing is written to the host, or carried to the next episode
                content = await asyncio.to_thread(files.load, Path(mount.source), mount.target.strip("/"), None)
                await self.engine.run("cp", "-", f"{container}:/", given=files.pack(content))
        await self.engine.run("start", container)

    def _options(self, service: Service) -> list[str]:
        task = self.task
        volumes = [
            f"{self._name(volume.source)}:{volume.target}{':ro' * volume.read_only}" if volume.source else volume.target
            for volume in service.volumes
            if volume.type == "volume"
        ]
        values: dict[str, list[Any]] = {
            "pull": ["never"],
            "log-driver": ["none"],
            "cpu-period": [100_000],  # unlike --cpus, these allow a task to ask for more than the host has
            "cpu-quota": [max(round(task.cpus * 100_000), 1000)],
            "memory": [f"{task.memory_mb}m"],
            "memory-swap": [f"{task.memory_mb}m"],
            "pids-limit": [self._settings.processes],
            "ulimit": [f"fsize={task.storage_mb * 2**20}", "core=0"],
            "env": [f"{name}={value}" for name, value in service.environment.items()],
            "volume": volumes,
            "tmpfs": [*service.tmpfs, *(volume.target for volume in service.volumes if volume.type == "tmpfs")],
            "hostname": [service.hostname],
            "workdir": [service.working_dir],
            "user": [service.user],
            "shm-size": [service.shm_size],
            "add-host": [host.replace("=", ":", 1) for host in service.extra_hosts],
            "dns": service.dns,
            "cap-add": service.cap_add,
            "cap-drop": service.cap_drop,
        }
        flags = {"tty": service.tty, "interactive": service.stdin_open, "init": service.init}
        options = [f"--{flag}" for flag, on in (flags | {"privileged": service.privileged}).items() if on]
        return options + [f"--{name}={value}" for name, given in values.items() for value in given if value]

    async def _await(self, name: str, condition: str) -> None:
        container, health = self._name(name), self.task.compose.services[name].healthcheck
        if condition == "service_completed_successfully":
            if (status := await self.engine.run("wait", container, seconds=HEALTH_SECONDS)) != "0":
                raise EnvFault(f"service {name} of {self.task.name} ended with status {status}")
        elif condition == "service_healthy" and not (health and health.disable):
            test = health and health.test
            test = test or ((await self._inspect(container, "Config")).get("Healthcheck") or {}).get("Test") or []
            command = ["sh", "-c", *test[1:]] if test[:1] == ["CMD-SHELL"] else test[1:]
            deadline, pause = time.monotonic() + HEALTH_SECONDS, 0.1
            while command and (await self.engine.attempt("exec", container, *command, seconds=30)).status != 0:
                if time.monotonic() > deadline or not (await self._inspect(container, "State"))["Running"]:
                    raise EnvFault(f"service {name} of {self.task.name} did not become healthy")
                await asyncio.sleep(pause := min(2 * pause, 2))
