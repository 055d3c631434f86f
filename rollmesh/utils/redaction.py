"""What counts as a secret, and keeping those that this process knows out of the text that it writes."""

import json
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

KEY_LIKE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_NO_WORD = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^\s<>]+|[^\s<>]{16,}")

_values: set[str] = set()
_guesses: set[str] = set()


@cache
def names_a_secret(name: str) -> bool:
    """For a key of a config, a header or a variable."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower()
    return bool(_SECRET_NAME.search(words)) and not _PLAIN_NAME.search(words)


def secret_variables() -> dict[str, str]:
    """Of this process's environment. A path says where a secret is, and is none itself."""
    named = {name: os.environ.get(name, "").strip() for name in list(os.environ) if _secret_variable(name)}
    return {name: value for name, value in named.items() if _holds_a_secret(name, value)}


def embedded(text: str) -> Iterator[tuple[int, int]]:
    """Where a text holds what shows as a secret by its form, such as a URL's password."""
    return (match.span(match.lastgroup or 0) for match in _EMBEDDED.finditer(text))


def remember(values: Iterable[str], guessed: bool = False) -> None:
    """`guessed` values only look like secrets, by the text around them."""
    for value in values:
        parts = {value, value.strip(), value.partition(":")[2]}  # of user:password, a library may show the half
        forms = {form for part in parts for form in (part, unquote(part), repr(part)[1:-1])}
        (_guesses if guessed else _values).update(form for form in forms if len(form) >= MIN_LENGTH)


def known() -> list[str]:
    """The longest first, since one may hold another."""
    return sorted({*_values, *_guesses, *secret_variables().values()}, key=len, reverse=True)


def certain() -> list[str]:
    """Those to mask in data, where a wrong guess would rewrite a reply: declared ones, and ones that are no word."""
    return [secret for secret in known() if secret in _values or _NO_WORD.fullmatch(secret)]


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


def in_json(secrets: Sequence[str], text: str) -> bool:
    """As a rule there is none, and this search costs far less than a masked copy."""
    return any(json.dumps(secret)[1:-1] in text for secret in secrets)


def guard(stream: TextIO) -> None:
    """Redact all that is written to it. It is changed in place, since libraries' log handlers already hold it."""
    filter_writes(stream, redact)


def scrub(logs: Path) -> None:
    """Mask what native code and child processes wrote past `guard`. In place, since a writer may still append."""
    secrets = [secret.encode(errors="replace") for secret in known()]
    for path in logs.rglob("*.log") if secrets else ():
        with suppress(OSError), path.open("r+b", buffering=0) as file:
            content = file.readall()
            for secret in secrets:
                for match in re.finditer(re.escape(secret), content):
                    os.pwrite(file.fileno(), b"*" * len(secret), match.start())


def _token_ids(value: Sequence[Any]) -> bool:
    """Or their log-probs. They are most of an episode, so they are not gone through."""
    return isinstance(value, tuple) and bool(value) and isinstance(value[0], int | float)


@cache
def _secret_variable(name: str) -> bool:
    return name.startswith("ROLLMESH_SECRET_") or name.endswith(("_KEY", "_KEY_ID")) or names_a_secret(name)


def _holds_a_secret(name: str, value: str) -> bool:
    """`_KEY` alone is as often the name of a column, so there the value has to look like a key too."""
    named = name.startswith("ROLLMESH_SECRET_") or names_a_secret(name) or KEY_LIKE.search(value)
    return bool(named) and len(value) >= MIN_LENGTH and not os.path.exists(value)


def describe(error: BaseException) -> str:
    """An exception as one short phrase, without secrets."""
    text = redact(str(error).strip())
    if text and isinstance(error, InputError | RunError | Fault):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
