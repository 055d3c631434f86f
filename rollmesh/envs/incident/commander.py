"""The client of an incident-commander server, which holds one episode for all who talk to it."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

from rollmesh.envs.incident.actions import FORMAT, USAGE, InvalidAction, parse_action
from rollmesh.envs.incident.faults import Fault
from rollmesh.envs.incident.scoring import INVALID
from rollmesh.envs.incident.services import SERVICES
from rollmesh.envs.incident.settings import CommanderSettings
from rollmesh.envs.incident.views import LINES
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.env import Check, Env
from rollmesh.harness.http_client import LOOK_SECONDS, JsonServer, Refusal
from rollmesh.types import Observation, Outcome
from rollmesh.web.addresses import name_of, parse_url

_REMEDY = "Start it with `uvicorn server:app --port 7860`; faults and real_mode also need REAL_K8S=true there."


class IncidentCommander(Env):
    """Rewards are the server's own. Success is its grader's word that the incident was mitigated and diagnosed."""

    truncates = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = CommanderSettings.of(config)
        self._server = JsonServer(self.settings.url[0], self.settings.max_response_bytes)
        self._seen: set[str] = set()
        self._done = False

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int:
        return CommanderSettings.of(config).max_steps

    @classmethod
    def machines(cls, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        settings = CommanderSettings.of(config)
        return [
            {"name": name_of(parse_url(url)), "settle": settings.settle, "config": {"url": url}} for url in settings.url
        ]

    @classmethod
    def identify(cls, configs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        found = [machine for config in configs for machine in cls.machines(config)]
        if len(found) > len(configs):
            raise InputError("a machine has one url: give each its own, or list the addresses and drop `machines`")
        return found

    @classmethod
    async def probe(cls, config: Mapping[str, Any]) -> None:
        env = cls(config)
        async with aclosing(env._server):
            await env._look()

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        found: list[Check] = []
        for machine in cls.machines(config):
            try:
                await cls.probe({**config, **machine["config"]})
                problem = None
            except EnvFault as fault:
                problem = str(fault)
            found.append((f"incident-commander server {machine['name']}", problem, _REMEDY))
        return found

    def system_prompt(self) -> str:
        goal = "You are on call for a shop. Find the cause of the alerts, repair it, then submit a postmortem."
        return f"{goal}\n{FORMAT}\n{USAGE}"

    async def reset(self, seed: int) -> Observation:
        settings = self.settings
        await self._look()
        if settings.faults:
            await self._on_cluster("/k8s/reset", {})
        turn, place = divmod(seed, len(settings.task_ids))
        self._task = settings.task_ids[place]
        observation = await self._server.ask("POST", "/reset", {"task_id": self._task, "real_mode": settings.real_mode})
        if settings.faults:
            fault = Fault.parse(settings.faults[turn % len(settings.faults)])
            where = {"namespace": SERVICES[fault.target].namespace, "deployment": fault.target}
            await self._on_cluster("/k8s/inject", {"fault_type": fault.name, **where})
        return self._shown(observation)

    async def step(self, reply: str) -> Outcome:
        try:
            action = parse_action(reply)
        except InvalidAction as error:
            return Outcome(Observation(f"Invalid action. {error}"), INVALID, valid=False, penalty=INVALID)
        match await self._server.ask("POST", "/step", action.as_json()):
            case {"observation": observation, "reward": int() | float() as reward, "done": bool(done)}:
                self._done = done
                return Outcome(self._shown(observation), reward, done, info={"action": action.name})
            case answer:
                raise Refusal(f"{self._server.name} answered /step with no step: {answer!r:.200}")

    async def finish(self) -> Outcome:
        if not self._done:  # its grader refuses an episode that one of our limits has cut
            return Outcome(Observation(""), done=True, info={"task_id": self._task})
        match grades := await self._server.ask("POST", "/grader", {}):
            case {"mitigation": int() | float() as mitigation, "root_cause": int() | float() as cause}:
                success = mitigation > 0 and cause > 0
                return Outcome(
                    Observation(""), done=True, success=success, info={"task_id": self._task, "grades": grades}
                )
        raise Refusal(f"{self._server.name} answered /grader with no grades: {grades!r:.200}")

    async def close(self) -> None:
        await self._server.aclose()

    async def _look(self) -> None:
        server = self._server
        if await server.ask("GET", "/health", timeout=LOOK_SECONDS) != {"status": "ok"}:
            raise Refusal(f"{server.name} is no healthy incident-commander server")
        if self.settings.faults or self.settings.real_mode:  # it would play canned episodes without a word
            match await server.ask("GET", "/k8s/health"):
                case {"enabled": True}:
                    return
            raise Refusal(f"{server.name} has no cluster: start it with REAL_K8S=true")

    async def _on_cluster(self, path: str, body: dict[str, str]) -> None:
        answer = await self._server.ask("POST", path, body)
        if not (isinstance(answer, dict) and answer.get("ok")):
            raise Refusal(f"{self._server.name} failed at {path}: {answer!r:.200}")

    def _shown(self, observation: Any) -> Observation:
        """The server repeats its alerts and logs at every step. Only what is new goes into the context."""
        try:
            alerts = [
                f"ALERT {entry['alert_name']} on {entry['service']}: {'; '.join(entry['annotations'].values())}"
                for entry in observation["active_alerts"]
            ]
            logs = [f"{entry['level']} {entry['service']}: {entry['message']}" for entry in observation["recent_logs"]]
            states = ", ".join(f"{name} {entry['health']}" for name, entry in observation["service_health"].items())
            news = [line for line in dict.fromkeys([*alerts, *logs[-LINES:]]) if line not in self._seen]
            self._seen.update(news)
            return Observation("\n".join(filter(None, [observation["last_action_result"], *news, f"Health: {states}"])))
        except (KeyError, TypeError, AttributeError):
            raise Refusal(f"{self._server.name} sent no observation: {observation!r:.200}") from None
