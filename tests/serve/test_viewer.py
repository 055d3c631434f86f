"""The viewer as a replica mounts it. tests/cluster/ finds it in real runs."""

import httpx

from rollmesh.serve import viewer
from rollmesh.web.server import Access, url_of
from tests.support.viewing import made_up_run


def test_a_run_keeps_its_port_unless_another_has_taken_it(tmp_path):
    with Access().listen(0) as listener:
        last = url_of(listener)
    for name in "ab":
        (logs := made_up_run(tmp_path / name) / "logs").mkdir()
        (logs / "viewer.url").write_text(last)
        viewer.mount(logs)
        assert (viewer.address(logs) == last) == (name == "a")
        assert httpx.get(viewer.address(logs), trust_env=False, timeout=60).headers["location"].endswith(f"run={name}")


def test_a_viewer_that_cannot_start_raises_nothing_and_leaves_no_address(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("too many open files")

    (tmp_path / "viewer.url").write_text("http://127.0.0.1:1")
    monkeypatch.setattr(Access, "listen", refuse)
    viewer.mount(tmp_path)
    assert viewer.address(tmp_path) is None
