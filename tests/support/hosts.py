"""A Ray cluster across network namespaces. This process's own is the head's, and must have no route out."""

import itertools
import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.commands import BIN, ROOT, Command
from tests.support.namespaces import search_path

HEAD = "10.77.0.1"
VARIABLES = {
    "PYTHONPATH": str(ROOT / "tests/support/no_lookup"),
    "HOST_ADDRESS": HEAD,
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
}
"""For every process of the head's, from its start."""

_numbers = itertools.count(2)


def ip(line):
    return subprocess.check_output([shutil.which("ip", path=search_path()), *line.split()], text=True)


def make_network():
    assert not ip("route"), "this is no private network namespace"
    for line in "link add hosts type bridge", f"address add {HEAD}/24 dev hosts", "link set hosts up":
        ip(line)


class Host:
    """A worker node with its own network, name and /dev/shm. It cannot see into the head's `hidden` folders."""

    def __init__(self):
        number = next(_numbers)
        self.name, self.address = f"host{number}", f"10.77.0.{number}"

    @contextmanager
    def started(self, cluster, hidden, gpus, object_store=2**28):
        options = [f"--address={cluster.address}", f"--node-ip-address={self.address}", f"--num-gpus={gpus}"]
        options += [
            "--num-cpus=1",
            f"--object-store-memory={object_store}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        script = [
            f"hostname {self.name}; unset GLOO_SOCKET_IFNAME",
            *(f"mount -t tmpfs tmpfs {shlex.quote(str(folder))}" for folder in ("/dev/shm", *hidden)),
            "echo unplugged; until ip link show eth0 >/dev/null 2>&1; do sleep 0.1; done",
            f"ip address add {self.address}/24 dev eth0; ip link set eth0 up; ip link set lo up",
            shlex.join(["exec", str(BIN / "ray"), "start", "--block", *options]),
        ]
        variables = cluster.variables | {"HOST_ADDRESS": self.address, "PATH": f"{BIN}{os.pathsep}{search_path()}"}
        spaces = "--net", "--mount", "--uts"
        with Command(shutil.which("unshare"), *spaces, "sh", "-ec", "\n".join(script), **variables) as self.command:
            self.command.wait_to_say("unplugged")
            ip(f"link add {self.name} type veth peer name eth0 netns {self.command.process.pid}")
            ip(f"link set {self.name} master hosts up")
            self.command.wait_to_say("Ray runtime started")
            yield self

    def set_link(self, up):
        """Without it, packets vanish, and neither side is told."""
        ip(f"link set {self.name} {'master hosts' if up else 'nomaster'}")
