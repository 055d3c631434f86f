"""A shell in the sandbox that lives from one command to the next."""

import asyncio
import re
import uuid
from contextlib import suppress

from rollmesh.envs.terminal.engine import Output, end
from rollmesh.envs.terminal.sandbox import ROOT, Sandbox
from rollmesh.envs.terminal.task import Role

# Commands and their input share one pipe, so input that nobody read must not be taken for a command. Marks go to a
# descriptor of their own, which `exec >file` does not move, and in two pieces, which `set -x` does not join.
_LOOP = """
exec 2>&1 9>&1
trap : INT
printf '%s:%s;' MARK "pid$$"
while IFS= read -r _line; do
  case $_line in
    *MARK-begin) _command= ;;
    MARK-run)
      for _line in once; do command eval "$_command" 9>&-; done
      { _status=$?; set +ex; } 2>/dev/null
      printf '%s:%s;' MARK "$_status" >&9 ;;
    *) _command="$_command$_line
" ;;
  esac
done
"""
_ESCAPES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))|[\x00-\x08\x0b-\x1f\x7f]")


class Shell:
    """`status` is that of the last command that has ended."""

    def __init__(self, sandbox: Sandbox, process: asyncio.subprocess.Process, mark: str, limit: int) -> None:
        self.status: int | None = None
        self.alive = True
        self._sandbox, self._process, self._mark = sandbox, process, mark
        self._output, self._idle, self._pid = Output(limit), asyncio.Event(), ""
        self._idle.set()
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, sandbox: Sandbox, role: Role, limit: int) -> "Shell":
        mark = f"\x1e{uuid.uuid4().hex}"  # it starts with what no prompt ends with
        role = Role(role.user, {"PYTHONUNBUFFERED": "1"} | role.variables)
        # Through a variable, or `pkill -f` with any word of the loop would hit the shell.
        role.variables["_loop"] = _LOOP.replace("MARK", mark)
        command = sandbox.command(role, sandbox.shell, "-c", 'eval "unset _loop; $_loop"')
        return cls(sandbox, await sandbox.engine.spawn(*command), mark, limit)

    @property
    def busy(self) -> bool:
        return not self._idle.is_set()

    def start(self, command: str) -> None:
        if self.alive:
            self._idle.clear()
            self.type(f"{self._mark}-begin\n{command}\n{self._mark}-run\n")

    def type(self, text: str) -> None:
        if (pipe := self._process.stdin) and not pipe.is_closing():
            pipe.write(text.replace("\0", "").encode(errors="replace"))

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), max(seconds, 0.001))

    def take(self) -> str:
        """What has been printed since the last call."""
        return _ESCAPES.sub("", re.sub(r"\r\n?", "\n", self._output.take().decode(errors="replace")))

    async def interrupt(self) -> None:
        """As Ctrl-C does, which spares the shell and its background jobs. If that is not enough, they go too."""
        for signal in ("INT", "KILL"):
            if self.busy and self._pid:
                await self._sandbox.script(ROOT, f'kill -{signal} "-$1"', self._pid, seconds=10)
                await self.wait(1)
        if self.busy:
            await self.close()

    async def close(self) -> None:
        self._reader.cancel()
        await asyncio.wait([self._reader])
        await end(self._process)
        self.alive = False
        self._idle.set()

    async def _read(self) -> None:
        assert self._process.stdout
        mark, held = self._mark.encode(), b""
        while chunk := await self._process.stdout.read(2**16):
            *parts, held = re.split(mark + rb":((?:pid)?\d{1,9});", held + chunk)
            for text, word in zip(parts[::2], parts[1::2], strict=True):
                self._output.add(text)
                if word.startswith(b"pid"):
                    self._pid = word[3:].decode()
                else:
                    self.status = int(word)
                    self._idle.set()
            # Only what may be the start of a mark is held back, so that a prompt shows at once.
            starts = range(max(len(held) - len(mark) - 14, 0), len(held))
            cut = next((at for at in starts if mark.startswith(held[at : at + len(mark)])), len(held))
            self._output.add(held[:cut])
            held = held[cut:]
            await self._output.pace()
        self._output.add(held)
        self.status, self.alive = await self._process.wait(), False
        self._idle.set()
