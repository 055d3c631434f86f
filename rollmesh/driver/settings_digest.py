"""Digests of the settings that decide what is played, and what is learned from it."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rollmesh.config import Config
from rollmesh.rollout.schedule import Schedule
from rollmesh.types import GroupSpec
from rollmesh.utils import redaction

# They say where and how quickly episodes are played, or which rows; and not what an episode on a given row is.
_BESIDE_THE_EPISODE = {"machines", "max_concurrent", "timeouts", "isolated", "placement", "holdout", "select"}
_ADDRESS = re.compile(r"(?:https?|wss?)://[^/\s\"]*")
_FUNCTION = re.compile(r"(?:agent/)?(?P<place>[^:\n]+):[A-Za-z_][\w.]*")


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:16]


class SettingsDigests:
    """`learning` covers all that an update depends on, but for its episodes."""

    def __init__(self, config: Config, schedule: Schedule) -> None:
        self._rows = schedule.keys
        policy = config.model.model_dump(), config.run.init_from, config.dry_run and config.engine.replies
        self._tasks = {
            name: _of_settings(policy, config.rollout.max_staleness, task.model_dump(exclude=_BESIDE_THE_EPISODE))
            for name, task in config.tasks.items()
        }
        sections = config.algorithm, config.reward, config.filter, config.kl, config.critic, config.optim
        length = config.optim.decay != "none" and schedule.steps
        optional = [one for one in (config.imitation, config.teacher, config.replay) if one != type(one)()]
        self.learning = _of_settings(length, *(section.model_dump() for section in (*sections, *optional)))
        if config.demos:
            fades = config.algorithm.name != "sft" and config.imitation.weight and not config.imitation.fade_steps
            self.learning = digest(self.learning, schedule.demos_digest, fades and schedule.steps)

    def of_groups(self, specs: Sequence[GroupSpec]) -> list[str]:
        """A key for each group, under which its episodes are found again while they still apply."""
        keys, copies = [], Counter[GroupSpec]()
        for spec in specs:
            row = int(self._rows[spec.task][spec.item]) if spec.task in self._rows else None
            sampling = spec.seed, spec.n, spec.max_tokens, spec.temperature, spec.max_turns
            keys.append(digest(self._tasks[spec.task], spec.task, spec.item, row, sampling, copies[spec]))
            copies[spec] += 1
        return keys

    def of_step(self, specs: Sequence[GroupSpec]) -> str:
        return digest(self.learning, self.of_groups(specs))


def _of_settings(*settings: Any) -> str:
    """With the user's code that they name. A server may move, and a secret may be replaced."""
    text = json.dumps(redaction.without(redaction.known(), settings), default=str, skipkeys=True)
    return digest(_ADDRESS.sub("", text), list(_sources(settings)))


def _sources(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sources(item)
    elif isinstance(value, str) and (named := _FUNCTION.fullmatch(value)):
        place = named["place"]
        with suppress(OSError, ImportError, ValueError):  # it only looked like a function's name
            if file := place if place.endswith(".py") else getattr(find_spec(place), "origin", None):
                yield hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()
