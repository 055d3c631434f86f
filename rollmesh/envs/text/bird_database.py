"""Finds a SQLite database, and runs queries on it behind limits."""

import marshal
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from rollmesh.envs.text import bird_worker
from rollmesh.errors import EnvFault

_START_SECONDS = 60


@dataclass(frozen=True)
class Database:
    path: Path
    script: str = ""
    """The shipped sample is SQL text, from which the database is built in memory."""

    @property
    def uri(self) -> str:
        if self.script:
            return ":memory:"
        # Even read-only, SQLite makes files beside a database in WAL mode, unless told that it cannot change.
        journals = (Path(f"{self.path}-wal"), Path(f"{self.path}-journal"))
        pending = any(file.exists() and file.stat().st_size for file in journals)
        return f"{self.path.as_uri()}?mode=ro" + ("" if pending else "&immutable=1")

    def connect(self) -> closing[sqlite3.Connection]:
        """For statements of our own. One from a model or a data set runs as a `Query`."""
        return closing(bird_worker.connect(self.uri, self.script))

    def schema(self) -> str:
        """Raises sqlite3.Error."""
        with self.connect() as database:
            database.text_factory = lambda data: data.decode(errors="replace")
            wanted = "type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
            return "\n".join(f"{sql};" for (sql,) in database.execute(f"SELECT sql FROM sqlite_master WHERE {wanted}"))


@dataclass(frozen=True)
class QueryResult:
    """Two results have the same `rows` if they hold the same rows as often, in any order."""

    rows: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Query:
    database: Database
    sql: str
    seconds: float
    max_rows: int
    max_memory_mb: int


class Runner:
    """Runs one query at a time, which another thread may stop."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, query: Query) -> QueryResult:
        """What the query is not to blame for raises EnvFault."""
        database, limits = query.database, (query.seconds, query.max_rows, query.max_memory_mb)
        request = marshal.dumps((os.getpid(), database.uri, database.script, query.sql, *limits))
        command, pipe = [sys.executable, "-I", "-S", bird_worker.__file__], subprocess.PIPE
        try:
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as process:
                self._process = process
                try:
                    answer, complaint = process.communicate(request, query.seconds + _START_SECONDS)
                finally:
                    process.kill()
        except (OSError, subprocess.TimeoutExpired) as error:
            raise EnvFault(f"cannot run a query on {database.path}: {error}") from None
        if process.returncode == -signal.SIGALRM:
            return QueryResult(error=f"the query took more than {query.seconds:g} s")
        if process.returncode:
            cause = complaint.decode(errors="replace").strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise EnvFault(f"the process for a query on {database.path} failed: {cause}")
        kind, text = marshal.loads(answer)
        if kind == "fault":
            raise EnvFault(f"{database.path}: {text}")
        return QueryResult(rows=text) if kind == "rows" else QueryResult(error=text)

    def stop(self) -> None:
        if self._process:
            self._process.kill()
