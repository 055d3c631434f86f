import json

import numpy as np
import pytest

from rollmesh import Observation, Outcome
from rollmesh.errors import EnvFault
from rollmesh.harness.validate import INFO_CHARACTERS, as_outcome


def stored(info):
    return json.loads(json.dumps(as_outcome(Outcome(Observation(""), info=info)).info, allow_nan=False))


@pytest.mark.parametrize(
    ("info", "expected"),
    [
        (None, {}),
        ([1, 2], {"info": [1, 2]}),
        ("note", {"info": "note"}),
        (np.arange(2), {"info": [0, 1]}),
        ({1: np.float32(0.5), "a": (np.str_("b"), float("nan"), {2})}, {"1": 0.5, "a": ["b", "nan", "{2}"]}),
        (
            {"frame": np.zeros((1080, 1920, 3), np.uint8), "won": True},
            {"frame": "(left out: an array of shape (1080, 1920, 3))", "won": True},
        ),
        ({"log": range(10**12), "won": True}, {"log": "(left out: a range of 1,000,000,000,000)", "won": True}),
        ({"png": bytes(2_000_000)}, {"png": "(left out: a bytes of 2,000,000)"}),
    ],
)
def test_info_is_stored_as_a_mapping_of_plain_values(info, expected):
    assert stored(info) == expected


def cyclic():
    info = {}
    info["a"] = info["b"] = info
    return info


@pytest.mark.parametrize(
    "info",
    [
        cyclic,
        lambda: {"a": ["x" * 10**6] * 100},
        lambda: dict.fromkeys(range(10**5)),
        lambda: [[[0] * 999] * 999] * 999,
    ],
)
def test_no_info_grows_past_the_bound(info):
    text = json.dumps(stored(info()))
    assert "left out" in text and len(text) < 2 * INFO_CHARACTERS


def test_a_flag_that_spells_false_is_refused():
    with pytest.raises(EnvFault, match="success is the text 'False'"):
        as_outcome(Outcome(Observation(""), success="False"))
