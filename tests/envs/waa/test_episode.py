"""Episodes against the answers that the real servers gave."""

import hashlib
import json
import socket

import pytest

from rollmesh.config import Task
from rollmesh.envs.waa.env import WAADesktop
from rollmesh.errors import EnvFault
from rollmesh.harness.guard import GuardedEnv
from tests.support.waa import HANG, HANG_UP, UUID, replaying

CLICK = "CLICK(x=0.5, y=0.5)"
TASK = f"/task/{UUID}-WOS"


@pytest.fixture
def vm():
    with replaying("waa_server.json", unknown="no evaluate route") as server:
        yield server


@pytest.fixture
def judge():
    with replaying("waa_evaluate_server.json", unknown="task id without suffix") as server:
        yield server


@pytest.fixture
def dead(monkeypatch):
    """An address of our own at which nothing listens."""
    monkeypatch.setattr("rollmesh.web.client.RECONNECT_PAUSES", (0,))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def config(vm, judge):
    return {"server_url": vm.url, "evaluate_url": judge.url, "task_id": UUID, "action_wait": 0, "setup_wait": 0}


@pytest.fixture
async def start(config):
    envs = []

    async def start(seed=0, **more):
        envs.append(env := GuardedEnv(Task(env="waa", config=config | more)))
        env.opening = await env.reset(seed)
        return env

    yield start
    for env in envs:
        await env.close()


async def test_a_whole_episode(start, vm, judge, dead, monkeypatch):
    for variable in ("HTTP_PROXY", "http_proxy"):
        monkeypatch.setenv(variable, dead)
    for variable in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(variable, raising=False)
    vm.script("/setup/close_all", "click")
    env = await start()
    seen = env.opening.observation
    assert (seen.text, seen.images[0].size, len(seen.state_key)) == ("Task: <str>", (1280, 720), 16)
    assert "DOUBLE_CLICK(" in env.opening.system_prompt
    invalid = await env.step("KEY('<image>')")
    assert (invalid.valid, invalid.done, len(invalid.observation.images)) == (False, False, 1)
    assert "no key '<image >'" in invalid.observation.text
    outcomes = [await env.step(reply) for reply in (CLICK, "WAIT()", "DONE()")]
    assert [outcome.done for outcome in outcomes] == [False, False, True]
    assert [outcome.info.get("pointer") for outcome in outcomes] == [[[0.5, 0.5]], None, None]
    final = await env.finish()

    assert (final.reward, final.success, env.answered) == (1, True, True)
    assert vm.sent("/execute_windows") == [{"command": "import pyautogui\npyautogui.click(640, 360)"}]
    task = judge.exchanges["task (values replaced by their types)"]["response"]["body"]
    assert judge.sent("/setup") == [{"config": task["config"]}, {"config": task["evaluator"]["postconfig"]}]
    assert [one["evaluator"] for one in judge.sent("/evaluate")] == [task["evaluator"] | {"postconfig": []}]
    assert ["needs options" in warning for warning in final.info["warnings"]] == [True]


async def test_the_last_step_ends_the_episode_which_is_still_scored(start, judge):
    judge.script("/evaluate", "true zero")
    env = await start(max_steps=2)
    assert [(await env.step(reply)).done for reply in ("?", CLICK)] == [False, True]
    final = await env.finish()
    assert (final.reward, final.success, len(judge.sent("/evaluate"))) == (0, False, 1)


async def test_the_seed_picks_the_task_and_the_tree_is_the_state(start, vm, judge):
    judge.script("/task/t-1", {"instruction": "Second."})
    vm.script("/accessibility?backend=uia", {"AT": "<a/>"})
    seen = (await start(1, task_id="t-{0..2}")).opening.observation
    assert (seen.text, seen.state_key) == ("Task: Second.", hashlib.sha256(b"<a/>").hexdigest()[:16])


async def test_the_evaluate_server_is_looked_for_on_its_usual_port(start, judge, monkeypatch):
    monkeypatch.setattr("rollmesh.envs.waa.evaluator.DEFAULT_PORT", judge.server_port)
    assert (await (await start(evaluate_url=None)).finish()).reward == 1


async def test_a_notch_is_120_on_windows(start, vm):
    vm.script("/platform", b"Windows")
    assert (await (await start()).step("SCROLL()")).info["command"].endswith("scroll(-360)")


async def test_the_fail_safe_is_recovered_from(start, vm):
    vm.script("/execute_windows", "fail-safe trips", "retry")
    assert (await (await start()).step(CLICK)).valid
    assert vm.sent("/execute") == [vm.exchanges["recovery"]["request"]["json"]]
    assert len(vm.sent("/execute_windows")) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "sent"), [(HANG_UP, 1), (HANG, 1), ("exception", 1), ("fail-safe trips", 2)])
async def test_an_action_that_may_have_run_is_not_sent_again(start, vm, answer, sent):
    vm.script("/execute_windows", answer)
    env = await start(request_timeout=0.5)
    with pytest.raises(EnvFault, match="/execute_windows"):
        await env.step(CLICK)
    assert (len(vm.sent("/execute_windows")), env.answered) == (sent, False)


@pytest.mark.parametrize(
    ("answer", "probes", "message"),
    [
        ("passing request repeated with the desktop server stopped", ["probe", HANG_UP], "score of 0 is void"),
        ("malformed", ["probe"], "500: Error: 'str' object"),
        ({"status": "ok"}, ["probe"], "/evaluate with 200"),
    ],
)
async def test_a_failed_scoring_is_no_reward(start, vm, judge, answer, probes, message):
    env = await start()
    judge.script("/evaluate", answer)
    vm.script("/probe", *probes)
    with pytest.raises(EnvFault, match=message):
        await env.finish()


@pytest.mark.parametrize(
    ("func", "reply", "reward"),
    [("infeasible", "FAIL()", 1), ("infeasible", "DONE()", 0), ("exact_match", "FAIL()", 0)],
)
async def test_fail_is_right_only_for_an_infeasible_task(start, judge, func, reply, reward):
    judge.script(TASK, {"instruction": "Go.", "evaluator": {"func": func}})
    env = await start()
    await env.step(reply)
    assert (await env.finish()).reward == reward


async def test_skipped_steps_and_no_scoring_are_reported(start, judge):
    judge.script("/setup", "setup mix")
    final = await (await start(evaluate_at_done=False)).finish()
    assert (final.reward, judge.sent("/evaluate")) == (0, [])
    assert "chrome_open_tabs" in str(final.info["warnings"])


async def test_a_reset_that_fails_is_a_fault(start, vm, judge, dead):
    with pytest.raises(EnvFault, match="has no task b"):
        await start(task_id="b")
    with pytest.raises(EnvFault, match="cannot connect"):
        await start(server_url=dead)
    vm.script("/screenshot", b"\x89PNG")
    with pytest.raises(EnvFault, match="not a whole picture"):
        await start()
    judge.script("/setup", "setup bad parameters")
    with pytest.raises(EnvFault, match="could not run a launch step"):
        await start()


async def test_a_probe_covers_both_servers(config, vm, judge):
    await WAADesktop.probe(config)
    with pytest.raises(EnvFault, match="is no evaluate server"):
        await WAADesktop.probe(config | {"evaluate_url": vm.url})
    with pytest.raises(EnvFault, match="is an evaluate server"):
        await WAADesktop.probe(config | {"server_url": judge.url})


async def test_checks_name_each_problem_and_change_nothing(config, vm, judge, dead):
    desktop, evaluator, lookup, scoring = (one[1] for one in await WAADesktop.checks(config | {"task_id": [UUID, "b"]}))
    assert (desktop, evaluator, "has no task b" in lookup, "needs options" in scoring) == (None, None, True, True)
    assert all(body is None for _, body in vm.seen + judge.seen)
    _, problem, remedy = (await WAADesktop.checks(config | {"evaluate_url": dead}))[-1]
    assert "cannot connect" in problem and "socat" in remedy


@pytest.mark.parametrize(
    ("evaluator", "part"),
    [
        ({"func": "check_qt_max_volume", "result": {"type": "vlc_config"}}, "getter vlc_config"),
        ({"func": ["a", "b"], "result": [{"type": "vm_file"}, {"type": "active_tab_info"}]}, "getter active_tab_info"),
        ({"func": "is_first_line_centered", "result": {"type": "vm_file"}}, "metric is_first_line_centered"),
    ],
)
async def test_a_task_that_the_stock_server_cannot_score_is_named(config, dead, tmp_path, caplog, evaluator, part):
    (file := tmp_path / "volume.json").write_text(json.dumps({"instruction": "Do.", "evaluator": evaluator}))
    config = config | {"task_files": str(file), "task_id": []}
    WAADesktop.size(config)
    assert part in caplog.text
    for urls in ({}, {"evaluate_url": dead}):
        assert part in (await WAADesktop.checks(config | urls))[-1][1]


@pytest.mark.parametrize(
    ("conj", "scores", "reward"),
    [("and", [0, 1, 0, 1], 0.4), ("and", [1], 1), ("and", [0.5, 0.5, 0.5, 0.5], 0.5), ("or", [0], 0)],
)
async def test_partial_credit_scores_each_check_and_leaves_success_alone(start, judge, conj, scores, reward):
    results, saving = [{"type": name} for name in "abc"], [{"type": "sleep"}]
    checks = {"func": ["x", "y", "z"], "result": results, "expected": [None, {"type": "rule"}, None], "conj": conj}
    judge.script("/task/t", {"instruction": "Do all three.", "evaluator": checks | {"postconfig": saving}})
    judge.script("/evaluate", *({"score": score} for score in scores))
    final = await (await start(task_id="t", partial_credit=0.6)).finish()
    assert (final.reward, final.success, final.components) == (pytest.approx(reward), reward == 1, {"score": scores[0]})
    sent = [one["evaluator"] for one in judge.sent("/evaluate")]
    assert len(sent) == len(scores)
    assert sent[2:3] in ([], [{"func": "y", "result": {"type": "b"}, "expected": {"type": "rule"}}])
