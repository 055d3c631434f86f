"""Whether each service works, found by sending it requests once the cluster has come to rest."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from rollmesh.envs.incident.backend import Backend, Deployment, Namespace, Pod
from rollmesh.envs.incident.services import NAMESPACES, QUOTA, SERVICES
from rollmesh.errors import EnvFault

T = TypeVar("T")
CHECK_PATH = "/cgi-bin/api/check"
_NO_IMAGE = "ErrImagePull", "ImagePullBackOff"

Health = dict[str, str | None]
"""Each service's problem, or None."""


class NotYet(Exception):
    """The cluster is between two states, so nothing can be said of it."""


async def eventually(backend: Backend, attempt: Callable[[], Awaitable[T]]) -> T:
    """A cluster that stays undecided has failed, since nothing that the responder may do keeps it so."""
    deadline = time.monotonic() + backend.patience
    while True:
        try:
            return await attempt()
        except NotYet as reason:
            if time.monotonic() >= deadline:
                raise EnvFault(f"after {backend.patience:g} s, {reason}") from None
        await backend.wait()


async def health(backend: Backend) -> Health:
    return await eventually(backend, lambda: health_now(backend))


async def restore(backend: Backend) -> None:
    async def healthy() -> None:
        for name, problem in (await health_now(backend)).items():
            if problem:
                raise NotYet(f"{name} is unhealthy although it was just deployed: {problem}")

    await backend.restore()
    await eventually(backend, healthy)


async def health_now(backend: Backend) -> Health:
    spaces = dict(zip(NAMESPACES, await asyncio.gather(*map(backend.look, NAMESPACES)), strict=True))
    found = {name: _pods_problem(backend, spaces[service.namespace], name) for name, service in SERVICES.items()}
    for name, service in SERVICES.items():
        deployment = spaces[service.namespace].deployments[name]
        for pod in deployment.pods:
            found[name] = found[name] or await _answer_problem(backend, deployment, pod)
        for other in service.calls:
            if found[name] == f"{other} is unavailable" and not found[other]:  # routes follow a new pod with a delay
                raise NotYet(f"{name} cannot reach {other}, which is healthy: check the cluster's network")
    return found


def _pods_problem(backend: Backend, space: Namespace, name: str) -> str | None:
    if (deployment := space.deployments.get(name)) is None:
        raise EnvFault(f"deployment {name} is missing; `rollmesh incident reset` brings it back")
    pods = deployment.pods
    rolled_out = deployment.history.get(deployment.revision) == deployment.release
    old = any(pod.revision != deployment.revision or pod.status == "Terminating" for pod in pods)
    if not rolled_out or old or len(pods) > deployment.replicas:
        raise NotYet(f"{name} is still being rolled out")
    problems = [_pod_problem(backend, deployment, pod) for pod in pods if not pod.ready]
    if len(pods) < deployment.replicas:
        if space.quota is None or len(space.pods) < space.quota:
            raise NotYet(f"{name} has {len(pods)} of its {deployment.replicas} pods")
        return f"quota {QUOTA} leaves no room for its pods"
    return next(iter(problems), None) if pods else "it has no replicas"


def _pod_problem(backend: Backend, deployment: Deployment, pod: Pod) -> str:
    image = deployment.release.image
    if pod.status in _NO_IMAGE:
        if image != backend.images.missing:  # the registry's failure, not the responder's
            raise NotYet(f"the cluster cannot pull {image}; `rollmesh incident up --help` shows how to name another")
        return f"{pod.status}: {image} cannot be pulled"
    if pod.last_exit is None:
        raise NotYet(f"pod {pod.name} is {pod.status} and not ready")
    if pod.last_exit == "Completed (0)":  # only the kubelet makes a service leave in good order
        return "its liveness probe fails, so it keeps being restarted"
    return f"its container keeps ending: {pod.last_exit}"


async def _answer_problem(backend: Backend, deployment: Deployment, pod: Pod) -> str | None:
    async def get(path: str) -> tuple[int, str]:
        if (answer := await backend.request(pod, path)) is None:
            raise NotYet(f"the API server cannot reach port 8080 of pod {pod.name}, which is ready")
        return answer

    # A pod that is about to be restarted answers well meanwhile, so ask what the kubelet asks.
    if (await get(deployment.release.liveness_path))[0] != 200:
        if not pod.restarts:
            raise NotYet(f"pod {pod.name} fails its liveness probe, but has not been restarted")
        return "its liveness probe fails, so it keeps being restarted"
    status, text = await get(CHECK_PATH)
    return None if status == 200 else text or f"it answers {status}"
