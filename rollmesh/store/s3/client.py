"""Folders in S3, and the place on this disk that stands for each."""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from filelock import lock_descriptor

from rollmesh.errors import InputError, RunError
from rollmesh.store.files import sync

TURN_SECONDS = 1200.0
"""To wait for another command of this host, which may be fetching a large checkpoint."""
_BLOCK = 32 * 2**20
_SECRETS = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")


class BucketError(RunError):
    """The bucket did not do what was asked."""


class Stamp(NamedTuple):
    """A copy on disk that has its object's stamp is that object."""

    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


def is_url(text: str) -> bool:
    """`Path` drops one of a URL's two slashes."""
    return bool(re.match(r"[A-Za-z][\w+.-]+://|s3:/", text))


def working_copy(url: str) -> Path:
    """Where an s3:// folder lies on this disk. A refused URL is not repeated, since it may hold a secret."""
    scheme, _, rest = url.partition(":")
    if scheme != "s3":
        raise InputError(f"{scheme}:// is not supported; give a folder, or s3://bucket/prefix")
    bucket, *prefix = rest.removeprefix("/").removeprefix("/").split("/")
    if not re.fullmatch(r"\w[\w.-]+", bucket) or "?" in rest or {".", ".."} & {*prefix}:
        raise InputError(
            "an S3 folder is written s3://bucket/prefix, with no dots for a folder's name; "
            "credentials and options come from the AWS_* variables"
        )
    return _copies().joinpath(bucket, *prefix)


def shown(path: Path) -> str:
    """A path as the user knows it: for a working copy, its URL."""
    return bucket.url if (bucket := Bucket.behind(path)) else str(path)


def cache_dir() -> Path:
    usual = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rollmesh")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("ROLLMESH_CACHE_DIR") or usual)))


@contextmanager
def in_turn(folder: Path) -> Iterator[None]:
    """Commands on one host share working copies, and take turns at filling them."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        fd = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot keep a working copy in {folder}: {error.strerror}; set ROLLMESH_CACHE_DIR") from None
    try:
        deadline = time.monotonic() + TURN_SECONDS
        while not lock_descriptor(fd, blocking=False):
            if time.monotonic() > deadline:
                raise RunError(
                    f"another command on this host has held the working copy of {shown(folder)} for "
                    f"{TURN_SECONDS:g} s. End that command, or give this one another ROLLMESH_CACHE_DIR"
                )
            time.sleep(0.05)
        yield
    finally:
        os.close(fd)


class Bucket:
    """One folder of a bucket. Names are relative to it, and whatever talks to S3 may raise `BucketError`."""

    def __init__(self, root: str) -> None:
        self._root, self.url = root, f"s3://{root}"

    @classmethod
    def behind(cls, path: Path) -> "Bucket | None":
        """The folder of which `path` is the working copy, if it is one."""
        return cls(path.relative_to(_copies()).as_posix()) if _copies() in path.parents else None

    def top_names(self) -> set[str]:
        """What the folder holds, without reading all of a large one. As a first contact, it raises InputError."""
        from pyarrow.fs import FileType

        try:
            entries = self._entries("", recursive=False)
            if not entries:
                with suppress(BucketError), self._asking():  # a policy for one prefix allows neither question
                    if self._s3.get_file_info(name := self._root.partition("/")[0]).type == FileType.NotFound:
                        raise InputError(f"{self.url}: there is no bucket {name}{_at_endpoint()}; create it first")
                    if self._s3.get_file_info(self._root).is_file:
                        raise InputError(f"{self.url} already exists, as a file")
            names = {entry.base_name for entry in entries if entry.is_file}
            # Some servers go on listing a folder that has been emptied.
            return names or {entry.base_name for entry in entries if self.files(entry.base_name)}
        except BucketError as error:
            raise InputError(f"{error}. {advice(error)}") from None

    def files(self, under: str = "") -> dict[str, Stamp]:
        entries = (entry for entry in self._entries(under, recursive=True) if entry.is_file)
        return {entry.path[len(self._root) + 1 :]: Stamp(entry.size, entry.mtime_ns) for entry in entries}

    def stamp(self, name: str) -> Stamp | None:
        with self._asking():
            entry = self._s3.get_file_info(f"{self._root}/{name}")
        return Stamp(entry.size, entry.mtime_ns) if entry.is_file else None

    def write(self, name: str, content: bytes) -> None:
        with self._asking(), self._s3.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
            stream.write(content)

    def upload(self, name: str, path: Path) -> None:
        with path.open("rb") as file, self._asking():
            with self._s3.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
                shutil.copyfileobj(file, stream, _BLOCK)
            # A large file travels in parts, and closing the stream commits whichever of them arrived.
            if file.tell() > 5 * 2**20 and self._s3.get_file_info(f"{self._root}/{name}").size != file.tell():
                raise OSError(f"{name} arrived in part")

    def download(self, name: str, stamp: Stamp, path: Path) -> None:
        """An object that has gone since it was listed is left out."""
        partial = path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                for block in self._blocks(name):
                    file.write(block)
            os.utime(partial, ns=(stamp.mtime_ns, stamp.mtime_ns))
            sync(partial)
            partial.replace(path)
        except FileNotFoundError:
            pass
        finally:
            partial.unlink(missing_ok=True)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._asking():
            self._s3.delete_file(f"{self._root}/{name}")

    def delete_folder(self, name: str) -> None:
        with suppress(FileNotFoundError), self._asking():
            self._s3.delete_dir(f"{self._root}/{name}")

    def _blocks(self, name: str) -> Iterator[bytes]:
        with self._asking(), self._s3.open_input_file(f"{self._root}/{name}") as stream:
            while block := stream.read(min(_BLOCK, stream.size() - stream.tell())):
                yield block

    def _entries(self, under: str, recursive: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        with self._asking():
            selector = FileSelector(f"{self._root}/{under}".rstrip("/"), allow_not_found=True, recursive=recursive)
            # A key may spell a way out of the working copy.
            return [entry for entry in self._s3.get_file_info(selector) if ".." not in entry.path.split("/")]

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, ValueError) as error:
            said = " ".join(str(error).split()).rpartition("AWS Error ")[2].rstrip(".")
            for name in _SECRETS:
                if len(secret := os.environ.get(name, "")) >= 8:
                    said = said.replace(secret, f"<{name}>")
            raise BucketError(f"{self.url}{_at_endpoint()}: {said}") from None

    @cached_property
    def _s3(self) -> Any:
        from pyarrow import fs

        options: dict[str, Any] = {"region": os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")}
        if server := endpoint():  # pyarrow reads that variable only when it is handed a URL
            if not re.fullmatch(r"https?://[^@/?#\s]+/?", server):
                raise InputError("AWS_ENDPOINT_URL should be http://host:port or https://host, with no credentials")
            options |= {"scheme": urlsplit(server).scheme, "endpoint_override": urlsplit(server).netloc}
        if not options["region"]:
            options["region"] = "us-east-1" if server else _region_of(self._root.partition("/")[0])
        if re.fullmatch("[1-9][0-9]?", attempts := os.environ.get("AWS_MAX_ATTEMPTS", "")):
            options["retry_strategy"] = fs.AwsStandardS3RetryStrategy(int(attempts))
        return fs.S3FileSystem(**options, connect_timeout=5, request_timeout=20, allow_delayed_open=True)


def advice(error: BucketError) -> str:
    if "NETWORK_CONNECTION" in str(error):
        return "Check the network, and AWS_ENDPOINT_URL"
    return "Check the bucket's name, AWS_REGION, and the credentials (AWS_ACCESS_KEY_ID, AWS_PROFILE or a role)"


@cache
def _region_of(bucket: str) -> str:
    from pyarrow.fs import resolve_s3_region

    return resolve_s3_region(bucket)


def endpoint() -> str:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL") or ""


def _at_endpoint() -> str:
    return f" at {endpoint().rpartition('@')[2]}" if endpoint() else ""


def _copies() -> Path:
    """Two servers may have buckets of one name."""
    server = re.sub(r"[^\w.-]+", "_", endpoint().rpartition("@")[2].rpartition("://")[2]).strip("_.")
    return cache_dir() / "s3" / (server[:100] or "aws")
