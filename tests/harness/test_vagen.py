"""VAGEN's task files and environment classes."""

import json
import sys
from pathlib import Path

import pytest

from rollmesh.config import Task, dump_config, load_config, resolve_config
from rollmesh.config.compat.vagen import seeds_of
from rollmesh.errors import InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.harness.registry import find_env, machines_of, size_of

PLUGIN = """
from PIL import Image

class Lamp:
    def __init__(self, env_config):
        self.config = env_config

    async def system_prompt(self):
        return {"obs_str": "Switch it on."}

    async def reset(self, seed):
        pictures = {"<image>": [Image.new("RGB", (4, 4))]}
        return {"obs_str": f"{seed} {self.config} <image>", "multi_modal_input": pictures}, {"state_key": "off"}

    async def step(self, text):
        return {"obs_str": text}, 0.5, False, {"is_success": text == "on", "is_action_valid": text == "on"}

    async def close(self): ...

class Door(Lamp):
    async def step(self, text):
        return {"obs_str": text}, 0, False, {"metrics": {"turn_metrics": {"action_is_valid": text == "open"}}}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "own_lamp.py").write_text(PLUGIN)
    (tmp_path / "env_registry.yaml").write_text("env_registry: {Lamp: own_lamp.Lamp, WAADesktop: theirs.Desktop}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield
    sys.modules.pop("own_lamp", None)
    find_env.cache_clear()


def tasks(*entries):
    Path("envs.yaml").write_text(json.dumps({"envs": [{"name": "Lamp", "n_envs": 1} | entry for entry in entries]}))
    return load_config([], ["tasks=envs.yaml"]).tasks


def test_a_desktop_entry_is_a_task_however_it_is_given():
    entry = {"name": "WAADesktop", "data_source": "waa", "seed": [1, 100, 1], "response_length_per_turn": 64}
    task = tasks(entry | {"max_turns": 15, "config": {"server_url": "vm:5000", "task_id": "a"}})["waa"]
    assert (task.max_turns, task.max_tokens, size_of("waa", task)) == (15, 64, None)
    assert [machine.name for machine in machines_of("waa", task)] == ["vm:5000"]
    config = load_config(["envs.yaml"])
    Path("again.yaml").write_text(dump_config(config))
    assert config.tasks == load_config(["again.yaml"]).tasks == {"waa": task}
    assert list(load_config(["waa_4gpu", "envs.yaml"]).tasks) == ["waa"]


def test_seeds_are_drawn_as_vagen_describes():
    found = tasks(
        {"n_envs": 4, "seed": [3, 6, 1]},
        {"n_envs": 4, "seed": [3, 4, 2]},
        {"n_envs": 50, "seed": [3, 4]},
        {"n_envs": 2, "seed": [3, 4], "seed_list": [9, 8, 7]},
        {"n_envs": 5},
    )
    assert list(found) == ["Lamp", "Lamp-2", "Lamp-3", "Lamp-4", "Lamp-5"]
    assert [sorted(seeds_of(task.config)) for task in found.values()][:4] == [[3, 4, 5, 6], [3, 4], [3, 4], [8, 9]]
    assert (size_of("t", found["Lamp-5"]), found["Lamp"].max_turns) == (5, 1)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"max_turn": 2}, "unknown key max_turn; did you mean max_turns"),
        ({"n_envs": 5, "seed": [1, 2, 2]}, "n_envs is 5, but seed .* gives 4"),
        ({"n_envs": 2, "seed_list": [1]}, "n_envs is 2, but seed_list holds 1"),
        ({"seed": [2, 1]}, "seed .* should run from a minimum"),
    ],
)
def test_a_bad_entry_is_refused(entry, message):
    with pytest.raises(InputError, match=f"envs.yaml: entry 1 of envs: {message}"):
        tasks(entry)


async def test_a_registered_class_plays_with_its_rows_seed():
    env = GuardedEnv(tasks({"n_envs": 2, "seed_list": [9, 8, 7], "config": {"a": 1}})["Lamp"])
    opening = await env.reset(1)
    seen = opening.observation
    assert (opening.system_prompt, seen.text, seen.state_key) == ("Switch it on.", "8 {'a': 1} <image>", "off")
    assert len(seen.images) == 1
    outcomes = [await env.step(reply) for reply in ("?", "on")]
    assert [(one.reward, one.valid, one.success, one.done) for one in outcomes] == [
        (0.5, False, False, False),
        (0.5, True, True, True),
    ]
    await env.close()


async def test_a_class_can_be_named_directly():
    assert (await GuardedEnv(Task(env="own_lamp:Lamp")).reset(5)).observation.text.startswith("5 ")


async def test_validity_is_read_from_the_metrics_of_a_turn():
    await (env := GuardedEnv(Task(env="own_lamp:Door"))).reset(0)
    assert [(await env.step(reply)).valid for reply in ("gibberish", "open")] == [False, True]


@pytest.mark.parametrize(
    ("lengths", "context", "reply"),
    [
        ("data.max_prompt_length=1000 data.max_response_length=4000", 5000, 4000),
        ("data.max_response_length=4000", 13000, 4000),
        ("data.max_prompt_length=1000 actor_rollout_ref.rollout.response_length=9", 1009, 9),
    ],
)
def test_the_response_length_bounds_the_episode(lengths, context, reply):
    tasks({})
    config = load_config([], ["algorithm.adv_estimator=grpo", "data.train_files=envs.yaml", *lengths.split()])
    assert (config.model.max_context, config.rollout.max_tokens) == (context, reply)


def evaluation_file(*entries):
    content = {
        "defaults": ["../../vagen/configs/eval_default"],
        "fileroot": "${oc.env:HOME}/vagen",
        "envs": [{"name": "Lamp", "n_envs": 90, "seed": [0, 90, 1], "tag_id": 7} | entry for entry in entries],
        "default_chat_config": {"temperature": 0.5, "max_tokens": 99, "top_p": 1.0},
        "experiment": {"dump_dir": "${fileroot}/out"},
        "run": {"backend": "openai", "resume": "skip_completed"},
        "backends": {"openai": {"model": "large"}},
    }
    Path("checks").mkdir()
    Path("checks/eval.yaml").write_text(json.dumps(content))
    return "checks/eval.yaml"


def test_an_evaluation_file_has_all_of_its_seeds_evaluated(tmp_path):
    file = evaluation_file({"split": "test", "config": {"data_dir": "../rooms", "direction": "up"}})
    resolved = resolve_config([file], training=False)
    config = resolved.config
    assert config == load_config([], [f"tasks={file}"], training=False)
    task = config.tasks["7"]
    assert (task.holdout, task.max_turns, task.max_tokens) == (1, 5, 99)
    assert (task.config["data_dir"], task.config["direction"]) == (str(tmp_path / "rooms"), "up")
    assert (config.eval.episodes, config.eval.temperature) == (90, 0.5)
    assert {"backends", "run.backend", "experiment"} <= set(resolved.without_effect)


def test_each_entry_of_an_evaluation_file_keeps_its_temperature():
    config = load_config([evaluation_file({}, {"tag_id": "b", "chat_config": {}})], training=False)
    assert [(entry.task, entry.temperature) for entry in config.data.eval] == [("7", 0.5), ("b", 1)]


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"chat_config": {"top_p": 0.9}}, "whole distribution"), ({"concat_multi_turn": False}, "turns before it")],
)
def test_an_evaluation_that_would_be_another_is_refused(entry, message):
    with pytest.raises(InputError, match=message):
        load_config([evaluation_file(entry)], training=False)
