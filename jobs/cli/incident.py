"""`rollmesh incident`."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from rollmesh.errors import InputError, RunError
from rollmesh.jobs.cli.options import Terminal

if TYPE_CHECKING:
    from rollmesh.envs.incident.cluster import Cluster
    from rollmesh.envs.incident.faults import Fault

incident = typer.Typer(
    help="Manage the incident environment's services on a Kubernetes cluster.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

Context = Annotated[str, typer.Option(help="The kube context, such as kind-kind. The current one is never used.")]
Kubeconfig = Annotated[str | None, typer.Option(metavar="FILE", help="KUBECONFIG or ~/.kube/config by default.")]
Wait = Annotated[
    float, typer.Option(min=1, help="Seconds to wait for the cluster's lock, and for each change to show.")
]
FaultName = Annotated[
    str, typer.Argument(metavar="FAULT[:SERVICE]", help="Such as oom_kill or crashloop:auth-service.")
]


@incident.command()
def up(
    context: Context,
    kubeconfig: Kubeconfig = None,
    image: Annotated[str | None, typer.Option(help="Busybox with /bin/httpd; at first busybox:1.37.")] = None,
    wrong_image: Annotated[str | None, typer.Option(help="A shell without /bin/httpd; at first alpine:3.20.")] = None,
    wait: Wait = 300,
) -> None:
    """Create three namespaces and the five services, and wait until they are healthy."""

    async def work(cluster: "Cluster") -> None:
        await cluster.up(image, wrong_image)
        await _restore(cluster)

    _on_cluster(context, kubeconfig, wait, work)


@incident.command()
def inject(fault: FaultName, context: Context, kubeconfig: Kubeconfig = None, wait: Wait = 120) -> None:
    """Break a service, and wait for the symptom. All must be healthy before."""
    chosen = _fault(fault)

    async def work(cluster: "Cluster") -> None:
        from rollmesh.envs.incident.health import health

        await cluster.attach()
        if failing := [name for name, problem in (await health(cluster)).items() if problem]:
            raise InputError(f"{failing[0]} is failing already; run `rollmesh incident reset --context {context}`")
        Terminal.say(f"{chosen.target}: {await chosen.inject(cluster)}")

    _on_cluster(context, kubeconfig, wait, work)


@incident.command()
def health(context: Context, kubeconfig: Kubeconfig = None, wait: Wait = 120) -> None:
    """Send each service a request. The status is 1 unless all are healthy. This takes no lock."""

    async def work(cluster: "Cluster") -> None:
        from rollmesh.envs.incident.health import health

        await cluster.attach()
        found = await health(cluster)
        for name, problem in found.items():
            Terminal.say(f"{name:18} {problem or 'healthy'}")
        if failing := sum(map(bool, found.values())):
            raise RunError(f"{failing} of {len(found)} services are failing")

    _on_cluster(context, kubeconfig, wait, work, locked=False)


@incident.command()
def reset(context: Context, kubeconfig: Kubeconfig = None, wait: Wait = 120) -> None:
    """Deploy every service afresh, and wait until all are healthy."""
    _on_cluster(context, kubeconfig, wait, _restore)


@incident.command()
def down(context: Context, kubeconfig: Kubeconfig = None, wait: Wait = 300) -> None:
    """Delete the namespaces that `up` created. The cluster itself stays."""

    async def work(cluster: "Cluster") -> None:
        removed = await cluster.down()
        Terminal.say(f"removed {', '.join(removed)}" if removed else "nothing of rollmesh's is there")

    _on_cluster(context, kubeconfig, wait, work)


@incident.command("dry-run")
def dry_run(
    fault: FaultName = "oom_kill",
    context: Annotated[str | None, typer.Option(help="A kube context; without one, the simulator.")] = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Let a scripted responder play one episode, with no model, and print the rollout and its reward."""
    import asyncio
    import io
    import logging

    from rollmesh.config import Task
    from rollmesh.envs.incident.responder import respond
    from rollmesh.rollout.play import Player, play
    from rollmesh.types import Outcome

    class Scripted(Player):
        script = None

        def show(self, outcome: Outcome) -> None:
            super().show(outcome)
            self.seen = outcome.observation.text

        async def reply(self) -> str:
            if self.script is None:
                self.script = respond(self.seen)
                text = next(self.script)
            else:
                text = self.script.send(self.seen)
            self.tell(f"\n> {text}")
            return text

    _fault(fault)
    logging.getLogger("rollmesh").addHandler(logging.NullHandler())
    task = Task(env="incident", config={"faults": [fault], "context": context, "kubeconfig": kubeconfig})
    asyncio.run(play("incident", task, 0, Scripted(io.StringIO(), Terminal.out, as_json=False)))


def _fault(text: str) -> "Fault":
    from rollmesh.envs.incident.faults import Fault

    try:
        return Fault.parse(text)
    except ValueError as error:
        raise InputError(str(error)) from None


async def _restore(cluster: "Cluster") -> None:
    from rollmesh.envs.incident.health import restore

    await restore(cluster)
    Terminal.say("all five services are healthy")


def _on_cluster(
    context: str, kubeconfig: str | None, wait: float, work: Callable[["Cluster"], Awaitable[None]], locked: bool = True
) -> None:
    """The lock is the one that episodes take, so no command cuts into one on this host."""
    import asyncio
    import uuid

    from rollmesh.config.schema import Machine
    from rollmesh.envs.incident.cluster import Cluster
    from rollmesh.envs.incident.kube_api import REQUEST_SECONDS, machine_name
    from rollmesh.harness.host_lock import HostLock

    async def run() -> None:
        lock = HostLock(Machine(name=machine_name(context, kubeconfig), settle=REQUEST_SECONDS))
        async with Cluster.connected(context, kubeconfig, wait) as cluster:
            await cluster.api.ask("GET", "/version")  # a cluster that is away should not mark the lock
            if locked:
                await lock.acquire(uuid.uuid4().hex, wait)
            try:
                await work(cluster)
            except InputError:  # raised before anything is changed
                lock.release(clean=True)
                raise
            lock.release(clean=True)

    asyncio.run(run())
