"""The first release's calls to the EnvProxy and to a Session: tuples of an operation's name and its arguments."""

from collections.abc import Callable
from typing import Any

from rollmesh.actors import messages

OldCall = tuple[Any, ...]

_TO_PROXY: dict[str, Callable[..., messages.ToProxy]] = {
    "keep": lambda sessions: messages.KeepAlive(frozenset(sessions)),
    "open": lambda session, task, isolated: messages.Open(session, messages.SlotRequest(task, isolated)),
    "begin": lambda session, task, isolated, seed, progress=None: messages.Reset(
        session, seed, progress, messages.SlotRequest(task, isolated)
    ),
    "reset": messages.Reset,
    "step": messages.Step,
    "finish": messages.Finish,
    "end": lambda session: messages.Finish(session, close=True),
    "close": messages.Close,
}
_TO_SESSION: dict[str, Callable[..., messages.ToSession]] = {
    "load": messages.LoadEnv,
    "reset": lambda session, task, machine, *item: messages.CreateEnv(task, machine, messages.Reset(session, *item)),
    "step": messages.Step,
    "finish": messages.Finish,
    "close": messages.CloseEnv,
    "acquire": messages.AcquireMachine,
    "probe": messages.ProbeMachine,
    "release": messages.ReleaseMachine,
    "ping": messages.Ping,
}


def to_proxy(call: messages.ToProxy | OldCall) -> messages.ToProxy:
    return _TO_PROXY[call[0]](*call[1:]) if isinstance(call, tuple) else call


def to_session(call: messages.ToSession | OldCall) -> messages.ToSession:
    return _TO_SESSION[call[0]](*call[1:]) if isinstance(call, tuple) else call


async def call_proxy(self: Any, operation: str, limit: float, *arguments: Any) -> Any:
    """`RemoteSession.call`."""
    return await self.send(limit, to_proxy((operation, self.id, *arguments)))


async def call_session(self: Any, label: str, limit: float, *call: Any) -> Any:
    """`Host.call`."""
    return await self.send(label, limit, to_session(call))


async def wait_for_session(self: Any, label: str, limit: float, silence: float, *call: Any) -> Any:
    """`Host.wait`."""
    return await self.send_with_pings(label, limit, silence, to_session(call))
