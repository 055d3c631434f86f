import pytest

from rollmesh.algorithms.lr_schedule import learning_rate
from rollmesh.config import load_config


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ([], [1, 1, 1, 1, 1, 1]),
        (["warmup_steps=2", "decay=linear"], [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (["warmup_steps=3", "decay=cosine", "min_lr_ratio=0.2"], [1 / 3, 2 / 3, 1, 1, 0.8, 0.4]),
    ],
)
def test_schedules(settings, rates):
    config = load_config([], [f"optim.{setting}" for setting in ["lr=1", *settings]]).optim
    assert [learning_rate(config, step, 6) for step in range(1, 7)] == pytest.approx(rates)
