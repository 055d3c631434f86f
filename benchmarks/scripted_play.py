"""Plays episodes by a function in place of a model, for demonstrations and chance levels."""

import io
from collections.abc import Callable, Iterable
from pathlib import Path

from rollmesh.config import Task
from rollmesh.rollout.play import Player, play
from rollmesh.store.chats import append_chat
from rollmesh.types import Episode, Group, GroupSpec, Outcome

Script = Callable[[int, list[str]], str]
"""The next reply, from the seed and the observations so far."""


class _Scripted(Player):
    def __init__(self, script: Script, seed: int) -> None:
        super().__init__(io.StringIO(), io.StringIO(), as_json=False)
        self._script, self._seed, self._seen = script, seed, list[str]()

    def show(self, outcome: Outcome) -> None:
        self._seen.append(outcome.observation.text)

    async def reply(self) -> str:
        return self._script(self._seed, self._seen)


async def played(name: str, task: Task, script: Script, seeds: Iterable[int]) -> dict[int, Episode]:
    return {seed: await play(name, task, seed, _Scripted(script, seed)) for seed in seeds}


async def record(out: Path, name: str, task: Task, script: Script, seeds: Iterable[int]) -> None:
    """As `rollmesh play --record` would."""
    episodes = await played(name, task, script, seeds)
    out.unlink(missing_ok=True)
    for seed, episode in episodes.items():
        assert episode.success, f"the script fails at seed {seed}"
        append_chat(out, Group(GroupSpec(name, seed, 0, 1, 0, 0.0), (episode,)))
