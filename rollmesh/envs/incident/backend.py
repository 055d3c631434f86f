"""What the simulator and a real cluster both offer. Faults, actions, health and rewards are written once, on this."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from rollmesh.envs.incident.services import Images, Release


class Rejected(Exception):
    """A request that cannot be granted. It is the responder's doing, so it is told, and the episode goes on."""


@dataclass(frozen=True)
class Pod:
    """`status` is the column of `kubectl get pods`. `last_exit` reads like "OOMKilled (137)"."""

    name: str
    namespace: str
    service: str
    revision: int
    status: str = "Running"
    ready: bool = True
    restarts: int = 0
    last_exit: str | None = None


@dataclass(frozen=True)
class Deployment:
    name: str
    namespace: str
    replicas: int
    release: Release
    history: Mapping[int, Release]
    pods: Sequence[Pod]

    @property
    def revision(self) -> int:
        return max(self.history, default=0)

    @property
    def ready(self) -> int:
        return sum(pod.ready for pod in self.pods)


@dataclass(frozen=True)
class Namespace:
    """`quota` is the number of pods that it may hold."""

    name: str
    deployments: Mapping[str, Deployment]
    quota: int | None

    @property
    def pods(self) -> list[Pod]:
        return [pod for deployment in self.deployments.values() for pod in deployment.pods]


@dataclass(frozen=True)
class Event:
    """A warning, about a pod or a replica set."""

    about: str
    reason: str
    message: str


class Backend(Protocol):
    """Every method may raise `Rejected` or `EnvFault`. A write returns before it has taken effect."""

    images: Images
    patience: float
    """Seconds that a change may take to show."""

    async def restore(self) -> None:
        """Deploy every service afresh, with no history, logs, events or quota."""

    async def responder(self) -> "Backend":
        """The same cluster, with the responder's rights alone."""

    async def look(self, namespace: str) -> Namespace: ...
    async def events(self, namespace: str) -> list[Event]: ...
    async def logs(self, pod: Pod, previous: bool = False) -> list[str]: ...

    async def request(self, pod: Pod, path: str) -> tuple[int, str] | None:
        """The status and body of a GET to the pod; None if it cannot be reached."""

    async def deploy(self, deployment: Deployment) -> None:
        """Ask for this release and this number of replicas."""

    async def delete_pod(self, pod: Pod) -> None: ...
    async def set_quota(self, namespace: str, pods: int | None) -> None: ...

    async def wait(self) -> None:
        """Let the cluster work for a moment."""

    async def aclose(self) -> None: ...
