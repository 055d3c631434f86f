"""Finding, watching and ending the processes that a test started."""

import time
from contextlib import suppress

import psutil


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.1)
    return value


def family(pid):
    try:
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def title(process):
    """The command line; empty once the process has ended, which any process may do while a test looks."""
    try:
        return " ".join(process.cmdline())
    except psutil.NoSuchProcess:
        return ""


def titled(processes, part):
    """Ray names each worker process after its actor."""
    return [one for one in running(processes) if (shown := title(one)).startswith("ray::") and part in shown]


def listening(processes):
    """The addresses on which these processes accept connections."""
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            addresses |= {one.laddr.ip for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
    return {address.removeprefix("::ffff:") for address in addresses}


def end_family(pid):
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            process.kill()
