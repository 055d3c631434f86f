import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollmesh.utils.shutdown import STOP_SIGNALS, StopHandler

BLOCKING = """
with StopHandler(lambda: print("asked", flush=True)).installed():
    try:
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)
    finally:
        print("went on")
"""
ON_A_LOOP = """
async def main():
    stopper = Stopper.on_signals()
    signal.raise_signal(signal.SIGTERM)
    try:
        await stopper.unless_asked(asyncio.sleep(30))
    except Interrupted:
        print("asked", flush=True)
    signal.raise_signal(signal.SIGINT)
    try:
        await asyncio.sleep(30)
    finally:
        print("went on")
asyncio.run(main())
"""


def handlers():
    return [signal.getsignal(number) for number in STOP_SIGNALS]


def test_the_first_signal_asks_and_later_ones_force_and_the_earlier_handlers_come_back():
    calls, earlier = [], handlers()
    with StopHandler(lambda: calls.append("ask"), lambda: calls.append("force")).installed() as handler:
        assert handlers() == [handler, handler]
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGINT):
            signal.raise_signal(number)
    assert (calls, handler.received, handlers()) == (["ask", "force", "force"], 3, earlier)


def test_another_thread_leaves_the_handlers_alone():
    def install():
        with StopHandler(print).installed():
            return handlers()

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(install).result() == handlers()


@pytest.mark.parametrize("program", [BLOCKING, ON_A_LOOP], ids=["blocking", "on a loop"])
def test_a_second_signal_ends_the_process_at_once(program):
    imports = "import asyncio, signal\nfrom rollmesh.utils.shutdown import Interrupted, StopHandler, Stopper"
    ended = subprocess.run([sys.executable, "-c", imports + program], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (1, "asked\n", "")
