"""Finds the action in a reply. Nothing here evaluates any of it."""

import re
from dataclasses import dataclass

from rollmesh.envs.waa.actions import Action, InvalidAction, Verb
from rollmesh.envs.waa.keys import chord

EDGE = 5
"""Pixels that the pointer keeps from the screen's edges, since a corner trips the fail-safe."""
NOTCHES = {"up": 3, "down": -3}
# Typing takes time. Within these limits it ends before the request does, so a long reply cannot pass for an outage.
MAX_CHARACTERS = 2000
MAX_PASTES = 100

_POINT = ("x", "y")
_SIGNATURES: dict[Verb, tuple[tuple[str, ...], str | None, str]] = {  # numbers, the one word, an example
    Verb.CLICK: (_POINT, None, "x=X, y=Y"),
    Verb.DOUBLE_CLICK: (_POINT, None, "x=X, y=Y"),
    Verb.RIGHT_CLICK: (_POINT, None, "x=X, y=Y"),
    Verb.TYPE: ((), "text", 'text="..."'),
    Verb.KEY: ((), "key", 'key="ctrl+s"'),
    Verb.SCROLL: (_POINT, "direction", 'x=X, y=Y, direction="down"'),
    Verb.DRAG: ((*_POINT, "end_x", "end_y"), None, "x=X, y=Y, end_x=X, end_y=Y"),
    Verb.WAIT: ((), None, ""),
    Verb.DONE: ((), None, ""),
    Verb.FAIL: ((), None, ""),
}

_CALL = re.compile(rf"(?<![A-Za-z0-9_])({'|'.join(Verb)})[ \t]*\(")
_ARGUMENT = re.compile(
    r"""\s*+ (?: (?P<name>[A-Za-z_]\w*+) \s*+ = \s*+ )?
        (?: (?P<raw>r)? (?P<quoted> "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' ) | (?P<bare>[\w.+-]++) )
        \s*+ (?: , | (?=\)) )""",
    re.VERBOSE | re.DOTALL,
)
_CLOSE = re.compile(r"\s*\)")
_NUMBER = re.compile(r"[+-]?(\d++\.?\d*+|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|(.))", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "'": "'"}
_UNTYPABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff]")
_THINK, _THOUGHT = "<think>", "</think>"

Arguments = list[tuple[str | None, str]]


@dataclass(frozen=True)
class Screen:
    width: int
    height: int
    fractional: bool = True

    def pixel(self, x: float, y: float) -> tuple[int, int]:
        limits = (1, 1) if self.fractional else (self.width, self.height)
        if not (0 <= x <= limits[0] and 0 <= y <= limits[1]):
            raise InvalidAction(f"x runs from 0 to {limits[0]}, and y from 0 to {limits[1]}")
        return self._along(x, self.width), self._along(y, self.height)

    def _along(self, value: float, size: int) -> int:
        pixel = int(round(value * size, 6) if self.fractional else value)  # 0.29 * 100 is 28.999...
        return max(EDGE, min(pixel, size - EDGE))


def usage(verb: Verb) -> str:
    return f"{verb}({_SIGNATURES[verb][2]})"


def parse_action(reply: str, screen: Screen) -> Action:
    """The first action after any thinking. Raises `InvalidAction`."""
    verb, arguments = _find_call(reply)
    try:
        return _action(verb, _bind(verb, arguments), screen)
    except InvalidAction as error:
        raise InvalidAction(f"{error}. Write {usage(verb)}") from None


def _find_call(reply: str) -> tuple[Verb, Arguments]:
    if reply.lstrip().startswith(_THINK):
        reply = reply.partition(_THOUGHT)[2]
    if (word := reply.strip()) in (Verb.WAIT, Verb.DONE, Verb.FAIL):
        return Verb(word), []
    start = 0
    while call := _CALL.search(reply, start):
        verb = Verb(call[1])
        arguments, end = _arguments(reply, call.end())
        # A chat template may have opened the thought itself.
        if (start := reply.find(_THOUGHT, end)) >= 0:
            continue
        if arguments is None:
            raise InvalidAction(
                f'check the quotes, commas and ")", and put \\ before an inner quote. Write {usage(verb)}'
            )
        return verb, arguments
    raise InvalidAction(f"the reply holds none of {', '.join(f'{verb}()' for verb in Verb)}")


def _arguments(reply: str, position: int) -> tuple[Arguments | None, int]:
    """The arguments that start at `position`, or None if they are malformed, and how far they could be read."""
    arguments: Arguments = []
    while not _CLOSE.match(reply, position):
        if not (found := _ARGUMENT.match(reply, position)):
            return None, position
        value = found["bare"] or found["quoted"][1:-1]
        arguments.append((found["name"], value if found["raw"] else _unescape(value)))
        position = found.end()
    return arguments, position


def _unescape(text: str) -> str:
    def decode(escape: re.Match[str]) -> str:
        code = escape[1] or escape[2] or escape[3]
        return chr(int(code, 16)) if code else _ESCAPED.get(escape[4], escape[0])  # C:\Users keeps its backslash

    # JSON spells an emoji as two escapes, which this joins.
    return _ESCAPE.sub(decode, text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _bind(verb: Verb, arguments: Arguments) -> dict[str, str]:
    """Named arguments first. Then unnamed numbers fill the coordinates in order, and anything else is the word."""
    numbers, word, _ = _SIGNATURES[verb]
    bound: dict[str, str] = {}
    for name, value in sorted(arguments, key=lambda argument: argument[0] is None):
        if name is None:
            free = [number for number in numbers if number not in bound]
            name = free[0] if free and (word is None or _NUMBER.fullmatch(value)) else word
            if name is None or name in bound:
                raise InvalidAction("too many arguments")
        elif (name := name.lower()) not in (*numbers, word):
            raise InvalidAction(f"there is no argument {name[:20]}")
        elif name in bound:
            raise InvalidAction(f"{name} is given twice")
        bound[name] = value
    return bound


def _action(verb: Verb, bound: dict[str, str], screen: Screen) -> Action:
    def given(name: str) -> str:
        if not bound.get(name):
            raise InvalidAction(f"{name} is missing")
        return bound[name]

    def number(name: str) -> float:
        if not _NUMBER.fullmatch(text := given(name).strip()):
            raise InvalidAction(f"{name} should be a number")
        return float(text)

    names = () if verb is Verb.SCROLL and not bound.keys() & _POINT else _SIGNATURES[verb][0]
    points = tuple(screen.pixel(number(x), number(y)) for x, y in zip(names[::2], names[1::2], strict=True))
    match verb:
        case Verb.TYPE:
            return Action(verb, text=_typable(given("text")))
        case Verb.KEY:
            return Action(verb, keys=chord(given("key")))
        case Verb.SCROLL:
            if (direction := bound.get("direction", "down").lower()) not in NOTCHES:
                raise InvalidAction("direction is up or down")
            return Action(verb, points, notches=NOTCHES[direction])
    return Action(verb, points)


def _typable(text: str) -> str:
    text = re.sub(r"\r\n?", "\n", text)
    if control := _UNTYPABLE.search(text):
        raise InvalidAction(f"the character {control[0]!a} cannot be typed")
    if len(text) > MAX_CHARACTERS or sum(not piece.isascii() for piece in re.split(r"[\n\t]", text)) > MAX_PASTES:
        raise InvalidAction("the text is too long for one action")
    return text
