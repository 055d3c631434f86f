"""HTTP to an OpenAI-compatible server. Nothing that goes wrong on the way becomes a score."""

import asyncio
import ipaddress
import itertools
import os
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import httpx
import tenacity

from rollmesh.config.explain import nearest
from rollmesh.errors import Fault, InputError
from rollmesh.rollout.chat import ContextFull
from rollmesh.utils.parsing import parse_json
from rollmesh.utils.redaction import describe

PAUSES: tuple[float, ...] = (1, 2, 4, 8)
"""Seconds before each further try at a busy server, unless it names its own. An episode costs more to play again."""

_LONGEST_PAUSE = 60
_BUSY = {408, 429, 500, 502, 503, 504, 529}
_BAD_REQUEST = {400, 422}
# The protocol has no code for this. These are the words of OpenAI, vLLM, SGLang, llama.cpp and TGI.
_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum model length|max_model_len|(prompt|input) is too long"
    r"|`inputs` (must have less than|tokens \+)",
    re.IGNORECASE,
)
_LIMIT_KEYS = "max_tokens", "max_completion_tokens"
_PREFILL = {"continue_final_message": True, "add_generation_prompt": False}


class Refused(Fault):
    """The server understood the request, and the same one would fare no better."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class _Busy(Exception):
    """Another try may go better."""

    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        try:
            self.seconds = min(_LONGEST_PAUSE, float(retry_after))
        except ValueError:
            self.seconds = 0


@dataclass
class OpenAIClient:
    """A server, and its dialect: whether it `prefills` a reply, takes `seeds`, and how it names the token limit.

    With `raw_tools` it shows tools to the model, and hands back what the model writes without parsing it.
    """

    url: httpx.URL
    model: str
    timeout: float
    key: str = field(default="", repr=False)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    prefills: bool = True
    seeds: bool = True
    limit_key: str = "max_tokens"
    raw_tools: bool = False

    @classmethod
    def at(cls, url: str, model: str, timeout: float, template_kwargs: Mapping[str, Any]) -> "OpenAIClient":
        """The key is this process's OPENAI_API_KEY."""
        try:
            parsed = httpx.URL(url)
        except httpx.InvalidURL:
            parsed = httpx.URL()
        if parsed.userinfo:
            raise InputError("engine.url holds a password, which would be stored with the results; use OPENAI_API_KEY")
        if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
            raise InputError(f"engine.url: {url} should look like http://127.0.0.1:8000/v1")
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError("OPENAI_API_KEY holds characters that no key has")
        path = parsed.path.rstrip("/")
        path = path.removesuffix("/chat/completions") if path else "/v1"
        return cls(parsed.copy_with(path=path), model, timeout, key, template_kwargs)

    async def meet(self, temperature: float) -> None:
        """Settle the model's name and the dialect, with a few short requests."""
        try:
            await self._choose_model()
            await self._find_dialect(temperature)
        except Fault as fault:
            hint = "; check OPENAI_API_KEY" if isinstance(fault, Refused) and fault.status in (401, 403) else ""
            raise InputError(f"engine.url: {fault}{hint}") from None
        finally:
            await self.close()

    async def complete(
        self, request: dict[str, Any], max_tokens: int, seed: int, on_retry: Callable[[str], None]
    ) -> dict[str, Any]:
        """The first choice. A last message of the assistant's is continued. `on_retry` hears of each failed try."""
        body = {"model": self.model, **request, self.limit_key: max_tokens}
        body |= {"seed": seed % 2**31} if self.seeds else {}
        body |= _PREFILL if request["messages"][-1]["role"] == "assistant" else {}
        body |= {"chat_template_kwargs": self.template_kwargs} if self.template_kwargs else {}
        if self.raw_tools and "tools" in body:
            body.setdefault("tool_choice", "none")
        while True:
            try:
                return self._choice(await self._request("chat/completions", body, on_retry))
            except Refused as error:
                if error.status in (*_BAD_REQUEST, 413) and _OVERFLOW.search(str(error)):
                    # The prompt may fit although the longest reply does not. Then the reply gets the room that is left.
                    if body.pop(self.limit_key, 1) == 1:
                        raise ContextFull from None
                elif "--enable-auto-tool-choice" in str(error) and "tool_choice" not in body:  # vLLM, with no parser
                    self.raw_tools, body["tool_choice"] = True, "none"
                else:
                    raise

    async def close(self) -> None:
        if client := self.__dict__.pop("_client", None):
            await client.aclose()

    async def _choose_model(self) -> None:
        try:
            names = [str(entry["id"]) for entry in (await self._request("models", None, lambda _: None))["data"]]
        except (Refused, KeyError, TypeError):  # not every server lists its models, or to every key
            return
        if len(names) == 1:
            self.model = names[0]
        elif names and self.model not in names:
            hint = nearest(self.model, names) or f". It has {', '.join(names[:8])}{', ...' if names[8:] else ''}"
            raise InputError(f"model.path: {self._name} has no model {self.model}{hint}")

    async def _find_dialect(self, temperature: float) -> None:
        """Once and on fixed text, so that no episode's own trouble changes how the others are asked."""
        question = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": "Hello"}]
        refusals = []
        dialects = itertools.product([True, False], _LIMIT_KEYS, [True, False])
        for prefills, limit_key, seeds in dialects:
            self.prefills, self.limit_key, self.seeds = prefills, limit_key, seeds
            request = {"messages": question[: 1 + prefills], "temperature": temperature}
            try:
                await self.complete(request, 16, 0, lambda _: None)
                return
            except ContextFull:
                raise Fault(f"the context of {self._name} has no room for a greeting") from None
            except Refused as error:
                if error.status not in _BAD_REQUEST:
                    raise
                refusals.append(str(error))
        raise Fault("; and, asked another way, ".join(dict.fromkeys([refusals[0], refusals[-1]])))

    async def _request(self, path: str, body: Any, on_retry: Callable[[str], None]) -> Any:
        url = self.url.copy_with(path=f"{self.url.path.rstrip('/')}/{path}")
        pauses = iter(PAUSES)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Busy),
            stop=tenacity.stop_after_attempt(1 + len(PAUSES)),
            # The random part keeps the episodes from all returning at once.
            wait=lambda state: max(_error(state).seconds, next(pauses, 0)) * random.uniform(1, 1.5),
            before_sleep=lambda state: on_retry(str(_error(state))),
            reraise=True,
        )
        try:
            async with asyncio.timeout(self.timeout):
                return await retrying(self._send, url, body)
        except _Busy as busy:
            raise Fault(str(busy)) from None
        except TimeoutError:
            raise Fault(f"{self._name} gave no reply within {self.timeout:g} s (faults.sample_timeout)") from None

    async def _send(self, url: httpx.URL, body: Any) -> Any:
        try:
            response = await self._client.request("POST" if body else "GET", url, json=body)
        except httpx.HTTPError as error:
            raise _Busy(f"{self._name} gave no answer: {self._clean(describe(error))}") from None
        if response.is_success:
            return _json(response)
        trouble = f"{self._name} answered {response.status_code}: {self._clean(_reason(response))}"
        if response.status_code in _BUSY:
            raise _Busy(trouble, response.headers.get("Retry-After", ""))
        raise Refused(trouble, response.status_code)

    def _choice(self, answer: Any) -> dict[str, Any]:
        match answer:
            case {"choices": [{"finish_reason": "abort" | "error" as reason}, *_]}:
                raise Fault(f"{self._name} broke off its reply ({reason})")
            case {"choices": [{"message": dict()} as choice, *_]}:
                return dict(choice)
        raise Fault(f"{self._name} answered with no chat completion: {self._clean(str(answer))}")

    def _clean(self, text: str) -> str:
        """Servers quote a key that they refuse, and faults are stored."""
        return " ".join((text.replace(self.key, "<key>") if self.key else text).split())[:400]

    @property
    def _name(self) -> str:
        return str(self.url.copy_with(query=None))

    @cached_property
    def _client(self) -> httpx.AsyncClient:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        limits = httpx.Limits(max_connections=None)  # the tasks' max_concurrent is the limit
        return httpx.AsyncClient(headers=headers, timeout=None, limits=limits, trust_env=not _is_local(self.url.host))


def _error(state: tenacity.RetryCallState) -> Any:
    return state.outcome and state.outcome.exception()


def _json(response: httpx.Response) -> Any:
    try:
        return parse_json(response.content)
    except ValueError:
        return response.text


def _reason(response: httpx.Response) -> str:
    match _json(response):
        case {"error": {"message": message, "code": str(code)}}:
            return f"{message} ({code})"
        case {"error": {"message": message}} | {"error": message} | {"message": message} | {"detail": message}:
            return str(message)
    return response.text or response.reason_phrase


def _is_local(host: str) -> bool:
    """A proxy could not reach it."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
