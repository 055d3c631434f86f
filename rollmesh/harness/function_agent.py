"""A user's own agent as an environment: each observation is one of its chat requests, and each step answers it.

That gives it what any environment has: a Session, a machine's lock, deadlines, and faults that are never rewards.
"""

import asyncio
import hashlib
import inspect
import secrets
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from starlette.requests import Request

from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.agent_thread import AgentThread
from rollmesh.harness.env import Env
from rollmesh.harness.validate import finite_number
from rollmesh.types import Observation, Outcome
from rollmesh.web.openai.app import make_app
from rollmesh.web.openai.request import ChatRequest
from rollmesh.web.openai.response import CONTEXT_FULL, Answer, completed, refused
from rollmesh.web.server import Access, Refusal, serving, url_of

_OVER = Refusal(400, "episode_limit_reached", "the episode has reached its limit of turns or time; return its reward")
_CLOSED = Refusal(400, "episode_closed", "the episode has been given up, and will not be scored")
_LIMITS = CONTEXT_FULL, _OVER.code
_GRACE_SECONDS = 1
_MAX_UNANSWERED = 100
_OF_ROWS = "size", "evaluation_size", "row_ids", "data_files"
_CLASS_METHODS = *_OF_ROWS, "turn_limit", "machines", "identify", "probe", "checks"


def as_env(name: str, function: Callable[..., Any]) -> type[Env]:
    """Attributes of the function stand for the class methods of an environment, or for their results."""
    try:
        signature = inspect.signature(function)
        signature.bind("", 0, {}, **dict.fromkeys(signature.parameters.keys() & {"training_progress"}))
    except (TypeError, ValueError):
        raise InputError(
            f"environment {name!r} is neither a subclass of rollmesh.Env nor a function of (base_url, seed, config)"
        ) from None
    given = {key: getattr(function, key) for key in _CLASS_METHODS if hasattr(function, key)}
    methods = {key: staticmethod(one if callable(one) else lambda _, one=one: one) for key, one in given.items()}
    return type("FunctionAgent", (FunctionAgent,), {"wrapped": staticmethod(function), **methods})


@dataclass(frozen=True)
class _Waiting:
    """A request that has no answer yet. `answer` is cancelled if its client leaves. It came `after` so many replies."""

    request: ChatRequest
    digest: bytes
    after: int
    answer: asyncio.Future[Answer]


class FunctionAgent(Env):
    """Requests are answered one at a time, in the order of their arrival. The reward is that of `finish`.

    A step whose reply the agent did not get says `unheard` in its `info`.
    """

    prompts_itself = True
    wrapped: ClassVar[Callable[..., Any]]

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self._exits = AsyncExitStack()
        self._agent: AgentThread | None = None
        self._waiting: deque[_Waiting] = deque()  # the first is the one that has been shown
        self._news = asyncio.Event()
        self._given: dict[bytes, Answer] = {}
        self._timed_out: set[bytes] = set()
        self._limits_met: set[str] = set()
        self._unserved = ""  # what went wrong with the latest request
        self._replies = self._unanswered = 0
        self._last_word: Answer | None = None

    async def reset(self, seed: int) -> Observation:
        # The secret is in the URL, so that the agent may give any API key.
        access, root = Access(), f"/{secrets.token_urlsafe(16)}"
        listener = self._exits.enter_context(access.listen(0))
        app = make_app(
            self._complete, "policy", access, root, lambda refusal: self._note(refused(refusal)), keep_alive=False
        )
        await self._exits.enter_async_context(serving(app, listener))
        url = f"{url_of(listener)}{root}/v1"
        function = type(self).wrapped
        asks = "training_progress" in inspect.signature(function).parameters
        more = {"training_progress": self.training_progress} if asks else {}
        self._agent = AgentThread(lambda: function(url, seed, self.config, **more), self._news.set)
        if not (request := await self._next_request()):
            self._score()
            raise EnvFault("the agent returned without calling the model at its base URL")
        return _shown(request, skip=self.system_prompt() is not None)

    async def step(self, reply: str) -> Outcome:
        """`reply` is an `Answer`; or, where a person or a check plays the model, the text of one."""
        assert self._agent
        waiting = self._waiting.popleft()
        answer = reply if isinstance(reply, Answer) else completed(waiting.request, reply)
        if listening := not (waiting.answer.done() or self._agent.ended.is_set()):
            waiting.answer.set_result(answer)
            self._timed_out.discard(waiting.digest)
            self._given[waiting.digest] = answer
            self._note(answer)
        elif waiting.after == self._replies:  # else it may have been content with the reply to another
            self._unserved = "it had stopped waiting for its last reply; leave deadlines to faults.sample_timeout"
        heard = listening and not answer.error
        self._replies += heard
        self._unanswered = 0 if heard else self._unanswered + 1
        if self._unanswered > _MAX_UNANSWERED:
            why = answer.error.get("message", "it did not wait")
            raise EnvFault(f"the agent has sent {_MAX_UNANSWERED} requests in a row that got no reply: {why}")
        info = {} if heard else {"unheard": True}
        if request := await self._next_request():
            return Outcome(_shown(request), info=info)
        self._score()  # a crash belongs to the reply that led to it
        return Outcome(Observation(""), done=True, info=info)

    async def given_up(self) -> bool:
        """Waits until the agent has left the request that was shown, or for False until that has its answer."""
        if not (self._agent and self._waiting):
            return False
        answer: asyncio.Future[Any] = self._waiting[0].answer
        ending = asyncio.create_task(self._agent.ended.wait())
        try:
            await asyncio.wait([answer, ending], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ending.cancel()
        return answer.cancelled() or not answer.done()

    async def finish(self) -> Outcome:
        assert self._agent
        if not self._agent.ended.is_set():
            self._refuse_all(_OVER)
            await self._agent.ended.wait()
        return self._score()

    async def close(self) -> None:
        """Cancelling may cut off a request to a machine, so that counts as a fault, and the lease as unclean."""
        async with self._exits:
            self._refuse_all(_CLOSED)
            if agent := self._agent:
                with suppress(TimeoutError):
                    await asyncio.wait_for(agent.ended.wait(), _GRACE_SECONDS)
                if not agent.ended.is_set():
                    await agent.stop()
                    raise EnvFault("the agent was still at work, and has been cancelled")

    def system_prompt(self) -> str | None:
        first, *others = self._waiting[0].request.history
        return first.content if first.role == "system" and others and not first.images else None

    def reply_prefix(self) -> str:
        return self._waiting[0].request.prefill

    def tools(self) -> Sequence[Mapping[str, Any]] | None:
        return self._waiting[0].request.tools or None

    async def _complete(self, request: ChatRequest, http: Request) -> Answer:
        digest, arrived = hashlib.sha256(await http.body()).digest(), time.monotonic()
        # OpenAI's clients say which try this is, and how long they will wait.
        retry = http.headers.get("x-stainless-retry-count", "0") != "0"
        if retry and digest in self._given and digest not in self._timed_out:  # the answer was lost on its way
            return self._given[digest]
        if self._last_word is not None:
            return self._last_word
        waiting = _Waiting(request, digest, self._replies, asyncio.get_running_loop().create_future())
        self._waiting.append(waiting)
        self._news.set()
        try:
            return await waiting.answer
        except asyncio.CancelledError:
            with suppress(ValueError):  # half, since the client's clock started before this one
                if time.monotonic() - arrived > float(http.headers.get("x-stainless-read-timeout", "inf")) / 2:
                    self._timed_out.add(digest)
            raise

    async def _next_request(self) -> ChatRequest | None:
        assert self._agent
        while not self._agent.ended.is_set():
            while self._waiting and self._waiting[0].answer.done():
                self._waiting.popleft()
            if self._waiting:
                return self._waiting[0].request
            self._news.clear()
            await self._news.wait()
        return None

    def _note(self, answer: Answer) -> None:
        if limit := answer.error.get("code") in _LIMITS:
            self._limits_met.add(answer.error["message"])
        refusal = "" if limit else answer.error.get("message", "")
        self._unserved = refusal and f"its last request was refused: {refusal}"

    def _refuse_all(self, refusal: Refusal) -> None:
        self._last_word = refused(refusal)
        self._note(self._last_word)
        for waiting in self._waiting:
            if not waiting.answer.done():
                waiting.answer.set_result(self._last_word)

    def _score(self) -> Outcome:
        """What an agent returns after swallowing one of our errors says nothing about the model."""
        assert self._agent
        if self._timed_out:
            raise EnvFault("the agent's client timed out waiting for a reply; raise its timeout")
        if error := self._agent.error:
            if _is_about(error, self._limits_met):
                return Outcome(Observation(""), done=True)
            raise error
        if self._unserved:
            raise EnvFault(f"the agent returned after {self._unserved}")
        match self._agent.result:
            case {"score": reward}:
                others = {key: value for key, value in self._agent.result.items() if key != "score"}
                success = others.pop("success", (finite_number(reward) or 0) >= 1)
                numbers = {key: value for key, value in others.items() if finite_number(value) is not None}
                info = {key: value for key, value in others.items() if key not in numbers}
                return Outcome(Observation(""), reward, True, success, info=info, components=numbers)
            case (reward, success) if success in (True, False):
                return Outcome(Observation(""), reward, True, success)
            case reward if hasattr(reward, "__float__"):
                return Outcome(Observation(""), reward, True, float(reward) >= 1)
        wanted = "a reward or (reward, success)"
        raise EnvFault(f"the agent should return {wanted}, not {self._agent.result!r:.80}; or a mapping with a score")


def _shown(request: ChatRequest, skip: int = 0) -> Observation:
    """The messages that follow the last reply."""
    history = request.history
    start = max((index + 1 for index, said in enumerate(history) if said.role == "assistant"), default=skip)
    new, key = history[start:], request.metadata.get("state_key")
    text, images = "\n\n".join(said.content for said in new), [image for said in new for image in said.images]
    return Observation(text, images, key, "tool" if history[-1].role == "tool" else "user", request)


def _is_about(error: BaseException, messages: set[str]) -> bool:
    """Whether it is one of these errors of ours, as a client raises it or a framework wraps it."""
    if isinstance(error, BaseExceptionGroup):
        return all(_is_about(inner, messages) for inner in error.exceptions)
    cause = error.__cause__
    return any(message in str(error) for message in messages) or bool(cause and _is_about(cause, messages))
