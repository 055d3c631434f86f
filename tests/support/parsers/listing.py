"""How a parser is listed."""

import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from rollmesh.errors import InputError

AWKWARD = [
    *"\0\n\r\t \"'\\{}[]():,=&*!#%-.\xa0\ufeff\u2028\x85é²٣ß\U0001f600",
    *(
        "null",
        "true",
        "NaN",
        "1e999",
        "-1",
        "0",
        "[]",
        "{}",
        "\\ud800",
        "${x}",
        "!!set ",
        "!!bool ",
        "!!timestamp ",
        "2026-13-45",
    ),
    *("9" * 400, "9" * 5000, "[" * 2000, '{"a":' * 2000),
]
"""Pieces that parsers tend to trip over."""


@dataclass(frozen=True)
class Parser:
    """`check` parses a text and asserts what must hold of the result. It may raise `refusals`, and nothing else."""

    check: Callable[[str], object]
    samples: tuple[str, ...]
    refusals: tuple[type[Exception], ...]
    slow: bool

    def run(self, data: bytes) -> None:
        """Bytes that are no UTF-8 arrive as they would on a command line, and `in_file` restores them."""
        with suppress(*self.refusals):
            self.check(data.decode(errors="surrogateescape"))

    @property
    def pieces(self) -> list[str]:
        return sorted({piece for sample in self.samples for piece in split(sample)})


PARSERS: dict[str, Parser] = {}


def parser(*samples, refusals=(InputError,), slow=False):
    """Lists a check. It must accept its `samples`, from which other inputs are derived."""

    def listed(check):
        PARSERS[check.__name__] = Parser(check, samples, refusals, slow)
        return check

    return listed


def split(text):
    return re.findall(r'"[^"\\]{0,30}"|\w+|.', text, re.DOTALL)


def in_file(text, name):
    (path := Path(_scratch().name) / name).parent.mkdir(exist_ok=True, parents=True)
    path.write_bytes(text.encode(errors="surrogateescape"))
    return path


def as_sampled(text):
    """A tokenizer decodes bytes that are no UTF-8 to U+FFFD."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


@cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="parsers-")
