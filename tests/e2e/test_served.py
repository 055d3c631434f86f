"""`rollmesh serve`, and the commands that sample from something other than a Policy of their own."""

import json
import os
import re
import signal
from pathlib import Path

import openai
import pytest

from tests.support.chat_server import chat_server, completion
from tests.support.commands import DRY, Command, head_variables, ray_scratch, rows_of, run, summary_of
from tests.support.local import tiny_run
from tests.support.processes import family, listening, running, titled, wait_for
from tests.support.remote import Child
from tests.support.rig import contents

pytestmark = [pytest.mark.slow, pytest.mark.extended]
KEY = "a-key-of-sixteen-characters"


def start_two_nodes(folders, store_bytes=2**28):
    """Each has one logical GPU. `ray start` refuses to join a cluster that is on loopback."""
    os.environ.update(head_variables(folders[0]))
    os.environ["RAY_TMPDIR"] = folders[0]  # or other commands on this host would find the cluster
    Path(folders[0], "ray").mkdir()
    from ray import cluster_utils

    node = {"num_cpus": 2, "num_gpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    node["object_store_memory"] = store_bytes
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args={**node, "temp_dir": folders[0]})
    cluster.add_node(**node, temp_dir=folders[1])
    return cluster.address, os.getpid()


def folder_of(process):
    """The temporary folder of the node that runs this worker."""
    raylet = next(parent for parent in process.parents() if parent.name() == "raylet")
    return next(word for word in raylet.cmdline() if word.startswith("--temp_dir=")).partition("=")[2]


def client_of(served, key="any"):
    url = served.wait_until(lambda: re.search(r"OpenAI API: (\S+)", served.output))[1]
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0)


def greet(client):
    messages = [{"role": "user", "content": "Hello"}]
    return client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=16)


def sampled(path):
    episodes = map(json.loads, path.read_text().splitlines())
    return [logprob for episode in episodes for call in episode["calls"] for logprob in call["logprobs"]]


def test_a_rollout_node_and_a_training_node(tiny, tmp_path):
    arguments, folder = [*tiny_run(tiny, tmp_path), "engine.attach=tiny", "run.steps=100000"], tmp_path / "run"
    arguments.append("tasks.own={env: 'rollmesh.envs.maze_agent:play', config: {length: 2}}")
    with ray_scratch() as first, ray_scratch() as second, Child() as child:
        address, pid = child.submit(start_two_nodes, [first, second]).result()
        joining = {"RAY_ADDRESS": address, "RAY_TMPDIR": first}
        with Command("rollmesh", "serve", *arguments, **joining) as served:
            served.wait_to_say("starting 1 Policy")
            with Command("rollmesh", "train", *arguments, **joining) as training:
                training.wait_to_say("eval parity at step 4")
                (policy,), (learner,) = (titled(family(pid), part) for part in (":rollmesh-serve-", "RayTrainWorker"))
                assert (folder_of(policy), folder_of(learner)) == (first, second)
                with pytest.raises(openai.InternalServerError, match="holds the weights of the training run"):
                    greet(client_of(served))
                training.process.kill()
            assert {row["rollout/faults"] for row in rows_of(folder)[1:]} == {0}
            assert max(row["train/logprob_gap"] for row in rows_of(folder)[1:]) < 1e-4

            run("rollmesh", "eval", *arguments, "--checkpoint=base", **joining)
            before, trained, after = (
                sampled(folder / f"{place}episodes/eval-{step:06}.jsonl")
                for place, step in [("", 0), ("", 4), ("evals/1/", 0)]
            )
            assert after == pytest.approx(before, abs=1e-4) and after != pytest.approx(trained, abs=1e-2)
            assert 1 <= greet(client_of(served)).usage.completion_tokens <= 16

            served.process.send_signal(signal.SIGTERM)
            assert served.status() == 0
            assert f"rollmesh train engine.attach=tiny model.path={tiny}" in served.output
        parts = "ServeReplica", "PolicyLock", "WeightStore", "Janitor"
        wait_for(lambda: not any(titled(family(pid), part) for part in parts), 60)


def test_with_no_cluster_one_trainer_has_the_policy_and_outlives_a_killed_serve(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS")
    attached = ["train", *DRY, "engine.attach=policy", "run.steps=100000", "run.save_every=0", "rollout.groups=1"]
    with (
        ray_scratch() as scratch,
        Command(
            "rollmesh", "serve", *DRY, "engine.replicas=2", "--port=0", RAY_TMPDIR=scratch, ROLLMESH_API_KEY=KEY
        ) as served,
    ):
        monkeypatch.setenv("RAY_TMPDIR", scratch)
        served.wait_to_say("starting 2 Policy")
        with Command("rollmesh", *attached, f"run.dir={tmp_path}/one") as one:
            one.wait_to_say("step      1/")
            output = run("rollmesh", *attached, f"run.dir={tmp_path}/two", "cluster.start_timeout=1", status=1)
            assert f"it holds the weights of the training run in {tmp_path}/one" in output
            with pytest.raises(openai.AuthenticationError):
                greet(client_of(served))
            assert [model.id for model in client_of(served, KEY).models.list()] == ["scripted"]
            processes = served.family()
            assert listening(processes) == {"127.0.0.1"}
            served.process.kill()
            assert one.status() == 1
            assert "the Policy policy has gone" in one.output and "saved " in one.output
        wait_for(lambda: not running(processes), 30)
        assert not list(Path(scratch).glob("rollmesh-serve-*/policy/address"))
    assert summary_of(tmp_path / "one").items() >= {"status": "failed", "dropped": 0}.items()


def test_a_server_is_evaluated_by_its_url(tmp_path):
    def follow_the_light_in_odd_draws(body):
        light = body["messages"][-2:][0]["content"].removeprefix("Light to the").partition(",")[0]
        return completion(light if body["seed"] % 2 else " nowhere")

    (tmp_path / "run.json").write_text('{"format": 1, "kind": "eval"}')
    (tmp_path / "summary.json").write_text("{}")
    (tmp_path / "pass_rates.json").write_text("of an earlier evaluation")
    settings = ["tasks.maze={config: {length: 1}, max_turns: 1}", "eval={rows: all, n: 4, temperature: 1}"]
    with chat_server(follow_the_light_in_odd_draws, key="sk-secret") as server, ray_scratch() as scratch:
        variables = {"OPENAI_API_KEY": "sk-secret", "HF_HUB_OFFLINE": "1", "RAY_TMPDIR": scratch}
        output = run("rollmesh", "eval", f"--url={server.url}", f"run.dir={tmp_path}", *settings, **variables)
    assert f"evaluating only at {server.url}" in output
    items = json.loads((tmp_path / "pass_rates.json").read_text())["tasks"]["maze"]["items"]
    assert [one["item"] for one in items] == list(range(12))
    assert sum(one["successes"] for one in items) == sum(body["seed"] % 2 for body in server.requests) > 0
    assert summary_of(tmp_path)["eval"]["maze"]["pass@4"] == sum(one["successes"] > 0 for one in items) / 12
    files = contents(tmp_path)
    assert files["earlier/1/pass_rates.json"] == b"of an earlier evaluation"
    assert not any(b"sk-secret" in content for content in files.values() if content)
