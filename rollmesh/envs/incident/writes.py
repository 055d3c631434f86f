"""The responder's hands: every write passes through here, and is checked and recorded."""

import re
from dataclasses import replace
from typing import Any

from rollmesh.config.explain import nearest
from rollmesh.envs.incident.backend import Backend, Deployment, Pod, Rejected
from rollmesh.envs.incident.faults import LEAST_MEMORY
from rollmesh.envs.incident.services import NAMESPACES, QUOTA, SECRET_KEYS, SERVICES, Release, SecretKey, Service

MOST_REPLICAS, MOST_REQUESTED, MOST_MEMORY = 3, 256, 1024


def service_named(name: str) -> Service:
    if name not in SERVICES:
        raise Rejected(f"there is no service {name!r:.60}{nearest(name[:60], SERVICES)}")
    return SERVICES[name]


class Operator:
    """`writes` names what each write was aimed at, whether or not it was granted."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.writes: list[str] = []

    async def deployment(self, name: str) -> Deployment:
        return (await self.backend.look(service_named(name).namespace)).deployments[name]

    async def rollback(self, deployment: Deployment, revision: int | None = None) -> str:
        revision = revision or max(
            (revision for revision in deployment.history if revision < deployment.revision), default=None
        )
        if revision is None or revision not in deployment.history:
            self.writes.append(deployment.name)
            raise Rejected(f"{deployment.name} has no {f'revision {revision}' if revision else 'earlier revision'}")
        await self.change(deployment, release=deployment.history[revision])
        return f"{deployment.name} rolled back to revision {revision}"

    async def change(self, deployment: Deployment, **changes: Any) -> str:
        self.writes.append(deployment.name)
        changed = replace(deployment, **changes)
        if not 0 <= changed.replicas <= MOST_REPLICAS:
            raise Rejected(f"a service may have 0 to {MOST_REPLICAS} replicas")
        _admit(changed.release, deployment)
        if changed == deployment:
            return f"{deployment.name} unchanged"
        await self.backend.deploy(changed)
        return f"{deployment.name} updated"

    async def restart(self, deployment: Deployment) -> str:
        """This adds no revision, so a later rollback still undoes the last real change."""
        self.writes.append(deployment.name)
        for pod in deployment.pods:
            await self.backend.delete_pod(pod)
        return f"{deployment.name}: {len(deployment.pods)} pod(s) restarted"

    async def delete_pod(self, pod: Pod) -> str:
        self.writes.append(pod.service)
        await self.backend.delete_pod(pod)
        return f"pod {pod.name} deleted"

    async def set_quota(self, name: str, pods: int | None, namespaces: tuple[str, ...] = NAMESPACES) -> str:
        self.writes.append(QUOTA)
        for namespace in namespaces:
            if (await self.backend.look(namespace)).quota is not None and name == QUOTA:
                await self.backend.set_quota(namespace, pods)
                return f"resource quota {name} {'deleted' if pods is None else 'updated'}"
        raise Rejected(f"{name!r:.60} not found")


def _admit(release: Release, deployment: Deployment) -> None:
    """RBAC cannot limit fields. With code of its own, a responder could fake health and reach the cluster's network."""
    known = [deployment.release, *deployment.history.values()]
    if release.image not in (old.image for old in known) or release.command not in (old.command for old in known):
        raise Rejected("only an image and a command from the deployment's rollout history may be deployed")
    if release.env.keys() != deployment.release.env.keys():
        raise Rejected(f"the variables of {deployment.name} are: {', '.join(deployment.release.env) or 'none'}")
    for value in release.env.values():
        if isinstance(value, SecretKey):
            if value.key not in SECRET_KEYS:
                raise Rejected(f"the secret's keys are {' and '.join(SECRET_KEYS)}")
        elif not (isinstance(value, str) and re.fullmatch(r"[\w.:/@+=-]{1,200}", value, re.ASCII)):
            raise Rejected("a value is 1 to 200 letters, digits and _.:/@+=-")
    if not (isinstance(path := release.liveness_path, str) and re.fullmatch(r"/[\w-]{0,60}", path, re.ASCII)):
        raise Rejected("a probe's path is a slash and one word")
    if not LEAST_MEMORY <= release.memory_request <= release.memory_limit <= MOST_MEMORY:
        raise Rejected(f"memory must keep to {LEAST_MEMORY}Mi <= request <= limit <= {MOST_MEMORY}Mi")
    if release.memory_request > MOST_REQUESTED:
        raise Rejected(f"a memory request may be {MOST_REQUESTED}Mi at most")
