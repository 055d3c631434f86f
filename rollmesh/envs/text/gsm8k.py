"""Word problems whose answer is a number, in GSM8K's columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, Literal

from rollmesh.config.schema import Count
from rollmesh.data.sources import Source, once
from rollmesh.data.tables import Columns, Row
from rollmesh.envs.text.gsm8k_numbers import last_number, readings
from rollmesh.errors import InputError
from rollmesh.harness.rules import Rules
from rollmesh.types import Observation, Outcome

COLUMNS = Columns(("question", "answer"), aliases={"problem": "question"})
RIGHT, WRONG = 10.0, -0.1


class Settings(Source):
    max_steps: Count | None = None
    """The number of attempts. Without it, the turn limit applies, which is 5 by default."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a bare answer such as `1,234`, and of replies. With null the other rows decide, and failing
    that it is the point. A file that uses both marks, or has semicolons and no telling row, is then refused."""


@dataclass(frozen=True)
class Problem:
    question: str
    answer: Fraction
    mark: str


class Gsm8k(Rules):
    agent_defaults: ClassVar[Mapping[str, Any]] = {
        "system_prompt": "You solve word problems with care.",
        "prompt": "Work out the problem. Your answer is one number.",
        "max_turns": 5,
    }
    splits_answer = False

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        return len(problems_of(Settings.of(config)))

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> list[str]:
        return [problem.question for problem in problems_of(Settings.of(config))]

    @classmethod
    def data_files(cls, config: Mapping[str, Any]) -> list[Path]:
        return Settings.of(config).own_files()

    @classmethod
    def row_prompts(cls, config: Mapping[str, Any]) -> list[str]:
        return cls.row_ids(config)

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int | None:
        return Settings.of(config).max_steps

    def start(self, seed: int) -> Observation:
        problems = problems_of(self.settings)
        self._problem, self._attempts = problems[seed % len(problems)], 0
        return Observation(self._problem.question)

    def act(self, action: str) -> Outcome:
        self._attempts += 1
        number = last_number(action, self._problem.mark)
        if number == self._problem.answer:
            return Outcome(Observation("That is right."), RIGHT, done=True, success=True)
        done = self._attempts == self.settings.max_steps
        verdict = "The answer holds no number." if number is None else "That is wrong."
        seen = Observation(verdict if done else f"{verdict} Try again.", state_key=self._problem.question)
        return Outcome(seen, WRONG, done, valid=number is not None, info={"action_is_effective": True})


@once
def problems_of(settings: Settings) -> Sequence[Problem]:
    rows = list(settings.rows(COLUMNS, "gsm8k.jsonl"))
    golds = [_gold(row) for row in rows]
    shown = {mark for _, values in golds if len(values) == 1 for mark in values}
    problems = []
    for row, (text, values) in zip(rows, golds, strict=True):
        if len(set(values.values())) == 1:
            mark = next(iter(values))
        elif settings.decimal:
            mark = settings.decimal
        elif len(shown) == 1:  # the other rows settle it
            (mark,) = shown
        elif not shown and not row.semicolons:
            mark = "."
        else:
            meanings = " or ".join(f"{float(value):.15g}" for value in sorted(values.values()))
            raise InputError(f"{row.where}: the answer {text} may mean {meanings}. Set decimal to '.' or ','")
        problems.append(
            Problem(row.text("question"), values[mark], settings.decimal or ("," if shown == {","} else "."))
        )
    return problems


def _gold(row: Row) -> tuple[str, dict[str, Fraction]]:
    """The answer's text, and its value under each decimal mark that it can be read with."""
    _, marked, text = row.text("answer").rpartition("####")
    values = readings(text := re.sub(r"\s+", " ", text).strip())
    if not values:
        hint = "" if marked else ". After a worked solution, write #### and the number"
        raise InputError(f"{row.where}: the answer {text[-40:]!r} is not a number{hint}")
    if "." in values and (marked or not isinstance(row.values["answer"], str)):
        values[","] = values["."]  # no spreadsheet has respelled a solution, or a JSON number
    return text, values
