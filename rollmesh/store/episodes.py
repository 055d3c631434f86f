"""Episodes as stored: one JSON object each."""

from collections.abc import Iterator, Sequence
from typing import Any

from rollmesh.store.files import FORMAT
from rollmesh.types import Asked, Call, Group, Image, Observation, Outcome, Span

GroupAdvantages = Sequence[Sequence[Sequence[Any]] | None]
"""By group, episode and call. None stands for a group that is not trained on."""


def outcome_record(outcome: Outcome) -> dict[str, Any]:
    return {
        "observation": outcome.observation.text,
        "images": _names(outcome.observation.images),
        "reward": outcome.reward,
        "done": outcome.done,
        "success": outcome.success,
        "valid": outcome.valid,
        "info": outcome.info,
        **_if_any(components=dict(outcome.components), earlier=_messages(outcome.observation.earlier)),
    }


def episode_records(step: int, groups: Sequence[Group], advantages: GroupAdvantages | None) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        by_episode = advantages[number] if advantages else None
        for index, episode in enumerate(group.episodes):
            by_call = by_episode[index] if by_episode else [None] * len(episode.calls)
            yield {
                **_heading(step, number, group),
                "reward": episode.reward,
                "success": episode.success,
                "stop": episode.stop,
                **_whereabouts(episode.machine, episode.spans),
                "system_prompt": episode.opening.system_prompt,
                "tools": episode.opening.tools,
                "observation": episode.opening.observation.text,
                "role": episode.opening.observation.role,
                "images": _names(episode.opening.observation.images),
                **_if_any(components=episode.components, earlier=_messages(episode.opening.observation.earlier)),
                **_if_any(reply_prefix=episode.opening.reply_prefix),
                "turns": [
                    {"reply": turn.reply, "role": turn.outcome.observation.role, **outcome_record(turn.outcome)}
                    | ({"request": _request(turn.asked)} if turn.asked else {})
                    for turn in episode.turns
                ],
                "final": episode.final and outcome_record(episode.final),
                "calls": [_call(call, a) for call, a in zip(episode.calls, by_call, strict=True)],
            }


def fault_records(step: int, groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for number, group in enumerate(groups):
        for fault in group.faults:
            yield {**_heading(step, number, group), "message": fault, **_whereabouts(fault.machine, fault.spans)}


def images_in(groups: Sequence[Group]) -> set[Image]:
    images: set[Image] = set()
    for episode in (episode for group in groups for episode in group.episodes):
        outcomes = [*(turn.outcome for turn in episode.turns), *filter(None, [episode.final])]
        shown = [episode.opening.observation, *(outcome.observation for outcome in outcomes)]
        shown += [message for turn in episode.turns if turn.asked for message in turn.asked.messages]
        images.update(image for one in shown for message in one.messages for image in message.images)
    return images


def _call(call: Call, advantage: Any) -> dict[str, Any]:
    record = {**vars(call), "images": _names(call.images), "advantage": advantage}
    forced, updates = record.pop("forced"), record.pop("updates")
    return record | _if_any(forced=forced and vars(forced), updates=updates)


def _request(asked: Asked) -> dict[str, Any]:
    return {"after": asked.after, "messages": _messages(asked.messages), "tools": asked.tools}


def _messages(messages: Sequence[Observation]) -> list[dict[str, Any]]:
    return [{"role": message.role, "content": message.text, "images": _names(message.images)} for message in messages]


def _if_any(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _heading(step: int, number: int, group: Group) -> dict[str, Any]:
    return {"format": FORMAT, "step": step, "task": group.spec.task, "item": group.spec.item, "group": number}


def _whereabouts(machine: str | None, spans: Sequence[Span]) -> dict[str, Any]:
    return {
        "machine": machine,
        "spans": [
            {"name": span.name, "start": round(span.start, 6), "seconds": round(span.seconds, 6)} for span in spans
        ],
    }


def _names(images: Sequence[Image]) -> list[str]:
    return [image.digest for image in images]
