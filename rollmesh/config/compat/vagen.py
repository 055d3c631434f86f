"""Reads VAGEN's `envs:` list as tasks."""

import copy
import random
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from rollmesh.config.explain import explain
from rollmesh.config.schema import Count, Name, Section, Whole
from rollmesh.errors import InputError

SEEDS_KEY = "vagen_seeds"
"""Where an entry's seed keys travel in its task's config. The environment never sees it."""

_ALL_SEEDS = range(2**31)


class Seeds(Section):
    """`seed` is [min, max, uses of each value], [min, max], or [the seed of draws from all seeds]."""

    n_envs: Annotated[Count, Field(le=10**6)]
    seed: Annotated[
        tuple[Whole, ...],
        BeforeValidator(lambda value: [0] if value is None else value if isinstance(value, list | tuple) else [value]),
        Field(min_length=1, max_length=3),
    ] = (0,)
    seed_list: tuple[Whole, ...] | None = None

    @model_validator(mode="after")
    def _enough(self) -> Self:
        if self.seed_list is not None:
            if len(self.seed_list) < self.n_envs:
                raise ValueError(f"n_envs is {self.n_envs}, but seed_list holds {len(self.seed_list)}")
        elif len(self.seed) > 1:
            low, high, *limit = self.seed
            if not low <= high < 2**32:
                raise ValueError(f"seed {list(self.seed)} should run from a minimum up to a maximum below 2^32")
            if limit and (capacity := (high - low + 1) * limit[0]) < self.n_envs:
                raise ValueError(
                    f"n_envs is {self.n_envs}, but seed {list(self.seed)} gives {capacity}: its last number is how "
                    "often each seed may be used"
                )
        return self


class _Entry(Seeds):
    name: Name
    data_source: str | None = None
    config: dict[Any, Any] | None = None
    max_turns: Count = 1
    response_length_per_turn: Count | None = None


def tasks_from(envs: Any, origin: str) -> dict[str, Any]:
    """Each task is named after its entry's `data_source`, or else its `name`."""
    if not (isinstance(envs, list) and envs):
        raise InputError(f"{origin}: envs should list one environment or more")
    tasks: dict[str, Any] = {}
    for index, raw in enumerate(envs):
        try:
            entry = _Entry.model_validate(raw)
        except ValidationError as error:
            raise InputError(f"{origin}: entry {index + 1} of envs: {explain(error, _Entry)}") from None
        name = label = entry.data_source if entry.data_source and entry.data_source != "default" else entry.name
        while name in tasks:
            name = f"{label}-{(index := index + 1)}"
        seeds = entry.model_dump(mode="json", include=set(Seeds.model_fields))
        task = {"env": entry.name, "config": {**(entry.config or {}), SEEDS_KEY: seeds}, "max_turns": entry.max_turns}
        tasks[name] = task | ({"max_tokens": entry.response_length_per_turn} if entry.response_length_per_turn else {})
    return tasks


def own_config(config: Mapping[Any, Any]) -> dict[Any, Any]:
    """What the environment is given: a copy, since its code may change it."""
    return copy.deepcopy({key: value for key, value in config.items() if key != SEEDS_KEY})


def seeds_of(config: Mapping[Any, Any]) -> tuple[int, ...]:
    """A VAGEN entry's seeds, without repeats: one of those could be both held out and trained on."""
    return _draw(Seeds.model_validate(config[SEEDS_KEY])) if config.get(SEEDS_KEY) else ()


@lru_cache(maxsize=32)
def _draw(spec: Seeds) -> tuple[int, ...]:
    if spec.seed_list is not None:
        return tuple(dict.fromkeys(spec.seed_list[: spec.n_envs]))
    draw = random.Random(repr(spec.seed))
    values = _ALL_SEEDS if len(spec.seed) == 1 else range(spec.seed[0], spec.seed[1] + 1)
    if len(spec.seed) == 3:
        drawn = [values[slot % len(values)] for slot in draw.sample(range(len(values) * spec.seed[2]), spec.n_envs)]
    else:
        drawn = draw.choices(values, k=spec.n_envs)
    return tuple(dict.fromkeys(drawn))
