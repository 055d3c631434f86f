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


def titled(processes, part):
    """Ray names each worker process after its actor."""
    found = []
    for process in running(processes):
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            if title.startswith("ray::") and part in title:
                found.append(process)
    return found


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
