"""Sends the Policy each part of a conversation once. A replica keeps the last prompt, and the next refers to it."""

import itertools
import time
import uuid
import weakref
from array import array
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rollmesh.errors import Fault
from rollmesh.rollout.chat import shared_length
from rollmesh.types import Completion, Image, Request, Thread

SHORT = 256
"""A prompt of fewer tokens, without pictures, is cheaper to send again than to keep."""
IDLE_SECONDS = 1800
"""A replica then forgets a conversation, since its client may have died."""


class Forgotten(Fault):
    """The replica does not hold the prompt that a request goes on from."""


@dataclass(frozen=True)
class Continuation:
    """Request `number` of a conversation. Its prompt is `shared` ids of request `after`, and then those in `request`.

    A number among `images` is a place among that request's. `ended` are conversations that need not be kept.
    """

    request: Request
    conversation: int
    number: int
    after: int | None
    shared: int
    images: tuple[Image | int, ...]
    ended: tuple[int, ...]


class _Prompt(NamedTuple):
    number: int | None
    ids: Sequence[int]
    images: tuple[Image, ...]


_NOTHING = _Prompt(None, (), ())


class Shortening:
    """The client's side, for one replica."""

    def __init__(self, send: Callable[[Request | Continuation], Awaitable[Completion]]) -> None:
        self._send = send
        self._sent: weakref.WeakKeyDictionary[Thread, tuple[int, _Prompt]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._ended: list[int] = []

    async def sample(self, request: Request) -> Completion:
        if not request.thread or (len(request.prompt) < SHORT and not request.images):
            return await self._send(request)
        if request.thread not in self._sent:
            self._sent[request.thread] = (name := uuid.uuid4().int), _NOTHING
            weakref.finalize(request.thread, self._ended.append, name)
        name, before = self._sent[request.thread]
        number = next(self._numbers)
        self._sent[request.thread] = name, _Prompt(number, request.prompt, request.images)
        try:
            return await self._send(self._shortened(request, name, number, before))
        except Forgotten:
            return await self._send(self._shortened(request, name, number, _NOTHING))

    def _shortened(self, request: Request, name: int, number: int, before: _Prompt) -> Continuation:
        shared = shared_length(tuple(before.ids), request.prompt)
        places = {image: place for place, image in enumerate(before.images)}
        images = tuple(places.get(image, image) for image in request.images)
        ended = tuple(self._ended.pop() for _ in range(len(self._ended)))
        rest = replace(request, prompt=request.prompt[shared:], images=(), thread=None)
        return Continuation(rest, name, number, before.number, shared, images, ended)


class Conversations:
    """The replica's side."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[float, _Prompt]] = {}  # the longest idle first

    def __len__(self) -> int:
        return len(self._kept)

    def whole(self, call: Request | Continuation) -> Request:
        if not isinstance(call, Continuation):
            return call
        now = time.monotonic()
        _, before = self._kept.pop(call.conversation, (now, _NOTHING))
        idle = itertools.takewhile(lambda name: now - self._kept[name][0] > IDLE_SECONDS, self._kept)
        for name in (*call.ended, *idle):
            self._kept.pop(name, None)
        if call.after not in (None, before.number):
            raise Forgotten("the replica does not hold this conversation")
        ids = array("i", before.ids[: call.shared]) + array("i", call.request.prompt)
        images = tuple(before.images[image] if isinstance(image, int) else image for image in call.images)
        self._kept[call.conversation] = now, _Prompt(call.number, ids, images)
        return replace(call.request, prompt=tuple(ids), images=images)
