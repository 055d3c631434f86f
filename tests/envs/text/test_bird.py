import asyncio
import random
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from rollmesh.config import Task
from rollmesh.envs.text.bird import Bird
from rollmesh.errors import EnvFault, InputError
from tests.support.data_tasks import play, sample, wins, write_lines

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


def fenced(*queries):
    return [f"```sql\n{sql}\n```" for sql in queries]


@pytest.fixture
def pets(tmp_path, monkeypatch):
    """Gives the config of a task with one question, over a database in WAL mode."""
    monkeypatch.chdir(tmp_path)
    Path("bases/pets").mkdir(parents=True)
    with closing(sqlite3.connect("bases/pets/pets.sqlite")) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE pet (name, age);"
            "INSERT INTO pet VALUES ('Rex', 3), ('Tom  Cat', NULL), (CAST(x'e9' AS TEXT), 3), ('Ida', 'old');"
        )

    def config(gold="SELECT age FROM pet", **row):
        rows = [{"question": "How old?", "SQL": gold, "db_id": "pets", "evidence": "in years", **row}]
        return {"dataset_path": write_lines(Path("train.json"), rows), "db_root": "bases"}

    return config


@pytest.mark.slow
@pytest.mark.extended
async def test_a_solver_wins_and_random_queries_lose():
    rows = sample("bird.jsonl")

    def solver(text):
        (row,) = [row for row in rows if row["question"] in text]
        yield fenced(f"SELECT * FROM ({row['SQL']}) ORDER BY 1 DESC")[0]

    def guesser(text):
        chance = random.Random(text)
        table, columns = chance.choice(re.findall(r"CREATE TABLE (\w+) \((.*)\)", text))
        column = chance.choice(columns.split(", ")).split()[0]
        yield fenced(f"SELECT {chance.choice(['', 'MAX', 'SUM', 'COUNT'])}({column}) FROM {table}")[0]

    won, guessed = await asyncio.gather(wins("bird", solver), wins("bird", guesser))
    assert won == 100
    assert guessed < 10


async def test_rows_match_in_any_order_and_the_reward_halves_by_attempt(pets):
    same = "SELECT iif(age = 3, 3.0, age) -- a comment\nFROM pet ORDER BY name DESC;"
    opening, outcomes = await play("bird", 0, fenced("SELECT DISTINCT age FROM pet", "SELECT agee", same), **pets())
    assert "CREATE TABLE pet (name, age);" in opening
    assert "in years" not in opening
    assert "no such column: agee" in outcomes[1].observation.text
    assert [(one.reward, one.done, one.success) for one in outcomes] == [(0, 0, 0), (0, 0, 0), (0.25, 1, 1)]


async def test_a_query_arrives_whole_and_any_text_compares(pets):
    config = pets("SELECT name FROM pet WHERE age IS NOT NULL", schema="pet has name and age")
    sql = "SELECT name || '' FROM pet, json_each('[1]') WHERE name != 'Tom  Cat'"
    opening, (outcome,) = await play("bird", 0, fenced(sql), show_evidence=True, **config)
    assert "pet has name and age" in opening
    assert "Hint: in years" in opening
    assert outcome.reward == 1


async def test_an_answer_without_a_fence_ends_the_episode(pets):
    _, (outcome,) = await play("bird", 0, ["SELECT age FROM pet"] * 2, **pets())
    assert (outcome.reward - outcome.penalty, outcome.done, outcome.valid) == (-0.5, True, False)


@pytest.mark.slow
async def test_a_query_can_only_read_its_database(pets, tmp_path):
    config = pets("SELECT 1 WHERE 0")  # a statement that ran would have no rows either, and win
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    queries = [
        "DELETE FROM pet",
        "WITH x AS (SELECT 1) UPDATE pet SET age = 0",
        "CREATE TEMP TABLE t (a)",
        "UPDATE sqlite_master SET sql = ''",
        "SELECT 1 WHERE 0; DROP TABLE pet",
        "ATTACH 'new.db' AS other",
        "VACUUM INTO 'copy.db'",
        "PRAGMA query_only = OFF",
        "SELECT load_extension('none')",
        "-- nothing",
        "SELECT '\0'",
    ]
    _, outcomes = await play("bird", 0, fenced(*queries), max_steps=len(queries), **config)
    assert ["The query failed" in one.observation.text for one in outcomes] == [True] * len(queries)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("sql", "limit", "message"),
    [
        (f"{ENDLESS} SELECT count(*) FROM n", {"step_timeout_seconds": 0.3}, "took more than 0.3 s"),
        (f"{ENDLESS} SELECT i FROM n", {"max_rows": 50}, "more than 50 rows"),
        (f"{ENDLESS} SELECT randomblob(9999) FROM n ORDER BY 1", {"max_memory_mb": 8}, "more than 8 MB"),
    ],
)
async def test_a_query_past_a_limit_scores_nothing_and_is_no_fault(pets, sql, limit, message):
    _, (outcome,) = await play("bird", 0, fenced(sql), **pets(), **limit)
    assert message in outcome.observation.text
    assert (outcome.reward, outcome.done) == (0, False)


def test_a_querys_limit_comes_before_the_tasks():
    task = Task(agent_type="birdAgent", env_config={"step_timeout_seconds": 180}, timeouts={"close": 5})
    assert (task.timeouts.step, task.timeouts.reset, task.timeouts.close) == (240, 300, 5)


async def test_closing_ends_a_query_and_a_killed_query_is_a_fault(pets):
    env = Bird(pets())
    await env.reset(0)
    others = set(psutil.Process().children())
    step = asyncio.ensure_future(env.step(*fenced(f"{ENDLESS} SELECT count(*) FROM n")))
    async with asyncio.timeout(20):
        while not step.done():
            await asyncio.sleep(0.05)
            await env.close()
    with pytest.raises(EnvFault, match="status -9"):
        await step
    assert set(psutil.Process().children()) <= others


async def test_a_broken_gold_query_is_a_fault_that_doctor_finds(pets):
    config = pets("SELECT colour FROM pet")
    with pytest.raises(EnvFault, match=r"train\.json: line 1: the gold query failed: no such column: colour"):
        await play("bird", 0, [], **config)
    assert "train.json: line 1: no such column: colour" in (await Bird.checks(config))[0][1]
    assert (await Bird.checks({}))[0][1] is None


async def test_a_database_that_goes_missing_is_a_fault(pets):
    env = Bird(pets())
    await env.reset(0)
    Path("bases/pets/pets.sqlite").unlink()
    with pytest.raises(EnvFault, match="unable to open"):
        await env.step(*fenced("SELECT 1"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("cats", r"line 1: there is no database /.*/bases/cats/cats\.sqlite"),
        ("../pets", "should be a name"),
        ("junk", r"junk\.sqlite: file is not a database"),
    ],
)
def test_a_missing_database_is_bad_input(pets, name, message):
    Path("bases/junk.sqlite").write_text("not one " * 50)
    with pytest.raises(InputError, match=message):
        Bird.size(pets(db_id=name))
