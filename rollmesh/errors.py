"""The ways in which things go wrong. Each class is handled differently, and all survive pickling."""

from rollmesh.redaction import redact


class InputError(Exception):
    """The user asked for something that cannot work. Commands print the message and exit with status 2."""


class RunError(Exception):
    """The run cannot go on, for a known cause. Commands print the message and exit with status 1."""


class Outage(RunError):
    """No episode of a task could be played for `faults.patience` seconds."""


class Disagreement(RunError):
    """The sampler and the learner do not hold the same policy."""


class Interrupted(RunError):
    """A signal asked the run to stop."""


class Fault(Exception):
    """Infrastructure failed during an episode, which is retried and never scored."""

    # Of a reset that failed, as in `Opening`.
    machine: str | None = None
    reset_seconds = 0.0


class EnvFault(Fault):
    """Raise this from an environment when what it depends on has failed, through no doing of the agent."""


class EnvCrash(Fault):
    """An environment raised some other exception. The agent may have caused it: see the task's `on_crash`."""


class EnvTimeout(Fault):
    """An environment did not answer in time."""


class SessionLost(Fault):
    """The process that held an environment has died."""


def describe(error: BaseException) -> str:
    """An exception as one short phrase, without secrets."""
    text = redact(str(error).strip())
    if text and isinstance(error, InputError | RunError | Fault):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
