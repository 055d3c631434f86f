"""What holds on the simulator and on a real Kubernetes alike. `make test` runs one fault on the latter."""

import asyncio
import re
import time
from contextlib import aclosing

import pytest

from rollmesh.envs.incident.cluster import Cluster
from rollmesh.envs.incident.faults import KINDS, Fault
from rollmesh.envs.incident.health import health, restore
from rollmesh.envs.incident.responder import respond
from rollmesh.envs.incident.services import SERVICES
from rollmesh.envs.incident.simulator import Simulator
from tests.support.incidents import shift

HEALTHY = "All services are healthy."
WHOLE = pytest.mark.whole_cluster

# What alerts, and then what kubectl shows.
SYMPTOMS = {
    "oom_kill": ("payments-api", "describe pod payments-api", r"last exit OOMKilled \(137\)"),
    "crashloop": ("payments-worker", "get pods -n ic-payments", r"payments-worker\S+  0/1  CrashLoopBackOff"),
    "image_pull": ("checkout-frontend", "get pods -A", r"checkout-frontend\S+  0/1  ImagePullBackOff"),
    "bad_config": (
        "payments-worker",
        "logs deploy/payments-worker",
        "cannot reach the database at db://payments-db-old",
    ),
    "scale_zero": ("checkout-frontend", "get deployments", "checkout-frontend  0/0"),
    "liveness_probe": ("inventory-service", "get events -n ic-frontend", "Liveness probe failed.*404"),
    "resource_quota": ("payments-api", "get events -n ic-payments", "exceeded quota: ic-tight-quota"),
    "secret_mismatch": ("auth-service", "logs -l app=payments-api", "signature does not match JWT_SECRET"),
    "wrong_image_tag": ("checkout-frontend", "logs checkout-frontend", "/bin/httpd: not found"),
}
SYMPTOM_EVENTS = "BackOff", "Failed", "FailedCreate", "Unhealthy"


async def shown(on_call, command, pattern):
    """A kubelet takes its time to report a back-off."""
    deadline = time.monotonic() + 150
    while not re.search(pattern, text := await on_call.kubectl(command)):
        assert time.monotonic() < deadline, text
        await asyncio.sleep(1)


@pytest.mark.parametrize("fault", [name if name == "oom_kill" else pytest.param(name, marks=WHOLE) for name in KINDS])
async def test_a_fault_shows_its_symptom_and_the_scripted_responder_repairs_it(backend, fault):
    target, command, symptom = SYMPTOMS[fault]
    async with shift(fault, **backend) as on_call:
        assert target in on_call.alert and fault not in on_call.alert
        await shown(on_call, command, symptom)
        assert not (await on_call.env.finish()).success
        end = await on_call.scripted()
    assert (end.reward, end.success) == (1, True)
    assert end.info == {"fault": fault, "target": target, "diagnosed": True, "stray_writes": 0}


@pytest.mark.parametrize("reason", ["OOMKilled", "Error"])
def test_the_scripted_responder_knows_a_kill_for_memory_by_its_exit_code(reason):
    replies = respond("payments-api is failing")
    next(replies)
    replies.send(f"Pod payments-api-1: CrashLoopBackOff, 1 restarts, last exit {reason} (137)")
    replies.send("INFO loading the ledger into memory")
    assert '"root_cause": "oom_kill"' in replies.send("rolled back")


@WHOLE
@pytest.mark.timeout(900)
async def test_a_reset_undoes_each_fault_and_leaves_no_trace_of_it(backend):
    async with Cluster.connected(**backend, patience=90) if backend else aclosing(Simulator()) as cluster:
        await restore(cluster)
        for name in KINDS:
            fault = Fault.parse(name)
            await fault.inject(cluster)
            await restore(cluster)
            assert not any((await health(cluster)).values())
            space = await cluster.look(SERVICES[fault.target].namespace)
            assert space.quota is None and list(space.deployments[fault.target].history) == [1]
            assert not [event for event in await cluster.events(space.name) if event.reason in SYMPTOM_EVENTS]


@WHOLE
async def test_scaling_to_zero_or_restarting_repairs_nothing(backend):
    async with shift("liveness_probe", **backend) as on_call:
        assert "failing: inventory-service" in await on_call.act("restart_pods", deployment="inventory-service")
        assert (await on_call.env.finish()).reward == 0
        assert "failing: inventory-service" in await on_call.kubectl("scale deploy inventory-service --replicas=0")
        end = await on_call.end("liveness_probe")
    assert (end.reward, end.success) == (0, False)


@WHOLE
async def test_the_services_use_their_config_and_their_secret(backend):
    async with shift("bad_config:inventory-service", **backend) as on_call:

        async def after(deployment, name, value):
            text = await on_call.act("apply_config_patch", deployment=deployment, env_var=name, value=value)
            return text.splitlines()[-1].removeprefix("ALERT, failing: ")

        assert on_call.alert == "ALERT, failing: inventory-service, checkout-frontend"
        assert await after("inventory-service", "REDIS_HOST", "127.0.0.1") == "inventory-service, checkout-frontend"
        assert await after("inventory-service", "REDIS_HOST", "inventory-cache") == HEALTHY
        assert await after("payments-worker", "DATABASE_URL", "db://payments-db/other") == "payments-worker"
        assert await on_call.kubectl("rollout undo deploy/payments-worker") == (
            f"payments-worker rolled back to revision 1\n{HEALTHY}"
        )
        assert await on_call.kubectl("rollout history deploy/payments-worker") == (
            "REVISION  CHANGE\n2  -\n3  Env: DATABASE_URL=db://payments-db/payments"
        )
        assert await after("auth-service", "JWT_SECRET", "rotated") == "auth-service, checkout-frontend"
        assert "payments-api rejects the token" in await on_call.act("get_trace")
        assert await after("payments-api", "JWT_SECRET", "rotated") == HEALTHY


@WHOLE
async def test_memory_repairs_an_oom_kill_once_there_is_enough(backend):
    async with shift("oom_kill", **backend) as on_call:
        assert "failing: payments-api" in await on_call.kubectl(
            "set resources deploy/payments-api --limits=memory=14Mi"
        )
        assert HEALTHY in await on_call.kubectl("set resources deploy/payments-api --limits=memory=32Mi")
        assert HEALTHY in await on_call.act("scale_deployment", deployment="payments-api", replicas=2)
        assert "payments-api  2/2" in await on_call.kubectl("get deploy")
        assert (await on_call.end("oom_kill")).reward == 1


@WHOLE
async def test_making_room_under_a_quota_only_moves_the_outage(backend):
    async with shift("resource_quota", **backend) as on_call:
        assert (await on_call.kubectl("scale deploy/payments-worker --replicas 0")).endswith("failing: payments-worker")
        assert (await on_call.kubectl("scale deploy/payments-worker --replicas 1")).endswith("failing: payments-worker")
        assert HEALTHY in await on_call.kubectl("""patch quota ic-tight-quota -p '{"spec": {"hard": {"pods": "5"}}}'""")
        assert (await on_call.end("resource_quota")).reward == 0.8


@WHOLE
async def test_kubectl_is_refused_in_other_namespaces(backend):
    async with shift("scale_zero", **backend) as on_call:
        for command in ("get pods -n kube-system", "delete pods --all -n default"):
            assert re.match(r"Error: \S+ is forbidden: .* in the namespace", await on_call.kubectl(command))
