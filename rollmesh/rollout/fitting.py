"""Puts a conversation in a shape that its chat template takes, so that every message reaches the prompt."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from rollmesh.replies.forms import Tools
from rollmesh.replies.reader import THINK
from rollmesh.rollout.message import Message
from rollmesh.rollout.template import ChatTemplate
from rollmesh.types import IMAGE_PLACE


def fitted(
    template: ChatTemplate, messages: Sequence[Message], tools: Tools, has_special_token: Callable[[str], bool]
) -> list[Message]:
    """A reply stays whole where the template allows, so that it keeps the very tokens that were sampled."""
    shaped: list[Message] = []
    at = 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if message.role == "assistant":
            results = []
            while at < len(messages) and messages[at].role == "tool":
                results.append(messages[at])
                at += 1
            stays = (
                message.sampled_ids
                and template.takes_whole_replies
                and (len(results) < 2 or template.takes_parallel_calls)
                and not has_special_token(message.text)
            )
            shaped += _with_results(template, message if stays else _apart(template, message, results, tools), results)
        elif message.role == "tool" and not template.takes_results_alone:
            shaped += as_users([message])
        elif message.role == "system" and not (template.takes_later_system if shaped else template.takes_system):
            if shaped and shaped[-1].role == "system":
                shaped[-1] = _joined(shaped[-1], message, "\n\n")
            else:
                shaped.append(replace(message, role="user"))
        else:
            shaped.append(message)
    return shaped if template.takes_users_in_a_row else _alternating(shaped)


def as_users(results: Sequence[Message]) -> list[Message]:
    """Tools' results as one message of the user's, which is what Qwen's templates make of them."""
    message, *others = (
        replace(result, role="user", content=f"<tool_response>\n{result.content}\n</tool_response>")
        for result in sorted(results, key=lambda result: result.answers or 0)
    )
    for other in others:
        message = _joined(message, other, "\n")
    return [message]


def _apart(template: ChatTemplate, reply: Message, results: Sequence[Message], tools: Tools) -> Message:
    """In thoughts, text and calls. Its calls count as such only if each has a result, as some templates demand."""
    reader, text = replace(template.reader, thinking=False), reply.text
    if reply.tool_calls:
        return reply
    reading = reader.read(text, tools if results and reader.form and template.writes_calls else None)
    if len(reading.calls) != len(results):
        reading = reader.read(text)
    if reader.tags and not (reading.unfinished and reader.tags == THINK):
        thoughts, content = reading.thoughts, reading.content
    else:
        thoughts, content = "", reading.text
    if lead := template.lead:
        content = content.rpartition(lead)[2] if lead.strip() else content.removeprefix(lead)
    if content == text:
        return reply
    return Message("assistant", content, tool_calls=reading.calls, thoughts=thoughts, whole=reply)


def _with_results(template: ChatTemplate, reply: Message, results: list[Message]) -> list[Message]:
    if reply.tool_calls and not template.writes_calls:
        reply = Message("assistant", reply.text)
    if reply.tool_calls and reply.content and not template.takes_text_beside_calls:
        reply = replace(reply, content="", thoughts=f"{reply.thoughts}\n{reply.content}".strip())
    if not (template.takes_results if reply.tool_calls else template.takes_results_alone):
        return [reply, *as_users(results)] if results else [reply]
    if len(reply.tool_calls) < 2 or template.takes_parallel_calls:
        return [reply, *results]
    # Such a template would refuse the others, or leave them out.
    results = [replace(result, answers=None) for result in sorted(results, key=lambda result: result.answers or 0)]
    shaped = []
    for at, call in enumerate(reply.tool_calls):
        shaped.append(replace(Message("assistant", "") if at else reply, tool_calls=(call,), whole=None))
        shaped += results[at : at + 1]
    return shaped + results[len(reply.tool_calls) :]


def _alternating(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    for message in messages:
        if merged and message.role == merged[-1].role == "user":
            merged[-1] = _joined(merged[-1], message, "\n\n")
        else:
            merged.append(message)
    return merged


def _joined(first: Message, second: Message, separator: str) -> Message:
    """Each image stays with its own text."""
    texts = [
        one.content
        if one.content.count(IMAGE_PLACE) == len(one.images)
        else IMAGE_PLACE * len(one.images) + one.content
        for one in (first, second)
    ]
    return replace(first, content=separator.join(texts), images=first.images + second.images)
