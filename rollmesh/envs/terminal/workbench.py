"""Carries out the agent's calls in its sandbox, and words the answers."""

import time

from rollmesh.envs.terminal.calls import Call, Exec, Fenced, Kill, Type, Write
from rollmesh.envs.terminal.sandbox import Sandbox
from rollmesh.envs.terminal.settings import Settings
from rollmesh.envs.terminal.shell import Shell

MAX_SHELLS = 8
GLANCE_SECONDS = 0.5
_WRITE = 'case $1 in */*) mkdir -p -- "${1%/*}/" ;; esac; cat > "$1"'


class Workbench:
    """`left` is the time that the agent's calls may still take. Waiting for the model costs none of it."""

    def __init__(self, sandbox: Sandbox, settings: Settings) -> None:
        self.left = sandbox.task.agent_timeout
        self.last: Shell | None = None
        self.damage: str | None = None
        self._sandbox, self._settings = sandbox, settings
        self._shells: dict[str, Shell] = {}

    async def perform(self, call: Call) -> str:
        started = time.monotonic()
        try:
            return await (self._write(call) if isinstance(call, Write) else self._in_shell(call))
        finally:
            self.left -= time.monotonic() - started

    async def close(self) -> None:
        while self._shells:
            await self._shells.popitem()[1].close()

    async def _write(self, call: Write) -> str:
        sandbox, content = self._sandbox, call.content.encode()
        seconds = min(self._settings.command_timeout, self.left)
        done = await sandbox.script(sandbox.task.agent, _WRITE, call.file_path, given=content, seconds=seconds)
        if done.status == 0:
            return f"Wrote {len(content)} bytes."
        self.damage = await sandbox.damage()
        return f"The file was not written. {done.text[: self._settings.output].strip()}"

    async def _in_shell(self, call: Call) -> str:
        name = getattr(call, "id", "main")
        shell, seconds = self._shells.get(name), GLANCE_SECONDS
        if isinstance(call, Exec | Fenced):
            if shell and shell.busy:
                return "A command is still running in this shell. View it, send it input, kill it, or use another id."
            if not (shell := await self._open(name)):
                return f"All {MAX_SHELLS} shells are busy. Kill a command first."
            shell.start(call.command)
            if getattr(call, "block", True):
                seconds = getattr(call, "timeout", None) or self._settings.command_timeout
        elif not shell:
            return f"There is no shell {name!r}."
        elif isinstance(call, Type):
            if not shell.busy:
                return f"Nothing is running in this shell, so the input was not sent.\n{await self._report(shell)}"
            shell.type(call.command + "\n")
        elif isinstance(call, Kill):
            await shell.interrupt()
        await shell.wait(min(seconds, self.left))
        if shell.busy and seconds > GLANCE_SECONDS:  # a daemon that hangs looks like a slow command, but is a fault
            self.damage = await self._sandbox.damage()
        if isinstance(call, Fenced) and shell.busy:  # without tools, there is no way back to it
            await shell.interrupt()
            return f"{await self._report(shell)}\n[interrupted after {seconds:g} s; start long commands with &]"
        return await self._report(shell)

    async def _open(self, name: str) -> Shell | None:
        """Models name a new shell for each command, so the idle one that was used longest ago makes room."""
        if (shell := self._shells.pop(name, None)) and not shell.alive:
            await shell.close()
        if not (shell and shell.alive):
            if len(self._shells) == MAX_SHELLS:
                if (idle := next((key for key, shell in self._shells.items() if not shell.busy), None)) is None:
                    return None
                await self._shells.pop(idle).close()
            shell = await Shell.open(self._sandbox, self._sandbox.task.agent, self._settings.output)
        self.last = self._shells[name] = shell
        return shell

    async def _report(self, shell: Shell) -> str:
        if not shell.alive:  # which is also how a dead daemon first shows
            self.damage = await self._sandbox.damage()
            state = f"the shell has ended with status {shell.status}; the next command opens a new one"
        else:
            state = "still running" if shell.busy else f"exit status {shell.status}"
        return f"{shell.take().rstrip()}\n[{state}]".lstrip("\n")
