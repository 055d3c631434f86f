import logging
import os
import subprocess
import sys
import threading
import time

import pytest

from rollmesh.utils.logs import MOST_BYTES, BoundedLog, logging_to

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


def test_a_writer_waits_for_a_cut_that_another_thread_has_begun(tmp_path, monkeypatch):
    (path := tmp_path / "log").write_bytes(b"line\n" * MOST_BYTES)
    log, begun, read = BoundedLog(path), threading.Event(), os.pread

    def read_slowly(*arguments):
        begun.set()
        time.sleep(0.1)
        return read(*arguments)

    monkeypatch.setattr(os, "pread", read_slowly)
    (other := threading.Thread(target=log.cut)).start()
    begun.wait()
    log.note("x" * 2**20)
    size = path.stat().st_size
    other.join()
    assert size < MOST_BYTES


@pytest.mark.slow
def test_one_huge_record_is_left_out(tmp_path):
    with logging_to(tmp_path / "log"):
        logging.getLogger("rollmesh").info("." * 4_000_000)
    assert (tmp_path / "log").read_text().startswith("[rollmesh has left out 4,000,0")
