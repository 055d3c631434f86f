"""Neither a run nor an environment's own code changes the config that it is given."""

import io
import json
import re
from pathlib import Path

import pytest

from rollmesh import Env, Observation, Outcome
from rollmesh.cluster import launch
from rollmesh.config import load_config, schema
from rollmesh.harness.registry import BUILT_IN
from rollmesh.store.files import read_lines
from rollmesh.utils.console import Console


class Scribbler(Env):
    """Has limits of its own, and writes into its settings wherever it is given them."""

    @classmethod
    def size(cls, config):
        config["notes"].append("size")
        return 10

    @classmethod
    def turn_limit(cls, config):
        config["notes"].append("turn_limit")
        return 3

    @classmethod
    def least_timeouts(cls, config):
        return {"step": 500}

    async def reset(self, seed):
        self.config["notes"].append("reset")
        return Observation("Go.")

    async def step(self, reply):
        return Outcome(Observation("Go on."), reward=1)


@pytest.fixture
def config(tmp_path):
    task = {"env": f"{__name__}:Scribbler", "config": {"notes": []}}
    small = ["run.steps=1", "rollout={n: 2, groups: 1}", "eval.episodes=1", "cluster.local=true", "run.viewer=false"]
    scripted = ["engine.name=scripted", "engine.replies=[a]"]
    return load_config([], [f"tasks.t={json.dumps(task)}", f"run.dir={tmp_path / 'run'}", *small, *scripted])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "metric"), [(launch.train, "train/reward_mean"), (launch.evaluate, "eval/t/reward_mean")]
)
def test_a_run_follows_the_environments_limits_and_leaves_the_config_as_it_was(config, command, metric):
    before = config.model_dump()
    folder = command(config, Console(io.StringIO()), may_exit=False)
    assert config.model_dump() == before
    assert read_lines(folder / "metrics.jsonl")[-1][metric] == 3
    stored = load_config([str(folder / "config.yaml")]).tasks["t"]
    assert (stored.timeouts.step, stored.config) == (500, {"notes": []})


def test_the_preflight_of_the_first_release_still_fills_in_its_argument(config):
    from rollmesh.preflight import preflight

    assert preflight(config, training=True).schedule.sizes == {"t": 10}
    assert config.tasks["t"].max_turns == 3


def test_the_schema_names_no_environment():
    strings = re.findall(r'"(\w+)"', Path(schema.__file__).read_text())
    assert "gigpo" in strings and not BUILT_IN.keys() & strings
