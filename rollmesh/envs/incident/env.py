"""An episode: one fault in five services, and a responder that finds it, repairs it and writes it up."""

from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, contextmanager
from typing import TYPE_CHECKING, Any

from rollmesh.envs.incident import scoring, views
from rollmesh.envs.incident.actions import FORMAT, POSTMORTEM, USAGE, Action, InvalidAction, parse_action
from rollmesh.envs.incident.backend import Backend, Rejected
from rollmesh.envs.incident.faults import KINDS, Fault
from rollmesh.envs.incident.health import health, restore
from rollmesh.envs.incident.judge import grade
from rollmesh.envs.incident.kubectl import kubectl
from rollmesh.envs.incident.services import NAMESPACES, SERVICES
from rollmesh.envs.incident.settings import Settings
from rollmesh.envs.incident.simulator import Simulator
from rollmesh.envs.incident.writes import Operator, service_named
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.env import Check, Env
from rollmesh.types import Observation, Outcome

if TYPE_CHECKING:
    from rollmesh.envs.incident.cluster import Cluster

_LONGEST_RESULT = 3000
_PLACES = "; ".join(
    f"{', '.join(name for name, service in SERVICES.items() if service.namespace == space)} in {space}"
    for space in NAMESPACES
)
PROMPT = f"""You are on call for a shop on Kubernetes: {_PLACES}.
Find the cause of the alert, repair it without touching other services, then submit a postmortem, which ends your shift.
{FORMAT}
{USAGE}
root_cause is one of {", ".join(KINDS)}."""


class Incident(Env):
    """Steps pay nothing but the penalty for an invalid reply. `finish` looks at the services, and pays."""

    truncates = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)
        self._clients = AsyncExitStack()
        self._actions: list[dict[str, Any]] = []
        self._postmortem: Mapping[str, Any] = {}

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int:
        return _limits(config).max_steps

    @classmethod
    def least_timeouts(cls, config: Mapping[str, Any]) -> Mapping[str, float]:
        """A reset waits for up to five changes, a step for two, and the end for one and then for the judge."""
        settings = _limits(config)
        judging = settings.judge.timeout if settings.judge else 0
        return {
            "reset": 6 * settings.patience,
            "step": 3 * settings.patience,
            "finish": 2 * settings.patience + judging,
        }

    @classmethod
    def machines(cls, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        settings = Settings.of(config)
        found = [_machine(context, settings.kubeconfig) for context in settings.context]
        return list({machine["name"]: machine for machine in found}.values())

    @classmethod
    def identify(cls, configs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        listed = [Settings.of(config) for config in configs]
        if any(len(settings.context) != 1 for settings in listed):
            raise InputError("a machine has one context: give each its own, or list the contexts and drop `machines`")
        return [_machine(settings.context[0], settings.kubeconfig) for settings in listed]

    @classmethod
    async def probe(cls, config: Mapping[str, Any]) -> None:
        if (settings := Settings.of(config)).context:
            await _attach(settings, settings.context[0])

    @classmethod
    async def checks(cls, config: Mapping[str, Any]) -> list[Check]:
        settings = Settings.of(config)
        attempts: list[tuple[str, Awaitable[object], str]] = [
            (f"cluster {context}", _attach(settings, context), f"Try `rollmesh incident up --context {context}`.")
            for context in settings.context
        ]
        if settings.judge:
            trial = grade(settings.judge, "scale_zero on auth-service", [], {"root_cause": "scale_zero"})
            attempts.append(("judge", trial, "Check judge.url, judge.model and the key, or leave the judge out."))
        found: list[Check] = []
        for what, attempt, remedy in attempts:
            try:
                await attempt
                found.append((what, None, remedy))
            except (EnvFault, InputError) as problem:
                found.append((what, str(problem), remedy))
        return found

    def system_prompt(self) -> str:
        return PROMPT

    async def reset(self, seed: int) -> Observation:
        settings = self.settings
        self._fault = Fault.parse(settings.faults[seed % len(settings.faults)])
        self._backend: Backend = Simulator(seed)
        with _not_the_responders():
            if settings.context:
                self._backend = await self._clients.enter_async_context(_cluster(settings, settings.context[0]))
            await restore(self._backend)
            self._operator = Operator(
                await self._clients.enter_async_context(aclosing(await self._backend.responder()))
            )
            self._symptom = await self._fault.inject(self._backend)
            self._health = await health(self._backend)
        return Observation(views.status(self._health))

    async def step(self, reply: str) -> Outcome:
        try:
            action = parse_action(reply)
        except InvalidAction as error:
            invalid = scoring.INVALID
            return Outcome(Observation(f"Invalid action. {error}"), invalid, valid=False, penalty=invalid)
        info = {"action": action.name}
        if action.name == POSTMORTEM:
            self._postmortem = action.params
            return Outcome(Observation("Postmortem submitted."), done=True, info=info)
        self._actions.append(action.as_json())
        writes = len(self._operator.writes)
        try:
            result = await self._perform(action)
        except Rejected as refusal:
            result = f"Error: {refusal}"
        result = result.strip() if len(result) <= _LONGEST_RESULT else f"{result[:_LONGEST_RESULT]}\n[cut]"
        if len(self._operator.writes) > writes:
            with _not_the_responders():
                self._health = await health(self._backend)
            result += f"\n{views.status(self._health)}"
        return Outcome(Observation(result), info=info)

    async def finish(self) -> Outcome:
        with _not_the_responders():
            found = await health(self._backend)
        fault, repaired = self._fault, not any(found.values())
        diagnosed = scoring.causes_in(self._postmortem.get("root_cause", "")) == [fault.name]
        strays = scoring.stray_writes(fault, self._operator.writes)
        info: dict[str, Any] = {
            "fault": fault.name,
            "target": fault.target,
            "diagnosed": diagnosed,
            "stray_writes": strays,
        }
        if self.settings.judge and repaired and diagnosed:
            truth = f"{fault.name} on {fault.target}: {self._symptom}"
            info["grade"] = await grade(self.settings.judge, truth, self._actions, self._postmortem)
        reward = scoring.reward(repaired, diagnosed, strays, info.get("grade", 1.0))
        text = f"The cause was {fault.name} on {fault.target}. {views.status(found)}"
        return Outcome(Observation(text), reward, done=True, success=repaired, info=info)

    async def close(self) -> None:
        await self._clients.aclose()

    async def _perform(self, action: Action) -> str:
        operator, params = self._operator, action.params
        match action.name:
            case "exec_kubectl":
                return await kubectl(operator, params["command"])
            case "query_logs":
                pods = (await operator.deployment(params["service"])).pods
                return "\n".join(await views.logs(operator.backend, pods, params.get("filter_text", ""))) or "No lines."
            case "query_metrics":
                return views.metrics(
                    params["promql"], [await operator.deployment(name) for name in SERVICES], self._health
                )
            case "get_service_dependencies":
                return views.dependencies(service_named(params["service"]))
            case "get_trace":
                return views.trace(self._health)
            case "delete_chaos_experiment":
                return await operator.set_quota(params["experiment_name"], None)
        deployment = await operator.deployment(params["deployment"])
        match action.name:
            case "rollback_deployment":
                return await operator.rollback(deployment)
            case "restart_pods":
                return await operator.restart(deployment)
            case "scale_deployment":
                return await operator.change(deployment, replicas=params["replicas"])
        patched = deployment.release.with_env({params["env_var"]: params["value"]})
        return await operator.change(deployment, release=patched)


def _limits(config: Mapping[str, Any]) -> Settings:
    """Of the task's own config, whose kubeconfig may be for contexts that only its machines name."""
    return Settings.of({**config, "kubeconfig": None})


@contextmanager
def _not_the_responders() -> Iterator[None]:
    """Any other exception would be a crash, which `on_crash: fail` scores."""
    try:
        yield
    except (Rejected, InputError) as error:
        raise EnvFault(str(error)) from None


# The Kubernetes client takes most of a second to import, which the simulator's processes are spared.


def _machine(context: str, kubeconfig: str | None) -> dict[str, Any]:
    from rollmesh.envs.incident.kube_api import REQUEST_SECONDS, machine_name

    return {"name": machine_name(context, kubeconfig), "settle": REQUEST_SECONDS, "config": {"context": context}}


def _cluster(settings: Settings, context: str) -> AbstractAsyncContextManager["Cluster"]:
    from rollmesh.envs.incident.cluster import Cluster

    return Cluster.connected(context, settings.kubeconfig, settings.patience)


async def _attach(settings: Settings, context: str) -> None:
    with _not_the_responders():
        async with _cluster(settings, context) as cluster:
            await cluster.attach()
