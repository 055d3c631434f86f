"""The client of incident-commander, against a stand-in with that server's routes."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rollmesh.config import Task
from rollmesh.envs.incident.commander import IncidentCommander
from rollmesh.envs.incident.responder import reply
from rollmesh.errors import EnvFault
from rollmesh.harness.registry import machines_of
from tests.support.incidents import shift

ENV = "incident_commander"
SEEN = {
    "active_alerts": [{"alert_name": "Errors", "service": "payments-api", "annotations": {"summary": "many"}}],
    "recent_logs": [{"level": "ERROR", "service": "payments-api", "message": "refused"}],
    "service_health": {"payments-api": {"health": "red"}},
    "last_action_result": "",
}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.do_GET()

    def do_GET(self):
        answer = self.server.routes[self.path]
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as found:
        found.url, found.posts = f"http://127.0.0.1:{found.server_port}", []
        found.routes = {
            "/health": {"status": "ok"},
            "/k8s/health": {"enabled": False, "health": {}},
            "/reset": SEEN,
            "/step": {"observation": SEEN | {"last_action_result": "Done."}, "reward": 0.3, "done": True, "info": {}},
            "/grader": {"mitigation": 0.25, "root_cause": 0.25, "total": 0.75},
        }
        threading.Thread(target=found.serve_forever, args=(0.01,), daemon=True).start()
        yield found
        found.shutdown()


async def test_an_episode(server):
    async with shift(env=ENV, url=server.url, seed=12) as on_call:
        assert (
            on_call.alert == "ALERT Errors on payments-api: many\nERROR payments-api: refused\nHealth: payments-api red"
        )
        assert not (await on_call.env.step("hello")).valid
        outcome = await on_call.env.step(reply("submit_postmortem", root_cause="oom"))
        assert (outcome.observation.text, outcome.reward, outcome.done) == (
            "Done.\nHealth: payments-api red",
            0.3,
            True,
        )
        assert (await on_call.env.finish()).success
    assert server.posts == [
        ("/reset", {"task_id": "task2", "real_mode": False}),
        ("/step", {"action_type": "submit_postmortem", "params": {"root_cause": "oom"}}),
        ("/grader", {}),
    ]


async def test_an_episode_that_was_cut_is_scored_without_the_grader(server):
    server.routes["/grader"] = {"total": 0.001, "error": "episode not complete"}
    async with shift(env=ENV, url=server.url) as on_call:
        end = await on_call.env.finish()
    assert (end.reward, end.success) == (0, False)


async def test_a_fault_is_injected_only_where_the_server_has_a_cluster(server):
    ((_, problem, _),) = await IncidentCommander.checks({"url": server.url, "faults": ["oom_kill"]})
    assert "has no cluster" in problem
    server.routes |= {"/k8s/health": {"enabled": True}, "/k8s/reset": {"ok": True}, "/k8s/inject": {"ok": False}}
    with pytest.raises(EnvFault, match="failed at /k8s/inject"):
        async with shift("oom_kill", env=ENV, url=server.url):
            pass
    assert [path for path, _ in server.posts] == ["/k8s/reset", "/reset", "/k8s/inject"]
    assert server.posts[-1][1] == {"fault_type": "oom_kill", "namespace": "ic-payments", "deployment": "payments-api"}


@pytest.mark.parametrize("answer", [400, 500, {"reward": 1}, {"observation": {}, "reward": 1, "done": True}])
async def test_a_bad_answer_is_a_fault(server, answer):
    server.routes["/step"] = answer
    async with shift(env=ENV, url=server.url) as on_call:
        with pytest.raises(EnvFault):
            await on_call.env.step(reply("get_trace"))


def test_a_server_is_one_machine_whatever_it_is_called():
    urls = ["localhost:7860", "http://127.0.0.1:7860/", "localhost:7861"]
    machines = machines_of("t", Task(env=ENV, config={"url": urls}))
    assert [machine.name for machine in machines] == ["127.0.0.1:7860", "127.0.0.1:7861"]
    assert machines_of("t", Task(env=ENV, config={"url": urls[0]}, machines=["mine"]))[0].name == "127.0.0.1:7860"
