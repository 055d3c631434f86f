"""The demonstrations that a run imitates: all that `data.demos` names, less failures and what is held out."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollmesh.config import Config, Task
from rollmesh.data.demos import Demo, Demos
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.images import prepare_image
from rollmesh.harness.registry import find_env, row_prompts
from rollmesh.rollout.imitation import Imitator
from rollmesh.rollout.message import Message
from rollmesh.rollout.render import Renderer
from rollmesh.rollout.schedule import Schedule
from rollmesh.types import FIRST_EVAL_SEED, Sample
from rollmesh.utils.console import Console

_HELD_OUT = "are of held-out items. To get others from a model, evaluate it with eval.rows=train"
_FAILED = "did not succeed"


class Demonstrations(Sequence[list[Sample]]):
    """Each is rendered once as the run starts, so that none can fail later; and again whenever it is trained on."""

    def __init__(self, config: Config, schedule: Schedule, renderer: Renderer, console: Console) -> None:
        self._imitators = _imitators(config, renderer)
        self._kept: list[tuple[Demos, int]] = []
        held_out, left_out, digest, too_long = HeldOut(config, schedule), Counter[str](), hashlib.sha256(), 0
        for source in map(Demos, config.demos):
            for index in range(len(source)):
                try:
                    demo = source[index]
                    if demo.failed or demo in held_out:
                        left_out[_FAILED if demo.failed else _HELD_OUT] += 1
                        continue
                    calls = self._calls(demo)
                except (InputError, EnvFault) as error:
                    raise InputError(f"data.demos: {source.where(index)}: {error}") from None
                self._kept.append((source, index))
                digest.update(repr([(call.context, call.sampled, call.images) for call in calls]).encode())
                limit = self._imitator(demo).max_tokens
                too_long += any(limit and len(call.sampled) > limit for call in calls)
        reasons = [f"{count} {reason}" for reason, count in left_out.items()]
        if not self._kept:
            raise InputError(f"data.demos: no demonstration is left, since {' and '.join(reasons)}")
        console.say(f"imitating {len(self._kept)} demonstration(s)")
        for reason in reasons:
            console.warn(f"data.demos: some are left out, since {reason}")
        if too_long:
            console.warn(f"data.demos: {too_long} have a longer reply than their task's max_tokens lets the model give")
        self.digest = digest.hexdigest()[:16]

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, number: Any) -> Any:
        source, index = self._kept[number]
        return self._calls(source[index])

    def _imitator(self, demo: Demo) -> Imitator:
        return self._imitators.get(demo.task, self._imitators[None])

    def _calls(self, demo: Demo) -> list[Sample]:
        imitator, messages = self._imitator(demo), []
        for message, thoughts, _ in demo.said:
            images = tuple(prepare_image(image, imitator.task.images) for image in message.images)
            messages.append(Message(message.role, message.text, images=images, thoughts=thoughts))
        if not (imitated := {place for place, said in enumerate(demo.said) if said.imitated}):
            raise InputError("it has no assistant's message to imitate")
        return imitator.calls(messages, imitated, demo.tools)


def _plays(config: Config) -> bool:
    """Otherwise its tasks may have nothing to do with the demonstrations."""
    return config.algorithm.name != "sft" or config.eval.every > 0


def _imitators(config: Config, renderer: Renderer) -> dict[str | None, Imitator]:
    """By task. Under None is the one for any other demonstration: that of the only training task, or a plain one."""
    imitators: dict[str | None, Imitator] = {}
    for entry in config.data.train:
        task = config.tasks[entry.task]
        if task.truncation is None and find_env(task.env).truncates:
            task = task.model_copy(update={"truncation": "left"})
        imitators[entry.task] = Imitator(renderer, task, config.max_tokens(entry))
    only_one = len(imitators) == 1 and _plays(config)
    imitators[None] = imitators[config.data.train[0].task] if only_one else Imitator(renderer, Task(env="-"))
    return imitators


class HeldOut:
    """Knows a demonstration by its prompt where a task can list its own, and otherwise by its item.

    One from a task of another name could be of any task here, so its item has to be free in all of them.
    """

    def __init__(self, config: Config, schedule: Schedule) -> None:
        self._tasks, self._plays = list(schedule.sizes), _plays(config)
        self._rows: dict[str, set[int]] = {}
        self._prompts: dict[str, set[bool]] = {}  # whether each row that has this prompt is held out
        for name, (_, held_out) in schedule.splits.sides.items():
            self._rows[name] = set(held_out.tolist())
            for row, prompt in enumerate(row_prompts(name, config.tasks[name]) or ()):
                self._prompts.setdefault(_plain(prompt), set()).add(row in self._rows[name])

    def __contains__(self, demo: Demo) -> bool:
        prompts = (_plain(said.message.text) for said in demo.said if said.message.role == "user")
        sides = [self._prompts[prompt] for prompt in prompts if prompt in self._prompts]
        if {True} in sides:
            return True
        if demo.item is None or {False} in sides:
            return False
        names = [demo.task] if demo.task in self._tasks else self._tasks if self._plays else []
        return any(
            demo.item in self._rows[name] if name in self._rows else demo.item >= FIRST_EVAL_SEED for name in names
        )


def _plain(prompt: str) -> str:
    return " ".join(prompt.split())
