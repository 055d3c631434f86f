"""Which figures of metrics.jsonl a service that only appends has yet to get, across resumes."""

import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rollmesh.store.files import FORMAT, read_versioned, to_json, write_atomically

STARTS, SENT = "wandb.json", "wandb-sent.json"


class Mark(NamedTuple):
    """A place in metrics.jsonl: after this many keys of this step's row. Evaluation adds keys to the last row."""

    step: int = -1
    keys: int = 0

    @classmethod
    def after(cls, rows: Sequence[Mapping[str, Any]]) -> "Mark":
        return cls(rows[-1]["step"], len(rows[-1])) if rows else cls()


@dataclass(frozen=True)
class UploadCursor:
    """`starts` has, for each command that ran with W&B, where the rows ended when it began. The rest it did again."""

    id: str
    starts: list[Mark]

    @classmethod
    def read(cls, folder: Path) -> "UploadCursor":
        try:
            stored = read_versioned(folder / STARTS)
            return cls(str(stored["id"]), [Mark(*start) for start in stored["starts"]])
        except (OSError, ValueError, KeyError, TypeError):
            return cls(uuid.uuid4().hex[:12], [])

    @classmethod
    def begin(cls, folder: Path, rows: Sequence[Mapping[str, Any]], resumes: bool) -> "UploadCursor":
        """In the driver, once the folder is rewound to its checkpoint."""
        if not resumes:
            (folder / STARTS).unlink(missing_ok=True)
        cursor = cls.read(folder)
        cursor.starts.append(Mark.after(rows))
        write_atomically(folder / STARTS, to_json({"format": FORMAT, **asdict(cursor)}))
        return cursor

    @property
    def attempt(self) -> int:
        return len(self.starts)

    def still_valid(self, attempt: int, sent: Mark) -> Mark:
        """What that attempt sent, less what a later one has done again."""
        return min([sent, *self.starts[attempt:]])

    def confirmed(self, folder: Path, service: str) -> Mark:
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = read_versioned(folder / SENT)
            if (stored["id"], stored["service"]) == (self.id, service):
                return self.still_valid(stored["attempt"], Mark(*stored["sent"]))
        return Mark()

    def confirm(self, folder: Path, service: str, sent: Mark) -> None:
        """In the logger's process, which may outlive its driver and so has a file of its own."""
        record = {"format": FORMAT, "id": self.id, "service": service, "attempt": self.attempt, "sent": sent}
        write_atomically(folder / SENT, to_json(record))
