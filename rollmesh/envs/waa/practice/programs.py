"""The machine's few programs. A command names one of them: nothing is spawned, and there is no shell."""

import shlex
from dataclasses import dataclass
from pathlib import PureWindowsPath

from rollmesh.envs.waa.practice.apps import Board, Colours, Editor, Folders, Rows, Sign
from rollmesh.envs.waa.practice.gui import Gui
from rollmesh.envs.waa.practice.machine import PracticeMachine
from rollmesh.envs.waa.practice.script import Refused, interpret

APPS = {"colours": Colours, "sign": Sign, "folders": Folders, "rows": Rows, "board": Board}


@dataclass(frozen=True)
class Finished:
    output: str = ""
    error: str = ""
    returncode: int = 0


def run(machine: PracticeMachine, command: str | list[str]) -> Finished:
    words = shlex.split(command) if isinstance(command, str) else command
    match words:
        case ["python" | "python3" | "pythonw", "-c", source]:
            return _python(machine, source)
        case [name, variant] if name in APPS:
            machine.show(APPS[name](int(variant)))
        case ["editor", path]:
            open_editor(machine, path)
        case ["result"]:
            app = machine.app
            return Finished(app.result if app else "")
        case ["cat", path]:
            if (content := machine.files.get(path)) is None:
                return Finished(error=f"cat: {path}: No such file or directory\n", returncode=1)
            return Finished(content.decode(errors="replace"))
        case ["echo", *rest] if not any(mark in word for word in rest for mark in ";&|<>"):
            return Finished(" ".join(rest) + "\n")
        case ["true" | "false" as name]:
            return Finished(returncode=int(name == "false"))
        case _:
            raise Refused(f"the command {command!r}")
    return Finished()


def open_editor(machine: PracticeMachine, path: str, text: str = "") -> None:
    name = " ".join(PureWindowsPath(path).name.split())[:60]  # one short line, for the title
    machine.show(Editor(name, text, lambda saved: machine.files.update({path: saved.encode()})))


def _python(machine: PracticeMachine, source: str) -> Finished:
    try:
        return Finished(interpret(source, Gui(machine)))  # as in a new process, the fail-safe starts switched on
    except Refused:
        raise
    except Exception as error:
        return Finished(error=f"{type(error).__name__}: {error}\n", returncode=1)
