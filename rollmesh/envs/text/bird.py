"""Questions answered in SQL, in BIRD's columns, and scored by the rows that the query returns."""

import os
import re
import sqlite3
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field

from rollmesh.config.schema import Count, Name, Positive
from rollmesh.data.sources import SAMPLES, Source, once
from rollmesh.data.tables import Columns, Row
from rollmesh.envs.text.bird_database import Database, Query, QueryResult, Runner
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.env import Check
from rollmesh.harness.rules import Rules
from rollmesh.types import Observation, Outcome
from rollmesh.utils.shutdown import in_thread

COLUMNS = Columns(("question", "SQL", "db_id"), ("schema", "evidence"), aliases={"query": "SQL"})
NO_FENCE = -0.5
_FENCE = re.compile(r"```sql(?:ite)?", re.IGNORECASE)


class Settings(Source):
    db_root: Name | None = None
    """The folder that holds `<db_id>/<db_id>.sqlite` or `<db_id>.sqlite`. The suffix `.db` works too."""
    show_evidence: bool = False
    """Adds the row's `evidence` to the question."""
    max_steps: Count | None = None
    """The number of attempts. Without it, the turn limit applies."""
    step_timeout_seconds: Annotated[Positive, Field(le=86_400)] = 30
    """For each query. The task's `timeouts.step` and `timeouts.reset` default to at least a minute more; below it, a
    slow query is a fault."""
    max_rows: Count = 1_000_000
    """The most rows in a result."""
    max_memory_mb: Count = 1024
    """SQLite's memory for a query, sorting included."""


@dataclass(frozen=True)
class Question:
    where: str
    text: str
    schema: str
    gold: str
    database: Database


class Bird(Rules):
    agent_defaults: ClassVar[Mapping[str, Any]] = {
        "system_prompt": "You write SQLite queries.",
        "prompt": "Answer the question with one query, in a block that opens with ```sql and closes with ```.",
        "max_turns": 5,
    }
    splits_answer = False  # in SQL, || joins strings

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)
        self._runner = Runner()

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        return len(questions_of(Settings.of(config)))

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> list[str]:
        return [question.text for question in questions_of(Settings.of(config))]

    @classmethod
    def data_files(cls, config: Mapping[str, Any]) -> list[Path]:
        return Settings.of(config).own_files()

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int | None:
        return Settings.of(config).max_steps

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        broken = await in_thread(lambda: _broken(questions_of(Settings.of(config))))
        problem = f"{len(broken)} cannot run. {'; '.join(broken[:3])}" if broken else None
        return [("gold queries", problem, "Correct or remove those rows. Their episodes are dropped as faults.")]

    def start(self, seed: int) -> Observation:
        questions = questions_of(self.settings)
        question = self._question = questions[seed % len(questions)]
        self._attempts, self._gold = 0, _gold_result(self._query(question.gold))
        if self._gold.error:
            raise EnvFault(f"{question.where}: the gold query failed: {self._gold.error}")
        return Observation(f"Database:\n{question.schema}\n\n{question.text}")

    def act(self, action: str) -> Outcome:
        self._attempts += 1
        sql, closed, _ = action[opened.end() :].partition("```") if (opened := _FENCE.search(action)) else ("", "", "")
        if not closed:
            return Outcome(Observation("The answer holds no ```sql block."), NO_FENCE, done=True, valid=False)
        result = self._runner.run(self._query(sql.rstrip("; \t\r\n")))
        if result.rows == self._gold.rows:
            return Outcome(Observation("The rows are right."), 0.5 ** (self._attempts - 1), done=True, success=True)
        verdict = f"The query failed: {result.error}" if result.error else "The query ran, but its rows are wrong."
        done = self._attempts == self.settings.max_steps
        return Outcome(Observation(verdict), done=done, info={"action_is_effective": not result.error})

    def release(self) -> None:
        self._runner.stop()

    def _query(self, sql: str) -> Query:
        limits = self.settings
        return Query(self._question.database, sql, limits.step_timeout_seconds, limits.max_rows, limits.max_memory_mb)


@once
def _gold_result(query: Query) -> QueryResult:
    return Runner().run(query)


@once
def questions_of(settings: Settings) -> Sequence[Question]:
    if settings.dataset_path and not settings.db_root:
        raise InputError("db_root is missing: give the folder that holds <db_id>/<db_id>.sqlite")
    if settings.db_root and not settings.dataset_path:
        raise InputError("dataset_path is missing: give the questions that go with db_root")
    databases: dict[str, tuple[Database, str]] = {}
    questions = []
    for row in settings.rows(COLUMNS, "bird.jsonl"):
        if (name := row.text("db_id")) not in databases:
            databases[name] = _database(name, settings.db_root, row)
        database, schema = databases[name]
        text = f"Question: {row.text('question')}"
        if settings.show_evidence and (evidence := row.text("evidence", "")):
            text += f"\nHint: {evidence}"
        questions.append(Question(row.where, text, row.text("schema", schema), row.text("SQL"), database))
    return questions


def _database(name: str, root: str | None, row: Row) -> tuple[Database, str]:
    """With its schema."""
    if root is None:
        database = Database(path := SAMPLES / f"bird_{name}.sql", path.read_text("utf-8"))
    elif re.search(r"[/\\\0]", name) or name in (".", ".."):
        raise InputError(f"{row.where}: the db_id {name!r} should be a name, not a path")
    else:
        folder = Path(os.path.expanduser(root)).absolute()
        paths = [place / f"{name}{suffix}" for place in (folder / name, folder) for suffix in (".sqlite", ".db")]
        if not (found := next(filter(os.path.isfile, paths), None)):
            raise InputError(f"{row.where}: there is no database {paths[0]}")
        database = Database(found.resolve())
    try:
        schema = database.schema()
    except sqlite3.Error as error:
        raise InputError(f"{row.where}: {database.path}: {error}") from None
    if not schema:
        raise InputError(f"{row.where}: {database.path} has no tables")
    return database, schema


def _broken(questions: Sequence[Question]) -> list[str]:
    """Gold queries that do not compile. None is run."""
    problems = []
    for database in dict.fromkeys(question.database for question in questions):
        with database.connect() as connection:
            for question in (question for question in questions if question.database is database):
                try:
                    connection.execute(f"EXPLAIN {question.gold}").close()
                except (sqlite3.Error, ValueError) as error:
                    problems.append(f"{question.where}: {error}")
    return problems
