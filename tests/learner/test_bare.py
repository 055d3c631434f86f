import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("parts", [["learning"], pytest.param(["gradients", "speed"], marks=pytest.mark.extended)])
def test_the_gpu_command_needs_only_the_packages_that_it_lists(tmp_path, parts):
    table = tmp_path / "table.md"
    command = [sys.executable, "-m", "tests.support.bare", "benchmarks.gpu_learner", "--out", table, "--only", *parts]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| ok |" in table.read_text()
