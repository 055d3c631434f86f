import pytest

from tests.support.desktop import practice_desktop


@pytest.fixture(scope="module")
def running():
    with practice_desktop() as desktop:
        yield desktop


@pytest.fixture
def desktop(running):
    running.post("/restore").raise_for_status()
    return running
