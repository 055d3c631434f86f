"""A page as text, and the replies that act on it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollmesh.envs.miniwob.browser import HEIGHT, WIDTH
from rollmesh.replies.reader import after_thoughts

Part = Mapping[str, Any]
"""A piece of the page, as page.js gives it. One with a `number` can be acted on."""

KEYS = "Enter", "Tab", "Backspace", "Delete", "Escape", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight", "Control+a"
MOST_TYPED = 500
_NUMBER = r"\[?(\d{1,6})\]?"


class InvalidAction(Exception):
    pass


@dataclass(frozen=True)
class Action:
    """`verb` is click, type, choose, press or wait. Its target is the part with that `number`, or the `point`."""

    verb: str
    number: int | None = None
    point: tuple[int, int] | None = None
    text: str = ""


def as_text(parts: Sequence[Part]) -> str:
    return "\n".join(map(_line, parts))


def _line(part: Part) -> str:
    if "number" not in part:
        return part["text"]
    pieces = [
        f"[{part['number']}]",
        part["kind"],
        part["text"] and f'"{part["text"]}"',
        part.get("checked") and "checked",
    ]
    pieces += [part.get("options") and f"({' | '.join(part['options'])})", part.get("value") and f"= {part['value']}"]
    return " ".join(filter(None, pieces))


def parse(reply: str, parts: Sequence[Part]) -> Action:
    """The action in the first line, after any thoughts."""
    line = after_thoughts(reply).strip().partition("\n")[0].strip()
    verb, _, rest = line.partition(" ")
    verb, rest, targets = verb.lower(), rest.strip(), [part for part in parts if "number" in part]
    if verb == "wait":
        return Action("wait")
    if verb == "press" and (key := next((key for key in KEYS if key.lower() == rest.lower()), None)):
        return Action("press", text=key)
    if verb == "click" and (point := re.fullmatch(r"(\d{1,6})[ ,]+(\d{1,6})", rest)):
        if int(point[1]) >= WIDTH or int(point[2]) >= HEIGHT:
            raise InvalidAction(f"the page is {WIDTH} by {HEIGHT} pixels")
        return Action("click", point=(int(point[1]), int(point[2])))
    if verb == "click":
        return Action("click", _target(rest, targets)["number"])
    if verb == "type" and rest:
        return _typing(rest, targets)
    raise InvalidAction("it should be click, type, press or wait")


def _typing(rest: str, targets: Sequence[Part]) -> Action:
    """Without a number, the text goes where the focus is."""
    numbered = re.fullmatch(_NUMBER + " +(.+)", rest)
    target, text = (_target(numbered[1], targets), _unquoted(numbered[2])) if numbered else ({}, _unquoted(rest))
    if len(text) > MOST_TYPED or not text.isprintable():
        raise InvalidAction(f"type takes up to {MOST_TYPED} printable characters")
    if "options" in target and text not in target["options"]:
        raise InvalidAction("there is no such option")
    return Action("choose" if "options" in target else "type", target.get("number"), text=text)


def _target(name: str, targets: Sequence[Part]) -> Part:
    """By its number; or else by its text, with a control before plain text. A sentence may go on after either."""
    if number := re.match(_NUMBER + r"(?!\w)", name):
        found = [part for part in targets if part["number"] == int(number[1])]
    else:
        named = [part for part in targets if part["text"]]
        found = [part for part in named if name == part["text"] or name.startswith(f'"{part["text"]}"')]
    if not found:
        raise InvalidAction("there is no such element")
    return min(found, key=lambda part: part["kind"] == "text")


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text
