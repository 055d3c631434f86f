from pathlib import Path

import pytest


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Writes a file into an empty current folder, and gives its name."""
    monkeypatch.chdir(tmp_path)

    def write(name, text):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        return name

    return write
