"""Turns the verl-style keys among a command's layers into our own, each in the place where it was given."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from rollmesh.config.compat import objective, rules
from rollmesh.config.compat.keys import CLASS_KEY, split
from rollmesh.config.compat.rule import Line, Settings
from rollmesh.config.compat.table import SHORT_NAMES, TABLE
from rollmesh.config.explain import explain
from rollmesh.config.schema import Config
from rollmesh.config.sources import nested
from rollmesh.errors import InputError

Layer = dict[str, Any]

_REFERENCE = re.compile(r"\$\{(\w+)[.}]")
_SECTIONS = {*Config.model_fields, *(key.split(".")[0] for key in TABLE)}
_UNSET = (None, "???")


@dataclass
class Translation:
    """`layers` are those that were given, with the translated ones between them."""

    layers: list[Layer]
    without_effect: dict[str, str] = field(default_factory=dict)
    assumed: Settings = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)

    def trace(self, message: str) -> str:
        """A message about our keys, with the keys that were typed for them."""
        named = [ours for ours in self.origins if re.search(rf"(?<![\w.]){re.escape(ours)}\b", message)]
        sources = "; ".join(f"{ours} is set by {self.origins[ours]}" for ours in named)
        return f"{message} ({sources})" if named else message


def own_part(merged: Layer, layers: Sequence[Layer]) -> Layer:
    """The merge of these layers, less the verl-style keys, which were only there to be interpolated."""
    return split(merged, _variables(layers))[0]


def translate(
    layers: list[Layer], merge: Callable[[list[Layer]], Layer], draft: Callable[[list[Layer]], Config], training: bool
) -> Translation:
    """`merge` resolves interpolations. `draft` builds a config, for the rules that depend on the rest of it."""
    line, result = Line(layers, training), Translation(layers)
    variables = _variables(layers)
    for rank, layer in enumerate(layers):
        line.ranks |= dict.fromkeys(split(layer, variables)[1], rank)
    if not line.ranks:
        return result
    reasons = _read(split(merge(layers), variables)[1], line, variables)
    _follow_variables(line)
    effects: dict[str, Settings] = {}
    refusals: dict[str, list[str]] = {}  # the keys for each reason, so that one message names them all

    def apply(late: bool) -> None:
        for key, rule in TABLE.items():
            if key in line.values and rule.late == late:
                try:
                    effect = rule.apply(line.values[key], line)
                except InputError as error:
                    refusals.setdefault(str(error), []).append(line.spellings.get(key, key))
                    continue
                if isinstance(effect, str):
                    reasons[key] = effect
                else:
                    effects[key] = effect

    def stacked() -> list[Layer]:
        # Within one file, our own keys win.
        stack = _as_layers(result.assumed)
        for rank, layer in enumerate(layers):
            stack += [layer for key in effects if line.ranks[key] == rank for layer in _as_layers(effects[key])] + [
                layer
            ]
        return stack

    apply(late=False)
    try:
        line.config = draft(stacked())
        result.assumed = rules.assumed(line)
        line.config = draft(stacked())
        apply(late=True)
    except InputError:
        if not refusals:  # otherwise a key that was refused may be why no config can be built
            raise
    if refusals:
        raise InputError("\n".join(f"{', '.join(keys)}: {reason}" for reason, keys in refusals.items()))
    objective.check_discounts(line)

    result.layers = stacked()
    result.without_effect = {line.spellings.get(key, key): reasons[key] for key in line.ranks if key in reasons}
    result.without_effect |= rules.absent_loggers(line)
    result.origins = _origins(effects, line)
    result.assumed = {
        ours: value for ours, value in result.assumed.items() if not (ours in result.origins or line.own(ours))
    }
    return result


def _variables(layers: Sequence[Layer]) -> set[str]:
    """Top-level names that some value interpolates. In tasks, `${...}` is text."""
    values = (value for layer in layers for name, value in layer.items() if name != "tasks")
    return {name for value in values for name in _REFERENCE.findall(repr(value))}


def _follow_variables(line: Line) -> None:
    """A value that interpolates a top-level name counts as given where that name last was."""
    for key, rank in line.ranks.items():
        value: Any = line.layers[rank]
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        names = set(_REFERENCE.findall(repr(value))) - _SECTIONS
        line.ranks[key] = max([rank, *(index for index, layer in enumerate(line.layers) if names & layer.keys())])


def _read(given: dict[str, Any], line: Line, variables: set[str]) -> dict[str, str]:
    """Fill the line with checked values. Returns the keys that no rule will see, each with the reason."""
    reasons = {}
    for short in [key for key in given if key in SHORT_NAMES]:
        value, key = given.pop(short), SHORT_NAMES[short]
        if line.ranks[short] > line.ranks.get(key, -1):
            given[key], line.ranks[key], line.spellings[key] = value, line.ranks[short], short
        elif short not in variables:
            reasons[short] = f"{key} takes its place"
    for key, value in given.items():
        if key.endswith(CLASS_KEY):
            reasons[key] = "it names one of verl's classes"
        elif value in _UNSET:
            reasons[key] = "it has no value"
        else:
            try:
                checker = TypeAdapter(TABLE[key].takes, config=ConfigDict(coerce_numbers_to_str=True))
                line.values[key] = checker.validate_python(value)
            except ValidationError as error:
                raise InputError(explain(error, under=line.spellings.get(key, key))) from None
    return reasons


def _as_layers(settings: Settings) -> list[Layer]:
    return [nested(key.split("."), value) for key, value in settings.items()]


def _origins(effects: Mapping[str, Settings], line: Line) -> dict[str, str]:
    origins = {}
    for key in sorted(effects, key=line.ranks.__getitem__):
        for ours in effects[key]:
            if ours.count(".") == 1 and not line.own(ours, after=key):
                origins[ours] = line.spellings.get(key, key)
    return origins
