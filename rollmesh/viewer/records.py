"""A run's stored records, as far as the pages use them. What does not fit these types counts as damaged."""

import json
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")


@dataclass(slots=True)
class StoredSpan:
    name: str
    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds


@dataclass(slots=True)
class StoredMessage:
    role: str
    content: str = ""
    images: list[str] = field(default_factory=list)


@dataclass(slots=True)
class StoredRequest:
    """What a user's own agent sent: the conversation up to the reply of turn `after`, if any, and then `messages`."""

    after: int | None = None
    messages: list[StoredMessage] = field(default_factory=list)
    tools: Any = None


@dataclass(slots=True)
class StoredTurn:
    """Also the final scoring, which has no reply. In older runs, `info` is whatever the environment gave."""

    reply: str = ""
    role: str = "user"
    observation: str = ""
    images: list[str] = field(default_factory=list)
    reward: float = 0.0
    done: bool = False
    success: bool = False
    valid: bool = True
    info: Any = None
    request: StoredRequest | None = None
    earlier: list[StoredMessage] = field(default_factory=list)
    components: dict[str, float | None] = field(default_factory=dict)

    @property
    def messages(self) -> list[StoredMessage]:
        """All that the environment showed."""
        return [*self.earlier, StoredMessage(self.role, self.observation, self.images)]


@dataclass(slots=True)
class StoredForced:
    ids: list[int]
    places: list[int]


@dataclass(slots=True)
class StoredCall:
    parent: int | None = None
    shared: int = 0
    prompt: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    version: int = -1
    temperature: float = 1.0
    cut: bool = False
    images: list[str] = field(default_factory=list)
    advantage: float | None = None
    forced: StoredForced | None = None

    @property
    def reply(self) -> list[int]:
        return self.forced.ids if self.forced else self.sampled


@dataclass(slots=True)
class Head:
    """What an episode's line starts with."""

    task: str
    item: int
    group: int
    reward: float
    success: bool
    stop: str
    machine: str | None = None


@dataclass(slots=True)
class StoredEpisode(Head):
    """No page relies on its calls and its turns pairing up."""

    spans: list[StoredSpan] = field(default_factory=list)
    system_prompt: str | None = None
    tools: Any = None
    observation: str | None = None
    role: str = "user"
    images: list[str] = field(default_factory=list)
    turns: list[StoredTurn] = field(default_factory=list)
    final: StoredTurn | None = None
    calls: list[StoredCall] = field(default_factory=list)
    earlier: list[StoredMessage] = field(default_factory=list)
    components: dict[str, float | None] = field(default_factory=dict)

    @property
    def advantage(self) -> float | None:
        """The mean over its calls."""
        known = [call.advantage for call in self.calls if call.advantage is not None]
        return sum(known) / len(known) if known else None

    @property
    def invalid(self) -> int:
        return sum(not turn.valid for turn in self.turns)

    @property
    def cut(self) -> int:
        return sum(call.cut for call in self.calls)


@dataclass(slots=True)
class StoredFault:
    task: str
    item: int
    group: int
    message: str
    machine: str | None = None
    spans: list[StoredSpan] = field(default_factory=list)


@dataclass(slots=True)
class StoredDiagnosis:
    name: str
    message: str
    remedy: str | None = None


@dataclass(slots=True)
class Evaluated:
    step: int = 0
    episodes: int = 0
    success_rate: float | None = None
    reward_mean: float | None = None


@dataclass(slots=True)
class Summary:
    status: str = "unknown"
    steps: int = 0
    episodes: int = 0
    faults: int = 0
    dropped: int = 0
    reward_mean: float | None = None
    success_rate: float | None = None
    eval: dict[str, Evaluated] = field(default_factory=dict)
    time: dict[str, float] = field(default_factory=dict)
    diagnoses: list[StoredDiagnosis] = field(default_factory=list)


@dataclass(slots=True)
class Marker:
    format: int
    kind: str


@dataclass(slots=True)
class StoredTrial:
    point: dict[str, Any]
    status: str


@dataclass(slots=True)
class Sweep:
    trials: dict[str, StoredTrial]


def parse(kind: type[T], text: bytes) -> T | None:
    validator = _validator(kind)  # type: ignore[arg-type]
    try:
        return validator.validate_json(text)
    except ValueError:  # unlike Python's own parser, the quick one refuses half of a surrogate pair
        try:
            return validator.validate_python(json.loads(text))
        except (ValueError, RecursionError):
            return None


def parse_head(line: bytes) -> Head | None:
    """Spares the kilobytes behind the head, where the line is whole and laid out as the store writes it."""
    if line.endswith(b"}\n"):
        for key in (b', "spans": ', b', "system_prompt": '):
            if (end := line.find(key, 0, 1000)) > 0 and (head := parse(Head, line[:end] + b"}")):
                return head
    return parse(Head, line)


@cache
def _validator(kind: type) -> Any:
    return TypeAdapter(kind).validator
