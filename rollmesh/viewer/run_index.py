"""Finds the runs beneath the folders that the user named. A request can only pick among those, by name."""

import os
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from rollmesh.errors import InputError
from rollmesh.store.files import MARKER
from rollmesh.store.names import SWEEP_MARKER
from rollmesh.store.s3.client import Bucket, is_url, shown, working_copy
from rollmesh.store.s3.download import refresh
from rollmesh.viewer.files import Folder
from rollmesh.viewer.records import Marker, Sweep, parse
from rollmesh.viewer.run import RunView

MAX_FOLDERS = 5_000
"""Looked into beneath each named folder, the nearest first, in case that is a whole home folder."""
BUCKET_SECONDS = 15


class RunIndex:
    def __init__(self, roots: Sequence[Folder]) -> None:
        self._roots = list(dict.fromkeys(roots))
        local = [root.path.parent for root in roots if not root.remote]
        self._base = Path(os.path.commonpath(local)) if local else Path()
        self._known: dict[str, RunView] = {}
        self._refreshed: dict[Folder, tuple[float, frozenset[str]]] = {}

    @classmethod
    def of(cls, places: Sequence[str]) -> "RunIndex":
        return cls([_root(place) for place in places])

    def runs(self) -> list[RunView]:
        known: dict[str, RunView] = {}
        for root in self._roots:
            for run in self._beneath(root):
                known.setdefault(run.name, run)
        self._known = known
        return [self._afresh(known[name]) for name in sorted(known, key=lambda name: name.split("/"))]

    def find(self, name: str) -> RunView | None:
        if name not in self._known:
            self.runs()
        run = self._known.get(name)
        return self._afresh(run) if run else None

    def _beneath(self, root: Folder) -> Iterator[RunView]:
        waiting: deque[tuple[Folder, Sweep | None]] = deque([(root, None)])
        for _ in range(MAX_FOLDERS):
            if not waiting:
                return
            folder, sweep = waiting.popleft()
            if marker := parse(Marker, folder.read(MARKER)):
                name = shown(folder.path) if root.remote else self._name(folder.path)
                trial = sweep.trials.get(folder.path.name) if sweep else None
                yield RunView(name, folder, marker, self._name(folder.path.parent) if trial else None, trial)
                folder = folder / "evals"
            if not root.remote:
                sweep = parse(Sweep, folder.read(SWEEP_MARKER))
                waiting.extend((folder / name, sweep) for name in folder.listing()[1])

    def _name(self, path: Path) -> str:
        return os.fsencode(path.relative_to(self._base)).decode(errors="backslashreplace")

    def _afresh(self, run: RunView) -> RunView:
        """A copy that has read nothing yet."""
        folder = run.folder
        if not (bucket := folder.remote and Bucket.behind(folder.path)):
            return replace(run)
        when, files = self._refreshed.get(folder, (None, frozenset()))
        if when is None or time.monotonic() - when > BUCKET_SECONDS:
            refresh(folder.path)
            for name in ("episodes", "images"):
                (folder.path / name).mkdir(exist_ok=True)
            files = frozenset(name.removeprefix("episodes/") for name in bucket.files("episodes"))
            self._refreshed[folder] = time.monotonic(), files
        return replace(run, remote_files=files)


def _root(place: str) -> Folder:
    if is_url(place):
        path = working_copy(place)
        if MARKER not in refresh(path):
            raise InputError(f"{shown(path)} is no run folder; in a bucket, name each run or evaluation by its own URL")
        return Folder(path, remote=True)
    path = Path(os.path.realpath(os.path.expanduser(place)))
    try:
        os.scandir(path).close()
    except OSError as error:
        raise InputError(f"cannot view {place}: {error.strerror}; give a run folder, or a folder of them") from None
    return Folder(path)
