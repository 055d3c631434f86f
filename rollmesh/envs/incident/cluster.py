"""A real cluster. It writes only inside the namespaces that `up` has created and labelled."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager

from rollmesh.envs.incident import manifests
from rollmesh.envs.incident.backend import Deployment, Event, Namespace, Pod, Rejected
from rollmesh.envs.incident.health import NotYet, eventually
from rollmesh.envs.incident.kube_api import Declined, KubeApi, path_of
from rollmesh.envs.incident.manifests import LABELS, PORT, RESPONDER, Object, release_of
from rollmesh.envs.incident.services import NAMESPACES, QUOTA, SECRET_KEYS, SERVICES, Images
from rollmesh.errors import EnvFault, InputError

_POLL_SECONDS = 0.4
_TOKEN_SECONDS = 24 * 3600
_IMAGE_NOTES = "rollmesh/image", "rollmesh/wrong-image"
_REVISION = "deployment.kubernetes.io/revision"
_OURS = f"app in ({','.join(SERVICES)})"


class Cluster:
    def __init__(self, api: KubeApi, patience: float) -> None:
        self.api, self.patience, self.images = api, patience, Images()
        self._blocked: set[tuple[str, str]] = set()

    @classmethod
    @asynccontextmanager
    async def connected(cls, context: str, kubeconfig: str | None, patience: float) -> AsyncIterator["Cluster"]:
        async with aclosing(cls(await KubeApi.connect(context, kubeconfig), patience)) as cluster:
            try:
                yield cluster
            except Rejected as refusal:
                raise EnvFault(f"the cluster of context {context} refused: {refusal}") from None

    async def up(self, image: str | None = None, wrong_image: str | None = None) -> None:
        """All but the deployments, which `restore` makes. An image that is not named stays as it was."""
        await self._namespaces()
        self.images = Images(image or self.images.right, wrong_image or self.images.wrong)
        notes = dict(zip(_IMAGE_NOTES, (self.images.right, self.images.wrong), strict=True))
        furniture = manifests.furniture({key: secrets.token_hex(16) for key in SECRET_KEYS})
        for name in NAMESPACES:
            await self.api.put(None, manifests.namespace(name, notes))
            for manifest in furniture:
                await self.api.put(name, manifest)
        for service in SERVICES.values():
            await self.api.put(service.namespace, manifests.service(service.name))

    async def down(self) -> list[str]:
        """Returns the namespaces that it removed. One of the same name that is not ours stays."""

        async def ours() -> list[str]:
            return [name for name, found in (await self._find()).items() if _is_ours(found)]

        async def gone() -> None:
            if left := await ours():
                raise NotYet(f"namespace {left[0]} is still being deleted")

        for name in (removed := await ours()):
            await self.api.if_there("DELETE", path_of("namespaces", name=name))
        await eventually(self, gone)
        return removed

    async def attach(self) -> None:
        """Make sure that `up` has run, and take over its images."""
        found = await self._namespaces()
        if len(found) < len(NAMESPACES) or any("deletionTimestamp" in item["metadata"] for item in found.values()):
            raise InputError(f"the services are not installed: run `rollmesh incident up --context {self.api.context}`")

    async def restore(self) -> None:
        async def clear() -> None:  # again and again, since a controller may replace what has just been deleted
            left: list[Object] = []
            for name in NAMESPACES:
                for kind in ("replicasets", "pods"):
                    left += (await self.api.ask("DELETE", path_of(kind, name), labelSelector=_OURS))["items"] or []
            if left:
                raise NotYet(f"{left[0]['metadata']['name']} is still being deleted")

        await self.attach()
        addresses = {}
        for name, service in SERVICES.items():
            await self.api.if_there("DELETE", path_of("deployments", service.namespace, name))
            found = await self.api.put(service.namespace, manifests.service(name))
            addresses[name] = found["spec"]["clusterIP"]
        await eventually(self, clear)
        for name in NAMESPACES:
            await self.set_quota(name, None)
            await self.api.ask("DELETE", path_of("events", name))
        for service in SERVICES.values():
            manifest = manifests.deployment(service, service.release(self.images), addresses)
            await self.api.ask("POST", path_of("deployments", service.namespace), manifest)

    async def responder(self) -> "Cluster":
        path = path_of("serviceaccounts", NAMESPACES[0], RESPONDER) + "/token"
        grant = await self.api.ask("POST", path, {"spec": {"expirationSeconds": _TOKEN_SECONDS}})
        confined = Cluster(self.api.with_token(grant["status"]["token"]), self.patience)
        confined.images = self.images
        for name in NAMESPACES:  # rights that are missing would otherwise count as the responder's failure
            await confined.look(name)
        if (status := (await confined.api.send("GET", path_of("pods", "kube-system"), limit=1))[0]) != 403:
            raise EnvFault(f"RBAC does not confine the responder: listing kube-system's pods gave {status}, not 403")
        return confined

    async def look(self, namespace: str) -> Namespace:
        deployments, sets, pods, quotas = [
            await self.api.items(kind, namespace) for kind in ("deployments", "replicasets", "pods", "resourcequotas")
        ]
        for replica_set in sets:
            if any(condition["type"] == "ReplicaFailure" for condition in replica_set["status"].get("conditions", [])):
                self._blocked.add((namespace, replica_set["metadata"]["name"]))
        found = [
            _deployment(deployment, sets, pods)
            for deployment in deployments
            if deployment["metadata"]["name"] in SERVICES
        ]
        quota = next(
            (int(quota["spec"]["hard"]["pods"]) for quota in quotas if quota["metadata"]["name"] == QUOTA), None
        )
        return Namespace(namespace, {item.name: item for item in found}, quota)

    async def events(self, namespace: str) -> list[Event]:
        found = await self.api.items("events", namespace, fieldSelector="type=Warning")
        # A sound pod may fail its first startup probe, which is no clue to anything.
        found = [item for item in found if not item.get("message", "").startswith("Startup probe")]
        found.sort(key=lambda one: one.get("lastTimestamp") or "")
        return [Event(item["involvedObject"]["name"], item["reason"], item.get("message", "")) for item in found]

    async def logs(self, pod: Pod, previous: bool = False) -> list[str]:
        path = path_of("pods", pod.namespace, pod.name) + "/log"
        return (await self.api.text("GET", path, previous=previous, tailLines=500)).splitlines()

    async def request(self, pod: Pod, path: str) -> tuple[int, str] | None:
        status, text = await self.api.send("GET", f"{path_of('pods', pod.namespace, f'{pod.name}:{PORT}')}/proxy{path}")
        if status in (401, 403) and text.startswith("{"):
            raise EnvFault(f"context {self.api.context} may not use pods/proxy in {pod.namespace}")
        return None if text.startswith("{") or status > 500 else (status, text)  # JSON is the API server's own answer

    async def deploy(self, deployment: Deployment) -> None:
        container = manifests.whole_container(deployment.name, deployment.release)
        patch = {"spec": {"replicas": deployment.replicas, "template": {"spec": {"containers": [container]}}}}
        await self.api.ask("PATCH", path_of("deployments", deployment.namespace, deployment.name), patch)

    async def delete_pod(self, pod: Pod) -> None:
        await self.api.if_there("DELETE", path_of("pods", pod.namespace, pod.name))

    async def set_quota(self, namespace: str, pods: int | None) -> None:
        path = path_of("resourcequotas", namespace, QUOTA)

        async def enforced() -> None:
            if (await self.api.ask("GET", path))["status"].get("hard") != {"pods": str(pods)}:
                raise NotYet(f"quota {QUOTA} is not enforced")

        if pods is None:
            await self.api.if_there("DELETE", path)
        else:
            await self.api.put(namespace, manifests.quota(pods))
            await eventually(self, enforced)

    async def wait(self) -> None:
        # A replica set that a quota has blocked backs off for minutes, and a change makes it try at once. Otherwise a
        # slow responder's repair would show later than a quick one's.
        blocked, self._blocked = self._blocked, set()
        for namespace, name in blocked:
            touch = {"metadata": {"annotations": {"rollmesh/retry": str(time.time())}}}
            try:
                await self.api.if_there("PATCH", path_of("replicasets", namespace, name), touch)
            except Declined as refusal:
                if refusal.status != 403:  # the responder may not, and leaves it to the next look at health
                    raise
        await asyncio.sleep(_POLL_SECONDS)

    async def aclose(self) -> None:
        self.api.close()

    async def _find(self) -> dict[str, Object]:
        found = {name: await self.api.if_there("GET", path_of("namespaces", name=name)) for name in NAMESPACES}
        return {name: item for name, item in found.items() if item}

    async def _namespaces(self) -> dict[str, Object]:
        for name, item in (found := await self._find()).items():
            if not _is_ours(item):
                raise InputError(
                    f"context {self.api.context} has a namespace {name} that rollmesh did not create, so it touches "
                    "nothing there. Use another cluster, or delete that namespace yourself"
                )
            self.images = Images(*(item["metadata"]["annotations"][note] for note in _IMAGE_NOTES))
        return found


def _is_ours(namespace: Object) -> bool:
    labels, notes = (namespace["metadata"].get(key, {}) for key in ("labels", "annotations"))
    return LABELS.items() <= labels.items() and all(note in notes for note in _IMAGE_NOTES)


def _deployment(found: Object, sets: list[Object], pods: list[Object]) -> Deployment:
    name, namespace = found["metadata"]["name"], found["metadata"]["namespace"]
    own = [replica_set for replica_set in sets if _owner(replica_set) == found["metadata"]["uid"]]
    revisions = {item["metadata"]["uid"]: int(item["metadata"]["annotations"][_REVISION]) for item in own}
    try:
        release, history = release_of(found), {revisions[item["metadata"]["uid"]]: release_of(item) for item in own}
    except (KeyError, Rejected):
        raise EnvFault(f"deployment {name} was changed from outside; run `rollmesh incident reset`") from None
    members = [_pod(pod, name, revisions[_owner(pod)]) for pod in pods if _owner(pod) in revisions]
    return Deployment(name, namespace, found["spec"]["replicas"], release, dict(sorted(history.items())), members)


def _owner(found: Object) -> str:
    return next((owner["uid"] for owner in found["metadata"].get("ownerReferences", [])), "")


def _pod(found: Object, service: str, revision: int) -> Pod:
    metadata, status = found["metadata"], found["status"]
    own: Mapping[str, Object] = {item["name"]: item for item in status.get("containerStatuses", [])}
    container = own.get(service, {})
    state = container.get("state", {})
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    reason = (state.get("waiting") or state.get("terminated") or {}).get("reason") or status["phase"]
    leaving = "deletionTimestamp" in metadata
    ready = any(item["type"] == "Ready" and item["status"] == "True" for item in status.get("conditions", []))
    if status["phase"] == "Failed" and not leaving:
        raise EnvFault(f"the cluster ended pod {metadata['name']}: {status.get('reason', 'its node failed')}")
    return Pod(
        metadata["name"],
        metadata["namespace"],
        service,
        revision,
        "Terminating" if leaving else reason,
        ready and not leaving,
        container.get("restartCount", 0),
        f"{ended.get('reason', 'Error')} ({ended['exitCode']})" if ended else None,
    )
