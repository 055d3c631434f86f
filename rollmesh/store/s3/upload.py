"""Sends a run's working copy to its bucket, in an order that leaves a run to resume wherever it is cut short."""

import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from rollmesh.errors import InputError, RunError
from rollmesh.store.files import EPISODE_LOG, MANIFEST, MARKER
from rollmesh.store.s3 import writer_lease
from rollmesh.store.s3.client import BucketError, Stamp, advice, in_turn
from rollmesh.store.s3.download import AT_ONCE, CopyState, WorkingCopy, fetch
from rollmesh.store.s3.shards import ShardBucket
from rollmesh.store.s3.writer_lease import Displaced, WriterLease

SEND_EVERY = 10.0


class Mirror:
    """Results go up in the background, and `flush` waits for them. Nothing is deleted there but through `remove`."""

    def __init__(self, copy: WorkingCopy, patience: float, warn: Callable[[str], None]) -> None:
        self._copy, self._bucket, self._patience, self._warn = copy, copy.bucket, patience, warn
        self._sent: dict[str, Stamp] = {}
        self._unwanted: list[str] = []
        self._sending, self._closing = threading.Lock(), threading.Event()
        self._urgent: dict[str, None] = {}
        self._urging, self._sending_log, self._logged = threading.Lock(), threading.Lock(), threading.Event()
        self._displaced: Displaced | None = None
        self._down = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Take the bucket's folder and bring the copy up to date. At the end, send all that is left."""
        with ExitStack() as stack:
            try:
                with in_turn(self._copy.path):
                    stack.enter_context(self._copy.in_use())
                    wrote_last = self._take()
                    stack.callback(self._closing.set)
                    beating = self._repeat(self._beat, writer_lease.BEAT)
                    self._catch_up(wrote_last)
            except BucketError as error:
                raise InputError(f"run.dir: cannot write to {error}. {advice(error)}") from None
            self._repeat(lambda: self._send(logs=False), SEND_EVERY)
            self._repeat(self._send_urgent, 0)
            try:
                yield
            except BaseException:
                try:
                    self._finish(0, beating)
                except (RunError, OSError) as error:  # the first error is the one to report
                    self._warn(f"the last results are only in {self._copy.path}: {error}")
                raise
            self._finish(self._patience, beating)

    def check(self) -> None:
        if self._displaced:
            raise self._displaced

    def send_now(self, paths: Sequence[Path]) -> None:
        """In this order, in the background, and ahead of any checkpoint: the episode log, and its pictures."""
        with self._urging:
            for path in paths:
                name = path.relative_to(self._copy.path).as_posix()
                self._urgent.pop(name, None)
                self._urgent[name] = None
            self._logged.set()

    def for_shards(self, checkpoint: Path) -> ShardBucket:
        folder = checkpoint.relative_to(self._copy.path).as_posix()
        return ShardBucket(self._bucket.url.removeprefix("s3://"), self._claim.name, folder)

    def note_sent(self, files: Mapping[str, Stamp]) -> None:
        """By workers. If they are fetched later, they need not go up again."""
        self._sent.update(files)

    def remove(self, path: Path) -> None:
        """Delete this file or checkpoint from the bucket, once all that has been written so far is there."""
        self._unwanted.append(path.relative_to(self._copy.path).as_posix())

    def flush(self, patience: float | None = None) -> None:
        """Return when the bucket has everything. An outage is waited out for `patience` seconds."""
        deadline = time.monotonic() + (self._patience if patience is None else patience)
        while True:
            try:
                return self._send(logs=True)
            except BucketError as error:
                if time.monotonic() >= deadline:
                    raise BucketError(
                        f"cannot write to {error}. Nothing is lost: it is all in {self._copy.path}, "
                        "from where a run that resumes on this host sends it"
                    ) from None
                self._note_outage(error)
                time.sleep(max(0, min(writer_lease.BEAT, deadline - time.monotonic())))

    def _take(self) -> bool:
        """Whether the last to write there was this copy. Its command is then dead, since we hold its lock."""
        state, previous = self._copy.state, writer_lease.last_claim(self._bucket)
        self._claim = WriterLease.after(self._bucket, previous)
        wrote_last = previous in state.claims
        if previous and wrote_last:  # noted first, so that it stays true if we are killed here
            self._copy.state = CopyState((previous, self._claim.name), state.ahead)
        elif previous:
            writer_lease.await_silence(self._bucket, previous)
        self._claim.take()
        return wrote_last

    def _catch_up(self, wrote_last: bool) -> None:
        names = self._bucket.files("checkpoints")
        for folder in {name.rpartition("/")[0] for name in names if _is_checkpoint(name.rpartition("/")[0])}:
            if f"{folder}/{MANIFEST}" not in names and not (wrote_last and _lacks_files(self._copy.path / folder)):
                self._bucket.delete_folder(folder)  # what a kill left of a save or a removal
        self._copy.pull(wrote_last)
        for appended_to in ("logs", "traces", EPISODE_LOG):
            fetch(self._copy.path / appended_to)
        self._sent = self._copy.remote_files()
        self._copy.state = CopyState((self._claim.name,), ahead=True)

    def _finish(self, patience: float, beating: threading.Thread) -> None:
        self.flush(patience)
        self._closing.set()
        beating.join(writer_lease.SILENCE)
        self._copy.state = CopyState((self._claim.name,))
        with suppress(BucketError):  # the next command then waits for the claim's silence
            self._claim.release()

    def _send(self, logs: bool) -> None:
        """Logs grow, and go up whole, so they wait for a flush."""
        with self._sending:
            unwanted = list(self._unwanted)
            files = {name: stamp for name, stamp in self._copy.files().items() if stamp != self._sent.get(name)}
            if MARKER in files:  # before all else, or the folder would look foreign
                self._verify()
                self._upload(MARKER, files.pop(MARKER))
            images = [name for name in files if name.startswith("images/")]
            if images:  # named by their content, so they can overwrite nothing
                self._verify()
                with ThreadPoolExecutor(AT_ONCE) as pool:
                    list(pool.map(lambda name: self._upload(name, files[name]), images))
            for name in sorted(files.keys() - {*images}, key=_turn):
                if logs or not name.startswith("logs/"):
                    self._verify()
                    self._upload(name, files[name])
            for name in unwanted:
                self._verify()
                self._delete(name)
                self._unwanted.remove(name)
            if self._down and files:
                self._down = False
                self._warn(f"{self._bucket.url} is back, and up to date")

    def _send_urgent(self) -> None:
        """What fails here is left to the next `_send`."""
        if not self._logged.wait(writer_lease.BEAT):
            return
        with self._urging:
            names, self._urgent = self._urgent, {}
            self._logged.clear()
        self._verify()
        for name in names:
            with suppress(FileNotFoundError):  # it has been pruned meanwhile
                self._upload(name, Stamp.of(self._copy.path / name))

    def _in_order(self, name: str) -> AbstractContextManager[object]:
        """Two threads send the log's files, which grow, and an older content must not land last."""
        return self._sending_log if name.startswith(f"{EPISODE_LOG}/") else nullcontext()

    def _upload(self, name: str, stamp: Stamp) -> None:
        try:
            with self._in_order(name):
                self._bucket.upload(name, self._copy.path / name)
                self._sent[name] = stamp
        except FileNotFoundError:
            if (self._copy.path / name).exists():  # else it has been pruned meanwhile
                raise

    def _delete(self, name: str) -> None:
        if _is_checkpoint(name):
            self._bucket.delete(f"{name}/{MANIFEST}")
            self._bucket.delete_folder(name)
        else:
            with self._in_order(name):
                if not (name.startswith(f"{EPISODE_LOG}/") and (self._copy.path / name).exists()):  # begun anew
                    self._bucket.delete(name)

    def _verify(self) -> None:
        self.check()
        try:
            self._claim.verify()
        except Displaced as error:
            self._displaced = error
            raise

    def _beat(self) -> None:
        self._verify()
        self._claim.beat()

    def _repeat(self, work: Callable[[], None], seconds: float) -> threading.Thread:
        def run() -> None:
            while not (self._closing.wait(seconds) or self._displaced):
                try:
                    work()
                except BucketError as error:
                    self._note_outage(error)
                except (Displaced, OSError):  # the next flush meets it too
                    continue

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        return thread

    def _note_outage(self, error: BucketError) -> None:
        if not (self._down or self._closing.is_set()):
            self._down = True
            self._warn(
                f"cannot write to {error}. Results wait on this disk, "
                f"and a checkpoint waits up to {self._patience:g} s (faults.patience)"
            )


def _lacks_files(checkpoint: Path) -> bool:
    """Then workers have sent them to the bucket, where the checkpoint is whole once its manifest follows."""
    with suppress(OSError, ValueError, KeyError):
        return not all(
            (checkpoint / name).exists() for name in json.loads((checkpoint / MANIFEST).read_bytes())["files"]
        )
    return False


def _is_checkpoint(name: str) -> bool:
    return name.startswith("checkpoints/step-") and name.removeprefix("checkpoints/step-").isdecimal()


def _turn(name: str) -> tuple[int, bool, str]:
    """A manifest follows its tensors and the rows of its steps, and the summary follows all."""
    stage = 2 if name == "summary.json" else 1 if name.startswith("checkpoints/") else 0
    return stage, name.endswith(MANIFEST), name
