"""The chat client that an agent talks to. It records each call exactly as the sampler saw it."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from rollmesh.rollout.render import Message, Renderer
from rollmesh.rollout.schedule import derive_seed
from rollmesh.types import Call, Completion, GroupSpec, Request


class Sampler(Protocol):
    async def sample(self, request: Request, affinity: int = 0) -> Completion:
        """Raises `Fault`. Requests with equal `affinity` share a prefix, and do best on the same replica.

        -1 names the first replica, -2 the second, and so on.
        """


class ContextFull(Exception):
    """The conversation leaves no room for a reply."""


class Chat:
    """`setbacks` are faults that a call got over by itself."""

    def __init__(self, sampler: Sampler, renderer: Renderer, spec: GroupSpec, member: int, version: int) -> None:
        self.calls: list[Call] = []
        self.setbacks: list[str] = []
        self._sampler = sampler
        self._renderer = renderer
        self._spec = spec
        self._member = member
        self._version = version
        self._last: tuple[int, ...] = ()

    def cramped(self, messages: Sequence[Message], prefix: str, tools: Sequence[Mapping[str, Any]] | None) -> bool:
        """Whether the context leaves the next reply fewer tokens than it may have."""
        images = [image for message in messages for image in message.images if image]
        length = self._renderer.length(self._renderer.render(messages, prefix, tools), images)
        return length + self._spec.max_tokens > self._renderer.model.context

    async def complete(
        self, messages: Sequence[Message], prefix: str = "", tools: Sequence[Mapping[str, Any]] | None = None
    ) -> Message:
        """The model's next message, which starts with `prefix`."""
        model, spec, turn = self._renderer.model, self._spec, len(self.calls)
        context = self._renderer.render(messages, prefix, tools)
        images = tuple(image for message in messages for image in message.images if image)
        room = model.context - self._renderer.length(context, images)
        if room < 1:
            raise ContextFull
        seed = derive_seed(spec.seed, self._member, turn)
        request = Request(context, min(spec.max_tokens, room), spec.temperature, seed, self._version, turn, images)
        completion = await self._sampler.sample(request, affinity=spec.seed)

        shared = _shared_length(self._last, context)
        stopped = completion.ids[-1] in model.stop_ids
        self.calls.append(
            Call(
                parent=turn - 1 if turn else None,
                shared=shared,
                prompt=context[shared:],
                sampled=completion.ids,
                logprobs=completion.logprobs,
                version=completion.version,
                temperature=spec.temperature,
                cut=not stopped,
                images=images,
            )
        )
        self._last = context + completion.ids
        # The stop token is trained on, but in the history it is the template that ends a message.
        ids = completion.ids[:-1] if stopped else completion.ids
        return Message("assistant", prefix, self._renderer.decode(ids, context), ids)


def _shared_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
