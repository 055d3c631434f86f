"""Finds a data set's files, on disk or on the Hugging Face hub, and loads each data set once in a process."""

import codecs
import glob
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import yaml
from fsspec.utils import glob_translate
from pydantic import field_validator

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Name
from rollmesh.data.tables import Columns, Row, read_rows
from rollmesh.errors import InputError
from rollmesh.harness.settings import EnvSettings
from rollmesh.utils.parsing import parse_yaml
from rollmesh.utils.redaction import describe

Key = TypeVar("Key", bound=Hashable)
Loaded = TypeVar("Loaded")

SAMPLES = Path(__file__).with_name("samples")
HUB_TIMEOUT = 30
_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")  # in the order of preference
_SPLITS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing"},
}
_CARD = ["README.md", ".gitattributes"]  # every repository has the second, and the client warns if nothing matches
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json", "config.json"}


class Source(EnvSettings):
    """The config keys that say where rows come from."""

    dataset_path: Name | None = None
    """A file, a pattern, a folder or a name on the Hugging Face hub. null plays the built-in sample."""
    split: Name | None = None
    """For a folder or a hub data set; null is `train`."""
    subset: Name | None = None
    """For a folder or a hub data set. null is the card's default, `default`, `main` or the only one."""
    revision: Name | None = None
    """For a hub data set; null is `main`. A cached data set is not looked up again, so name one to get newer rows."""
    encoding: Name | None = None
    """For text that is not UTF-8, UTF-16 or UTF-32, such as `cp1252`. A byte order mark overrides it."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except LookupError:
            raise ValueError(f"there is no encoding {name!r}") from None
        return name and codecs.lookup(name).name

    def rows(self, columns: Columns, sample: str) -> Iterator[Row]:
        """Never none. Without a `dataset_path`, they are the sample's."""
        files, empty = self.files() if self.dataset_path else [SAMPLES / sample], True
        for file in files:
            for row in read_rows(file, columns, self.encoding):
                empty = False
                yield row
        if empty:
            raise InputError(f"{files[0]}: there are no rows")

    def own_files(self) -> list[Path]:
        """None, where the built-in sample is played."""
        return self.files() if self.dataset_path else []

    def files(self) -> list[Path]:
        assert self.dataset_path
        path = Path(os.path.expanduser(self.dataset_path))
        if path.is_dir():
            names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
            return [path / name for name in self._choose(path, names)]
        if path.exists():
            return [path]
        if matches := sorted(glob.glob(str(path))):
            return [Path(match) for match in matches]
        if _suffix(path.name) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", self.dataset_path):
            raise InputError(f"dataset_path: there is no file {path.absolute()}")
        return self._from_hub(self.dataset_path)

    def _from_hub(self, name: str) -> list[Path]:
        """What is cached whole is used without asking the hub, so every process of a run reads the same rows."""
        import huggingface_hub as hub

        def fetch(revision: str | None, cached: bool) -> list[Path]:
            where: dict[str, Any] = {"repo_id": name, "repo_type": "dataset", "revision": revision}
            folder = Path(hub.snapshot_download(**where, allow_patterns=_CARD, local_files_only=cached))
            where["revision"] = folder.name
            chosen = self._choose(folder, [file.path for file in hub.get_cached_repo_tree(**where)])
            patterns = list(map(glob.escape, chosen))
            hub.snapshot_download(**where, allow_patterns=patterns, local_files_only=cached)  # raises if one is missing
            return [folder / file for file in chosen]

        try:
            return fetch(self.revision, cached=True)
        except (OSError, ValueError, InputError, hub.errors.CachedRepoTreeNotFoundError):
            pass
        try:
            # A snapshot would wait for ever on a hub that accepts the connection and says nothing.
            hub.dataset_info(name, revision=self.revision, timeout=HUB_TIMEOUT)
            return fetch(self.revision, cached=False)
        except InputError:
            raise
        except Exception as error:
            reason = describe(error).splitlines()[0][:200]
            raise InputError(f"dataset_path: {name} is no file, and the hub did not give it ({reason})") from None

    def _choose(self, folder: Path, names: Sequence[str]) -> list[str]:
        """The files of the subset and split, as the data set's card lists them or else as their names suggest.

        `datasets` has other rules: it would train on Test.csv and on train/test.csv, and join folders that are subsets.
        """
        names = sorted(
            name
            for name in names
            if _suffix(name) and not re.search(r"(^|/)(\.|__)", name) and os.path.basename(name) not in _METADATA
        )
        if not names:
            raise InputError(f"dataset_path: {self.dataset_path} holds no Parquet, JSON or CSV file")
        subsets, default = _by_card(folder / "README.md", names) or _by_names(names)
        subset = self.subset or default or next((subset for subset in ("default", "main") if subset in subsets), None)
        if subset is None and len(subsets) > 1:
            raise InputError(f"{self.dataset_path} has several subsets; set subset to one of {', '.join(subsets)}")
        if (subset := subset or next(iter(subsets))) not in subsets:
            raise InputError(f"{self.dataset_path} has no subset {subset!r}{nearest(subset, subsets)}")
        splits, split = subsets[subset], self.split or "train"
        if not (files := splits.get(split) or splits.get(_split_of(split) or "")):
            raise InputError(f"{self.dataset_path} has no split {split!r}{nearest(split, splits)}")
        # The same rows may come in two formats: under one name, or as the hub's own conversion to Parquet.
        best = min((_suffix(file) for file in files), key=_SUFFIXES.index)
        stems = {_stem(file) for file in files if _suffix(file) == best}
        for file in files:
            if _stem(file) not in stems:
                raise InputError(f"{self.dataset_path} mixes {best} files with {file}; name the files by a pattern")
        return [file for file in files if _suffix(file) == best]


Subsets = dict[str, dict[str, list[str]]]
"""subset -> split -> files"""


def _by_card(card: Path, names: Sequence[str]) -> tuple[Subsets, str | None] | None:
    text = card.read_text("utf-8-sig", errors="replace") if card.is_file() else ""
    if not (front := re.match(r"\s*---\n(.*?)\n---", text, re.DOTALL)):
        return None
    subsets: Subsets = {}
    default = None
    try:
        for config in (parse_yaml(front[1]) or {}).get("configs") or ():
            name, folder = str(config["config_name"]), config.get("data_dir") or ""
            default = name if config.get("default") else default
            if not config.get("data_files"):
                subsets[name] = _by_split(_matching(names, folder, ["**"]), folder)
                continue
            subsets[name] = {}
            for entry in _listed(config["data_files"]):
                split, paths = (entry["split"], entry["path"]) if isinstance(entry, Mapping) else ("train", entry)
                if files := _matching(names, folder, _listed(paths)):
                    subsets[name].setdefault(str(split), []).extend(files)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{card}: cannot read its configs ({describe(error).splitlines()[0]})") from None
    return (subsets, default) if subsets else None


def _by_names(names: Sequence[str]) -> tuple[Subsets, None]:
    """A first folder is a subset, unless it is `data` or a split."""
    groups: dict[str, list[str]] = {}
    for name in names:
        top, slash, _ = name.partition("/")
        groups.setdefault(top if slash and top != "data" and not _split_of(top) else "default", []).append(name)
    return {subset: _by_split(files) for subset, files in groups.items()}, None


def _by_split(names: Sequence[str], folder: str = "") -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in names:
        if split := _split_of(name.removeprefix(folder)):
            splits.setdefault(split, []).append(name)
    return splits or {"train": list(names)}


def _split_of(name: str) -> str | None:
    """The last such word counts, so that train/test.csv is no training data."""
    words = reversed(re.findall("[a-z]+", name.lower()))
    return next((split for word in words for split, spellings in _SPLITS.items() if word in spellings), None)


def _matching(names: Sequence[str], folder: str, patterns: Sequence[str]) -> list[str]:
    """As in `datasets`, a `*` stays within one folder, and `**` goes through any."""
    whole = [glob_translate(os.path.normpath(os.path.join(folder, pattern))) for pattern in patterns]
    return [name for name in names if any(re.match(pattern, name) for pattern in whole)]


def _stem(name: str) -> str:
    """The file's name without its format, and without the numbers that the hub gives the shards of its Parquet."""
    bare = os.path.basename(name).lower().removesuffix(".gz").removesuffix(_suffix(name))
    return re.sub(r"-\d{5}-of-\d{5}(-[0-9a-f]+)?$", "", bare)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _suffix(name: str) -> str:
    return next((suffix for suffix in _SUFFIXES if name.lower().removesuffix(".gz").endswith(suffix)), "")


def once(load: Callable[[Key], Loaded]) -> Callable[[Key], Loaded]:
    """Caches by the argument and the current folder. Episodes that start together wait for one load."""
    loaded: dict[tuple[Key, str], Loaded] = {}
    locks: dict[tuple[Key, str], threading.Lock] = {}

    @wraps(load)
    def cached(argument: Key) -> Loaded:
        key = argument, os.getcwd()
        with locks.setdefault(key, threading.Lock()):
            if key not in loaded:
                loaded[key] = load(argument)
            return loaded[key]

    return cached
