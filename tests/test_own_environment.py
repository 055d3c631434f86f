"""docs/guides/own-environment.md, as its reader follows it."""

import os
import subprocess

import pytest

from tests.support.commands import BIN, LOOPBACK, ray_scratch
from tests.support.pages import blocks, write_files

PAGE = "guides/own-environment.md"


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("block", blocks(PAGE, "console"), ids=["play", "check", "pytest", "train"])
def test_each_command_prints_what_the_page_shows(block, tmp_path):
    write_files(PAGE, tmp_path)
    command, *shown = block.removeprefix("$ ").splitlines()
    with ray_scratch() as scratch:
        variables = {**os.environ, **LOOPBACK, "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "RAY_TMPDIR": scratch}
        variables.pop("PYTEST_ADDOPTS", None)
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    printed = iter(done.stdout.splitlines())
    for line in shown:
        assert any(one.startswith(line.removesuffix("...")) for one in printed), f"{line}\nis not in\n{done.stdout}"
