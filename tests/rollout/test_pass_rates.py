"""An evaluation's pass rates, written and then used to choose training rows."""

import io
import json

import pytest

from rollmesh.driver.preflight import run_preflight
from rollmesh.errors import InputError
from rollmesh.rollout.pass_rates import FILE, write_pass_rates
from rollmesh.types import Episode, Group, GroupSpec, Observation, Outcome, ResetResult, Stop
from rollmesh.utils.console import Console
from tests.support.rig import configure

SIZED = "tasks.walk.config={size: 10}"  # which holds out row 2
# Successes and scored episodes, of four that were played.
COUNTS = {0: (0, 4), 1: (1, 4), 2: (2, 4), 3: (4, 4), 4: (1, 2), 5: (0, 0)}


@pytest.fixture
def rates(tmp_path):
    def group(item, successes, scored):
        finals = [Outcome(Observation(""), success=index < successes) for index in range(scored)]
        episodes = tuple(Episode(ResetResult(Observation("")), (), (), Stop.DONE, final) for final in finals)
        return Group(GroupSpec("walk", item, 0, 4, 1, 1.0), episodes)

    groups = [group(item, *counts) for item, counts in COUNTS.items()]
    write_pass_rates(tmp_path / FILE, groups, configure(SIZED).tasks, {"walk": 10})
    return tmp_path / FILE


def selected(path, *overrides):
    config = configure(SIZED, f"tasks.walk.select.pass_rates={path}", "eval.every=1", *overrides)
    found = run_preflight(config, True, Console(output := io.StringIO()))
    return found.applied_to(config), found.schedule, output.getvalue()


def test_a_rate_is_over_the_scored_episodes(rates):
    items = json.loads(rates.read_text())["tasks"]["walk"]["items"]
    assert [one["pass_rate"] for one in items] == [0, 0.25, 0.5, 1, 0.5, None]
    assert items[4] == {"item": 4, "pass_rate": 0.5, "episodes": 2, "successes": 1, "dropped": 2}


@pytest.mark.parametrize(
    ("bounds", "rows"), [("{}", {1, 4}), ("{above: 0.25}", {4}), ("{above: -1, below: 0.5}", {0, 1})]
)
def test_training_takes_measured_rows_between_the_bounds_and_no_held_out_one(rates, bounds, rows):
    _, schedule, output = selected(rates, f"tasks.walk.select={bounds}", "run={epochs: 3, steps: null}")
    assert schedule.steps == 3 * len(rows)
    assert {spec.item for step in range(1, 20) for spec in schedule.training(step)} == rows
    assert [spec.item for spec in schedule.evaluation()] == [2]
    assert "no rate for 5 training row(s)" in output and "another" not in output


def test_a_relative_folder_is_stored_as_the_absolute_file(rates, monkeypatch):
    monkeypatch.chdir(rates.parent)
    assert selected(".")[0].tasks["walk"].select.pass_rates == str(rates)


def test_other_settings_of_the_environment_get_a_warning(rates):
    assert "another tasks.walk.config" in selected(rates, "tasks.walk.config.sights=[a, b]")[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tasks.walk.config.size=11"], "is of 10 rows of .*, and task walk has 11"),
        (["tasks.walk.config.size=null"], "is no data set"),
        (["tasks.walk.select.above=0.9"], "none of the 4 training rows"),
        (["tasks.walk.select.pass_rates=/nonexistent/rates.json"], "No such file"),
        ([f"tasks.walk.select.pass_rates={__file__}"], "is not the pass_rates.json"),
    ],
)
def test_a_file_that_cannot_be_meant_is_refused(rates, overrides, message):
    with pytest.raises(InputError, match=message):
        selected(rates, *overrides)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"walk"', '"run"', "is of task run, not of walk"), ("rig:Walk", "rig:Run", "rows of tests.support.rig:Run")],
)
def test_a_file_of_another_task_is_refused(rates, old, new, message):
    rates.write_text(rates.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        selected(rates)
