import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_gpu_check_imports_only_torch_and_transformers():
    command = [sys.executable, "-m", "tests.support.bare", "benchmarks.gpu_learner", "--help"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert "--longest" in done.stdout, done.stderr
