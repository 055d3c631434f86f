"""Rewards, actions and kubectl, on the simulator."""

import json
import shlex

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rollmesh.config import Task
from rollmesh.envs.incident.actions import PARAMS
from rollmesh.envs.incident.env import Incident
from rollmesh.envs.incident.faults import KINDS
from rollmesh.envs.incident.responder import reply
from rollmesh.envs.incident.services import SERVICES
from rollmesh.envs.incident.simulator import Simulator
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.registry import machines_of
from tests.support.commands import run
from tests.support.incidents import shift

HEALTHY = "All services are healthy."


def container_patch(name, **fields):
    patch = {"spec": {"template": {"spec": {"containers": [{"name": name, **fields}]}}}}
    return f"patch deployment {name} -p {shlex.quote(json.dumps(patch))}"


@pytest.mark.parametrize("fault", [f"{name}:{target}" for name, kind in KINDS.items() for target in kind.targets])
async def test_each_fault_on_each_target_needs_its_repair(fault):
    name, target = fault.split(":")
    async with shift(fault) as on_call:
        assert (await on_call.scripted()).reward == 1
    async with shift(fault) as on_call:
        assert (await on_call.end(name)).reward == 0
    async with shift(fault) as on_call:
        for service in SERVICES:
            await on_call.act("restart_pods", deployment=service)
        await on_call.act("scale_deployment", deployment=target, replicas=0)
        end = await on_call.end(name)
        assert (end.reward, end.success) == (0, False)


@pytest.mark.parametrize(
    ("cause", "reward"),
    [
        ("oom_kill", 1),
        ("An OOM kill: the pod was in CrashLoopBackOff.", 1),
        ("crashloop", 0.6),
        ("oom_kill or bad config", 0.6),
        (" ".join(KINDS), 0.6),
        (list(KINDS), 0.6),
    ],
)
async def test_a_diagnosis_pays_only_if_it_names_the_one_cause(cause, reward):
    async with shift("oom_kill") as on_call:
        await on_call.act("rollback_deployment", deployment="payments-api")
        assert (await on_call.end(cause)).reward == reward


async def test_rolling_everything_back_pays_less_than_looking_and_more_than_nothing():
    async with shift("crashloop") as on_call:
        for service in SERVICES:
            await on_call.act("rollback_deployment", deployment=service)
        assert (await on_call.env.finish()).reward == 0.2
        for _ in range(3):
            await on_call.kubectl("delete pods --all")
        assert (await on_call.env.finish()).reward == 0.1


async def test_a_repair_counts_only_if_it_lasts():
    async with shift("crashloop") as on_call:
        assert HEALTHY in await on_call.act("rollback_deployment", deployment="payments-worker")
        await on_call.act("rollback_deployment", deployment="payments-worker")
        assert (await on_call.end("crashloop")).reward == 0


async def test_a_seed_chooses_the_fault_and_repeats_exactly():
    async def played(seed):
        async with shift(seed=seed) as on_call:
            return await on_call.kubectl("get pods"), (await on_call.env.finish()).info["fault"]

    assert [(await played(seed))[1] for seed in range(9)] == list(KINDS)
    assert await played(3) == await played(3) != await played(12)


@pytest.mark.parametrize(
    ("fault", "command"),
    [
        ("oom_kill", container_patch("payments-api", resources={"limits": {"memory": "1Gi"}})),
        ("crashloop", "rollout undo deployment payments-worker --to-revision=1 --namespace ic-payments"),
        (
            "crashloop",
            """patch deploy/payments-worker --type json -p '[{op: remove, path: /spec/template/spec/containers/0/command/3}]'""",  # noqa: E501
        ),
        ("image_pull", "-n ic-frontend set image deployment/checkout-frontend checkout-frontend=busybox:1.37"),
        ("bad_config", "set env deploy payments-worker DATABASE_URL=db://payments-db/payments"),
        ("scale_zero", """patch deploy checkout-frontend --type=merge -p '{"spec": {"replicas": 2}}'"""),
        ("liveness_probe", container_patch("inventory-service", livenessProbe={"httpGet": {"path": "/healthz"}})),
        ("resource_quota", "delete resourcequota --all -n ic-payments"),
        (
            "secret_mismatch",
            container_patch(
                "payments-api", env=[{"name": "JWT_SECRET", "valueFrom": {"secretKeyRef": {"key": "next"}}}]
            ),
        ),
    ],
)
async def test_other_repairs_count_too(fault, command):
    async with shift(fault) as on_call:
        assert HEALTHY in await on_call.kubectl(command)
        assert (await on_call.end(fault)).reward == 1


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        (container_patch("payments-worker", command=["/bin/httpd", "-f"]), "rollout history"),
        ("set image deploy/payments-worker '*=nginx'", "rollout history"),
        (container_patch("payments-worker", securityContext={"privileged": True}), "a patch may set"),
        (container_patch("payments-worker", livenessProbe=None), "a patch may set"),
        (container_patch("payments-worker", livenessProbe={"periodSeconds": 9999}), "a patch may set"),
        (container_patch("payments-worker", livenessProbe={"httpGet": {"path": "/../x"}}), "a probe's path"),
        ("patch deploy payments-worker -p '{a: &a [1], b: *a}'", "holds no strategic patch"),
        ("patch deploy payments-worker -p '{spec: {replicas: true}}'", "a patch may set"),
        ("set env deploy/payments-worker PATH=/tmp", "the variables of payments-worker are: DATABASE_URL"),
        ("set env deploy/payments-worker 'DATABASE_URL=$(HOME)'", "a value is"),
        ("set resources deploy/payments-worker --limits=memory=4Mi", "request <= limit"),
        ("set resources deploy/payments-worker --limits=cpu=1m", "only memory"),
        ("scale deploy/payments-worker --replicas=500", "0 to 3 replicas"),
        ("delete deployment payments-worker", "only pods and resource quotas"),
        ("delete namespace ic-auth", "only pods and resource quotas"),
        ("get secrets", "the resources here are"),
        ("get pods -n ../nodes", "no name of a namespace"),
        ("get pods --kubeconfig other", "unrecognized arguments"),
        ("get pods | head", "there is no shell"),
        ("exec payments-worker -- sh", "this kubectl has"),
        ("logs deploy/payments-worker -n ic-auth", "not found"),
        ("logs deploy/ -l app=none", "no pods"),
        ("scale deploy/payments-worker --replicas=0 -n default", "no rights in the namespace"),
        ("get pods --namespace=--", "Error: "),
        ("scale deploy/payments-worker --replicas=--", "Error: "),
        pytest.param("get pods" + " -A" * 200, "100 words at most", id="flags"),
        pytest.param(f"patch deploy payments-worker -p '{{a: {'1:' * 200}1.0}}'", "holds no", id="base 60"),
        (
            "patch deploy payments-worker --type json "
            f"-p '[{{op: add, path: /spec/template/spec/containers/{10**20}, value: 1}}]'",
            "holds no json patch",
        ),
    ],
)
async def test_kubectl_refuses_and_changes_nothing(command, refusal):
    async with shift("crashloop") as on_call:
        before = await on_call.kubectl("describe deployments")
        assert refusal in await on_call.kubectl(command)
        assert await on_call.kubectl("describe deployments") == before


async def test_a_patch_of_a_quota_starts_from_its_present_size():
    async with shift("resource_quota") as on_call:
        await on_call.kubectl("patch quota ic-tight-quota -p '{spec: {}}'")
        assert "ic-tight-quota  1/1" in await on_call.kubectl("get quota")


def test_no_timeout_cuts_patience_short():
    assert min(Incident.least_timeouts({"patience": 1000})[call] for call in ("reset", "step", "finish")) > 1000


async def test_the_reads():
    async with shift("resource_quota") as on_call:
        act = on_call.act
        assert await act("query_metrics", promql='sum(up{service="payments-api"})') == 'up{service="payments-api"} 0'
        assert "there are up, " in await act("query_metrics", promql="latency")
        assert await act("query_logs", service="checkout-frontend", filter_text="error", last_minutes="5") == (
            "ERROR payments-api is unavailable"
        )
        assert "did you mean payments-api?" in await act("query_logs", service="payment-api")
        assert await act("get_service_dependencies", service="payments-api") == (
            "payments-api calls payments-db, and is called by auth-service, checkout-frontend"
        )
        assert (await act("get_trace", trace_id="1")).endswith("  auth-service: ok\n  payments-api is unavailable")
        assert "ic-tight-quota  1/1" in await on_call.kubectl("describe quota")
        assert yaml.safe_load(await on_call.kubectl("get deploy payments-api -o yaml"))["spec"]["replicas"] == 1
        assert "not found" in await act("delete_chaos_experiment", experiment_name="other")
        assert HEALTHY in await act("delete_chaos_experiment", experiment_name="ic-tight-quota")


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ('So:\n```json\n{"action_type": "get_trace"}\n```', True),
        ('{"thought": "hm", "then": {"action_type": "get_trace", "params": {"extra": 1}}}', True),
        ('<think>{"action_type": "nothing"}</think>{"action_type": "get_trace"}', True),
        ('{"action_type": "query_logs", "params": {"service": "\\ud800"}}', True),
        ("restart it", False),
        ('{"action_type": "get_trace"', False),
        ('{"action_type": ["get_trace"]}', False),
        ('{"action_type": "query_logs", "params": {}}', False),
        ('{"action_type": "query_logs", "params": {"service": 5}}', False),
        ('{"action_type": "scale_deployment", "params": {"deployment": "auth-service", "replicas": -1}}', False),
        pytest.param('{"a":' * 10000, False, id="deep"),
    ],
)
async def test_a_reply_is_an_action_or_costs_a_little(text, valid):
    async with shift() as on_call:
        outcome = await on_call.env.step(text)
    assert (outcome.valid, outcome.reward, outcome.penalty) == ((True, 0, 0) if valid else (False, -0.02, -0.02))
    assert outcome.observation.text.encode() and not outcome.done


WORDS = """get describe logs rollout undo history status restart set env image resources scale patch delete pods deploy
quota svc events deploy/payments-api payments-api pod/ / ic-tight-quota -n ic-auth -A -l app=auth-service -o yaml -p {}
[] [1] null --type=json --all --replicas=0 --tail=1 --revision=9 --limits=memory --requests= JWT_SECRET=1 = ' --"""
COMMANDS = st.lists(st.sampled_from(WORDS.split()), max_size=6).map(" ".join)
VALUES = st.sampled_from([*SERVICES, "JWT_SECRET", "", "é\n\0", "up", 2, None, ["up"]])
ACTIONS = COMMANDS.map(lambda command: reply("exec_kubectl", command=command)) | st.sampled_from(list(PARAMS)).flatmap(
    lambda name: st.fixed_dictionaries(dict.fromkeys(PARAMS[name].replace("?", "").split(), VALUES)).map(
        lambda params: reply(name, **params)
    )
)


@pytest.mark.slow
@given(st.integers(0, 8), st.lists(ACTIONS, min_size=10, max_size=30))
async def test_no_reply_causes_a_fault(seed, replies):
    async with shift(seed=seed) as on_call:
        for text in replies:
            assert (await on_call.env.step(text)).reward <= 0
        assert 0 <= (await on_call.env.finish()).reward <= 1


async def test_a_cluster_that_stops_answering_is_a_fault_and_no_score(monkeypatch):
    async def unreachable(*_):
        return None

    async with shift("scale_zero") as on_call:
        monkeypatch.setattr(Simulator, "request", unreachable)
        with pytest.raises(EnvFault, match="cannot reach port 8080"):
            await on_call.env.finish()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"faults": ["oom"]}, "unknown fault 'oom'"),
        ({"faults": ["oom_kill:auth-service"]}, "it can strike payments-api"),
        ({"faults": []}, "faults: should not be empty"),
        ({"fault": "oom_kill"}, "did you mean faults"),
        ({"judge": {"url": "localhost", "modle": "m"}}, "unknown key judge.modle; did you mean model"),
        ({"url": "localhost:7860"}, "env: incident_commander"),
        ({"judge": {"url": "http://me:secret@localhost", "model": "m"}}, "use key_variable"),
        ({"judge": "http://me:secret@localhost:8000/v1"}, r"judge: should be a mapping .*//\*\*\*@"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(InputError, match=message):
        machines_of("t", Task(env="incident", config=config))


@pytest.mark.slow
def test_the_dry_run_prints_a_rollout_and_its_reward():
    said = run("rollmesh", "incident", "dry-run", "resource_quota")
    assert said.count('> {"action_type"') == 4 and "exceeded quota" in said and said.endswith("Success, reward 1\n")
