"""The product does what docs/reference/families.md says of each family."""

import pytest

from rollmesh.engines import vllm_build
from tests.support.conformance import COLUMNS, stored_table, verdict
from tests.support.engines import VLLM_ON_GPU, needs_vllm
from tests.support.families import FAMILIES
from tests.support.remote import Child

# Unlike ones: renamed experts; recurrent layers and pictures; sinks and a window; shared keys beside unused towers.
IN_CI = {"Mixtral", "Qwen3.5", "gpt-oss", "Gemma 4"}


@pytest.fixture(scope="module")
def child():
    with Child() as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    "column", [pytest.param(name, marks=[needs_vllm] if "vLLM" in name else []) for name in COLUMNS]
)
@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in IN_CI else [pytest.mark.extended]) for name in FAMILIES]
)
def test_a_family_does_what_the_table_says(child, tmp_path, family, column):
    found = child.submit(verdict, family, column, tmp_path).result().partition(":")[0]
    expected = stored_table()[family][column]
    if VLLM_ON_GPU or not vllm_build():  # the table is of the CPU build, whose dtypes are others
        found, expected = found.split()[0], expected.split()[0]
    assert found == expected


def test_the_table_has_every_family():
    assert list(stored_table()) == list(FAMILIES)
