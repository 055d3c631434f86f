"""Reasoning Gym's generated problems: one question, one answer."""

import ast
import asyncio
import json
import math
import re
import warnings
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import Field

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Count, Whole
from rollmesh.errors import InputError
from rollmesh.harness.env import Env
from rollmesh.harness.settings import EnvSettings, Names, need_extra
from rollmesh.replies.reader import after_thoughts
from rollmesh.types import Observation, Outcome

# The package scores these by running the answer: with Python's `eval`, or with SymPy's parser, which calls that.
EVALUATED = {"binary_matrix", "n_queens", "spiral_matrix", "string_insertion"}
ARITHMETIC = {"countdown", "puzzle24"}
PARSED = {*ARITHMETIC, "intermediate_integration", "polynomial_multiplication", "simple_integration"}
_FUNCTIONS = "a?(?:sin|cos|tan)h?|sec|csc|cot|exp|log|ln|sqrt|[aA]bs|pi"
_FORMULA = re.compile(rf"(?:[\d\s+\-*/^(),]|\.(?=\d)|(?:{_FUNCTIONS}|[A-Za-z])(?![A-Za-z]))*+")
_MOST_DEGREE = 1000


class Settings(EnvSettings):
    tasks: Annotated[Names, Field(min_length=1)]
    """The generators' names, such as `chain_sum`. Rows take them in turn."""
    size: Annotated[Count, Field(le=1_000_000)] = 2000
    """The rows in all. They are generated as a run starts, so that a repeated question keeps to one side."""
    seed: Whole = 0
    """Another seed gives other rows."""
    kwargs: dict[str, dict[str, Any]] = Field(default={})
    """Each generator's own settings, under its name."""


class ReasoningGym(Env):
    """The answer is what the last `<answer>` tags hold, or else the whole reply."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        return len(_questions(_key(config)))

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> list[str]:
        return _questions(_key(config))

    @classmethod
    def row_prompts(cls, config: Mapping[str, Any]) -> list[str]:
        return _questions(_key(config))

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int:
        return 1

    def system_prompt(self) -> str:
        return "Give your final answer between <answer> and </answer>."

    async def reset(self, seed: int) -> Observation:
        generators = await asyncio.to_thread(_generators, self.settings.model_dump_json())
        index, place = divmod(seed, len(generators))
        self._name, self._generator = self.settings.tasks[place], generators[place]
        self._row = self._generator[index]  # on this thread, since some generators seed Python's shared `random`
        return Observation(self._row["question"])

    async def step(self, reply: str) -> Outcome:
        answer = after_thoughts(reply).rpartition("<answer>")[2].partition("</answer>")[0].strip()
        valid = bool(answer) and is_inert(self._name, answer)
        score = float(await asyncio.to_thread(self._generator.score_answer, answer, self._row)) if valid else 0.0
        components = {self._name: score} if len(self.settings.tasks) > 1 else {}
        return Outcome(Observation(""), score, True, score >= 1, valid, components=components)


def is_inert(task: str, answer: str) -> bool:
    """Whether the task's scoring would run none of the answer as a program."""
    if task not in EVALUATED | PARSED:
        return True
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(answer, mode="eval")
        if task in PARSED:
            lettered = task in ARITHMETIC and re.search("[A-Za-z]", answer)
            return bool(_FORMULA.fullmatch(answer)) and not lettered and _degree(tree) <= _MOST_DEGREE
    except (SyntaxError, ValueError):  # such as a grid of numbers, which `eval` would refuse too
        return task in EVALUATED
    except (RecursionError, MemoryError, OverflowError):
        return False
    plain = ast.Expression, ast.List, ast.Tuple, ast.Constant, ast.Name, ast.Load, ast.UnaryOp, ast.USub
    return all(isinstance(node, plain) for node in ast.walk(tree))


def _degree(node: ast.AST) -> float:
    """A bound on the power to which a formula raises anything. Computing a huge one would freeze the process."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow)):
        return max(map(_degree, ast.iter_child_nodes(node)), default=1)
    parts = list(ast.walk(node.right))
    if any(isinstance(part, ast.Pow | ast.Call) for part in parts):
        return math.inf
    numbers = [
        abs(part.value) for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, int | float)
    ]
    return _degree(node.left) * math.prod(1 + max(number, 1 / (number or 1)) for number in numbers)


def _key(config: Mapping[str, Any]) -> str:
    return Settings.of(config).model_dump_json()


@cache
def _generators(key: str) -> list[Any]:
    need_extra("reasoning-gym", "reasoning_gym")
    from reasoning_gym.factory import DATASETS, create_dataset

    settings = Settings.of(json.loads(key))
    if stray := settings.kwargs.keys() - settings.tasks:
        raise InputError(f"kwargs: {min(stray)!r} is not among the tasks")
    names = DATASETS.keys() - {"composite"}
    for name in set(settings.tasks) - names:
        raise InputError(f"tasks: Reasoning Gym has no {name!r}{nearest(name, sorted(names))}")
    seed = settings.seed * 2**20  # a generator adds the row's number to it
    return [
        create_dataset(name, size=settings.size, seed=seed, **settings.kwargs.get(name, {})) for name in settings.tasks
    ]


@cache
def _questions(key: str) -> list[str]:
    generators = _generators(key)
    places = (divmod(row, len(generators)) for row in range(json.loads(key)["size"]))
    return [generators[place][index]["question"] for index, place in places]
