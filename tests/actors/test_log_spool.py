from rollmesh.actors import log_spool


def test_each_line_is_read_once_whole_and_without_this_nodes_secrets(tmp_path, monkeypatch):
    monkeypatch.setattr(log_spool, "_spool", lambda _: tmp_path)
    monkeypatch.setenv("NODE_API_KEY", "only-this-node-knows")
    (log := tmp_path / "sessions.log").write_text("one\nkey only-this-")
    assert log_spool.read_spool("run", {}, last=False) == {"sessions.log": (b"one\n", 4)}
    assert log_spool.read_spool("run", {"sessions.log": 4}, last=False) == {}
    with log.open("a") as file:
        file.write("node-knows\nunfinished")
    (lines, _) = log_spool.read_spool("run", {}, last=True)["sessions.log"]  # by a new driver
    assert lines == b"key " + b"*" * 20 + b"\nunfinished" and not tmp_path.exists()
