"""What counts as a secret, and keeping those that this process knows out of the text that it writes."""

import mmap
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

from rollmesh.errors import Fault, InputError, RunError
from rollmesh.utils.cpython_compat import filter_writes

MASK = "***"
MIN_LENGTH = 8
"""A shorter value is not looked for inside other text, where it would mostly be an ordinary word."""

_NAME = (
    r"pass(?:word|wd|phrase)|secrets?|token|credentials?|auth|authorization|cookies?"
    r"|(?:api|access|secret|private|account|license|subscription)[-_]?keys?"
)
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_NAME}|pass)$|[a-z]password$")
_PLAIN_NAME = re.compile(
    r"(?:^|_)(?:bos|eos|pad|unk|sep|cls|mask|stop|start|end|image|video|think|answer)_token$"
    r"|(?:^|_)(?:to|must|should|on|first|second|last|forward|backward)_pass$"
)
# $NAME, ${NAME}, $(command), <name> and {name} say where a secret goes, and are none.
_FILLED = r"(?!\$\(|(?:\$[A-Z_][A-Z\d_]*|\$\{[\w.:]+\}|<[\w/|-]+>|\{\w+\})(?:[\s\"'`@&,.;]|$))"
_EMBEDDED = re.compile(
    rf"(?<=://)(?P<userinfo>[^\s/?#@:\"']*:{_FILLED}[^\s/?#\"']+|[\w.-]{{16,}})(?=@)"
    rf"|[?&](?i:(?:[\w-]{{0,40}}[-_])?(?:{_NAME}|sig|signature))={_FILLED}(?P<query>[^\s&#\"']+)"
    rf"|(?:--(?!no-)(?:[\w-]{{0,40}}-)?(?:{_NAME})[= ]|sshpass -p ?|(?:PASSWORD|SECRET|TOKEN|API_KEY|ACCESS_KEY)=)"
    rf"['\"]?{_FILLED}(?P<option>[^\s\"'-][^\s\"']*)"
    r"|\b(?:Bearer|Basic) (?P<header>(?=[a-zA-Z_-]*[\d.=])[\w.~+/=-]{16,})"
    r"|\b(?P<issued>(?:hf_|sk-|gh[opsu]_|github_pat_|wandb_v1_)(?=[a-z_-]{0,40}[A-Z\d])[\w-]{20,})"
)

_values: set[str] = set()


@cache
def names_a_secret(name: str) -> bool:
    """For a key of a config, a header or a variable."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _PLAIN_NAME.search(words)


def secret_variables() -> dict[str, str]:
    """Of this process's environment. A path says where a secret is, and is none itself."""
    named = {name: os.environ.get(name, "").strip() for name in list(os.environ) if _secret_variable(name)}
    return {name: value for name, value in named.items() if len(value) >= MIN_LENGTH and not os.path.exists(value)}


def embedded(text: str) -> Iterator[tuple[int, int]]:
    """Where a text holds what shows as a secret by its form, such as a URL's password."""
    return (match.span(match.lastgroup or 0) for match in _EMBEDDED.finditer(text))


def remember(values: Iterable[str]) -> None:
    for value in values:
        parts = {value, value.strip(), value.partition(":")[2]}  # of user:password, a library may show the half
        forms = {form for part in parts for form in (part, unquote(part), repr(part)[1:-1])}
        _values.update(form for form in forms if len(form) >= MIN_LENGTH)


def known() -> list[str]:
    """The longest first, since one may hold another."""
    return sorted({*_values, *secret_variables().values()}, key=len, reverse=True)


def redact(text: str) -> str:
    """For messages and logs: without the known secrets, and without what looks like one."""
    for start, end in reversed(list(embedded(text))):
        text = text[:start] + MASK + text[end:]
    return without(known(), text)


def without(secrets: Sequence[str], value: Any) -> Any:
    """A copy of JSON-like data, with these masked in its text."""
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
    elif isinstance(value, dict):
        return {key: without(secrets, item) for key, item in value.items()}
    elif isinstance(value, list | tuple) and not _token_ids(value):
        return [without(secrets, item) for item in value]
    return value


def guard(stream: TextIO) -> None:
    """Redact all that is written to it. It is changed in place, since libraries' log handlers already hold it."""
    filter_writes(stream, redact)


def scrub(logs: Path) -> None:
    """Mask what native code and child processes wrote past `guard`. In place, since a writer may still append."""
    secrets = [secret.encode(errors="replace") for secret in known()]
    for path in logs.rglob("*.log") if secrets else ():
        with suppress(OSError, ValueError), path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            for secret in secrets:
                at = 0
                while (at := content.find(secret, at)) >= 0:
                    content[at : at + len(secret)] = b"*" * len(secret)
                    at += len(secret)


def _token_ids(value: Sequence[Any]) -> bool:
    """Or their log-probs. They are most of an episode, so they are not gone through."""
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], int | float)


@cache
def _secret_variable(name: str) -> bool:
    return name.startswith("ROLLMESH_SECRET_") or name.endswith(("_KEY", "_KEY_ID")) or names_a_secret(name)


def describe(error: BaseException) -> str:
    """An exception as one short phrase, without secrets."""
    text = redact(str(error).strip())
    if text and isinstance(error, InputError | RunError | Fault):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
