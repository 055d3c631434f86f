"""A cluster in memory, on which every change takes effect at once. Its services mirror the scripts in app/."""

import random
from dataclasses import replace

from rollmesh.envs.incident.backend import Deployment, Event, Namespace, Pod, Rejected
from rollmesh.envs.incident.health import CHECK_PATH
from rollmesh.envs.incident.services import (
    LIVENESS_PATH,
    NAMESPACES,
    QUOTA,
    SERVICES,
    STORE_HOSTS,
    Images,
    Release,
    SecretKey,
)

_LEDGER_MEMORY = 26
"""MiB that payments-api needs to start. On a real node, the edge is within a few MiB of this."""
_HOSTS = (*STORE_HOSTS, "localhost")
_REJECTED = "payments-api rejects the token of auth-service with 401"


class Simulator:
    images = Images()
    patience = 0.0

    def __init__(self, seed: int = 0) -> None:
        self._random = random.Random(seed)
        self._deployments: dict[str, Deployment] = {}
        self._quotas: dict[str, int | None] = {}
        self._events: dict[str, list[Event]] = {}
        self._logs: dict[str, list[str]] = {}

    async def restore(self) -> None:
        self._quotas, self._events = dict.fromkeys(NAMESPACES), {namespace: [] for namespace in NAMESPACES}
        for name, service in SERVICES.items():
            release = service.release(self.images)
            self._deployments[name] = Deployment(name, service.namespace, 1, release, {1: release}, ())
        self._reconcile()

    async def responder(self) -> "Simulator":
        return self

    async def look(self, namespace: str) -> Namespace:
        return self._space(namespace)

    async def events(self, namespace: str) -> list[Event]:
        return list(dict.fromkeys(self._events[namespace]))

    async def logs(self, pod: Pod, previous: bool = False) -> list[str]:
        if previous and not pod.restarts:
            raise Rejected(f'previous terminated container "{pod.service}" in pod "{pod.name}" not found')
        if not self._logs[pod.name]:
            raise Rejected(f'container "{pod.service}" in pod "{pod.name}" is waiting to start: its image is missing')
        return list(self._logs[pod.name])

    async def request(self, pod: Pod, path: str) -> tuple[int, str] | None:
        if not pod.ready:
            return None
        if path != CHECK_PATH:
            return (200, "ok") if path == LIVENESS_PATH else (404, "")
        problem = self._logged(pod, self._check(pod.service))
        return (500, problem) if problem else (200, "ok")

    async def deploy(self, deployment: Deployment) -> None:
        now, release = self._deployments[deployment.name], deployment.release
        if release != now.release:  # as in Kubernetes, a release that comes back gives up its old number
            history = {number: old for number, old in now.history.items() if old != release}
            now = replace(now, release=release, history=history | {now.revision + 1: release}, pods=())
        self._deployments[now.name] = replace(now, replicas=deployment.replicas, pods=now.pods[: deployment.replicas])
        self._reconcile()

    async def delete_pod(self, pod: Pod) -> None:
        now = self._deployments[pod.service]
        self._deployments[now.name] = replace(now, pods=[other for other in now.pods if other != pod])
        self._reconcile()

    async def set_quota(self, namespace: str, pods: int | None) -> None:
        self._quotas[namespace] = pods
        self._reconcile()

    async def wait(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    def _space(self, namespace: str) -> Namespace:
        deployments = {
            name: deployment
            for name, deployment in sorted(self._deployments.items())
            if deployment.namespace == namespace
        }
        return Namespace(namespace, deployments, self._quotas[namespace])

    def _reconcile(self) -> None:
        for name in SERVICES:
            while len((now := self._deployments[name]).pods) < now.replicas:
                space = self._space(now.namespace)
                if space.quota is not None and len(space.pods) >= space.quota:
                    usage = f"requested: pods=1, used: pods={len(space.pods)}, limited: pods={space.quota}"
                    message = f"Error creating: a pod is forbidden: exceeded quota: {QUOTA}, {usage}"
                    self._events[now.namespace].append(Event(name, "FailedCreate", message))
                    break
                self._deployments[name] = replace(now, pods=[*now.pods, self._start(now)])

    def _start(self, deployment: Deployment) -> Pod:
        name, release = deployment.name, deployment.release
        suffix = f"{self._random.getrandbits(40):010x}-{self._random.getrandbits(20):05x}"
        pod = Pod(f"{name}-{suffix}", deployment.namespace, name, deployment.revision)
        log = self._logs[pod.name] = []

        def warn(reason: str, message: str) -> None:
            self._events[pod.namespace].append(Event(pod.name, reason, message))

        if release.image == self.images.missing:
            warn("Failed", f'Failed to pull image "{release.image}": not found')
            return replace(pod, status="ImagePullBackOff", ready=False)
        if (end := self._run(name, release, log)) is None:
            if release.liveness_path == LIVENESS_PATH:
                return pod
            warn("Unhealthy", "Liveness probe failed: HTTP probe failed with statuscode: 404")
        warn("BackOff", f"Back-off restarting failed container {name}")
        restarts = self._random.randint(1, 4)
        return replace(pod, status="CrashLoopBackOff", ready=False, restarts=restarts, last_exit=end or "Completed (0)")

    def _run(self, name: str, release: Release, log: list[str]) -> str | None:
        """start.sh. Returns how it ended, if it did."""
        log.append(f"INFO starting {name}")
        if options := release.command[3:]:
            log.append(f"FATAL unknown option {options[0]}")
            return "Error (1)"
        if release.image == self.images.wrong:
            log.append("FATAL /bin/httpd: not found")
            return "Error (127)"
        if name == "payments-api":
            log.append("INFO loading the ledger into memory")
            if release.memory_limit < _LEDGER_MEMORY:
                return "OOMKilled (137)"
        log.append("INFO listening on port 8080")
        return None

    def _check(self, name: str) -> str | None:
        """/check of api.sh. Returns the problem."""
        env = self._deployments[name].release.env
        if name == "checkout-frontend":
            if not (pod := self._serving("inventory-service")) or self._logged(pod, self._check(pod.service)):
                return "inventory-service is unavailable"
            if not self._serving("auth-service"):
                return "auth-service is unavailable"
            return self._pay(self._deployments["auth-service"].release.env["JWT_SECRET"])
        if name == "auth-service":
            return _REJECTED if self._pay(env["JWT_SECRET"]) == _REJECTED else None
        if name == "inventory-service":
            return None if env["REDIS_HOST"] in _HOSTS else f"cannot reach the cache at {env['REDIS_HOST']}"
        reached = env["DATABASE_URL"] in [f"db://{host}/payments" for host in _HOSTS]
        return None if reached else f"cannot reach the database at {env['DATABASE_URL']}"

    def _pay(self, secret: str | SecretKey) -> str | None:
        pod = self._serving("payments-api")
        if pod and secret != self._deployments[pod.service].release.env["JWT_SECRET"]:
            self._logged(pod, "a token's signature does not match JWT_SECRET")
            return _REJECTED
        return "payments-api is unavailable" if not pod or self._logged(pod, self._check(pod.service)) else None

    def _serving(self, name: str) -> Pod | None:
        return next((pod for pod in self._deployments[name].pods if pod.ready), None)

    def _logged(self, pod: Pod, problem: str | None) -> str | None:
        self._logs[pod.name].append(f"ERROR {problem}" if problem else "INFO served a request")
        return problem
