"""Python source, as clients send it. It is read, never executed: only listed calls on literals have any effect."""

import ast
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rollmesh.envs.waa.practice.gui import Gui

MAX_SLEEP = 120  # seconds, after which the real server gives a command up
MODULES = ("pyautogui", "pyperclip", "time")


class Refused(Exception):
    """A real machine would run this. The practice desktop is on the user's own host, and does not."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the practice desktop does not run {what[:200]}")


def interpret(source: str, gui: Gui) -> str:
    """Returns what the source printed. If any of it is refused, none of it runs."""
    printed: list[str] = []
    calls: dict[str, Callable[..., object]] = {
        **{f"pyautogui.{name}": getattr(gui, name) for name in Gui.CALLS},
        "pyperclip.copy": gui.machine.copy,
        "time.sleep": sleep,
        "print": lambda *values: printed.append(" ".join(map(str, values)) + "\n"),
    }
    settings: dict[str, Callable[[Any], None]] = {
        "pyautogui.FAILSAFE": partial(setattr, gui, "fail_safe"),
        "pyautogui.PAUSE": lambda seconds: None,
    }
    imported: set[str] = set()
    steps: list[Callable[[], object]] = []
    for statement in ast.parse(source, "<string>").body:
        match statement:
            case ast.Import(names) if all(name.name in MODULES and not name.asname for name in names):
                imported.update(name.name for name in names)
            case ast.Assign([target], value) if (name := _name(target, imported)) in settings:
                steps.append(partial(settings[name], _literal(value)))
            case ast.Expr(ast.Call(function, values, keywords)) if (name := _name(function, imported)) in calls:
                named = {keyword.arg or "**": _literal(keyword.value) for keyword in keywords}
                steps.append(partial(calls[name], *map(_literal, values), **named))
            case _:
                raise Refused(f"`{ast.unparse(statement)}`")
    for step in steps:
        step()
    return "".join(printed)


def sleep(seconds: float) -> None:
    if seconds > MAX_SLEEP:
        raise Refused(f"a sleep of more than {MAX_SLEEP} s")
    time.sleep(seconds)


def _name(node: ast.expr, imported: set[str]) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(module), name):
            if module not in imported:
                raise NameError(f"name {module!r} is not defined")
            return f"{module}.{name}"
    return ""


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise Refused(f"`{ast.unparse(node)}`, which is not a literal") from None
