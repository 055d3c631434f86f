"""Puts back the image's own programs that a task's test scripts name, where the agent has replaced them.

The image is looked at before the agent starts. Afterwards only the daemon acts, and no program in the container.
"""

import asyncio
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from rollmesh.envs.terminal import files
from rollmesh.envs.terminal.sandbox import ROOT, Sandbox
from rollmesh.envs.terminal.task import Role, TerminalTask
from rollmesh.errors import EnvFault

_ALWAYS = "sh", "bash", "env", "rm"  # these start the tests
_MAX_NAMES = 2000
_MAX_PROGRAM = 2**29
_WORD = re.compile(r"[A-Za-z][\w.+-]{0,63}")
# Prints PATH's real folders. Then, for each program there that has one of the names, the links that lead to its file.
_SURVEY = """
set -f; IFS=:; folders=
for folder in $PATH; do folders=$folders:$(cd -P "$folder" 2>/dev/null && pwd -P || echo "$folder"); done
echo "${folders#:}"
for name; do for folder in ${folders#:}; do
  path=$folder/$name
  [ -f "$path" ] && [ -x "$path" ] || continue
  chain=$path
  while [ -L "$path" ]; do
    target=$(readlink "$path" 2>/dev/null) || continue 2
    case $target in /*) ;; *) target=${path%/*}/$target ;; esac
    parent=$(cd -P "${target%/*}/" && pwd -P)
    path=${parent%/}/${target##*/} chain=$chain:$path
  done
  echo "$chain"
done; done
"""


@dataclass(frozen=True)
class Programs:
    """`originals` maps each watched path to the image's file that it should lead to.

    Watched are the programs, the links to them, and the places earlier on PATH from which a file would hide them.
    """

    sandbox: Sandbox
    originals: dict[str, str]

    @classmethod
    async def survey(cls, sandbox: Sandbox) -> "Programs":
        names = await asyncio.to_thread(_names, sandbox.task)
        role = Role(ROOT.user, sandbox.task.verifier.variables)
        said = await sandbox.engine.run(*sandbox.command(role, sandbox.shell, "-c", _SURVEY, "sh", *names))
        folders, *chains = (line.split(":") for line in said.splitlines())
        originals = {path: chain[-1] for chain in chains for path in chain}
        for chain in chains:
            folder, _, name = chain[0].rpartition("/")
            for earlier in folders[: folders.index(folder)]:
                originals.setdefault(f"{earlier}/{name}", chain[-1])
        unlike_image = await sandbox.changes()  # a mount's copy, or the work of an entry point
        return cls(sandbox, {path: file for path, file in originals.items() if file not in unlike_image})

    async def replaced(self) -> set[str]:
        changes = await self.sandbox.changes()
        return {
            path
            for path in self.originals
            if path in changes or any(changes.get(str(parent)) == "D" for parent in PurePosixPath(path).parents)
        }

    async def restore(self, paths: set[str]) -> bool:
        """Whether it worked. A file that hides a program becomes a link to it."""
        content: files.Files = {}
        for path in sorted(paths):
            if path != self.originals[path]:
                content[path[1:]] = 0o777, self.originals[path]
            elif found := await self.sandbox.get(path, _MAX_PROGRAM, from_image=True):
                content[path[1:]] = 0o755, found[PurePosixPath(path).name]
            else:
                raise EnvFault(f"{path} could not be read from the image of {self.sandbox.task.name}")
        return await self.sandbox.put(content)


def _names(task: TerminalTask) -> list[str]:
    first = task.folder / ("tests/test.sh" if task.harbor else "run-tests.sh")
    scripts = [first, *(path for path in files.walk(task.folder / "tests") if path.suffix == ".sh" and path.is_file())]
    words = [word for script in scripts for word in _WORD.findall(script.read_text(errors="replace"))]
    return list(dict.fromkeys([*_ALWAYS, *words]))[:_MAX_NAMES]
