"""What the responder reads. It is terse, since every line stays in the model's context."""

import re
from collections.abc import Iterable, Sequence

from rollmesh.envs.incident.backend import Backend, Deployment, Event, Pod, Rejected
from rollmesh.envs.incident.health import Health
from rollmesh.envs.incident.services import SERVICES, Release, Service

LINES = 12


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    lines = ["  ".join(map(str, row)) for row in rows]
    return "\n".join(["  ".join(header.split()), *lines]) if lines else "No resources found."


def status(health: Health) -> str:
    """Which services fail, but not why."""
    failing = [name for name, problem in health.items() if problem]
    return f"ALERT, failing: {', '.join(failing)}" if failing else "All services are healthy."


def pods(found: Iterable[Pod]) -> str:
    rows = ((pod.namespace, pod.name, f"{pod.ready:d}/1", pod.status, pod.restarts) for pod in found)
    return table("NAMESPACE NAME READY STATUS RESTARTS", rows)


def deployments(found: Iterable[Deployment]) -> str:
    rows = ((item.namespace, item.name, f"{item.ready}/{item.replicas}", item.revision) for item in found)
    return table("NAMESPACE NAME READY REVISION", rows)


def events(found: Iterable[Event]) -> str:
    latest = {(event.about, event.reason, event.message[:20]): event for event in found}
    rows = [(event.reason, event.about, event.message[:240]) for event in latest.values()]
    return table("WARNING OBJECT MESSAGE", rows[-LINES:])


def template(release: Release) -> list[str]:
    return [
        f"Image: {release.image}",
        f"Command: {' '.join(release.command)}",
        f"Memory: request {release.memory_request}Mi, limit {release.memory_limit}Mi",
        f"Liveness: http-get {release.liveness_path}",
        *(f"Env: {name}={value}" for name, value in release.env.items()),
    ]


def history(deployment: Deployment) -> str:
    """Each revision, with the lines in which it differs from the one before."""
    rows, before = [], None
    for number, release in deployment.history.items():
        lines = template(release)
        rows.append((number, "; ".join(line for line in lines if line not in before) if before else "-"))
        before = lines
    return table("REVISION CHANGE", rows[-LINES:])


def description(deployment: Deployment, members: Sequence[Pod], warnings: Iterable[Event]) -> str:
    lines = [
        f"Name: {deployment.name} in {deployment.namespace}, revision {deployment.revision}",
        f"Replicas: {deployment.replicas} desired, {deployment.ready} ready",
        *template(deployment.release),
    ]
    for pod in members:
        ended = f", last exit {pod.last_exit}" if pod.last_exit else ""
        lines.append(f"Pod {pod.name}: {pod.status}, {pod.restarts} restarts{ended}")
    own = [event for event in warnings if event.about.startswith(deployment.name)]
    return "\n".join([*lines, events(own) if own else "No warnings."])


async def logs(backend: Backend, found: Sequence[Pod], containing: str = "", previous: bool = False) -> list[str]:
    """A line that recurs stands where it came last."""
    if not found:
        raise Rejected("it has no pods, and so no logs")
    lines = [line for pod in found for line in await backend.logs(pod, previous) if containing.lower() in line.lower()]
    return list(dict.fromkeys(reversed(lines)))[:LINES][::-1]


def metrics(query: str, found: Sequence[Deployment], health: Health) -> str:
    """The series that a query names, of the services that it names. PromQL's functions are not evaluated."""
    chosen = [item for item in found if item.name in query] or found
    series = {
        "up": [int(not health[item.name]) for item in chosen],
        "kube_deployment_spec_replicas": [item.replicas for item in chosen],
        "kube_deployment_status_replicas_ready": [item.ready for item in chosen],
        "kube_pod_container_status_restarts_total": [sum(pod.restarts for pod in item.pods) for item in chosen],
        "container_spec_memory_limit_bytes": [item.release.memory_limit * 2**20 for item in chosen],
    }
    if not (names := [name for name in series if re.search(rf"\b{name}\b", query)]):
        raise Rejected(f"no such metric; there are {', '.join(series)}")
    pairs = ((name, *pair) for name in names for pair in zip(chosen, series[name], strict=True))
    return "\n".join(f'{name}{{service="{item.name}"}} {value}' for name, item, value in pairs)


def dependencies(service: Service) -> str:
    needs = [*service.calls, *filter(None, [service.store])]
    callers = [other.name for other in SERVICES.values() if service.name in other.calls]
    return f"{service.name} calls {', '.join(needs)}, and is called by {', '.join(callers) or 'no other service'}"


def trace(health: Health) -> str:
    """The latest checkout, which ends at the first call that fails."""
    calls, problem = SERVICES["checkout-frontend"].calls, health["checkout-frontend"]
    if not problem:
        return "\n".join(["checkout-frontend: ok", *(f"  {name}: ok" for name in calls)])
    if (failed := problem.split()[0]) not in calls:
        return "checkout-frontend: no answer"
    lines = [f"  {name}: ok" for name in calls[: calls.index(failed)]]
    return "\n".join(["checkout-frontend: 500", *lines, f"  {problem}"])
