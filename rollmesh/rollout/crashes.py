"""What follows when an episode fails through its own replies. Dropping it would let it escape a bad score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rollmesh.errors import EnvCrash, EnvTimeout, Fault, SessionLost
from rollmesh.rollout.episode import Attempt
from rollmesh.types import Episode, Observation, Outcome, Stop


@dataclass(frozen=True)
class Failure:
    """A faulty attempt. `isolated` says that it had a process to itself."""

    attempt: Attempt
    fault: Fault
    isolated: bool

    @property
    def is_crash(self) -> bool:
        """A shared process may have died of a neighbour, so only a death alone can be the replies' doing."""
        alone = isinstance(self.fault, SessionLost) and self.isolated
        return bool(self.attempt.suspects) and (isinstance(self.fault, EnvCrash) or alone)


def crashed_again(failures: Sequence[Failure]) -> bool:
    """Whether the last attempt crashed at the same replies as an earlier one."""
    *earlier, last = failures
    alike = [failure for failure in earlier if failure.attempt.suspects == last.attempt.suspects]
    return last.is_crash and any(isinstance(failure.fault, EnvCrash | SessionLost) for failure in alike)


def is_settled(failures: Sequence[Failure]) -> bool:
    """Whether a further attempt would tell nothing. After a death in a shared process, one crash is not enough."""
    *earlier, last = failures
    return crashed_again([*(failure for failure in earlier if failure.is_crash), last])


def is_own_doing(failures: Sequence[Failure], finished: Sequence[Episode]) -> bool:
    """Whether it failed repeatedly at the same replies, while others of its group finished with different ones."""
    replies = failures[-1].attempt.suspects
    always = len(failures) > 1 and all(failure.attempt.suspects == replies for failure in failures)
    if not (replies and finished and (always or crashed_again(failures))):
        return False
    return all(tuple(turn.reply for turn in episode.turns[: len(replies)]) != replies for episode in finished)


def scored_as_failure(failures: Sequence[Failure], finished: Sequence[Episode], on_crash: str) -> Episode | None:
    """The episode after its last attempt; or None, if it is dropped."""
    last = failures[-1]
    if on_crash == "fail":
        in_step = last.attempt.actions and (crashed_again(failures) or (len(failures) == 1 and last.is_crash))
        own_kind = last.is_crash or all(isinstance(failure.fault, EnvTimeout) for failure in failures)
        scored = in_step or (own_kind and is_own_doing(failures, finished))
    else:
        scored = on_crash == "auto" and crashed_again(failures) and is_own_doing(failures, finished)
    return last.attempt.as_failure(str(last.fault)) if scored else None


def with_crashes_last(episodes: Sequence[Episode]) -> list[Episode]:
    """A crash cuts off later penalties, so its final scoring takes away what it has above the group's lowest reward."""
    lowest = min((episode.reward for episode in episodes if episode.stop is not Stop.CRASH), default=None)

    def lowered(episode: Episode) -> Episode:
        if episode.stop is not Stop.CRASH or lowest is None or episode.reward <= lowest:
            return episode
        final = episode.final or Outcome(Observation(""), done=True)
        return replace(episode, final=replace(final, reward=final.reward + lowest - episode.reward))

    return [lowered(episode) for episode in episodes]
