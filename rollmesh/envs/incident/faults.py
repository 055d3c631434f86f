"""The nine faults. Each is a change that an operator could have made, and is seen to break its target."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rollmesh.config.explain import nearest
from rollmesh.envs.incident.backend import Backend
from rollmesh.envs.incident.health import NotYet, eventually, health_now
from rollmesh.envs.incident.services import QUOTA, SERVICES, Images, Release, SecretKey

LEAST_MEMORY = 12
"""MiB. With less, a container may never start, and the cluster never come to rest."""


@dataclass(frozen=True)
class Kind:
    """`symptom` is part of the target's problem. A repair may write to the target, and to `also`."""

    target: str
    symptom: str
    change: Callable[[Release, Images], Release] = lambda release, _: release
    targets: tuple[str, ...] = tuple(SERVICES)
    also: tuple[str, ...] = ()


def _misconfigured(release: Release, _: Images) -> Release:
    if "DATABASE_URL" in release.env:
        return release.with_env({"DATABASE_URL": "db://payments-db-old/payments"})
    return release.with_env({"REDIS_HOST": "inventory-cache-old"})


KINDS = {
    "oom_kill": Kind(
        "payments-api",
        "OOMKilled",
        # The API server refuses a limit below the request.
        lambda release, _: replace(release, memory_request=LEAST_MEMORY, memory_limit=LEAST_MEMORY),
        targets=("payments-api",),
    ),
    "crashloop": Kind(
        "payments-worker", "Error (1)", lambda release, _: replace(release, command=(*release.command, "--migrate"))
    ),
    "image_pull": Kind(
        "checkout-frontend", "cannot be pulled", lambda release, images: replace(release, image=images.missing)
    ),
    "bad_config": Kind(
        "payments-worker",
        "cannot reach the",
        _misconfigured,
        targets=tuple(name for name, service in SERVICES.items() if service.store),
    ),
    "scale_zero": Kind("checkout-frontend", "no replicas"),
    "liveness_probe": Kind(
        "inventory-service", "liveness", lambda release, _: replace(release, liveness_path="/nonexistent-probe")
    ),
    "resource_quota": Kind("payments-api", "quota", also=(QUOTA,)),
    "secret_mismatch": Kind(
        "auth-service",
        "401",
        lambda release, _: release.with_env({"JWT_SECRET": SecretKey("next")}),
        targets=("auth-service",),
        also=("payments-api",),  # finishing the rotation is a repair too
    ),
    "wrong_image_tag": Kind(
        "checkout-frontend", "Error (127)", lambda release, images: replace(release, image=images.wrong)
    ),
}


@dataclass(frozen=True)
class Fault:
    name: str
    target: str

    @classmethod
    def parse(cls, text: str) -> "Fault":
        """From `name` or `name:service`."""
        name, _, target = text.partition(":")
        if name not in KINDS:
            raise ValueError(f"unknown fault {name!r}{nearest(name, KINDS)}")
        if target and target not in KINDS[name].targets:
            raise ValueError(f"{name} cannot strike {target!r}; it can strike {', '.join(KINDS[name].targets)}")
        return cls(name, target or KINDS[name].target)

    async def inject(self, backend: Backend) -> str:
        """Returns the target's problem, once it shows."""
        kind, space = KINDS[self.name], await backend.look(SERVICES[self.target].namespace)
        deployment = space.deployments[self.target]
        if self.name == "resource_quota":
            await backend.set_quota(space.name, len(space.pods) - len(deployment.pods))
            for pod in deployment.pods:  # a quota evicts nothing
                await backend.delete_pod(pod)
        elif self.name == "scale_zero":
            await backend.deploy(replace(deployment, replicas=0))
        else:
            await backend.deploy(replace(deployment, release=kind.change(deployment.release, backend.images)))

        async def shown() -> str:
            problem = (await health_now(backend))[self.target]
            if not problem or kind.symptom not in problem:
                raise NotYet(f"{self.name} has not shown its symptom on {self.target}: {problem or 'it is healthy'}")
            return problem

        return await eventually(backend, shown)
