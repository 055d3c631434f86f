"""What a logger's process is told, and what it must do."""

from dataclasses import dataclass
from typing import Protocol

from rollmesh.loggers.cursor import Mark
from rollmesh.loggers.follow import Entry


@dataclass(frozen=True)
class Job:
    """It travels on the command line, which W&B may record. All else comes from the folder, which holds no secret."""

    folder: str
    kind: str
    name: str
    project: str | None
    group: str | None
    samples: int


class Unreachable(Exception):
    """The service may come back, so opening it is tried again."""


class Sink(Protocol):
    def open(self) -> tuple[Mark, str]:
        """How far the figures are there already, and where to look at them."""

    def write(self, entry: Entry) -> None: ...

    def close(self, sent: Mark) -> None: ...
