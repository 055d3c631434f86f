"""Answers chat requests through a `Chat`, and knows its own replies when they come back in later requests."""

import asyncio
import hashlib
from collections import defaultdict
from dataclasses import replace

from rollmesh.config import Task
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.images import count_pixels, prepare_image
from rollmesh.replies.calls import ToolCall
from rollmesh.rollout.chat import Chat, ContextFull, Options
from rollmesh.rollout.history import in_plain_text, with_recent_images
from rollmesh.rollout.render import Message
from rollmesh.types import Asked, Image, Observation, Outcome
from rollmesh.web.openai.request import ChatRequest, Said
from rollmesh.web.openai.response import Answer, as_message, completed, refused, too_long
from rollmesh.web.server import Refusal

_Form = tuple[str, tuple[ToolCall, ...]]
"""A reply as a client has it: its content and its tool calls."""


class Conversation:
    """The dialogue of a user's own agent. A `place` is a hash of all the messages before some point."""

    def __init__(self, task: Task, chat: Chat) -> None:
        self.asked: Asked | None = None
        self._task, self._chat = task, chat
        self._images: dict[bytes, Image] = {}
        self._known: dict[tuple[int | None, _Form], Message] = {}  # under None, the latest at any place
        self._replies: dict[int, list[Message]] = defaultdict(list)
        self._turn_ending: dict[int, int] = {}
        self._latest: tuple[int, Message, Message, dict[_Form, Message]] | None = None

    async def reply(self, observation: Observation) -> Answer:
        self.asked = self._latest = None
        try:
            return await self._answer(observation.request)
        except ContextFull:
            return too_long()
        except InputError as error:  # of the chat template, or about an image or a schema
            return refused(Refusal(400, "invalid_request", str(error)))

    def settle(self, outcome: Outcome) -> bool:
        """A reply that the agent never got had no part in its reward, and is not trained on."""
        if not self._latest:
            return False
        if outcome.info.get("unheard"):
            self._chat.retract()
            return False
        place, sampled, whole, forms = self._latest
        self._replies[place].append(sampled)
        self._known |= {(where, form): one for form, one in forms.items() for where in (place, None)}
        self._turn_ending[_after(place, whole)] = len(self._chat.calls) - 1
        return True

    async def _answer(self, request: ChatRequest) -> Answer:
        if request.tools:
            self._chat.check_tools()
        messages, places = [], [0]
        call_ids: tuple[str, ...] = ()
        for said in request.history:
            call_ids = said.call_ids if said.role == "assistant" else call_ids
            messages.append(await self._message(said, places[-1], call_ids))
            places.append(_after(places[-1], messages[-1]))
        prefix = request.prefill or self._task.reply_prefix
        if prefix and request.shape:
            what = "a last assistant message" if request.prefill else "the task's reply_prefix"
            raise InputError(f"{what} cannot start a reply under a forced tool_choice or a response_format")
        begun = self._recognised(request.messages[-1], places[-1]) if request.prefill else None
        shown, tools = with_recent_images(messages, self._task.images.keep), request.tools or None
        if not self._chat.takes_tools:
            shown, tools = in_plain_text(shown, tools), None

        options = Options(request.max_tokens, request.stop, begun, request.shape)
        sampled = await self._chat.complete(shown, prefix, tools, options)

        stops = [at for stop in request.stop if (at := sampled.sampled_text.find(stop)) >= 0]
        text = prefix + sampled.sampled_text[: min(stops, default=None)]
        reply = self._chat.reader.reply(text)
        content, calls = as_message(request, reply)
        alone = self._chat.restate(replace(sampled, content=""), content)
        taken_apart = calls or (self._chat.reader.tags and not request.prefill)
        if begun and begun.sampled_ids and not begun.suffix:
            ids = begun.sampled_ids + sampled.sampled_ids
            sampled = Message("assistant", begun.content, begun.sampled_text + sampled.sampled_text, ids)
        whole = self._chat.restate(sampled, text)
        # An agent may send the reply back as it got it, or behind its prefill.
        forms = {(content, calls): whole if taken_apart else alone, (request.prefill + content, calls): whole}
        self._latest = places[-1], sampled, whole, forms

        start = max((index for index, place in enumerate(places) if place in self._turn_ending), default=0)
        new = (Observation(message.text, message.images, role=message.role) for message in messages[start:])
        self.asked = Asked(self._turn_ending.get(places[start]), tuple(new), request.tools or None)
        return completed(request, reply, self._chat.calls[-1].cut, self._chat.usage)

    async def _message(self, said: Said, place: int, call_ids: tuple[str, ...]) -> Message:
        """`call_ids` are those of the last reply, whose results may come in any order."""
        if said.role == "assistant":
            return self._recognised(said, place)
        images = tuple([await self._image(image) for image in said.images])
        answers = next((call_ids.index(one) for one in said.call_ids if call_ids.count(one) == 1), None)
        return Message(said.role, said.content, images=images, answers=answers)

    def _recognised(self, said: Said, place: int) -> Message:
        """An assistant's message, with as many of the ids that were sampled for it as its text still holds."""
        form = said.content, said.tool_calls
        if not (found := self._known.get((place, form)) or self._known.get((None, form))):
            edited = (
                [] if said.tool_calls else [self._chat.restate(reply, said.content) for reply in self._replies[place]]
            )
            foreign = Message("assistant", said.content, tool_calls=said.tool_calls, thoughts=said.thoughts)
            found = max([foreign, *edited], key=lambda one: len(one.sampled_text))
        return self._known.setdefault((place, form), found)  # so that a later reply of the same text leaves it alone

    async def _image(self, content: bytes) -> Image:
        if (key := hashlib.sha256(content).digest()) not in self._images:
            try:
                if count_pixels([content]) > (limit := self._task.limits.pixels):
                    raise InputError(f"an image may hold {limit:,} pixels at most")
                self._images[key] = await asyncio.to_thread(prepare_image, content, self._task.images)
            except EnvFault:
                raise InputError("an image cannot be read") from None
        return self._images[key]


def _after(place: int, message: Message) -> int:
    return hash((place, message.role, message.text, message.images))
