"""The table of results."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """A mere measurement neither has `passed` nor failed."""

    what: str
    found: str
    passed: bool | None = None

    def __str__(self) -> str:
        verdict = {None: "", True: "ok", False: "FAILED"}[self.passed]
        return f"| {self.what} | {self.found} | {verdict} |"


HEADER = "| What | Found | |\n|---|---|---|"


def at_most(what: str, limit: float, error: Callable[[], float]) -> Row:
    def judged() -> Row:
        found = error()
        return Row(what, f"{found:.1e}, limit {limit:g}", found <= limit)

    return attempt(what, judged)


def attempt(what: str, row: Callable[[], Row]) -> Row:
    """The GPU is paid for, so one failure does not end the rest."""
    try:
        return row()
    except Exception as error:
        traceback.print_exc()
        return Row(what, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}", False)
