"""Key names. pyautogui ignores one that it does not know, and the agent would never learn why nothing happened."""

import re

from rollmesh.envs.waa.actions import InvalidAction

_MAX_CHORD = 5
_NAMES = {
    *("enter", "tab", "space", "backspace", "delete", "insert", "esc", "apps", "pause", "printscreen"),
    *("up", "down", "left", "right", "home", "end", "pageup", "pagedown", "capslock", "numlock", "scrolllock"),
    *("add", "subtract", "multiply", "divide", "decimal", "volumeup", "volumedown", "volumemute"),
    *("playpause", "nexttrack", "prevtrack", "browserback", "browserforward", "browserrefresh"),
    *(modifier + side for modifier in ("ctrl", "alt", "shift", "win") for side in ("", "left", "right")),
    *(f"f{number}" for number in range(1, 25)),
    *(f"num{digit}" for digit in range(10)),
    *map(chr, range(ord("!"), ord("~") + 1)),
}
_ALIASES = {
    **dict.fromkeys(("windows", "super", "meta", "cmd", "command"), "win"),
    **{f"arrow{way}": way for way in ("up", "down", "left", "right")},
    "control": "ctrl",
    "return": "enter",
    "\n": "enter",
    "\t": "tab",
    " ": "space",
    "spacebar": "space",
    "escape": "esc",
    "del": "delete",
    "ins": "insert",
    "pgup": "pageup",
    "pgdn": "pagedown",
    "prtsc": "printscreen",
    "menu": "apps",
    "plus": "+",
    "minus": "-",
}


def chord(text: str) -> tuple[str, ...]:
    """`Ctrl+S` as ("ctrl", "s"). In `ctrl++` the second plus is a key."""
    keys = tuple(map(_key, [text] if len(text) == 1 else re.split(r"\+(?=.)", text.strip().lower())))
    if len(keys) > _MAX_CHORD:
        raise InvalidAction(f"at most {_MAX_CHORD} keys can be held at once")
    return keys


def _key(spelling: str) -> str:
    name = spelling if len(spelling) == 1 else spelling.strip()
    name = (name if len(name) == 1 else re.sub(r"[ _]", "", name)).lower()
    name = _ALIASES.get(name, name)
    if name not in _NAMES:
        raise InvalidAction(f"there is no key {spelling[:20]!r}")
    return name
