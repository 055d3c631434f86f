"""What a run says and leaves behind, through the real launch in local mode."""

import io
import json

import pytest

from rollmesh import Env, Observation, Outcome
from rollmesh.cluster import launch
from rollmesh.config import load_config
from rollmesh.store.folder import RunFolder
from rollmesh.utils import redaction
from rollmesh.utils.console import Console

KEY = "sk-live-4f9a8b7c6d5e4f3a2b1c"


class Graded(Env):
    """It pays a reward, and has no notion of success."""

    def reset(self, seed):
        return Observation("Go on.")

    def step(self, reply):
        return Outcome(Observation(""), 0.5, done=True)


def broken(step):
    raise KeyError("door")


@pytest.fixture
def train(tmp_path, monkeypatch):
    monkeypatch.setattr(redaction, "_values", set())
    monkeypatch.setattr(redaction, "_guesses", set())

    def run(*more):
        task, dry = f"tasks.a.env={__name__}:Graded", "engine={name: scripted, replies: [go]}"
        small = "cluster.local=true", "rollout={n: 2, groups: 1, max_tokens: 99}", "eval={episodes: 1, n: 2}"
        config = load_config(overrides=[task, dry, *small, f"run={{dir: {tmp_path}, steps: 1, viewer: false}}", *more])
        launch.train(config, Console(said := io.StringIO()))
        return said.getvalue()

    return run


def test_a_task_without_successes_shows_its_reward_alone(train):
    lines = [line for line in train().splitlines() if line.startswith(("step", "eval"))]
    assert len(lines) == 3
    assert all("reward 0.500" in line and "success" not in line and "pass@" not in line for line in lines)


def test_the_best_step_goes_by_reward_then_and_is_no_lucky_survivor(tmp_path):
    folder = RunFolder(tmp_path)
    folder.rows = [
        {
            "step": step,
            "eval/a/success_rate": 0,
            "eval/a/reward_mean": reward,
            "eval/a/episodes": 10 - lost,
            "eval/a/dropped": lost,
        }
        for step, reward, lost in [(1, 0.42, 0), (2, 0.9, 0), (3, 1.0, 9)]
    ]
    assert folder.best_step([1, 2, 3]) == 2


@pytest.mark.slow
def test_a_resume_lists_the_settings_that_it_changes_without_their_secrets(train):
    train("tasks.a.config={colour: red}")
    said = train("run.steps=2", "optim.lr=1e-4", f"tasks.a.config={{api_key: {KEY}}}")
    listed = said.partition("the run resumes with other settings:\n")[2].partition("\nresuming")[0]
    assert [line.strip() for line in listed.splitlines()] == [
        'tasks.a.config.colour: "red" -> not set',
        "optim.lr: 2e-05 -> 0.0001",
        "run.steps: 1 -> 2",
        'tasks.a.config.api_key: not set -> "${secret:ROLLMESH_SECRET_TASKS_A_CONFIG_API_KEY}"',
    ]


@pytest.mark.slow
def test_an_unexpected_error_keeps_its_traceback_until_the_run_resumes(train, tmp_path):
    with pytest.raises(Exception, match="door"):
        train(f"run.callbacks=['{__name__}:broken']")
    assert 'in broken\n    raise KeyError("door")' in (tmp_path / "traceback.txt").read_text()
    train("run.steps=2")
    assert not (tmp_path / "traceback.txt").exists()


@pytest.mark.slow
def test_no_guess_at_a_secret_rewrites_a_reply(train, tmp_path, monkeypatch):
    variables = {"SORT_KEY": "question", "CACHE_KEY": "gsm8k_v2", "DB_PASSWORD": "postgres", "SERVICE_KEY": KEY}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    reply = "The question asks postgres for an argument in gsm8k_v2"
    train("tasks.a.system_prompt=Give the --token argument", f"engine.replies=['{reply}: {KEY}']")
    episode = json.loads((tmp_path / "episodes/train-000001.jsonl").read_text().splitlines()[0])
    assert (episode["system_prompt"], episode["turns"][0]["reply"]) == ("Give the --token argument", f"{reply}: ***")


@pytest.mark.slow
def test_a_long_token_without_digits_is_masked_in_episodes(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token := "hf_" + "qWeRtYuIoPaSdFgHj" * 2)
    train(f"engine.replies=['found {token}']")
    episode = json.loads((tmp_path / "episodes/train-000001.jsonl").read_text().splitlines()[0])
    assert episode["turns"][0]["reply"] == "found ***"
