"""An episode as a sequence of things shown and things said, with each click on the screenshot that it aimed at."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollmesh.viewer.records import StoredEpisode, StoredTurn


class Click(NamedTuple):
    """`points` are fractions of the screen. A drag has two."""

    turn: int
    points: list[tuple[float, float]]


@dataclass
class Scene:
    """What the environment showed after turn `number`, where 0 is the opening. `clicks` go on its last image."""

    number: int
    turn: StoredTurn
    clicks: list[Click] = field(default_factory=list)

    @property
    def screen(self) -> int | None:
        """Which of the turn's messages holds its last image."""
        return max((at for at, message in enumerate(self.turn.messages) if message.images), default=None)


def scenes_of(episode: StoredEpisode) -> list[Scene]:
    opening = StoredTurn(
        role=episode.role, observation=episode.observation or "", images=episode.images, earlier=episode.earlier
    )
    scenes, screen = [], None
    for number, turn in enumerate([opening, *episode.turns]):
        if screen and (points := _points(turn.info)):
            screen.clicks.append(Click(number, points))
        scenes.append(Scene(number, turn))
        if scenes[-1].screen is not None:
            screen = scenes[-1]
    return scenes


def share_an_opening(episodes: Sequence[StoredEpisode]) -> bool:
    """Whether several all start with the same text. One with images does not count, since each clicks on its own."""
    if any(one.images or one.earlier or not one.turns or one.turns[0].request for one in episodes):
        return False
    openings = [(one.system_prompt, one.tools, one.role, one.observation) for one in episodes]
    return len(openings) > 1 and all(opening == openings[0] for opening in openings)


def _points(info: Any) -> list[tuple[float, float]]:
    """`info` is the environment's own, so it may be anything."""
    try:
        points = [(float(x), float(y)) for x, y in info["pointer"]]
    except (LookupError, TypeError, ValueError, OverflowError):
        return []
    return points if all(0 <= value <= 1 for point in points for value in point) else []
