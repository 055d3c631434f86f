"""The ways in which things go wrong. Each class is handled differently, and all survive pickling."""

import errno
import socket

FULL_DISK = errno.ENOSPC, errno.EDQUOT
_HOST_TROUBLE = {*FULL_DISK, errno.EIO, errno.EROFS, errno.ESTALE, errno.EMFILE, errno.ENFILE}
_BUSY_STATUSES = 429, 502, 503, 504


class InputError(Exception):
    """The user asked for something that cannot work. Commands print the message and exit with status 2."""


class RunError(Exception):
    """The run cannot go on, for a known cause. Commands print the message and exit with status 1."""


class Outage(RunError):
    """No episode of a task could be played for `faults.patience` seconds."""


class Disagreement(RunError):
    """The sampler and the learner do not hold the same policy."""


class Lost(RunError):
    """A part of the run has died, or gives no answer. A new one can take its place."""


class LearnerLost(Lost):
    """The Learner's state has gone with one of its workers."""


class CannotHeal(RunError):
    """A lost part could not be replaced."""


class Interrupted(RunError):
    """A signal asked the run to stop."""


class Fault(Exception):
    """Infrastructure failed during an episode, which is retried and never scored."""

    # Of a reset that failed, as in `ResetResult`.
    machine: str | None = None
    reset_seconds = 0.0


class EnvFault(Fault):
    """Raise this from an environment when what it depends on has failed, through no doing of the agent."""


class EnvCrash(Fault):
    """An environment raised some other exception. The agent may have caused it: see the task's `on_crash`."""


class EnvTimeout(Fault):
    """An environment did not answer in time."""


class SampleTimeout(Fault):
    """The sampler did not answer in time."""


class SessionLost(Fault):
    """The process that held an environment has died."""


def is_infrastructure(error: BaseException | None, depth: int = 10) -> bool:
    """A failed connection or a full disk is no doing of the agent's. Libraries wrap those in errors of their own."""
    if error is None or not depth:
        return False
    if isinstance(error, OSError) and error.errno in _HOST_TROUBLE:
        return True
    names = {kind.__name__ for kind in type(error).__mro__}  # httpx's and requests', without importing either
    if isinstance(error, EnvFault | TimeoutError | socket.gaierror) or names & {"ConnectionError", "TransportError"}:
        return True
    return is_infrastructure(error.__cause__ or error.__context__, depth - 1)


def is_busy_server(error: BaseException | None, depth: int = 10) -> bool:
    """A rate limit or a gateway's error, as httpx, requests, aiohttp, urllib and the clients built on them raise it."""
    if error is None or not depth:
        return False
    holders = error, getattr(error, "response", None)
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    busy = any(status in _BUSY_STATUSES for status in statuses)
    return busy or is_busy_server(error.__cause__ or error.__context__, depth - 1)
