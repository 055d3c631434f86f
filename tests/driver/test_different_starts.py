"""A group whose environment ignores its seed is reported."""

from dataclasses import replace

import pytest

from rollmesh.config import load_config
from rollmesh.driver.diagnoses import of_steps
from rollmesh.driver.metrics import batch_metrics, eval_metrics
from rollmesh.types import Observation, ResetResult
from tests.support import scored


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        (Observation("a"), Observation("a"), None),
        (Observation("a"), Observation("b"), 1),
        (Observation("a", earlier=[Observation("x")]), Observation("a", earlier=[Observation("y")]), 1),
        (Observation("12:00", state_key="desk"), Observation("12:01", state_key="desk"), None),
    ],
)
def test_different_first_observations(first, second, count):
    group = scored.group(*(replace(scored.episode([1]), opening=ResetResult(seen)) for seen in (first, second)))
    row = batch_metrics([group]) | {"time/step": 1}
    assert row.get("rollout/different_starts") == eval_metrics([group]).get("eval/task/different_starts") == count
    assert [one.name for one in of_steps([row], load_config(), 10)] == ["different_starts"] * (count or 0)
