"""An episode on an OpenEnv server."""

import asyncio
import random
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Annotated, Any

import httpx
from pydantic import BeforeValidator, JsonValue, field_validator

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Count, Name, NonNegative, Number
from rollmesh.envs.openenv.socket import ServerError, Socket, StepReply
from rollmesh.envs.openenv.text import Actions, complaint, render
from rollmesh.errors import EnvCrash, EnvFault
from rollmesh.harness.env import Check, Env
from rollmesh.harness.http_client import LOOK_SECONDS, MAX_REPLY_CHARACTERS, TOO_LONG, JsonServer, ServerSettings
from rollmesh.types import Observation, Outcome
from rollmesh.web.addresses import name_of

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class Settings(ServerSettings):
    """docs/guides/env-servers.md is the guide."""

    sessions: Count | None = 1
    """How many sessions each server takes at once: its `max_concurrent_envs`. Each is a machine; null uses none."""
    capacity_wait: NonNegative = 240
    """Seconds to go on trying a server that says `CAPACITY_REACHED`. They count against `timeouts.reset`."""
    action_field: Name | None = None
    """The field of the action that takes the whole reply."""
    observation_fields: Annotated[list[Name] | None, BeforeValidator(lambda v: [v] if isinstance(v, str) else v)] = None
    """The fields that the model sees; null is all but `metadata`."""
    reset: dict[str, JsonValue] = {}  # noqa: RUF012
    """Further arguments for the server's `reset`."""
    rows: Count | None = None
    """Makes the task a data set, whose seeds are 0 to `rows` - 1."""
    success_reward: Number = 1.0
    """The total reward at which a finished episode is a success."""
    success_field: Name | None = None
    """A field of the last observation or its metadata that says so instead. In OpenEnv's own environments, `success`
    only means that the action ran."""

    @field_validator("url", mode="before")
    @classmethod
    def _as_http(cls, value: Any) -> Any:
        def convert(text: Any) -> Any:
            return re.sub(r"/ws/?(?=[\s,]|$)", "", re.sub(r"\bws(s?)://", r"http\1://", str(text)))

        return list(map(convert, value)) if isinstance(value, list) else value and convert(value)


class OpenEnv(Env):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._settings = Settings.of(config)
        self._socket: Socket | None = None
        self._total = 0.0

    async def reset(self, seed: int) -> Observation:
        deadline, pause = time.monotonic() + self._settings.capacity_wait, _FIRST_PAUSE
        schemas: dict[str, Actions] = {}
        while True:
            problems, full = [], False
            for url in random.sample(self._settings.url, len(self._settings.url)):
                try:
                    self._actions = schemas[url] = schemas.get(url) or await _actions(url, self._settings)
                    self._socket = await Socket.open(url, self._settings.max_response_bytes)
                    return self._shown(await self._socket.ask("reset", {"seed": seed, **self._settings.reset}))
                except (EnvFault, ServerError) as fault:
                    problems.append(str(fault))
                    full = full or (isinstance(fault, ServerError) and fault.code == "CAPACITY_REACHED")
                    await self.close()
            if not full:
                raise EnvFault("; ".join(problems))
            if time.monotonic() > deadline:
                waited = f"capacity_wait ({self._settings.capacity_wait:g} s)"
                raise EnvFault(f"no place came free within {waited}: {'; '.join(problems)}")
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def step(self, reply: str) -> Outcome:
        assert self._socket
        if len(reply) > MAX_REPLY_CHARACTERS:
            return Outcome(Observation(TOO_LONG), valid=False)
        if (action := self._actions.parse(reply)) is None:
            return Outcome(Observation(f"Invalid action. {self._actions.instructions()}"), valid=False)
        try:
            result = await self._socket.ask("step", action)
        except ServerError as error:
            return _rejected(error)
        reward = result.reward or 0.0
        self._total += reward
        success = result.done and self._succeeded(result)
        return Outcome(self._shown(result), reward, result.done, success, info=result.metadata or {})

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            await socket.close()

    def system_prompt(self) -> str:
        return self._actions.instructions()

    def _succeeded(self, result: StepReply) -> bool:
        if not (name := self._settings.success_field):
            return self._total >= self._settings.success_reward
        fields = {**(result.metadata or {}), **result.observation}
        if name not in fields:
            raise EnvFault(f"success_field: the server sent no {name!r}{nearest(name, fields)}")
        if not isinstance(fields[name], bool | None):
            raise EnvFault(f"success_field: {name} should be true or false, not {fields[name]!r:.80}")
        return bool(fields[name])

    def _shown(self, result: StepReply) -> Observation:
        return Observation(render(result.observation, self._settings.observation_fields))

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int | None:
        return Settings.of(config).rows

    @classmethod
    def machines(cls, config: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
        """Each place is a machine, so episodes queue for it in order and outside their reset's timeout.

        None needs to settle: the server itself keeps a place taken until its last request has ended.
        """
        settings = Settings.of(config)
        return [
            {"name": f"{name_of(httpx.URL(url))}/session-{place + 1}", "settle": 0, "config": {"url": url}}
            for place in range(settings.sessions or 0)
            for url in settings.url
        ]

    @classmethod
    async def probe(cls, config: Mapping[str, Any]) -> None:
        settings = Settings.of(config)
        for url in settings.url:
            await _actions(url, settings, LOOK_SECONDS)

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        settings = Settings.of(config)
        found: list[Check] = []
        for url in settings.url:
            try:
                await _actions(url, settings, LOOK_SECONDS)
                problem = None
            except EnvFault as fault:
                problem = str(fault)
            remedy = "Start the OpenEnv server there, or fix url or action_field."
            found.append((f"OpenEnv server {name_of(httpx.URL(url))}", problem, remedy))
        return found


async def _actions(url: str, settings: Settings, timeout: float | None = None) -> Actions:
    async with aclosing(JsonServer(url, settings.max_response_bytes)) as server:
        schemas = await server.ask("GET", "/schema", timeout=timeout)
    if not (isinstance(schemas, dict) and isinstance(schemas.get("action"), dict)):
        raise EnvFault(f"{server.name} answered /schema with no schema of an action: {schemas!r:.200}")
    return Actions(schemas["action"], settings.action_field)


def _rejected(error: ServerError) -> Outcome:
    if error.code == "VALIDATION_ERROR":
        return Outcome(Observation(complaint(error.data)), valid=False)
    # When an action fails a validator of the environment's own, openenv 0.10 cannot write its VALIDATION_ERROR, and
    # ends the session over that. It is still the reply's doing.
    if error.code == "SESSION_ERROR" and re.match(
        "Unable to serialize|Error serializing", str(error.data.get("message"))
    ):
        return Outcome(Observation("Invalid action."), done=True, valid=False)
    # After an EXECUTION_ERROR it is the environment that raised, so the task's on_crash applies.
    raise (EnvCrash if error.code == "EXECUTION_ERROR" else EnvFault)(str(error)) from None
