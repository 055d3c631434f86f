"""Runs one SQL query, as a process of its own, and prints a digest of its rows.

In a process, a query can be killed in the middle of one long function call, and SQLite's memory limit, which is
global, touches nothing else. This file runs as a script with the standard library alone, to start quickly.
"""

import hashlib
import marshal
import os
import signal
import sqlite3
import sys

_READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_UNSAFE_FUNCTIONS = {"load_extension", "fts3_tokenizer"}
# Any other error says that something is wrong with the file or the host.
_QUERY_ERRORS = {
    sqlite3.SQLITE_ERROR,
    sqlite3.SQLITE_AUTH,
    sqlite3.SQLITE_READONLY,
    sqlite3.SQLITE_TOOBIG,
    sqlite3.SQLITE_MISMATCH,
    sqlite3.SQLITE_RANGE,
}


def connect(uri: str, script: str) -> sqlite3.Connection:
    """A connection that can only read. A `script` builds a database in memory first."""
    database = sqlite3.connect(uri, uri=True, isolation_level=None)
    database.executescript(script)
    database.execute("PRAGMA temp_store = MEMORY")  # so that a sort meets the memory limit, and fills no disk
    database.execute("PRAGMA query_only = ON")
    database.execute("SELECT count(*) FROM sqlite_master").fetchall()
    database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
    database.set_authorizer(_authorize)
    return database


def _authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_FUNCTION and second in _UNSAFE_FUNCTIONS:
        return sqlite3.SQLITE_DENY
    declaring = action == sqlite3.SQLITE_UPDATE and first == "sqlite_master"  # as json_each() does, writing nothing
    return sqlite3.SQLITE_OK if action in _READING or declaring else sqlite3.SQLITE_DENY


def run(database: sqlite3.Connection, sql: str, max_rows: int, max_memory_mb: int) -> tuple[str, str]:
    """("rows", a digest that ignores their order), or ("error", what the query did wrong)."""
    database.text_factory = bytes  # BIRD's databases hold text that is not UTF-8
    total = count = 0
    try:
        cursor = database.execute(sql)
        if cursor.description is None:
            return "error", "there is no query"
        for count, row in enumerate(cursor, 1):
            if count > max_rows:
                return "error", f"the result has more than {max_rows} rows"
            cells = [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
            total += int.from_bytes(hashlib.blake2b(marshal.dumps(cells, 2), digest_size=16).digest())
    except MemoryError:
        return "error", f"the query needs more than {max_memory_mb} MB"
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", None) or sqlite3.SQLITE_ERROR
        if code & 0xFF not in _QUERY_ERRORS:
            raise
        refused = code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY)
        return "error", "only SELECT is allowed" if refused else str(error)[:300]
    return "rows", f"{count}:{total:x}"


def main() -> None:
    parent, uri, script, sql, seconds, max_rows, max_memory_mb = marshal.load(sys.stdin.buffer)
    try:
        database = connect(uri, f"PRAGMA hard_heap_limit = {max_memory_mb * 2**20}; {script}")
        database.set_progress_handler(lambda: os.getppid() != parent, 100_000)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)  # ends this process, whatever it is doing
        answer = run(database, sql, max_rows, max_memory_mb)
        signal.setitimer(signal.ITIMER_REAL, 0)
    except (sqlite3.Error, MemoryError) as error:
        answer = "fault", str(error) or f"opening it takes more than {max_memory_mb} MB"
    marshal.dump(answer, sys.stdout.buffer)


if __name__ == "__main__":
    main()
