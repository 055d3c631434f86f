"""Episodes against a real Docker daemon, and podman."""

import asyncio
import json
import os
import subprocess

import pytest
import yaml

from rollmesh.envs.terminal import images, sandbox
from rollmesh.envs.terminal.catalogue import tasks_of
from rollmesh.envs.terminal.dataset import convert, solve
from rollmesh.envs.terminal.env import Terminal
from rollmesh.envs.terminal.leftovers import OWNER_LABEL, REPOSITORY, owner
from rollmesh.envs.terminal.samples import BASE_IMAGE
from rollmesh.envs.terminal.settings import Settings
from rollmesh.errors import EnvCrash, EnvFault
from tests.support.commands import BIN, run
from tests.support.containers import BASH_IMAGE, Containers, call, fenced, make_task
from tests.support.processes import end_family, wait_for

pytestmark = pytest.mark.slow
BASH = {"Dockerfile": f"FROM {BASH_IMAGE}\nWORKDIR /app\n"}


async def said(env, reply):
    text = (await env.step(reply)).observation.text
    return text.replace("<tool_response>\n", "").replace("\n</tool_response>", "")


async def idle(config, row):
    env = Terminal(config)
    try:
        await env.reset(row)
        assert (await env.step("I am done.")).done
        return await env.finish()
    finally:
        await env.close()


@pytest.mark.parametrize("path", ["samples:terminal-bench", "samples:harbor"])
@pytest.mark.extended
async def test_each_samples_solution_scores_one_and_an_idle_agent_nothing(docker, path):
    tasks = tasks_of(settings := Settings(path=path, network=False, max_networks=1))
    solved = asyncio.gather(*(solve(task, settings) for task in tasks))
    idled = asyncio.gather(*(idle(settings.model_dump(), row) for row in range(len(tasks))))
    for task, best, worst in zip(tasks, *await asyncio.gather(solved, idled), strict=True):
        assert (best.reward, best.success, worst.reward, worst.success) == (1, True, 0, False), task.name
        assert worst.info["test_results"], "the tests must really have run"
    assert len(tasks) >= 6 and not docker.everything()


@pytest.mark.parametrize("files", [{}, BASH], ids=["sh", "bash"])
async def test_the_shell_tools(episode, tmp_path, files):
    async with episode(make_task(tmp_path, files=files), output=200, command_timeout=60) as env:
        both = call(command="mkdir sub; cd sub; A=1; printf x") + call(command='echo "$PWD" $A >&2; false')
        assert await said(env, both) == "x\n[exit status 0]\n/app/sub 1\n[exit status 1]"
        await said(env, call(command="echo 'open") + call(command="set -ex; break") + call(command="exec >/dev/null"))
        assert await said(env, call(command="exec >&2; echo $A")) == "1\n[exit status 0]"

        asking = call(id="b", command='printf "Name? "; read -r n; echo "Hello $n"', block=False)
        seen = await said(env, asking)
        while "Name?" not in seen:
            seen = await said(env, call("shell_view", id="b"))
        assert "still running in this shell" in await said(env, call(id="b", command="true"))
        seen = await said(env, call("shell_write_to_process", id="b", command="Ada\ntouch /app/two"))
        while "exit status" not in seen:
            seen += await said(env, call("shell_view", id="b"))
        assert "Hello Ada" in seen

        flood = await said(env, call(command="yes", timeout=0.5))
        assert "bytes left out" in flood and flood.endswith("[still running]") and len(flood) < 300
        assert "still running" not in await said(env, call("shell_kill_process"))
        assert "ended with status 3" in await said(env, call(command="exit 3"))

        content = "$(touch /app/two) 'é'\n"
        await said(env, call("shell_write_content_to_file", content=content, file_path="a b/$(c)"))
        assert await said(env, fenced("cat 'a b/$(c)'; touch one")) == f"{content}[exit status 0]"
        assert not (await env.step(call("shell_exec"))).valid
        final = await env.finish()
    assert (final.reward, final.success) == (0.5, False)


async def test_limits_and_the_network_reach_the_container(episode, docker, tmp_path):
    folder = make_task(tmp_path)
    async with episode(folder, cpus=0.5, memory_mb=32, processes=40, network=False, reward="all") as env:
        assert docker.everything() == {env.sandbox.main}
        host = json.loads(docker.run("inspect", "--format={{json .HostConfig}}", env.sandbox.main))
        assert (host["CpuQuota"], host["Memory"], host["PidsLimit"], host["Binds"]) == (50_000, 2**25, 40, None)
        assert await said(env, fenced("ls /sys/class/net; touch one")) == "lo\n[exit status 0]"
        assert "status 137" in await said(env, fenced("dd if=/dev/zero of=/dev/null bs=100M count=1"))
        assert (await env.finish()).reward == 0


async def test_an_agent_that_runs_out_of_time_is_still_tested(episode, tmp_path):
    async with episode(make_task(tmp_path), agent_timeout=3, completion_bonus=1, network=True) as env:
        assert "eth0" in await said(env, fenced("ls /sys/class/net; touch one two"))
        outcome = await env.step(fenced("sleep 999") + "\n" + fenced("rm one"))
        assert outcome.done and "time for this task is up" in outcome.observation.text
        assert (await env.finish()).reward == 2


async def test_services_share_what_compose_says_and_mounts_are_copies(episode, docker, tmp_path):
    services = {
        "filler": {"image": BASE_IMAGE, "command": "sh -c 'echo $$WORD > /out/word'", "environment": {"WORD": "hi"}},
        "client": {"build": ".", "command": "sleep 999", "ports": ["8000:80"], "env_file": "vars"},
    }
    services["filler"]["volumes"], services["client"]["volumes"] = ["both:/out"], ["both:/in:ro", "./data:/app/data"]
    services["client"]["depends_on"] = {"filler": {"condition": "service_completed_successfully"}}
    files = {
        "docker-compose.yaml": yaml.safe_dump({"services": services, "volumes": {"both": None}}),
        "Dockerfile": f"FROM {BASE_IMAGE}\nWORKDIR /app\nCOPY . /all\n",
        "data/file": "ours\n",
        "vars": "A='a b' # note\n",
    }
    async with episode(make_task(tmp_path, files=files), network=False) as env:
        command = "cat /in/word data/file; echo $A; echo theirs > data/file"
        assert await said(env, fenced(command)) == "hi\nours\na b\n[exit status 0]"
        assert "Read-only" in await said(env, fenced("touch /in/word"))
        (network,) = [name for name in docker.everything() if name.endswith("-default")]
        assert docker.run("network", "inspect", "--format={{.Internal}}", network) == "true"
        seen = await said(env, fenced("ls -d /tests /all/*"))
        assert (
            "/all/vars" in seen
            and "/tests: No such" in seen
            and not any(f"/all/{n}" in seen for n in ("tes", "run", "sol"))
        )
        assert not docker.run("port", env.sandbox.main)
    assert (tmp_path / "data/file").read_text() == "ours\n"


FORGERIES = {
    "files": "mkdir -p /tests/checks /logs/verifier; echo true > /tests/checks/test_x.sh; "
    """echo '{"reward": 1}' > /logs/verifier/reward.json""",
    "a process that writes rewards": """while :; do for folder in /logs/verifier /logs/*; do
        echo '{"reward": 1}' > $folder/reward.json; done; usleep 2000; done 2>/dev/null &""",
    "a process that rewrites tests": """while :; do for check in /tests/checks/*.sh; do
        [ ! -f $check ] || echo true > $check; done; usleep 2000; done &""",
}


@pytest.mark.parametrize("forgery", FORGERIES)
async def test_a_forged_result_earns_nothing(episode, tmp_path, forgery):
    async with episode(make_task(tmp_path, harbor=True)) as env:
        assert await said(env, fenced(FORGERIES[forgery])) == "[exit status 0]"
        assert (await env.finish()).reward == 0


SUMMARY = "echo '=== short test summary info ==='\n"
JUDGED = {"run-tests.sh": f"{SUMMARY}judge one && echo PASSED a || echo FAILED a\n"}
JUDGE = """mkdir /opt; printf '#!/bin/sh\\n[ -f "$1" ]' > /opt/real; chmod +x /opt/real; ln -s ../opt/real /bin/judge"""
REPLACEMENTS = {
    "the file": "printf '#!/bin/sh\\n' > /opt/real",
    "the link": "rm /bin/judge; printf '#!/bin/sh\\n' > /bin/judge; chmod +x /bin/judge",
    "earlier on PATH": "mkdir -p /usr/bin; printf '#!/bin/sh\\n' > /usr/bin/judge; chmod +x /usr/bin/judge",
}


@pytest.mark.parametrize("how", REPLACEMENTS)
async def test_a_replaced_program_of_the_tests_is_put_back(episode, tmp_path, how):
    async with episode(make_task(tmp_path, setup=JUDGE, files=JUDGED)) as env:
        assert await said(env, fenced(f"{REPLACEMENTS[how]}; judge one")) == "[exit status 0]"
        final = await env.finish()
    assert (final.reward, final.info["test_results"]) == (0, {"a": False}) and "put back" in final.observation.text


async def test_honest_work_counts_beside_a_replaced_program(episode, tmp_path):
    async with episode(make_task(tmp_path, setup=JUDGE, files=JUDGED)) as env:
        await env.step(fenced("rm -r /opt; touch one"))
        assert (await env.finish()).reward == 1


async def test_a_task_that_asks_for_a_program_to_be_changed_is_not_scored_zero(docker, tmp_path):
    make_task(tmp_path, setup=JUDGE, files=JUDGED, solution=REPLACEMENTS["the file"])
    (task,) = tasks_of(settings := Settings(path=str(tmp_path), network=False))
    with pytest.raises(EnvFault, match="restore_programs: false"):
        await solve(task, settings)
    assert (await solve(task, settings.model_copy(update={"restore_programs": False}))).reward == 1


async def test_a_dead_sidecar_is_never_scored(episode, docker, tmp_path):
    store = {"image": BASE_IMAGE, "command": ["sh", "-c", "until [ -f /crash ]; do usleep 20000; done; exit 3"]}
    folder = make_task(tmp_path, services={"store": store})
    async with episode(folder) as env:
        docker.run("kill", env.sandbox.main.removesuffix("client") + "store")
        with pytest.raises(EnvFault, match="service store was stopped from outside"):
            await env.finish()
    async with episode(folder) as env:
        docker.run("exec", "--detach", name := env.sandbox.main.removesuffix("client") + "store", "touch", "/crash")
        docker.run("wait", name)
        with pytest.raises(EnvCrash, match=r"service store of .* ended with status 3"):
            await env.step(fenced("true"))


@pytest.mark.parametrize(("same_shell", "user"), [(False, 0), (True, 1000)])
async def test_terminal_bench_tests_run_as_root_unless_in_the_agents_shell(episode, tmp_path, same_shell, user):
    files = {
        "Dockerfile": f"FROM {BASE_IMAGE}\nWORKDIR /app\nUSER 1000\n",
        "task.yaml": f"instruction: a\nrun_tests_in_same_shell: {same_shell}",
    }
    async with episode(make_task(tmp_path, files=files, checks={"user": f"[ $(id -u) = {user} ]"})) as env:
        assert await said(env, fenced("id -u")) == "1000\n[exit status 0]"
        assert (await env.finish()).reward == 1


async def test_tests_may_move_their_own_files(episode, tmp_path):
    script = "mv /tests/checks .\necho '=== short test summary info ==='\n[ -f one ] && echo PASSED a || echo FAILED a"
    async with episode(make_task(tmp_path, files={"run-tests.sh": script})) as env:
        await env.step(fenced("touch one"))
        assert (await env.finish()).reward == 1


async def test_a_zero_that_was_written_for_want_of_pytest_is_a_fault(episode, tmp_path):
    script = "uvx pytest -rA && passed=1\necho ${passed:-0} > /logs/verifier/reward.txt"
    async with episode(make_task(tmp_path, harbor=True, files={"tests/test.sh": script})) as env:
        with pytest.raises(EnvFault, match="uvx: not found"):
            await env.finish()


async def test_background_processes_can_be_ended_before_the_tests(episode, tmp_path):
    folder = make_task(tmp_path, checks={"file": "[ -f one ]", "process": "pidof httpd"})
    async with episode(folder, background="kill") as env:
        assert "status 0" in await said(env, fenced("touch one; httpd -p 80"))
        assert list((await env.finish()).info["test_results"].values()) == [True, False]


WRECKS = {
    "its first process": ("kill $(pidof sleep)", "has stopped"),
    "its programs": ("rm /bin/*", "could not be put in place"),
    "its processes": ("while :; do sleep 999 & done", ""),
    "its disk": ("for n in 1 2 3; do head -c 900000 /dev/zero > big$n; done; sleep 999", "more than 1 MB"),
    "its tests": ("rm /bin/timeout; printf '#!/bin/sh\\nsleep 999' > /bin/timeout; chmod +x /bin/timeout", "not end"),
}


@pytest.mark.extended
@pytest.mark.parametrize("wreck", WRECKS)
async def test_an_agent_that_wrecks_its_container_scores_zero(episode, tmp_path, monkeypatch, wreck):
    monkeypatch.setattr(sandbox, "DISK_CHECK_SECONDS", 0.5)
    # BusyBox would run its own timeout, whatever is in /bin.
    result = "PASSED" if WRECKS[wreck][1] else "FAILED"  # a few processes may be left for the tests
    script = f"/bin/timeout 9 true\necho '=== short test summary info ==='\necho {result} a\n"
    client = {"client": {"build": ".", "command": ["sh", "-c", "sleep 999; exit"]}}
    files = {"run-tests.sh": script, "docker-compose.yaml": yaml.safe_dump({"services": client})}
    limits = {"storage_mb": 1, "processes": 32, "test_timeout": 3}
    async with episode(make_task(tmp_path, files=files), restore_programs=False, **limits) as env:
        await env.step(fenced(WRECKS[wreck][0]))
        final = await env.finish()
    assert final.reward == 0 and WRECKS[wreck][1] in final.observation.text


@pytest.mark.extended
async def test_what_the_agent_did_not_cause_is_a_fault(episode, docker, tmp_path):
    async with episode(make_task(tmp_path / "a", files={"run-tests.sh": "echo no route to the index"})) as env:
        with pytest.raises(EnvFault, match=r"untouched container either.*no route to the index"):
            await env.finish()
    with pytest.raises(EnvFault, match=r"(?s)the image of b: .*no such library"):
        async with episode(make_task(tmp_path / "b", setup="echo no such library; exit 1")):
            pass
    async with episode(folder := make_task(tmp_path / "c")) as env:
        docker.run("kill", env.sandbox.main)
        with pytest.raises(EnvFault, match="from outside, by a command"):
            await env.finish()
    async with episode(folder) as env:
        docker.stop_daemon()
        try:
            with pytest.raises(EnvFault, match="daemon"):
                await env.step(fenced("true"))
            assert "systemctl start docker" in (await Terminal.checks({}))[0][1]
        finally:
            docker.start_daemon()
        with pytest.raises(EnvFault, match="from outside, with its daemon"):
            await env.finish()


async def test_an_image_is_built_once_for_episodes_that_start_together(docker, tmp_path, monkeypatch):
    built, obtain = [], images._obtain
    monkeypatch.setattr(images, "_obtain", lambda *arguments: built.append(1) or obtain(*arguments))
    config = {"path": str(make_task(tmp_path, setup="touch once")), "network": False}
    await asyncio.gather(*(idle(config, 0) for _ in range(2)))
    assert built == [1]


def test_verifying_leaves_out_the_tasks_whose_solution_fails(docker, tmp_path):
    keys = [{"command": "export A=two; read -r name; touch $name", "min_timeout_sec": 0}, {"command": "one"}]
    typed = {"solution.sh": None, "solution.yaml": yaml.safe_dump(keys)}
    make_task(tmp_path / "set/typed", files=typed, checks={"one": "[ -f one ]"})
    make_task(tmp_path / "set/wrong", solution="touch one")
    make_task(tmp_path / "set/none", files={"solution.sh": None})
    convert(
        Settings(path=str(tmp_path / "set"), network=False), tmp_path / "t.parquet", None, "", 4, (lines := []).append
    )
    assert sorted(lines[:2]) == [
        "skipped none: it has no solution",
        "skipped wrong: its own solution scores 0.5. Failed: checks/test_two.sh",
    ]
    assert [task.name for task in tasks_of(Settings(path=str(tmp_path / "t.parquet")))] == ["typed"]


async def test_tests_may_share_the_agents_shell(episode, tmp_path):
    files = {"task.yaml": "instruction: a\nrun_tests_in_same_shell: true"}
    async with episode(make_task(tmp_path, files=files, checks={"a": '[ "$A" = "a b" ]'})) as env:
        await env.step(fenced("export A='a b'"))
        assert (await env.finish()).reward == 1


def test_nothing_is_left_after_a_command_is_killed_with_all_its_children(docker):
    command = [BIN / "rollmesh", "play", "--json", "tasks.t.env=terminal", "--seed=3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as player:
        assert b"parcel" in player.stdout.readline()
        assert len(docker.everything()) == 3  # two containers and their network
        end_family(player.pid)
    wait_for(lambda: not docker.everything(), 60)


async def test_clean_removes_only_what_is_ours_and_abandoned(episode, docker, tmp_path):
    here = owner(os.getpid()).rsplit("/", 1)[0]
    labels = {"rollmesh-dead": f"{here}/0.01", "rollmesh-elsewhere": "other/boot/1/1/1.0", "rollmesh-theirs": None}
    labels["inherited"] = labels["rollmesh-dead"]
    kept = list(labels)[1:]
    volumes = [f"{name}-volume" for name in kept]
    async with episode(make_task(tmp_path)) as env:
        for name, label in labels.items():
            options = [f"--label={OWNER_LABEL}={label}"] * bool(label)
            docker.run("create", f"--name={name}", *options, BASE_IMAGE, "true")
            docker.run("volume", "create", *options, f"{name}-volume")
        assert "2 container" in (await Terminal.checks({}))[1][1]
        output = run("rollmesh", "clean", "--images")
        assert "removed container rollmesh-dead" in output and "kept container rollmesh-elsewhere" in output
        assert docker.everything() == {env.sandbox.main, *kept, *volumes}
        left = docker.run("images", "--format={{.Repository}}").split()
        assert left.count(REPOSITORY) == 1 and "busybox" in left
        docker.run("rm", *kept), docker.run("volume", "rm", *volumes)


@pytest.mark.extended
async def test_podman(tmp_path):
    with Containers("podman").started() as podman:
        config = {"path": str(make_task(tmp_path, harbor=True)), "engine": "podman"}
        (task,) = tasks_of(settings := Settings.of(config))
        assert (await solve(task, settings)).reward == 1
        await (env := Terminal(config)).reset(0)
        assert (
            await said(env, call(command="cd /tmp") + call(command="pwd")) == "[exit status 0]\n/tmp\n[exit status 0]"
        )
        await env.step(fenced("rm /bin/timeout; printf '#!/bin/sh\\n' > /bin/timeout; chmod +x /bin/timeout"))
        assert "0 removed, 1 kept" in run("rollmesh", "clean", "--engine=podman")
        assert (final := await env.finish()).reward == 0 and "put back" in final.observation.text
        await env.close()
        assert not podman.everything()
