"""The Python source that /execute_windows runs for an action.

It is a few imports, then one call a line whose arguments are all literals. So an agent's text is only ever data, and
nothing is printed: the server answers 500 to any output that holds the word "error".
"""

import re
from collections.abc import Iterator

from rollmesh.envs.waa.actions import Action, Verb

LEAVE_CORNER = 'python -c "import pyautogui; pyautogui.FAILSAFE=False; pyautogui.moveTo(500,400)"'
"""For /execute. It runs in a process of its own, so the server's fail-safe stays on."""

WINDOWS_NOTCH = 120
"""On Windows, pyautogui hands its count to the system as a wheel delta, in which this is one notch."""

_CLICKS = {Verb.CLICK: "click", Verb.DOUBLE_CLICK: "doubleClick", Verb.RIGHT_CLICK: "rightClick"}
_KEY_SECONDS = 0.02
_DRAG_SECONDS = 1.0


def source_of(action: Action, notch: int = 1) -> str:
    """`notch` is what pyautogui calls one notch of the wheel on the server's platform."""
    calls = list(_calls(action, notch))
    modules = sorted({call.partition(".")[0] for call in calls})
    return "\n".join([*(f"import {module}" for module in modules), *calls])


def _calls(action: Action, notch: int) -> Iterator[str]:
    match action.verb:
        case Verb.CLICK | Verb.DOUBLE_CLICK | Verb.RIGHT_CLICK:
            yield _call(f"pyautogui.{_CLICKS[action.verb]}", *action.points[0])
        case Verb.TYPE:
            yield from _typing(action.text)
        case Verb.KEY:
            yield _call("pyautogui.hotkey" if len(action.keys) > 1 else "pyautogui.press", *action.keys)
        case Verb.SCROLL:
            for point in action.points:
                yield _call("pyautogui.moveTo", *point)
            yield _call("pyautogui.scroll", action.notches * notch)
        case Verb.DRAG:
            yield _call("pyautogui.moveTo", *action.points[0])
            yield _call("pyautogui.dragTo", *action.points[1], duration=_DRAG_SECONDS, button="left")
        case _:
            raise ValueError(f"{action.verb} sends nothing to the desktop")


def _typing(text: str) -> Iterator[str]:
    """pyautogui silently drops what is not ASCII, so that is pasted. Enter and Tab stay keys, as in a spreadsheet."""
    for piece in [text] if text.isascii() else filter(None, re.split(r"([\n\t]+)", text)):
        if piece.isascii():
            yield _call("pyautogui.write", piece, interval=_KEY_SECONDS)
        else:
            yield _call("pyperclip.copy", piece)  # installed with pyautogui
            yield _call("pyautogui.hotkey", "ctrl", "v")


def _call(function: str, *values: float | str, **named: float | str) -> str:
    # In ASCII, because the server prints the source to a console whose code page may hold nothing else.
    arguments = [*map(ascii, values), *(f"{name}={value!a}" for name, value in named.items())]
    return f"{function}({', '.join(arguments)})"
