"""Turns a conversation into the calls that an episode would have made, had the model given its replies."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from rollmesh.config import Task
from rollmesh.errors import InputError
from rollmesh.replies.forms import Tools
from rollmesh.rollout.history import in_plain_text, with_recent_images
from rollmesh.rollout.message import Message, images_of
from rollmesh.rollout.render import Renderer
from rollmesh.types import Sample


@dataclass(frozen=True)
class Imitator:
    """The `task` says how replies begin and end, and which pictures and turns stay in the context.

    A reply that has just `max_tokens` tokens needs none to end it.
    """

    renderer: Renderer
    task: Task
    max_tokens: int | None = None

    def calls(
        self, messages: Sequence[Message], imitated: Container[int], tools: Tools | None, prefix: str = ""
    ) -> list[Sample]:
        """One for each message whose place is among the `imitated`. `prefix` is the environment's own."""
        history: list[Message] = []
        samples: list[Sample] = []
        opening, prefix = 0, self.task.reply_prefix or prefix
        for place, message in enumerate(messages):
            if place not in imitated:
                history.append(message)
                continue
            if not history:
                raise InputError("it starts with a reply; put what the model was asked before that")
            opening = opening or len(history)
            sample, reply = self._call(history, message, tools, prefix)
            while (length := self._length(sample)) > self.renderer.model.context:
                replies = [at for at in range(opening, len(history)) if history[at].role == "assistant"]
                if self.task.truncation != "left" or len(replies) < 2:
                    raise InputError(
                        f"it takes {length} tokens, and the context holds {self.renderer.model.context}; shorten it "
                        "or raise model.max_context"
                    )
                del history[opening : replies[1]]
                sample, reply = self._call(history, message, tools, prefix)
            samples.append(sample)
            history.append(reply)
        return samples

    def _call(
        self, history: Sequence[Message], given: Message, tools: Tools | None, prefix: str
    ) -> tuple[Sample, Message]:
        """Also returns the reply as later calls see it."""
        renderer, task = self.renderer, self.task
        shown = with_recent_images(history, task.images.keep)
        if not renderer.takes_tools:
            shown, tools = in_plain_text(shown, tools), None
        elif tools:
            renderer.check_tools()
        prefix = prefix if given.content.startswith(prefix) and not given.thoughts else ""
        suffix = task.reply_suffix if given.content.endswith(task.reply_suffix) else ""
        text = given.content.removeprefix(prefix).removesuffix(suffix)
        context = renderer.render(shown, prefix, tools)
        if prefix:
            ids = (*renderer.encode(text), renderer.written(shown, Message("assistant", "."), tools)[-1])
        else:
            ids = renderer.written(shown, self._in_parts(text, given.thoughts, tools), tools)
        reply = Message("assistant", prefix, renderer.decode(ids[:-1], context), ids[:-1], suffix)
        ids = ids[:-1] if len(ids) - 1 == self.max_tokens else ids
        return Sample(context, ids, (0.0,) * len(ids), 1.0, 0.0, images=images_of(shown)), reply

    def _in_parts(self, text: str, thoughts: str, tools: Tools | None) -> Message:
        """With its thoughts and calls apart where the template has a form for them, whichever form they came in."""
        template = self.renderer.template
        reader = replace(template.reader, thinking=False)
        if thoughts and not reader.tags:
            raise InputError(
                f"it has reasoning_content, and the chat template of {template.name} has no place for thoughts; move "
                "them into the content, or give another model.chat_template"
            )
        reading = reader.read(text, (tools or ()) if reader.form and template.writes_calls else None)
        if not reader.tags or reading.unfinished:
            return Message("assistant", reading.text, tool_calls=reading.calls)
        return Message("assistant", reading.content, tool_calls=reading.calls, thoughts=thoughts or reading.thoughts)

    def _length(self, sample: Sample) -> int:
        return self.renderer.length(sample.context, sample.images) + len(sample.sampled)
