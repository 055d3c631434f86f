import os
import signal
import socket
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.desktop import practice_desktop
from tests.support.processes import listening, running, wait_for

FREE = ["--port=0", "--evaluate-port=0"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_it_listens_on_loopback_and_leaves_nothing_behind(number, status):
    with practice_desktop("--size=640x360") as desktop:
        assert desktop.picture().size == (640, 360)
        command, xvfb = family = desktop.command.family()
        assert (listening([command]), listening([xvfb])) == ({"127.0.0.1"}, set())
        os.killpg(command.pid, number)
        assert desktop.command.status() == status
        wait_for(lambda: not running(family), 10)
        assert not Path(f"/tmp/.X11-unix/X{desktop.display[1:]}").exists()
        assert len(desktop.command.output.splitlines()) == 1


@pytest.mark.slow
def test_it_stops_when_xvfb_dies():
    with practice_desktop() as desktop:
        desktop.command.family()[1].terminate()
        assert desktop.command.status() == 1
        assert "Xvfb has died" in desktop.command.output


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--port", "--evaluate-port"])
def test_a_busy_port_is_named(option):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        output = run("rollmesh", "desktop", *FREE, f"{option}={port}", status=2)
    assert f"port {port} is in use; choose another with {option}," in output


@pytest.mark.slow
def test_missing_xvfb_comes_with_its_remedy(tmp_path):
    assert "apt-get install xvfb" in run("rollmesh", "desktop", *FREE, status=2, PATH=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(("option", "said"), [("--size=5x5", "WIDTHxHEIGHT"), ("--log=.", "cannot write")])
def test_a_bad_option_is_refused(option, said):
    assert said in run("rollmesh", "desktop", *FREE, option, status=2)
