"""What the checks find."""

from dataclasses import dataclass
from enum import StrEnum


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"
    SKIPPED = "skip"
    FAILED = "FAIL"


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    what: str
    detail: str = ""
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{self.verdict:4}  {self.what}" + (f": {self.detail}" if self.detail else "")
        return line + (f"\n      -> {self.remedy}" if self.remedy else "")


@dataclass(frozen=True)
class ClusterLock:
    """A machine as the running cluster sees it. `elsewhere`: held on another node, where this host's lock is no use."""

    machine: str
    holder: str | None = None
    queue: tuple[str, ...] = ()
    trouble: str | None = None
    elsewhere: bool = False
