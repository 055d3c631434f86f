from concurrent.futures import as_completed

import pytest

from tests.support.remote import Child, join_group


@pytest.fixture(scope="module")
def on_both(tmp_path_factory):
    """Calls a function on two workers that share a gloo group."""
    store = tmp_path_factory.mktemp("group") / "store"
    with Child() as first, Child() as second:

        def run(function, *args):
            futures = [child.submit(function, *args) for child in (first, second)]
            for future in as_completed(futures):  # one that fails leaves the other waiting
                future.result()
            return [future.result() for future in futures]

        for future in [child.submit(join_group, store, rank) for rank, child in enumerate((first, second))]:
            future.result()
        yield run
