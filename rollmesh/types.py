"""The nouns that cross every boundary."""

import asyncio
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple
from weakref import WeakValueDictionary


@dataclass(frozen=True)
class Image:
    """A picture, named by a hash of its pixels. A process holds one copy of it, however often it arrives."""

    digest: str
    size: tuple[int, int]
    png: bytes = field(repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrived, (self.digest, self.size, self.png)


_IMAGES: WeakValueDictionary[str, Image] = WeakValueDictionary()


def _arrived(digest: str, size: tuple[int, int], png: bytes) -> Image:
    return _IMAGES.setdefault(digest, Image(digest, size, png))


IMAGE_PLACE, IMAGE_GONE = "<image>", "(image no longer shown)"


@dataclass(frozen=True)
class Observation:
    """What the agent is shown.

    An image is a PIL image, an array of bytes, a file's content or its path. Images go where the text says `<image>`,
    if it does so once for each, and otherwise before it. `state_key` names the state for GiGPO. `request` is rollmesh's
    own: the chat request, where the environment is a user's agent. `earlier` are further messages, which the model is
    shown before this one; an environment that returns a list of messages gets them filled in.
    """

    text: str
    images: Sequence[Any] = ()
    state_key: str | None = None
    role: str = "user"
    request: Any = field(default=None, repr=False)
    earlier: Sequence["Observation"] = ()

    @property
    def messages(self) -> tuple["Observation", ...]:
        return *self.earlier, self


@dataclass(frozen=True)
class Outcome:
    """What one reply led to. `valid` is false when the reply was no action that the environment knows.

    `penalty` is the part of `reward` that stays out of the normalisation of rewards, and is added after it.
    `components` are named numbers for the metrics, such as the parts of the reward. They change no reward.
    `seconds` is rollmesh's own: how long the step took, without any wait for other episodes.
    """

    observation: Observation
    reward: float = 0.0
    done: bool = False
    success: bool = False
    valid: bool = True
    info: Mapping[str, Any] = field(default_factory=dict)
    penalty: float = 0.0
    components: Mapping[str, float] = field(default_factory=dict)
    seconds: float | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class ResetResult:
    """Everything that an environment says before the first reply; and where and how quickly it was reset.

    `reply_prefix` starts every reply, and `prefill` the first alone.
    """

    observation: Observation
    system_prompt: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    reply_prefix: str = ""
    truncates: bool = False
    machine: str | None = field(default=None, compare=False)
    reset_seconds: float = field(default=0.0, compare=False)
    scores_groups: bool = False
    introduces_tools: bool = False
    prefill: str = ""


FIRST_EVAL_SEED = 2**30
"""Without a size, training seeds lie below this and evaluation seeds from it up."""


BASE_VERSION = -1
"""The weights as they are in `model.path`. Version k, from 0 up, is the learner's weights after k steps."""


Updates = tuple[tuple[int, int], ...]
"""Changes of the weights within a reply: how many tokens had been sampled, and the version that sampled the next."""


class Thread:
    """Stands for one conversation, for as long as it goes on."""


@dataclass(frozen=True)
class Request:
    """A request to the sampler, for weights no older than `min_version`. Temperature 0 is greedy.

    Here and in every other context, one token stands for each of the `images`. The reply ends with the token that
    completes one of `stop`, and keeps to `grammar`, which is in llguidance's Lark syntax.
    """

    prompt: tuple[int, ...]
    max_tokens: int
    temperature: float
    seed: int
    min_version: int = BASE_VERSION
    turn: int = 0
    images: tuple[Image, ...] = ()
    stop: tuple[str, ...] = ()
    grammar: str = ""
    thread: Thread | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Forced:
    """A reply that a grammar had a hand in: all its `ids`, and the place among them of each token that was sampled.

    An id was forced if nothing was sampled at its place, or another token, which the grammar refused.
    """

    ids: tuple[int, ...]
    places: tuple[int, ...]


@dataclass(frozen=True)
class Completion:
    """Sampled ids, a stop token included, with their log-probs at the request's temperature.

    `version` sampled the first. A `refusal` says why the reply could not be kept to its grammar.
    """

    ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    version: int = BASE_VERSION
    forced: Forced | None = None
    refusal: str = ""
    updates: Updates = ()


@dataclass(frozen=True)
class Call:
    """One completion in an episode.

    Its context is the first `shared` tokens of call `parent` (that call's context, then its `reply`), followed
    by `prompt`. `images` are those of the whole context. `cut` says that it ran into a token limit.
    """

    parent: int | None
    shared: int
    prompt: tuple[int, ...]
    sampled: tuple[int, ...]
    logprobs: tuple[float, ...]
    version: int
    temperature: float
    cut: bool = False
    images: tuple[Image, ...] = ()
    forced: Forced | None = None
    updates: Updates = ()

    @property
    def reply(self) -> tuple[int, ...]:
        return self.forced.ids if self.forced else self.sampled

    @property
    def last_version(self) -> int:
        return self.updates[-1][1] if self.updates else self.version

    @property
    def versions(self) -> tuple[int, ...]:
        """Of the weights that sampled each token."""
        versions = (self.version,) * len(self.sampled)
        for place, version in self.updates:
            versions = versions[:place] + (version,) * (len(versions) - place)
        return versions


@dataclass(frozen=True)
class Asked:
    """A request of a user's own agent: the messages and the reply of turn `after`, if any, and then `messages`."""

    after: int | None
    messages: tuple[Observation, ...]
    tools: Sequence[Mapping[str, Any]] | None = None


@dataclass(frozen=True)
class Turn:
    """A reply, and the environment's answer to it. Turn i of an episode is its call i."""

    reply: str
    outcome: Outcome
    asked: Asked | None = None


class Stop(StrEnum):
    """Why a scored episode ended."""

    DONE = "done"
    TURN_LIMIT = "turn_limit"
    TIME_LIMIT = "time_limit"
    CONTEXT_LIMIT = "context_limit"
    CRASH = "crash"


class Span(NamedTuple):
    """A phase of an episode: waiting, resetting, generating, stepping or scoring. `start` is in epoch seconds."""

    name: str
    start: float
    seconds: float


class FailureRecord(str):
    """A fault's message, which also tells where and when its attempt ran."""

    machine: str | None = None
    spans: tuple[Span, ...] = ()


@dataclass(frozen=True)
class Episode:
    """A scored episode. `final` is the environment's final scoring, if it has any.

    `weights` names those of its newest version. An update that is redone after a failure may give that version others.
    """

    opening: ResetResult
    calls: tuple[Call, ...]
    turns: tuple[Turn, ...]
    stop: Stop
    final: Outcome | None = None
    spans: tuple[Span, ...] = field(default=(), compare=False)
    weights: str = field(default="", compare=False)

    @property
    def machine(self) -> str | None:
        return self.opening.machine

    @property
    def reward(self) -> float:
        return sum(turn.outcome.reward for turn in self.turns) + (self.final.reward if self.final else 0.0)

    @property
    def penalty(self) -> float:
        """The part of `reward` that is added after normalisation."""
        return sum(turn.outcome.penalty for turn in self.turns) + (self.final.penalty if self.final else 0.0)

    @property
    def components(self) -> dict[str, float]:
        """Each is summed over the turns and the final scoring."""
        sums: dict[str, float] = {}
        for outcome in (*(turn.outcome for turn in self.turns), *filter(None, [self.final])):
            for name, value in outcome.components.items():
                sums[name] = sums.get(name, 0.0) + value
        return sums

    @property
    def success(self) -> bool:
        if self.stop is Stop.CRASH:
            return False
        return bool(self.turns and self.turns[-1].outcome.success) or bool(self.final and self.final.success)

    def contexts(self) -> Iterator[tuple[int, ...]]:
        return contexts_of(self.calls)


def contexts_of(calls: Sequence[Call]) -> Iterator[tuple[int, ...]]:
    """The whole context of each call of an episode, exactly as the sampler received it."""
    sequences: list[tuple[int, ...]] = []
    for call in calls:
        context = (() if call.parent is None else sequences[call.parent][: call.shared]) + call.prompt
        sequences.append(context + call.reply)
        yield context


@dataclass(frozen=True)
class Transcript:
    """A finished episode, for scoring beside the others of its group. `token_ids` are those of all its replies."""

    turns: tuple[Turn, ...]
    final: Outcome | None
    token_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class Progress:
    """Where the run stands: the step that an episode is played for, of how many; or the step that it evaluates.

    Outside a run, as under `rollmesh play`, both are 0.
    """

    step: int = 0
    steps: int = 0
    evaluating: bool = False


@dataclass(frozen=True)
class GroupSpec:
    """`n` episodes to play on one item. The environment is reset with `item`; sampling seeds derive from `seed`.

    `max_turns` takes the place of the task's own.
    """

    task: str
    item: int
    seed: int
    n: int
    max_tokens: int
    temperature: float
    max_turns: int | None = None
    progress: Progress | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Group:
    """The scored episodes of a spec, and a message for each faulty attempt on the way.

    `dropped_by_replies` counts the dropped episodes that failed each time at replies which no scored one gave.
    """

    spec: GroupSpec
    episodes: tuple[Episode, ...]
    faults: tuple[FailureRecord, ...] = ()
    dropped_by_replies: int = 0

    @property
    def dropped(self) -> int:
        return self.spec.n - len(self.episodes)


class GroupRecord(NamedTuple):
    """How a group of an earlier step went. `successes` are the numbers of those episodes in the step's file."""

    step: int
    task: str
    item: int
    episodes: int
    successes: tuple[int, ...]


@dataclass(frozen=True)
class Played:
    """An episode that has ended, and its number in its group."""

    member: int
    episode: Episode


@dataclass(frozen=True)
class GroupEnd:
    """A group's scored episodes. A number stands for one that is as it was `Played`."""

    members: tuple[int | Episode, ...]
    dropped_by_replies: int = 0

    def refers_only_to(self, played: Container[int]) -> bool:
        return all(member in played for member in self.members if isinstance(member, int))


Entry = Played | FailureRecord | GroupEnd
"""What there is to tell of a group while it is played."""

Written = asyncio.Future[None] | None
"""Done once an entry is on disk. None where nothing writes it."""

Report = Callable[[int, Entry], Written]
"""Takes the place of a group in its batch, and an entry for it."""


@dataclass
class OpenGroup:
    """A group, as far as it has been played."""

    spec: GroupSpec
    episodes: dict[int, Episode] = field(default_factory=dict)
    faults: list[FailureRecord] = field(default_factory=list)
    end: GroupEnd | None = None

    def add(self, entry: Entry) -> None:
        if isinstance(entry, Played):
            self.episodes[entry.member] = entry.episode
        elif not isinstance(entry, GroupEnd):
            self.faults.append(entry)
        elif entry.refers_only_to(self.episodes):  # else one was lost
            self.end = entry

    def all_episodes(self) -> Sequence[Episode]:
        return self.whole().episodes if self.end else list(self.episodes.values())

    def whole(self) -> Group:
        assert self.end
        episodes = (self.episodes[member] if isinstance(member, int) else member for member in self.end.members)
        return Group(self.spec, tuple(episodes), tuple(self.faults), self.end.dropped_by_replies)


@dataclass(frozen=True)
class ForwardResult:
    """For each sampled token of a call: the critic's value before it, and the reference's and teacher's log-probs.

    Each is empty where the run has no such model.
    """

    values: tuple[float, ...] = ()
    reference: tuple[float, ...] = ()
    teacher: tuple[float, ...] = ()


@dataclass(frozen=True)
class Sample:
    """One call as the learner sees it. `group` and `episode` number those within the batch.

    `advantage` is one for all of its tokens, or one for each; `returns` are the critic's targets. Older weights than
    the learner's sampled a `stale` call; where that holds for only some tokens, there is a flag for each.
    A `probe` is compared with the sampler, and not trained on. For a batch that is `recovered`, the sampler does not
    hold the learner's weights, so there may be nothing to compare it by.
    A call with an `imitation` weight is trained on by cross-entropy alone, and its log-probs mean nothing.
    One that is `reused` has been trained on before, and is not compared with the sampler again.
    """

    context: Sequence[int]
    sampled: tuple[int, ...]
    logprobs: tuple[float, ...]
    temperature: float
    advantage: float | tuple[float, ...]
    group: int = 0
    episode: int = 0
    images: tuple[Image, ...] = ()
    reading: ForwardResult = ForwardResult()
    returns: tuple[float, ...] = ()
    stale: bool | tuple[bool, ...] = False
    probe: bool = False
    forced: Forced | None = None
    recovered: bool = False
    imitation: float = 0.0
    reused: bool = False

    @property
    def places(self) -> Sequence[int]:
        """For each sampled token, how many tokens of the reply came before it."""
        return self.forced.places if self.forced else range(len(self.sampled))

    @property
    def inputs(self) -> tuple[int, ...]:
        """All that the model had read when it sampled the last token."""
        return (*self.context, *self.reply_inputs)

    @property
    def reply_inputs(self) -> tuple[int, ...]:
        return self.forced.ids[: self.places[-1]] if self.forced else self.sampled[:-1]


Metrics = dict[str, float]
