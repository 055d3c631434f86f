"""What a rule of the translation table is, and what it may look at."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from rollmesh.config.schema import Config
from rollmesh.errors import InputError

MODEL, ACTOR, REF, ROLLOUT, GYM = (
    f"actor_rollout_ref.{part}" for part in ("model", "actor", "ref", "rollout", "agentgym")
)

Settings = dict[str, Any]
"""Our own dotted keys. Empty for a key that only steers the rule of another."""

Effect = Settings | str
"""What a key sets, or else the reason why it has no effect. A rule refuses a value by raising InputError."""


@dataclass
class Line:
    """The verl-style keys of one command, wherever they were given."""

    layers: Sequence[Mapping[str, Any]]
    training: bool
    values: dict[str, Any] = field(default_factory=dict)
    ranks: dict[str, int] = field(default_factory=dict)  # the last layer that gives each key
    spellings: dict[str, str] = field(default_factory=dict)  # of those that came under one of GRL's short names
    config: Config = field(init=False)  # for late rules: our own keys, and all that the early rules set

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def latest(self, spellings: Sequence[str]) -> Any:
        """The value that was given last under any of these keys."""
        given = [key for key in spellings if key in self.values]
        return self.values[max(given, key=self.ranks.__getitem__)] if given else None

    @property
    def grl(self) -> bool:
        return any(f"rollout.{name}" in self.values for name in ("training", "agent_group_num", "agent_group_size"))

    @property
    def agentgym(self) -> bool:
        marks = (f"{GYM}.", "algorithm.rounds_ctrl.", f"{ROLLOUT}.max_tokens")
        return any(key.startswith(marks) for key in self.values)

    @property
    def verl_agent(self) -> bool:
        marks = ("env.", "algorithm.gigpo.", f"{ACTOR}.use_invalid_action_penalty", f"{ACTOR}.invalid_action_penalty")
        return any(key.startswith(marks) for key in self.values)

    def own(self, ours: str, after: str | None = None) -> bool:
        """Whether this key of ours is given; with `after`, in a place where it wins over that verl-style key."""
        section, name = ours.split(".")
        layers = self.layers[self.ranks[after] if after else 0 :]
        return any(isinstance(part := layer.get(section), dict) and name in part for layer in layers)


@dataclass(frozen=True)
class Rule:
    apply: Callable[[Any, Line], Effect]
    takes: Any = Any
    late: bool = False


def rule(takes: Any, late: bool = False) -> Callable[[Callable[[Any, Line], Effect]], Rule]:
    return lambda apply: Rule(apply, takes, late)


def to(ours: str) -> Rule:
    """The same value under our name."""
    section, name = ours.split(".")
    owner: Any = Config.model_fields[section].annotation
    found = owner.model_fields[name]
    return Rule(lambda value, _: {ours: value}, Annotated[found.annotation, found])


def choice(ours: str, values: Mapping[str, Any]) -> Rule:
    """One of some words, each of which has its counterpart here."""
    words: Any = Literal
    return Rule(lambda value, _: {ours: values[value]}, words[tuple(values)])


def only(inner: Rule, condition: Callable[[Line], Any], otherwise: str) -> Rule:
    return Rule(lambda value, line: inner.apply(value, line) if condition(line) else otherwise, inner.takes, late=True)


def in_training(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """What these rules refuse is no obstacle to a command that trains nothing."""

    def lenient(inner: Rule) -> Rule:
        def apply(value: Any, line: Line) -> Effect:
            try:
                return inner.apply(value, line)
            except InputError:
                if line.training:
                    raise
                return "this command trains nothing"

        return Rule(apply, inner.takes, inner.late)

    return {key: lenient(rule) for key, rule in rules.items()}


def ignored(reason: str) -> Rule:
    return Rule(lambda *_: reason)
