"""Starts the X server and both ports, and keeps them running."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn, TextIO

from Xlib.error import ConnectionClosedError

from rollmesh.envs.waa.practice.evaluate_api import EvaluateApi
from rollmesh.envs.waa.practice.machine import PracticeMachine
from rollmesh.envs.waa.practice.vm_api import VmApi
from rollmesh.envs.waa.practice.wire import Log, Port
from rollmesh.envs.waa.practice.xserver import private_display
from rollmesh.errors import InputError, RunError


def serve(
    port: int, evaluate_port: int, size: tuple[int, int], log_path: Path | None, say: Callable[[str], None]
) -> NoReturn:
    """Until it is interrupted."""
    with ExitStack() as stack:
        log = Log(stack.enter_context(_open_log(log_path)) if log_path else None)
        vm = stack.enter_context(Port("vm", port, "--port", log))
        evaluate = stack.enter_context(Port("evaluate", evaluate_port, "--evaluate-port", log))
        display = stack.enter_context(private_display(size))
        machine = PracticeMachine(display)
        vm.open(api := VmApi(machine))
        evaluate.open(EvaluateApi(api))
        name = display.get_display_name().removeprefix("unix/")
        say(f"practice desktop ready: server_url={vm.url} evaluate_url={evaluate.url} display={name}")
        try:
            while True:  # for a person who watches or uses the display itself
                time.sleep(0.1)
                machine.repaint()
        except ConnectionClosedError:
            raise RunError("Xvfb has died") from None


def _open_log(path: Path) -> TextIO:
    try:
        return path.open("a", encoding="utf-8")
    except OSError as error:
        raise InputError(f"--log: cannot write to {path} ({error.strerror})") from None
