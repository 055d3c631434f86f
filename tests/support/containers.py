"""A real Docker daemon, or podman, in private namespaces, with base images made from this machine's programs."""

import io
import json
import os
import re
import shlex
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from rollmesh.envs.terminal.samples import BASE_IMAGE, write_task
from tests.support.namespaces import Namespaces, need

BASH_IMAGE = "localhost/bash:test"


class Containers:
    """While it is started, the variables of this process lead to this engine and to no other."""

    def __init__(self, name="docker"):
        self.name = name

    @contextmanager
    def started(self):
        self._program = need(self.name, f"apt-get install {'docker.io' if self.name == 'docker' else self.name}")
        busybox = need("busybox", "apt-get install busybox-static")
        setup = "for path in /etc/docker /dev/shm; do [ ! -d $path ] || mount -t tmpfs tmpfs $path; done"
        with (
            tempfile.TemporaryDirectory(prefix="engine") as folder,  # pytest's own have names too long for a socket
            Namespaces(folder, setup) as self._inside,
            pytest.MonkeyPatch.context() as patch,
        ):
            self._folder = Path(folder)
            patch.delenv("DOCKER_CONTEXT", raising=False)
            patch.setenv("DOCKER_HOST", f"unix://{folder}/docker.sock")
            patch.setenv("DOCKER_CONFIG", folder)
            patch.setenv("DOCKER_BUILDKIT", "0")
            patch.setenv("XDG_CACHE_HOME", folder)
            if self.name == "docker":
                self.start_daemon()
            else:
                patch.setenv("PATH", f"{self._wrap_podman()}{os.pathsep}{os.environ['PATH']}")
            for image, programs in {BASE_IMAGE: [busybox], BASH_IMAGE: [busybox, "/bin/bash"]}.items():
                self.run("import", "-", image if "/" in image else f"docker.io/library/{image}", input=_root(programs))
            yield self

    def start_daemon(self):
        options = [f"--host={os.environ['DOCKER_HOST']}", f"--data-root={self._folder}/data", "--shutdown-timeout=1"]
        self._daemon = self._inside.start("dockerd", [need("dockerd", "apt-get install docker.io"), *options])
        ask = [self.name, "version"]
        self._inside.wait_until(lambda: subprocess.run(ask, capture_output=True).returncode == 0, self._daemon)

    def stop_daemon(self):
        self._inside.run(["sh", "-c", "kill $(cat /run/docker.pid)"])
        self._daemon.wait(60)

    def run(self, *arguments, input=None):
        done = subprocess.run([self.name, *arguments], input=input, capture_output=True, timeout=120)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    def everything(self):
        """All that the engine holds, whatever its labels, but for images and its own networks."""
        networks = set(self.run("network", "ls", "--format={{.Name}}").split()) - {"bridge", "host", "none", "podman"}
        return {
            *self.run("ps", "-a", "--format={{.Names}}").split(),
            *networks,
            *self.run("volume", "ls", "-q").split(),
        }

    def _wrap_podman(self):
        (self._folder / "containers.conf").write_text(
            '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\n'
            f'[network]\nnetwork_config_dir = "{self._folder}/networks"\n'
        )
        command = self._inside.command([self._program, f"--root={self._folder}/data"])
        variables = f"CONTAINERS_CONF={self._folder}/containers.conf BUILDAH_ISOLATION=chroot"
        (wrapper := self._folder / "bin/podman").parent.mkdir()
        # Its default limits are above the hard ones of a machine that may not raise those.
        lower = "--ulimit=nofile=1024 --ulimit=nproc=8192"
        limits = f'[ "$1 $2" != "container create" ] || {{ shift 2; set -- create {lower} "$@"; }}'
        wrapper.write_text(f'#!/bin/sh\n{limits}\n{variables} exec {shlex.join(command)} "$@"\n')
        wrapper.chmod(0o755)
        return wrapper.parent


def _root(programs):
    libraries = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    applets = subprocess.run([programs[0], "--list"], capture_output=True, text=True).stdout.split()
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w", dereference=True) as tar:
        for path in programs:
            tar.add(path, f"bin/{Path(path).name}")
        for path in set(re.findall(r"(/\S+) \(0x", libraries)):
            tar.add(path)
        for name in ["tmp", *(f"bin/{applet}" for applet in applets if applet != "busybox")]:
            entry = tarfile.TarInfo(name)
            entry.mode = 0o1777
            entry.type, entry.linkname = (tarfile.DIRTYPE, "") if name == "tmp" else (tarfile.SYMTYPE, "busybox")
            tar.addfile(entry)
    return archive.getvalue()


def make_task(folder, harbor=False, files=None, **task):
    """A task with two tests, which want /app/one and /app/two. `files` replace its own; None removes one."""
    checks = {"one": "[ -f one ]", "two": "[ -f two ]"}
    write_task(folder, {"instruction": "Make two files.", "solution": "touch one two", "checks": checks} | task, harbor)
    for name, text in (files or {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    return folder


def call(name="shell_exec", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def fenced(command):
    return f"```bash\n{command}\n```"
