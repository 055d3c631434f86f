import logging
import subprocess
import sys

import pytest

from rollmesh.utils.logs import MOST_BYTES, logging_to

PRINTER = """
import pathlib, subprocess, sys, time
from rollmesh.utils.console import divert_output

divert_output(log := pathlib.Path(sys.argv[1]))
print("first")
largest = 0
for _ in range(30):
    print(("x" * 1023 + "\\n") * 1024, flush=True)
    largest = max(largest, log.stat().st_size)
subprocess.run("yes | head -c 30000000", shell=True)
while log.stat().st_size > int(sys.argv[2]):
    time.sleep(0.05)
sys.exit(largest > int(sys.argv[2]) + 2**21)
"""


@pytest.mark.slow
def test_a_log_keeps_its_start_and_its_end_whoever_floods_it(tmp_path):
    subprocess.run([sys.executable, "-c", PRINTER, tmp_path / "log", str(MOST_BYTES)], check=True, timeout=120)
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[0] == "first" and "[rollmesh has cut the middle out of this log]" in lines


@pytest.mark.slow
def test_one_huge_record_is_left_out(tmp_path):
    with logging_to(tmp_path / "log"):
        logging.getLogger("rollmesh").info("." * 4_000_000)
    assert (tmp_path / "log").read_text().startswith("[rollmesh has left out 4,000,0")
