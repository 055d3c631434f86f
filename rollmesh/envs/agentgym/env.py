"""An episode on one of AgentGym's environment servers."""

import asyncio
import itertools
import os
from collections.abc import Awaitable, Mapping
from contextlib import aclosing
from typing import Any

import httpx

from rollmesh.envs.agentgym.dialects import DIALECTS, ServerState
from rollmesh.envs.agentgym.instances import InstanceRegistry
from rollmesh.envs.agentgym.session import ServerSession
from rollmesh.envs.agentgym.settings import Settings
from rollmesh.errors import EnvFault
from rollmesh.harness.env import Check, Env
from rollmesh.harness.http_client import LOOK_SECONDS, MAX_REPLY_CHARACTERS, TOO_LONG, JsonServer, Refusal
from rollmesh.types import Observation, Outcome
from rollmesh.web.addresses import name_of

_episodes = itertools.count(os.getpid())  # so that processes do not all begin at the first server


class AgentGym(Env):
    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._settings = Settings.of(config)
        self._dialect = self._settings.dialect
        self._sessions: list[ServerSession] = []
        self._paid = 0.0

    async def reset(self, seed: int) -> Observation:
        rows = self._settings.rows()
        self._item = seed if rows is None else rows[seed % len(rows)]
        unanswered = []
        for url, instances in self._servers(seed):
            self._sessions.append(session := ServerSession(url, self._settings, instances))
            try:
                state = await self._watched(session.reset(self._item))
            except Refusal:
                raise
            except EnvFault as fault:
                unanswered.append(str(fault))
            else:
                self._score = state.score
                return Observation(state.text)
        raise EnvFault("; ".join(unanswered))

    async def step(self, reply: str) -> Outcome:
        if len(reply) > MAX_REPLY_CHARACTERS:
            state = ServerState(TOO_LONG, self._score, valid=False)
        elif (action := self._dialect.action(reply)) is None:
            state = ServerState(self._dialect.reminder, self._score, valid=False)
        else:
            state = await self._watched(self._sessions[-1].step(action))
        reward = state.score - self._paid
        self._score = self._paid = state.score
        info = {"item_id": f"{self._settings.name}_{self._item}", "score": state.score}
        return Outcome(Observation(state.text), reward, state.done, state.success, state.valid, info)

    async def close(self) -> None:
        sessions, self._sessions = self._sessions, []
        await asyncio.shield(asyncio.gather(*(session.leave() for session in sessions)))

    def system_prompt(self) -> str:
        return self._dialect.prompt

    def _servers(self, seed: int) -> list[tuple[str, InstanceRegistry]]:
        """In the order in which to try them: by turns, but those that have just failed come last."""
        urls = self._settings.url
        first = (next(_episodes) if self._dialect.same_everywhere else seed) % len(urls)
        servers = [(url, InstanceRegistry(f"{self._settings.name} {name_of(httpx.URL(url))}")) for url in urls]
        return sorted(servers[first:] + servers[:first], key=lambda server: server[1].last_failure(self._item))

    async def _watched(self, call: Awaitable[ServerState]) -> ServerState:
        instances = self._sessions[-1].instances
        try:
            return await call
        except (EnvFault, asyncio.CancelledError) as error:  # a timeout arrives as a cancellation
            instances.note_failure(self._item if isinstance(error, Refusal) else None)
            raise

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int | None:
        rows = Settings.of(config).rows()
        return None if rows is None else len(rows)

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> list[str]:
        settings = Settings.of(config)
        return [f"{settings.name} item {item}" for item in settings.rows() or ()]

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int:
        return Settings.of(config).dialect.turns

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        settings = Settings.of(config)
        return list(await asyncio.gather(*(_check(url, settings) for url in settings.url)))


async def _check(url: str, settings: Settings) -> Check:
    async with aclosing(JsonServer(url, settings.max_response_bytes)) as server:
        try:
            greeting = (await server.require("GET", "/", timeout=LOOK_SECONDS)).text.strip().strip('"')
            fitting = [name for name, dialect in DIALECTS.items() if dialect.greeting == greeting]
            problem = f"it greets as {' or '.join(fitting)} does" if fitting and settings.name not in fitting else None
        except EnvFault as fault:
            problem = str(fault)
    return (
        f"{settings.name} server {server.name}",
        problem,
        f"Start AgentGym's {settings.name} server there, or fix url.",
    )
