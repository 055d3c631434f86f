"""A real S3 server, SeaweedFS, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from pyarrow import fs

from tests.support.commands import ROOT, _free_ports
from tests.support.namespaces import lacking
from tests.support.processes import wait_for

KEY, READER, SECRET = "writer-key-id", "reader-key-id", "a-secret-for-tests-only"
BUCKET = "runs"


class S3Server:
    def __init__(self, folder):
        self.folder = folder
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]

    @contextmanager
    def started(self):
        weed = shutil.which("weed") or shutil.which("weed", path=ROOT / ".venv/tools/bin")
        if not weed:
            lacking("SeaweedFS's `weed` is not installed")
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in {KEY: ["Admin", "Read", "List", "Write"], READER: ["Read", "List"]}.items()
        ]
        (self.folder / "s3.json").write_text(json.dumps({"identities": identities}))
        options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
        options += ["-s3", "-s3.config=s3.json", "-dir=.", "-master.volumeSizeLimitMB=256", "-volume.max=32"]
        options += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", "-master.raftHashicorp"]
        options += [f"-{name}={port}" for name, port in self._ports.items()]
        # A new server makes its second volume only after 15 s, and holds writes until then.
        variables = {"HOME": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self.folder / "log").open("w") as log, pytest.MonkeyPatch.context() as patch:
            self.process = subprocess.Popen(
                [weed, "server", *options], cwd=self.folder, env=variables, stdout=log, stderr=log
            )
            try:
                self.configure(patch)
                self.files = fs.S3FileSystem(
                    endpoint_override=f"127.0.0.1:{self.port}",
                    scheme="http",
                    region="us-east-1",
                    allow_bucket_creation=True,
                    retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
                )
                wait_for(self._works, 90)
                yield self
            finally:
                self.process.kill()
                self.process.wait()
                for name, port in self._ports.items():  # it has no option for where these go
                    Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def configure(self, patch):
        """The AWS SDK gets this server, and no other place to look for an endpoint or for credentials."""
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        variables = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_CONFIG_FILE": str(self.folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(self.folder / "none"),
        }
        for name, value in variables.items():
            patch.setenv(name, value)

    def contents(self, url):
        """Every object beneath the URL, claims aside."""
        root = url.removeprefix("s3://")
        entries = self.files.get_file_info(fs.FileSelector(root, allow_not_found=True, recursive=True))
        paths = [entry.path for entry in entries if entry.is_file and "/.claims/" not in entry.path]
        return {path.removeprefix(f"{root}/"): self.files.open_input_file(path).read() for path in paths}

    def put(self, url, content):
        with self.files.open_output_stream(url.removeprefix("s3://")) as stream:
            stream.write(content)

    def _works(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError):
            self.files.create_dir(BUCKET)
            self.put(f"{BUCKET}/probe", b"x")
            return True


class Cable:
    """A way to a port on loopback that a test can cut."""

    def __init__(self, port, host="127.0.0.1"):
        self._listener, self._port, self.cut = socket.create_server((host, 0)), port, False
        self._ends = []
        self.url = f"http://{host}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def sever(self):
        self.cut = True
        for end in list(self._ends):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.sever()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self._ends += ends
                for end in ends:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for source, sink in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=(source, sink), daemon=True).start()

    def _carry(self, source, sink):
        with source:
            with suppress(OSError):
                while (data := source.recv(2**16)) and not self.cut:
                    sink.sendall(data)
            with suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)
