"""Which command may write a folder in a bucket.

pyarrow has no conditional write, so commands never contend for one object. Each writes a claim of its own, numbered
above all before it, and keeps rewriting it. The highest claim holds the folder, and its name says who wrote there last.
"""

import re
import time
import uuid
from dataclasses import dataclass

from rollmesh.errors import InputError, RunError
from rollmesh.store.s3.client import Bucket, Stamp

CLAIMS = ".claims"
BEAT = 4.0
SILENCE = 20.0
"""Seconds without a beat after which a claim's command counts as dead."""


class Displaced(RunError):
    """Another command has taken the folder."""


@dataclass(frozen=True)
class WriterLease:
    bucket: Bucket
    name: str

    @classmethod
    def after(cls, bucket: Bucket, previous: str | None) -> "WriterLease":
        return cls(bucket, f"{CLAIMS}/{_number(previous) + 1 if previous else 1:06d}-{uuid.uuid4().hex}")

    def take(self) -> None:
        """Of two commands that start together, at least one sees the other's claim."""
        self.beat()
        others = _claims(self.bucket).keys() - {self.name}
        if any(_number(name) >= _number(self.name) for name in others):
            self.bucket.delete(self.name)
            raise _taken(self.bucket)
        for name in others:
            self.bucket.delete(name)

    def beat(self) -> None:
        self.bucket.write(self.name, b"held\n")

    def verify(self) -> None:
        names = _claims(self.bucket)
        if self.name not in names or _number(max(names)) > _number(self.name):
            raise Displaced(f"{self.bucket.url} has been taken by another command, or emptied, so this one stops")

    def release(self) -> None:
        self.bucket.write(self.name, b"")


def last_claim(bucket: Bucket) -> str | None:
    return max(_claims(bucket), default=None)


def await_silence(bucket: Bucket, name: str) -> None:
    """Return once the claim is released or dead; refuse if it beats. A wrong clock only displaces its holder."""
    first = stamp = _claims(bucket).get(name)
    deadline = time.monotonic() + min(SILENCE, first.mtime_ns / 1e9 + SILENCE - time.time() if first else 0)
    while stamp and stamp.size and time.monotonic() < deadline:
        time.sleep(BEAT / 8)
        claims = _claims(bucket)
        if max(claims, default=name) != name or ((stamp := claims.get(name)) and stamp.size and stamp != first):
            raise _taken(bucket)


def _claims(bucket: Bucket) -> dict[str, Stamp]:
    return {name: stamp for name, stamp in bucket.files(CLAIMS).items() if re.fullmatch(r"[^/]+/\d+-\w+", name)}


def _number(name: str) -> int:
    return int(name.removeprefix(f"{CLAIMS}/").partition("-")[0])


def _taken(bucket: Bucket) -> InputError:
    return InputError(f"run.dir: another command is running in {bucket.url}")
