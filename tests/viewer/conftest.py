import pytest

from tests.support.viewing import browser, viewing, watched_page, window


@pytest.fixture(scope="module")
def chromium():
    with browser() as launched:
        yield launched


@pytest.fixture(scope="module")
def served(runs, chromium):
    """`runs` is the test module's own folder."""
    with viewing(runs) as url, window(chromium, url) as context:
        yield context, url


@pytest.fixture
def page(served):
    with watched_page(*served) as page:
        yield page
