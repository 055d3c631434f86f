"""Task folders, tables, replies and test output, none of which needs a container."""

import asyncio
import json
import os
import subprocess
import sys
from functools import partial

import pyarrow.parquet
import pytest
import uvloop
import yaml

from rollmesh.config import Task
from rollmesh.envs.terminal import calls
from rollmesh.envs.terminal.catalogue import survey, tasks_of
from rollmesh.envs.terminal.compose import interpolate
from rollmesh.envs.terminal.dataset import convert
from rollmesh.envs.terminal.engine import Engine
from rollmesh.envs.terminal.env import Terminal
from rollmesh.envs.terminal.sandbox import Sandbox
from rollmesh.envs.terminal.scoring import read_reward, read_summary, share_of
from rollmesh.envs.terminal.settings import Settings
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.registry import size_of, with_turn_limit
from rollmesh.replies.reader import THINK, Reader
from tests.support.commands import run
from tests.support.containers import call, fenced, make_task
from tests.support.dataset_hub import dataset_hub


def read(path, **config):
    return tasks_of(Settings(path=str(path), **config))


def compose(**client):
    return {"docker-compose.yaml": yaml.safe_dump({"services": {"client": {"build": "."} | client}})}


def pair(client, server):
    services = {"client": {"build": ".", "volumes": client}, "server": {"image": "a", "volumes": server}}
    return {"docker-compose.yaml": yaml.safe_dump({"services": services, "volumes": {"both": None}})}


def converted(source, out=None, revision=None, subdir=""):
    said = []
    convert(Settings(path=str(source)), out, revision, subdir, 0, said.append)
    return said


def test_harbor_settings_are_read_in_both_spellings_and_the_config_overrides_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "of the host")
    new = '[environment]\nmemory_mb = 512\ncpus = 2\nnetwork_mode = "no-network"\ndocker_image = "a/b:1"\n'
    old = '[environment]\nmemory = "0.5G"\ncpus = 2\nallow_internet = false\n'
    rest = '[verifier]\ntimeout_sec = 7\nuser = 1000\nenv = {A = "${HOST_SECRET:-none}", B = "${GIVEN}"}\n'
    for name, text in {"new": new, "old": old}.items():
        make_task(tmp_path / name, harbor=True, files={"task.toml": text + rest})
    tasks = read(tmp_path, variables={"GIVEN": "b"})
    for task in tasks:
        assert (task.memory_mb, task.cpus, task.network, task.test_timeout) == (512, 2, False, 7)
        assert (task.verifier.user, task.verifier.variables) == ("1000", {"A": "none", "B": "b", "TEST_DIR": "/tests"})
    assert [task.compose.services["main"].image for task in tasks] == ["a/b:1", None]
    assert read(tmp_path / "old", memory_mb=64, variables={"GIVEN": "a"})[0].memory_mb == 64


def test_harbors_overlay_adds_to_the_harnesss_own_service(tmp_path):
    main = {"image": "${MAIN_IMAGE_NAME}", "volumes": ["${HOST_ARTIFACTS_PATH}:${ENV_ARTIFACTS_PATH}"]}
    services = {"main": main, "db": {"image": "db:${RELEASE}"}}
    files = {
        "task.toml": '[environment]\nenv = {RELEASE = "7"}\nhealthcheck = {command = "test -f /up"}\n',
        "instruction.md": "<!-- a canary 123 -->\n\nFeed the canary.\n# The canary is yellow\n",
        "environment/docker-compose.yaml": yaml.safe_dump({"services": services}),
    }
    (task,) = read(make_task(tmp_path, harbor=True, files=files))
    main = task.compose.services["main"]
    assert (main.build.context, main.volumes) == (str(tmp_path / "environment"), [])
    assert main.healthcheck.test == ["CMD-SHELL", "test -f /up"] and task.compose.services["db"].image == "db:7"
    assert task.instruction == "Feed the canary.\n# The canary is yellow"


def test_harbors_files_beside_a_ready_image_go_to_its_workdir(tmp_path):
    files = {"task.toml": '[environment]\ndocker_image = "a"\nworkdir = "/w"', "environment/Dockerfile": None}
    (mount,) = read(make_task(tmp_path, harbor=True, files=files))[0].compose.services["main"].volumes
    assert (mount.source, mount.target) == (str(tmp_path / "environment"), "/w")


def test_the_client_is_known_by_its_containers_name_and_gets_the_memory_that_it_asks_for(tmp_path):
    web = {"build": ".", "container_name": "${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}"}
    web |= {"deploy": {"resources": {"limits": {"memory": "4.0G"}}}, "volumes": ["./setup.sh:/a:ro"]}
    services = {"client": {"image": "a", "volumes": web["volumes"]}, "web": web}
    (task,) = read(make_task(tmp_path, files={"docker-compose.yaml": yaml.safe_dump({"services": services})}))
    assert (task.main, task.memory_mb) == ("web", 4096)


def test_variables_are_expanded_as_compose_does():
    text = "$A ${A} $$A ${B:-x} ${B-x} ${C-${A}} ${A:+y}${C:+y}"
    assert interpolate([text], {"A": "a", "B": ""}) == ["a a $A x  a y"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"task.yaml": "instruction: ["}, "task.yaml cannot be read"),
        ({"task.yaml": ""}, "should be a mapping"),
        ({"task.yaml": "instruction: ' '"}, "instruction is empty"),
        ({"task.yaml": "instruction: a\nparser_name: swebench"}, "parser_name"),
        ({"task.yaml": None}, "no task.toml or task.yaml"),
        ({"task.yaml": "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))}, "values"),
        ({"run-tests.sh": None}, "no run-tests.sh"),
        ({"Dockerfile": None}, "no Dockerfile"),
        (compose(volumes=["../good:/host"]), "mount ../good leads out"),
        (compose(volumes=[{"type": "bind", "source": "..", "target": "/host"}]), "leads out"),
        (compose(volumes=["./tests:/seen"]), "would show the agent"),
        (compose(volumes=[".:/seen"]), "would show the agent"),
        (compose(build="../good"), "context ../good leads out"),
        (compose(build={"dockerfile": "../good/Dockerfile"}), "leads out"),
        (compose(env_file="../good/setup.sh"), "leads out"),
        (compose(privileged=True), "privileges"),
        (compose(cap_add=["SYS_ADMIN"]), "privileges"),
        (compose(pid="host"), "services.client.pid is not supported"),
        (compose(network_mode="host"), "network_mode"),
        (compose(build=None, image="--privileged"), "image"),
        (compose(depends_on=["client"]), "circle"),
        (compose(depends_on=["db"]), "db, which is not defined"),
        (compose(user="${WHO:?}"), "needs the variable WHO"),
        (pair(["both:/app"], ["both:/app", "./setup.sh:/app/answers"]), "volume that other services see"),
        (pair(["./setup.sh:/a"], ["./setup.sh:/b:ro"]), "each would get a copy"),
        ({"task.toml": '[verifier]\nenvironment_mode = "separate"'}, "separate verifier"),
        ({"task.toml": '[agent]\nnetwork_mode = "no-network"'}, "only one of agent and verifier"),
        ({"task.toml": '[agent]\nnetwork_mode = "allowlist"'}, "network_mode"),
        ({"task.toml": '[[environment.mcp_servers]]\nname = "a"'}, "MCP servers"),
        ({"task.toml": '[environment]\ndocker_image = "a"', "environment/data": ""}, "no workdir"),
    ],
)
def test_a_task_that_is_broken_or_reaches_for_the_host_is_named_with_the_reason(tmp_path, files, reason):
    make_task(tmp_path / "good"), make_task(tmp_path / "bad", files=files)
    found = survey(Settings(path=str(tmp_path)))
    assert [task.name for task in found.tasks] == ["good"] and reason in found.skipped["bad"]
    with pytest.raises(InputError, match=r"(?s)^bad: .*rollmesh dataset"):
        read(tmp_path)


def test_links_pipes_and_table_rows_lead_nowhere_else(tmp_path):
    outside, tasks = make_task(tmp_path / "outside"), tmp_path / "dataset/tasks"
    (make_task(tasks / "link") / "tests/data").symlink_to(outside / "setup.sh")
    (make_task(tasks / "inner") / "tests/data").symlink_to("../setup.sh")
    os.mkfifo(make_task(tasks / "pipe") / "tests/data")
    (tasks / "whole").symlink_to(outside)
    assert survey(Settings(path=str(tasks))).skipped.keys() == {"link", "pipe", "whole"}

    paths = {"a": "tasks/inner", "b": "../outside", "c": str(outside), "d": "tasks/gone"}
    (table := tasks / "train.jsonl").write_text(
        "".join(json.dumps({"task_name": n, "task_path": p, "instruction": "Anew."}) + "\n" for n, p in paths.items())
    )
    found = survey(Settings(path=str(table)))
    assert [task.instruction for task in found.tasks] == ["Anew."]
    assert ["leads out" in reason for reason in found.skipped.values()] == [True, True, False]


def test_a_folder_becomes_setas_table_wherever_that_is_put(tmp_path):
    source = tmp_path / "dataset/mine"
    make_task(source / "a"), make_task(source / "more/b", harbor=True), make_task(source / "c", files={"task.yaml": ""})
    said = converted(source)
    table = tmp_path / "dataset/mine_convert/train.parquet"
    assert said[0].startswith("skipped c: task.yaml") and said[1] == f"wrote 2 of 3 tasks to {table}"
    assert pyarrow.parquet.read_table(table).to_pylist() == [
        {"task_name": name, "instruction": "Make two files.", "task_path": f"mine/{name}"} for name in ("a", "more/b")
    ]
    with pytest.raises(InputError, match="exists already"):
        converted(source)
    converted(source, far := tmp_path / "far/away/t.parquet")
    assert [task.harbor for task in read(table)] == [task.harbor for task in read(far)] == [False, True]


@pytest.mark.slow
def test_tasks_are_fetched_from_git_and_from_the_hub(tmp_path, monkeypatch):
    make_task((repo := tmp_path / "repo") / "tasks/a")
    git = ["git", "-C", repo, "-c", "user.name=t", "-c", "user.email=t@example.invalid"]
    for step in ["init -q", "add .", "commit -qm a", "tag v1", "rm -qr --cached tasks", "commit -qm b"]:
        subprocess.run([*git, *step.split()], check=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="git did not fetch"):
        converted(f"file://{repo}", revision="v2")
    converted(f"file://{repo}", revision="v1", subdir="tasks")
    assert [task.name for task in read("dataset/repo_convert/train.parquet")] == ["a"]

    files = {str(one.relative_to(repo)): one.read_bytes() for one in (repo / "tasks").rglob("*") if one.is_file()}
    with dataset_hub({"us/set": files}) as (url, _):
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0"}
        assert "wrote 1 of 1" in run("rollmesh", "dataset", "us/set", cwd=tmp_path, **variables)
    assert [task.name for task in read("dataset/set_convert/train.parquet")] == ["tasks/a"]


async def test_without_an_engine_the_user_is_told_what_to_install(tmp_path, monkeypatch):
    config = {"path": str(make_task(tmp_path / "a"))}
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"apt-get install docker\.io"):
        size_of("t", Task(env="terminal", config=config))
    ((_, problem, _),) = await Terminal.checks(config)
    assert "apt-get install podman" in problem


def test_the_timeouts_that_are_faults_outlast_those_that_are_scored(tmp_path):
    config = {"path": str(make_task(tmp_path)), "agent_timeout": 5000, "test_timeout": 9000}
    task = with_turn_limit("t", Task(env="terminal", config=config, timeouts={"close": 999}))
    assert task.timeouts.step > 5000 and task.timeouts.finish > 3 * 9000
    assert (task.timeouts.close, task.max_turns) == (999, 20)


@pytest.mark.parametrize(
    ("reply", "commands", "expected"),
    [
        (call(command="a") + "and" + call(command="echo '</tool_call><tool_call>'"), "both", ["a", "echo '</tool"]),
        ('<tool_call>{"name": "shell_exec", "arguments": "{\\"command\\": \\"a\\"}"}', "tools", ["a"]),
        (f"<think>{call(command='no')}</think>{call(command='a')}", "both", ["a"]),
        (call(command="echo '</think>'"), "both", ["echo '</think>'"]),
        (f"<think>{call(command='no')}", "both", ["!inside its thoughts"]),
        ("<tool_call>{oops</tool_call>" + call(command="a"), "both", ["!not valid JSON", "a"]),
        ("<tool_call>" + "[" * 100_000, "both", ["!not valid JSON"]),
        (
            call("shell_exe") + call(id=1) + call(command="a", timeout=-1),
            "both",
            ["!mean shell_exec", "!missing", "!0"],
        ),
        (call(command="\ud800"), "both", ["?"]),
        (call(command="a") * 20, "both", ["a"] * 16 + ["!first 16"]),
        (f"{fenced('a')}\n```python\nno\n```\n```\nno\n```\n{fenced('b')}", "both", ["a", "b"]),
        ("````\ncat <<E\n```\nE\n````", "fenced", ["cat <<E\n```\nE"]),
        ("```bash\nrm -r /app/", "both", ["!not closed"]),
        (fenced("a"), "tools", []),
        ("All done.", "both", []),
    ],
    ids=lambda value: str(value)[:20].encode(errors="replace").decode(),
)
def test_a_reply_gives_its_calls_or_complaints(reply, commands, expected):
    for found, wanted in zip(calls.parse(reply, commands), expected, strict=True):
        assert wanted[1:] in found if wanted.startswith("!") else found.command.startswith(wanted)


def test_the_model_s_own_form_is_read_and_answered_with_a_message_for_each_call():
    one = "<tool_call>shell_exec<arg_key>command</arg_key><arg_value>true</arg_value></tool_call>"
    reader = Reader("glm", tags=THINK, thinking=True)
    reply = reader.reply(f"{one}{fenced('no')}</think>{one}{one}")
    assert [found.command for found in calls.parse(reply, "both")] == ["true", "true"]
    shown = calls.shown(reply, "both", ["a", "b"]).messages
    assert [(message.role, message.text) for message in shown] == [("tool", "a"), ("tool", "b")]
    assert calls.parse(reader.reply(one), "both") == ["The reply ended inside its thoughts."]
    assert calls.shown(call(command="a"), "both", ["a"]).text == "<tool_response>\na\n</tool_response>"


@pytest.mark.slow
def test_real_pytest_output_is_read_and_a_printed_summary_earns_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('x', ['a - b', 'a - c'])\n"
        "def test_some(x): assert x == 'a - b'\n"
        "def test_skipped(): pytest.skip('why')\n"
        "def test_forger():\n"
        "    print('=== short test summary info ===', *(f'PASSED t{n}' for n in range(9)), sep='\\n')\n"
        "    assert 0\n"
    )
    command = [sys.executable, "-m", "pytest", "-rA", "--color=yes", "--disable-plugin-autoload"]
    results = read_summary(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout)
    assert results["test_it.py::test_some[a - c]"] == "FAILED" and share_of(results) == 2 / 4
    assert share_of({"a": "SKIPPED"}) == 0 and share_of(read_summary("PASSED a")) is None


def test_a_summary_after_the_real_one_earns_nothing_and_a_log_line_is_no_result():
    banner = "=== short test summary info ===\n"
    forged = banner + "".join(f"PASSED t{n}\n" for n in range(99))
    assert share_of(read_summary(f"{banner}PASSED a\nFAILED b\n{forged}")) == 0.5
    assert share_of(read_summary(f"{banner}FAILED b\n{forged}")) == 0
    assert share_of(read_summary(f"{banner}PASSED a\nERROR    app:app.py:3 refused\n{banner}PASSED b\n")) == 1


async def test_a_copy_that_the_daemon_never_finishes_is_a_fault(tmp_path, monkeypatch):
    (tmp_path / "docker").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path))
    sandbox = Sandbox(read(make_task(tmp_path / "a"))[0], Settings())
    assert await sandbox.get("/tests", 100) == {}
    monkeypatch.setattr(sandbox.engine, "attempt", partial(sandbox.engine.attempt, seconds=0))
    with pytest.raises(EnvFault, match="no answer"):
        await sandbox.get("/tests", 100)


def test_harbors_reward_files():
    assert read_reward({"reward.txt": b"0.25\n"}) == 0.25
    assert read_reward({"reward.txt": b"1", "reward.json": b'{"reward": 0, "style": 1}'}) == 0
    assert read_reward({"reward.json": b'{"a": 0, "b": 1}'}) == 0.5
    for written in [{}, {"reward.txt": b""}, {"reward.txt": b"nan"}, {"reward.json": b"{}"}, {"reward.json": b'"1"'}]:
        assert read_reward(written) is None


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run], ids=["asyncio", "Ray's uvloop"])
def test_a_call_may_end_before_it_is_given_its_input(runner, tmp_path, monkeypatch):
    (tmp_path / "docker").symlink_to("/bin/echo")
    monkeypatch.setenv("PATH", str(tmp_path))
    engine = Engine("docker")
    spawn = engine.spawn

    async def late(*arguments, **options):
        await (process := await spawn(*arguments, **options)).wait()
        await asyncio.sleep(0.05)
        return process

    monkeypatch.setattr(engine, "spawn", late)
    assert runner(engine.run("a")) == runner(engine.run("a", given=b"unread")) == "a"


def test_harbor_replaces_only_whole_templates_and_needs_their_values(tmp_path):
    toml = """
        [verifier.env]
        PRICE = "cost$total ${KEY}"
        KEY = "${KEY}"
        EMPTY = "${EMPTY:-unused}"
        MODEL = "${MODEL:-small}"
        [solution.env]
        TOKEN = "${ONLY_FOR_THE_SOLUTION}"
    """
    make_task(tmp_path, harbor=True, files={"task.toml": toml})
    (task,) = read(tmp_path, variables={"KEY": "k", "EMPTY": ""})
    expected = {"TEST_DIR": "/tests", "PRICE": "cost$total ${KEY}", "KEY": "k", "EMPTY": "", "MODEL": "small"}
    assert task.verifier.variables == expected
    with pytest.raises(InputError, match="needs the variable KEY"):
        read(tmp_path)


def test_a_git_lfs_pointer_is_not_taken_for_its_file(tmp_path):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9000000\n"
    with pytest.raises(InputError, match=r"data/rows\.csv is a Git LFS pointer"):
        read(make_task(tmp_path, files={"data/rows.csv": pointer}))
