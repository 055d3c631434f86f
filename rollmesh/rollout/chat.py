"""The chat client that an agent talks to. It records each call exactly as the sampler saw it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rollmesh.errors import InputError
from rollmesh.replies.reader import Reader
from rollmesh.rollout.grammar import grammars_of
from rollmesh.rollout.message import images_of
from rollmesh.rollout.render import Memo, Message, Renderer
from rollmesh.rollout.schedule import derive_seed
from rollmesh.types import Call, Completion, GroupSpec, Request, Thread
from rollmesh.web.openai.shape import Shape

_BRANCHES = 8


class Sampler(Protocol):
    async def sample(self, request: Request, affinity: int = 0) -> Completion:
        """Raises `Fault`. Requests with equal `affinity` share a prefix, and do best on the same replica.

        -1 names the first replica, -2 the second, and so on.
        """


class ContextFull(Exception):
    """The conversation leaves no room for a reply."""


@dataclass(frozen=True)
class Options:
    """A reply ends with the token that completes one of `stop`. `begun` is its prefix, as a reply that may hold ids."""

    max_tokens: int | None = None
    stop: Sequence[str] = ()
    begun: Message | None = None
    shape: Shape | None = None

    def within(self, limit: int) -> int:
        return min(self.max_tokens or limit, limit)


class Chat:
    """`retried_errors` are faults that a call got over by itself. `usage` counts the last call's prompt and reply.

    `reader` reads the last call's reply.
    """

    usage = 0, 0
    reader = Reader()

    def __init__(self, sampler: Sampler, renderer: Renderer, spec: GroupSpec, member: int, version: int) -> None:
        self.calls: list[Call] = []
        self.retried_errors: list[str] = []
        self._sampler = sampler
        self._renderer = renderer
        self._spec = spec
        self._member = member
        self._version = version
        self._memo, self._thread = Memo(), Thread()
        self._tips: dict[int, tuple[int, ...]] = {}  # the tokens of each recent call that no other has extended

    @property
    def takes_tools(self) -> bool:
        return self._renderer.takes_tools

    def check_tools(self) -> None:
        self._renderer.check_tools()

    def restate(self, reply: Message, text: str) -> Message:
        return self._renderer.restate(reply, text)

    def retract(self) -> None:
        """Forget the last call. The next gets its seed."""
        self.calls.pop()
        self._tips.pop(len(self.calls), None)

    def near_context_limit(
        self, messages: Sequence[Message], prefix: str, tools: Sequence[Mapping[str, Any]] | None
    ) -> bool:
        """Whether the context leaves the next reply fewer tokens than it may have."""
        length = self._renderer.length(self._renderer.render(messages, prefix, tools, self._memo), images_of(messages))
        return length + self._spec.max_tokens > self._renderer.model.context

    async def complete(
        self,
        messages: Sequence[Message],
        prefix: str = "",
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Options | None = None,
    ) -> Message:
        """The model's next message, which starts with `prefix`."""
        model, spec, turn = self._renderer.model, self._spec, len(self.calls)
        options = options or Options()
        context = self._renderer.render(messages, options.begun or prefix, tools, self._memo)
        self.reader = self._renderer.reader_after(self._memo)
        images = images_of(messages)
        room = model.context - self._renderer.length(context, images)
        if room < 1:
            raise ContextFull
        seed = derive_seed(spec.seed, self._member, turn)
        limit = options.within(min(spec.max_tokens, room))
        grammar = grammars_of(self._renderer).of(options.shape, self.reader, self._memo.text) if options.shape else ""
        stop = tuple(options.stop)
        request = Request(
            context, limit, spec.temperature, seed, self._version, turn, images, stop, grammar, self._thread
        )
        completion = await self._sampler.sample(request, affinity=spec.seed)
        if completion.refusal:
            raise InputError(f"the reply cannot be kept to tool_choice or response_format: {completion.refusal}")

        forced = completion.forced
        reply = forced.ids if forced else completion.ids
        end = self._stop_after(reply, context, options.stop)
        kept = None if forced else end  # an engine that forces tokens has stopped by itself
        reply = reply[:kept]
        stopped = reply[-1] in model.stop_ids
        shared, parent = max(
            ((shared_length(tip, context), number) for number, tip in self._tips.items()), default=(0, None)
        )
        self.calls.append(
            Call(
                parent=parent,
                shared=shared,
                prompt=context[shared:],
                sampled=completion.ids[:kept],
                logprobs=completion.logprobs[:kept],
                version=completion.version,
                temperature=spec.temperature,
                cut=not (stopped or end),
                images=images,
                forced=forced,
                updates=tuple(update for update in completion.updates if update[0] < len(completion.ids[:kept])),
            )
        )
        tips = [(number, tip) for number, tip in self._tips.items() if (number, len(tip)) != (parent, shared)]
        self._tips = dict([*tips, (turn, context + reply)][-_BRANCHES:])
        self.usage = model.context - room, len(reply)
        # The stop token is trained on, but in the history it is the template that ends a message.
        ids = reply[:-1] if stopped else reply
        return Message("assistant", prefix, self._renderer.decode(ids, context), ids)

    def _stop_after(self, ids: Sequence[int], context: Sequence[int], stop: Sequence[str]) -> int | None:
        """Some engines go on past a stop string. No token depends on later ones, so those can be cut off."""

        def stops(count: int) -> bool:
            text = self._renderer.decode(ids[:count], context)
            return any(one in text for one in stop)

        return bisect_left(range(len(ids)), True, key=stops) if stop and stops(len(ids)) else None


def shared_length(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    if second[: len(first)] == first:
        return len(first)
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
