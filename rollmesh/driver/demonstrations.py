"""The demonstrations that a run imitates: all that `data.demos` names, less failures and what is held out."""

import hashlib
from collections import Counter, defaultdict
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
_TELLING_WORDS = 6
"""A held-out prompt of so many words also counts where a message only holds it."""

Words = tuple[str, ...]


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
        return imitator.calls(messages, imitated, demo.tools, demo.reply_prefix)


def _uses_tasks(config: Config) -> bool:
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
    only_one = len(imitators) == 1 and _uses_tasks(config)
    imitators[None] = imitators[config.data.train[0].task] if only_one else Imitator(renderer, Task(env="-"))
    return imitators


class HeldOut:
    """Knows a demonstration by its prompt where a task can list its own, and otherwise by its item.

    One from a task of another name could be of any task here, so its item has to be free in all of them.
    """

    def __init__(self, config: Config, schedule: Schedule) -> None:
        self._tasks, self._any_task = schedule.sizes.keys(), _uses_tasks(config)
        self._rows = {name: set(held_out.tolist()) for name, (_, held_out) in schedule.splits.sides.items()}
        prompts: dict[bool, set[Words]] = {True: set(), False: set()}
        for name, rows in self._rows.items():
            for row, prompt in enumerate(row_prompts(name, config.tasks[name]) or ()):
                prompts[row in rows].add(tuple(prompt.split()))
        # A prompt on both sides tells nothing, as where only the pictures differ.
        self._held_out, self._free = prompts[True] - prompts[False], prompts[False] - prompts[True]
        self._by_start: dict[Words, list[Words]] = defaultdict(list)
        for words in self._held_out:
            self._by_start[words[:_TELLING_WORDS]].append(words)

    def __contains__(self, demo: Demo) -> bool:
        prompts = {tuple(said.message.text.split()) for said in demo.said if said.message.role == "user"}
        if any(words in self._held_out or self._quotes_one(words) for words in prompts - self._free):
            return True
        if demo.item is None or prompts & self._free:
            return False
        names = [demo.task] if demo.task in self._tasks else self._tasks if self._any_task else []
        return demo.item >= FIRST_EVAL_SEED or any(demo.item in self._rows.get(name, ()) for name in names)

    def _quotes_one(self, words: Words) -> bool:
        return any(
            words[start : start + len(prompt)] == prompt
            for start in range(len(words) - _TELLING_WORDS + 1)
            for prompt in self._by_start.get(words[start : start + _TELLING_WORDS], ())
        )
