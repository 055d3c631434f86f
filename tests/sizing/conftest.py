import pytest

from rollmesh.sizing.count import compute_as_a_gpu_does
from tests.support.remote import Child


@pytest.fixture(scope="module")
def call():
    """Counting needs a process of its own."""
    with Child() as child:
        child.submit(compute_as_a_gpu_does).result()
        yield lambda function, *arguments: child.submit(function, *arguments).result()
