"""The parsers of the terminal and incident environments, and of the OpenAI endpoint."""

import asyncio
import json
import math

from rollmesh.envs.incident.env import Incident
from rollmesh.envs.incident.responder import reply
from rollmesh.envs.terminal import calls, formats, scoring
from rollmesh.envs.terminal.settings import Settings
from rollmesh.web.openai.request import parse_request
from rollmesh.web.openai.tools import find_calls
from rollmesh.web.server import Refusal
from tests.support.parsers.listing import as_sampled, in_file, parser


@parser(
    '{"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}, {"role": "assistant", "tool_calls": '
    '[{"function": {"name": "f", "arguments": "{}"}}]}], "tools": [{"function": {"name": "f"}}], "stop": "x"}',
    '{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/gif;base64,'
    'R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="}}]}], "temperature": 0.5, "top_p": 1, "max_tokens": 3, "seed": 1}',
    refusals=(Refusal,),
)
def chat_requests(text):
    request = parse_request(text.encode(errors="surrogateescape"))
    assert request.history and isinstance(request.prefill, str) and 0 <= (request.temperature or 0) <= 2


@parser(
    'So <tool_call>\n{"name": "f", "arguments": {"a": [1, "b"]}}\n</tool_call> and <tool_call>{"name": "g"}',
    '{"name": "f", "parameters": {"a": 1.5}}',
    refusals=(),
)
def tool_calls(text):
    rest, found = find_calls(as_sampled(text))
    assert found or rest == as_sampled(text)
    assert find_calls("".join(call.spelled() for call in found))[1] == found
    assert all(call.name.encode() + call.arguments.encode() for call in found)


@parser(
    '<think>a</think><tool_call>{"name": "shell_exec", "arguments": {"id": "a", "command": "ls"}}</tool_call>',
    "So:\n```bash\necho 'a'\n```\n````\nb\n````",
    refusals=(),
)
def terminal_calls(text):
    for commands in ("both", "tools", "fenced"):
        found = calls.parse(as_sampled(text), commands)
        assert len(found) <= calls.MAX_CALLS + 1
        assert all((one if isinstance(one, str) else one.model_dump_json()).encode() for one in found)


@parser(
    '[environment]\nmemory = "2G"\ncpus = 1\nenv = {A = "${B:-c}"}\n[agent]\ntimeout_sec = 9\n|||'
    "services:\n  main: {image: a, environment: [A=$B], depends_on: [b], command: \"sh -c 'x'\"}\n"
    "  b: {image: b, healthcheck: {test: [CMD, a], interval: 1m3s}, volumes: ['v:/v']}\nvolumes: {v: }\n|||B='d' # e"
)
def harbor_tasks(text):
    names = "task.toml", "environment/docker-compose.yaml", "environment/.env"
    for name, content in zip(names, [*text.split("|||"), "", ""], strict=False):
        in_file(content, f"harbor/{name}")
    in_file("", "harbor/tests/test.sh")
    _playable(in_file("Go.", "harbor/instruction.md").parent)


@parser("instruction: Go.\nmax_agent_timeout_sec: 9\n|||services: {client: {image: a, networks: [n]}}\nnetworks: {n: }")
def bench_tasks(text):
    spec, _, compose = text.partition("|||")
    in_file(spec, "bench/task.yaml")
    in_file(compose, "bench/docker-compose.yaml")
    _playable(in_file("", "bench/run-tests.sh").parent)


def _playable(folder):
    task = formats.read_task("a", folder, Settings())
    assert task.instruction and task.main in task.compose.services and 0 < task.agent_timeout < math.inf


@parser(
    "=== short test summary info ===\nPASSED t.py::a\n\x1b[31mFAILED t.py::b - c", '{"a": 1, "b": 0.5}', refusals=()
)
def verifier_output(text):
    assert 0 <= (scoring.share_of(scoring.read_summary(as_sampled(text))) or 0) <= 1
    for name in ("reward.json", "reward.txt"):
        assert math.isfinite(scoring.read_reward({name: text.encode(errors="surrogateescape")}) or 0)


async def _respond(text):
    """On the simulator."""
    env = Incident({})
    await env.reset(0)
    outcomes = await env.step(text), await env.finish()
    await env.close()
    assert all(math.isfinite(one.reward) and one.observation.text.encode() for one in outcomes)
    json.dumps([dict(one.info) for one in outcomes])


@parser(
    reply("scale_deployment", deployment="auth-service", replicas=2),
    reply("apply_config_patch", deployment="auth-service", env_var="A", value="b"),
    reply("query_metrics", promql='up{service="auth-service"}'),
    reply("submit_postmortem", root_cause="scale_zero", affected_services=["a"]),
    refusals=(),
)
def incident_actions(text):
    asyncio.run(_respond(as_sampled(text)))


@parser(
    "kubectl get deploy/auth-service -A -o yaml",
    "logs deploy/auth-service --tail=5",
    "rollout undo deployment auth-service --to-revision 1",
    "set resources deploy auth-service --limits=memory=64Mi",
    """patch deploy auth-service --type json -p '[{"op": "replace", "path": "/spec/replicas", "value": 2}]'""",
    """patch deploy auth-service -p '{"spec": {"template": {"spec": {"containers": [{"name": "a", "env": []}]}}}}'""",
    refusals=(),
)
def kubectl_commands(text):
    asyncio.run(_respond(reply("exec_kubectl", command=as_sampled(text))))
