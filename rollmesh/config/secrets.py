"""Secrets in a config. Written out, each is `${secret:NAME}`, which loading fills from the variable NAME."""

import os
import re
from collections.abc import Callable
from typing import Any

from rollmesh.utils import redaction

Path = tuple[Any, ...]

REFERENCE = re.compile(r"\$\{secret:([A-Za-z_]\w*)(,int)?\}")
_FROM_OMEGACONF = re.compile(r"\$\{oc\.env:([A-Za-z_]\w*)\}")
_WORD_LIKE = re.compile(r"[A-Za-z_-]{,15}")
_MODEL_TOKEN = re.compile(r"<[^<>]+>|\[[\w/]+\]")
# Only inside these does the user choose the keys. A task may well be called "auth".
_FREE_FORM = {"config", "vllm", "chat_template_kwargs", "processor_kwargs"}

_referred_to: set[str] = set()
_as_given: dict[tuple[Any, Any], str] = {}
"""For each key and value that references were filled in for, the text that held them.

Text around a reference tells the value by itself and has the key None, since the schema may move it to another.
"""


def filled(raw: Any) -> Any:
    """With each reference replaced, where its variable is set. From here on, this process knows the secrets."""

    def fill(path: Path, value: str | int) -> str | int:
        if not isinstance(value, str):
            return value
        # Other interpolations stay text in a task. Nobody means that of a password.
        given = _FROM_OMEGACONF.sub(r"${secret:\1}", value) if _under_secret_key(path, value) else value
        _referred_to.update(names := [name for name, _ in REFERENCE.findall(given)])
        redaction.remember(os.environ.get(name, "") for name in names)
        result: str | int = REFERENCE.sub(lambda match: os.environ.get(match[1]) or match[0], given)
        if result != given:
            whole = REFERENCE.fullmatch(given)
            result = int(result) if whole and whole[2] and re.fullmatch(r"-?\d+", str(result)) else result
            _as_given[path[-1] if whole else None, result] = given
        return result

    def declare(path: Path, value: str | int) -> str | int:
        if _under_secret_key(path, value) and not REFERENCE.search(str(value)):
            redaction.remember([str(value)])
        return value

    raw = _mapped(_mapped(raw, fill), declare)
    redaction.remember(concealed(raw)[1].values(), guessed=True)
    return raw


def concealed(raw: Any) -> tuple[Any, dict[str, str]]:
    """With a reference in place of each secret; and the variables to set for those that were given literally."""
    variables: dict[str, str] = {}
    is_set = redaction.secret_variables() | {name: os.environ[name] for name in _referred_to if os.environ.get(name)}
    exported = {value: name for name, value in sorted(is_set.items(), reverse=True)}
    own = {value for name, value in is_set.items() if name in _referred_to}

    def refer(path: Path, secret: str | int) -> str:
        own.add(str(secret))
        if not (name := exported.get(str(secret))):
            name = re.sub(r"[^A-Z0-9]+", "_", "_".join(map(str, ("ROLLMESH_SECRET", *path))).upper())
            while name in variables:
                name += "_NEXT"
            variables[name], exported[str(secret)] = str(secret), name
        return f"${{secret:{name}{',int' if isinstance(secret, int) else ''}}}"

    def by_form(path: Path, text: str) -> str:
        for start, end in reversed(list(redaction.embedded(text))):
            text = text[:start] + refer(path, text[start:end]) + text[end:]
        return text

    def find(path: Path, value: str | int) -> str | int:
        value = _as_given.get((path[-1], value)) or _as_given.get((None, value), value)
        if value != "" and _under_secret_key(path, value) and not REFERENCE.search(str(value)):
            return refer(path, value)
        return _between_references(value, lambda text: by_form(path, text)) if isinstance(value, str) else value

    def find_again(path: Path, value: str | int) -> str | int:
        """Where one that is known by now also stands in other text, such as a prompt or a command."""
        # A password such as "postgres" is also a task's name or part of a path, which must not change along with it.
        in_task = path[0] == "tasks" and path[2:] != ("env",)
        words = own if in_task or _FREE_FORM.intersection(path) else ()
        wanted = [secret for secret in long if secret in words or not _WORD_LIKE.fullmatch(secret)]
        if not (wanted and isinstance(value, str)):
            return value
        again = re.compile("|".join(map(re.escape, wanted)))
        return _between_references(value, lambda text: again.sub(lambda match: refer(path, match[0]), text))

    raw = _mapped(raw, find)
    long = sorted((value for value in exported if len(value) >= redaction.MIN_LENGTH), key=len, reverse=True)
    return _mapped(raw, find_again), variables


def unfilled(raw: Any) -> dict[str, str]:
    """The variables that a loaded config still needs, each with a key that refers to it."""
    missing: dict[str, str] = {}

    def note(path: Path, value: str | int) -> str | int:
        for name, _ in REFERENCE.findall(str(value)):
            missing.setdefault(name, ".".join(map(str, path)))
        return value

    _mapped(raw, note)
    return missing


def _under_secret_key(path: Path, value: str | int) -> bool:
    names = [name for name in path[2 if path[0] == "tasks" else 1 :] if isinstance(name, str)]
    first = next((index for index, name in enumerate(names) if name in _FREE_FORM), len(names))
    own = names[first + 1 :]
    if isinstance(value, int):  # a number among credentials is a port or a limit
        return bool(own) and own[-1].lower().endswith(("password", "passwd"))
    if own and own[-1].lower().endswith("token") and _MODEL_TOKEN.fullmatch(value):
        return False
    # "key" alone is as often the name of a column.
    key_like = bool(own and own[-1].lower().endswith("key") and redaction.KEY_LIKE.fullmatch(value))
    return key_like or any(map(redaction.names_a_secret, own))


def _between_references(text: str, change: Callable[[str], str]) -> str:
    parts, done = [], 0
    for match in REFERENCE.finditer(text):
        parts += [change(text[done : match.start()]), match[0]]
        done = match.end()
    return "".join([*parts, change(text[done:])])


def _mapped(value: Any, change: Callable[[Path, str | int], Any], path: Path = ()) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_mapped(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(path, value) if isinstance(value, str | int) and not isinstance(value, bool) else value
