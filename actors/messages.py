"""The messages that lead from a client, such as the Collector, through the EnvProxy to a Session.

Each names the type of its reply. Those of an episode travel the whole way, and `session` is that episode's id.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from rollmesh.config.schema import Machine
from rollmesh.types import Outcome, Progress, ResetResult, Transcript
from rollmesh.utils.tracing import Event

Reply = TypeVar("Reply")


class RemoteCall(Generic[Reply]):
    name: ClassVar[str]
    """What traces and error messages call it."""


@dataclass(frozen=True)
class SlotRequest:
    """What an episode needs to be played: a slot for this task, in a process of its own if it is `isolated`."""

    task: str
    isolated: bool


# From a client to the EnvProxy.


@dataclass(frozen=True)
class Open(RemoteCall[bool]):
    """False while there is no slot yet. The client asks again, so that a long wait holds no request open."""

    name = "open"
    session: str
    slot: SlotRequest


@dataclass(frozen=True)
class KeepAlive(RemoteCall[None]):
    """Names all the sessions that the client still uses."""

    name = "keep"
    sessions: frozenset[str]


@dataclass(frozen=True)
class Close(RemoteCall[None]):
    name = "close"
    session: str


# From a client, through the EnvProxy, to a Session.


@dataclass(frozen=True)
class Reset(RemoteCall[ResetResult | None]):
    """With a `slot`, the EnvProxy opens the session first, and replies None for as long as `Open` would reply False."""

    name = "reset"
    session: str
    seed: int
    progress: Progress | None = None
    slot: SlotRequest | None = None


@dataclass(frozen=True)
class Step(RemoteCall[Outcome]):
    name = "step"
    session: str
    reply: str


@dataclass(frozen=True)
class Watch(RemoteCall[bool]):
    """Open while a reply is sampled for a user's own agent. True if the agent gives up, or else False at the `Step`."""

    name = "watch"
    session: str


@dataclass(frozen=True)
class Finish(RemoteCall[Outcome | None]):
    """With `close`, the EnvProxy closes the session before it replies."""

    name = "finish"
    session: str
    close: bool = False


@dataclass(frozen=True)
class ScoreGroup(RemoteCall[list[Outcome | None]]):
    name = "score_group"
    session: str
    seed: int
    episodes: Sequence[Transcript]
    progress: Progress | None = None


# From the EnvProxy to a Session.


@dataclass(frozen=True)
class LoadEnv(RemoteCall[None]):
    """Import the task's environment now, so that the time is not counted against a reset."""

    name = "load"
    task: str


@dataclass(frozen=True)
class CreateEnv(RemoteCall[ResetResult | list[Outcome | None]]):
    """Carries a session's first call, with what the Session needs to make its environment. The reply is that call's."""

    name = "create"
    task: str
    machine: Machine | None
    first: Reset | ScoreGroup


@dataclass(frozen=True)
class CloseEnv(RemoteCall[bool]):
    """The reply says whether every call of the episode was answered."""

    name = "close"
    session: str


@dataclass(frozen=True)
class AcquireMachine(RemoteCall[bool]):
    """Waits for the lease. The reply says whether the machine needs a probe."""

    name = "acquire"
    task: str
    machine: Machine
    ticket: str


@dataclass(frozen=True)
class ProbeMachine(RemoteCall[None]):
    name = "probe"
    task: str
    machine: Machine


@dataclass(frozen=True)
class ReleaseMachine(RemoteCall[None]):
    name = "release"


@dataclass(frozen=True)
class Ping(RemoteCall[None]):
    """Shows that a Session which waits for a lease is not frozen."""

    name = "ping"


@dataclass(frozen=True)
class SessionReply:
    """The result or the exception of call `number`.

    With it come the Session's trace events, the seconds for which calls have had its event loop so far, and the tasks
    that it has found to block.
    """

    number: int
    result: object
    events: Sequence[Event]
    busy: float
    blocking: frozenset[str]


EpisodeCall = Reset | Step | Finish | ScoreGroup
ToProxy = Open | KeepAlive | Close | Watch | EpisodeCall
ToSession = (
    LoadEnv | CreateEnv | Step | Watch | Finish | CloseEnv | AcquireMachine | ProbeMachine | ReleaseMachine | Ping
)
