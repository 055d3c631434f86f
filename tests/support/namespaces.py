"""Daemons in private namespaces, where their bridges, firewall rules, mounts and containers touch nothing else."""

import os
import shlex
import shutil
import subprocess
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import ROOT
from tests.support.processes import wait_for

KINDS = ["--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup"]
CGROUPS = Path("/sys/fs/cgroup")


def search_path():
    """PATH, with the places where daemons and CI's conda-forge programs are."""
    return os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin", str(ROOT / ".venv/tools/bin")])


def lacking(reason):
    """Skip, except in CI, where nothing may be left out."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need(program, install):
    """The program's path. `install` says how to get it: "apt-get install docker.io"."""
    return shutil.which(program, path=search_path()) or lacking(f"{program} is not installed: {install}")


class Namespaces:
    """One set of namespaces, with loopback only, an empty /run, /var/lib and /var/log, and cgroups beneath ours.

        with Namespaces(folder) as inside:
            daemon = inside.start("dockerd", ["dockerd", "--host", f"unix://{folder}/docker.sock"])
            inside.wait_until(answers, daemon)

    Other files are shared, so a Unix socket in `folder` is the way in. The kernel kills all that runs inside when the
    first process ends, which it does when its input closes: on leaving the block, or when this process is killed.
    """

    def __init__(self, folder, setup=""):
        """`setup` is shell, run once inside: a bind mount, a bridge."""
        self.folder, self._setup = Path(folder), setup
        self._groups, self._daemons, self._first = [], {}, None
        self._variables = {"PATH": search_path(), "HOME": str(folder)}

    def __enter__(self):
        for program, package in {"unshare": "util-linux", "nsenter": "util-linux", "ip": "iproute2"}.items():
            need(program, f"apt-get install {package}")
        if subprocess.run(["unshare", *KINDS, "--fork", "true"], capture_output=True).returncode:
            lacking("private namespaces cannot be made: run the tests as root, outside an unprivileged container")
        try:
            script = f"{self._nest_cgroups()}\n{self._setup}\necho ready\nread -r _"
            self._first = subprocess.Popen(
                self._joining(["unshare", *KINDS, "--fork", "--kill-child", "--mount-proc", "bash", "-ec", script]),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._variables,
                start_new_session=True,
            )
            assert b"ready\n" in self._first.stdout, "the namespaces' set-up failed"
            self.pid = psutil.Process(self._first.pid).children()[0].pid
            if (CGROUPS / "cgroup.controllers").exists():  # version 2 delegates only from a cgroup with no process
                (leaf := self._groups[0] / "init").mkdir()
                for pid in (self._first.pid, self.pid):
                    (leaf / "cgroup.procs").write_text(str(pid))
                self._groups.append(leaf)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        if self._first:
            self._first.communicate(timeout=120)
        for daemon in self._daemons:
            daemon.wait(60)
        wait_for(self._remove_cgroups, 60)

    def command(self, command):
        """The command line that runs `command` inside."""
        return self._joining(["nsenter", f"--target={self.pid}", *KINDS, f"--wd={self.folder}", *map(str, command)])

    def run(self, command, *, timeout=120, env=None, **options):
        """What a command, run inside, prints. It must succeed."""
        variables = self._variables | (env or {})
        done = subprocess.run(
            self.command(command), capture_output=True, text=True, timeout=timeout, env=variables, **options
        )
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    def start(self, name, command, env=None):
        """Start a daemon inside. It writes to `name`.log in the folder."""
        path, variables = self.folder / f"{name}.log", self._variables | (env or {})
        with path.open("a") as log:
            daemon = subprocess.Popen(
                self.command(command), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables
            )
        self._daemons[daemon] = path
        return daemon

    def wait_until(self, condition, *daemons, timeout=120):
        """Wait for the condition, and fail at once, with its log, if one of these daemons ends first."""

        def holds():
            for daemon in daemons:
                assert daemon.poll() is None, self._daemons[daemon].read_text()[-4000:]
            return condition()

        return wait_for(holds, timeout)

    def _joining(self, command):
        inner = [group for group in self._groups if not (group / "init").exists()]
        joins = "".join(f"echo $$ > {shlex.quote(str(group))}/cgroup.procs; " for group in inner)
        return ["sh", "-ec", f'{joins}exec "$@"', "sh", *command]

    def _nest_cgroups(self):
        """Make a cgroup beneath ours in each hierarchy. Returns the shell that mounts them, and the rest, inside."""
        ours = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        name, whole = f"rollmesh-test-{uuid.uuid4().hex[:8]}", (CGROUPS / "cgroup.controllers").exists()
        lines = ["ip link set lo up", "mount -t sysfs sysfs /sys"]
        lines += [f"mount -t tmpfs tmpfs {path}" for path in ["/run", "/var/lib", "/var/log", CGROUPS][: 4 - whole]]
        for _, point, kind, options, *_ in map(str.split, Path("/proc/mounts").read_text().splitlines()):
            if kind not in ("cgroup", "cgroup2") or not Path(point).is_relative_to(CGROUPS):
                continue
            key = next(key for key in ours if key.split(",")[0] in options.split(",")) if kind == "cgroup" else ""
            parent = Path(point + ours[key])
            (group := parent / name).mkdir()
            self._groups.append(group)
            if "cpuset" in key:  # a new one has no processor, and takes no process
                for file in ("cpuset.cpus", "cpuset.mems"):
                    (group / file).write_text((parent / file).read_text())
            lines.append(f"mkdir -p {point}; mount -t {kind} -o {key or 'rw'} {kind} {point}")
        return "\n".join([*lines, "mount --make-rshared /"])

    def _remove_cgroups(self):
        for group in self._groups:
            for path, _, _ in os.walk(group, topdown=False):
                with suppress(OSError):  # busy until its last process is gone
                    os.rmdir(path)
        return not any(group.exists() for group in self._groups)
