"""How users extend rollmesh: with a function, whose parameters are filled by name.

A config names one as `module:function` or `file.py:function`. An object that was given in Python stands in the config
under a name with a digest of its code, and reaches other processes in a `Shipment`.
"""

import hashlib
import importlib
import importlib.util
import inspect
import operator
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import cloudpickle

from rollmesh.errors import InputError
from rollmesh.utils.fingerprint import fingerprint
from rollmesh.utils.redaction import describe

_NO_MODULE = "<python>"
_DIGEST = re.compile(r"@[0-9a-f]{8}$")

_given: dict[str, Any] = {}
_pickled: dict[str, bytes] = {}
_folders: list[str] = []  # the driver's current folder, in a process that has another


class Function:
    """A user's function. `role` is what messages call it, such as "reward" or "algorithm.loss"."""

    def __init__(self, name: str, role: str, target: Callable[..., Any] | None = None) -> None:
        self.target: Callable[..., Any] = target or load(name, role)
        self.label = short_name(name)
        self.title = f"{role} {self.label}"
        try:
            parameters = inspect.signature(self.target).parameters.values()
        except (TypeError, ValueError):
            raise InputError(f"{role} {name} is no function, but {type(self.target).__name__}") from None
        named = [
            parameter
            for parameter in parameters
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        for parameter in named:
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise InputError(
                    f"{self.title}: its parameters are filled by name, and {parameter.name!r} is positional"
                )
        bound = self.target.keywords if isinstance(self.target, partial) else {}
        self.parameters = {parameter.name: parameter for parameter in named if parameter.name not in bound}
        self.takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._bound = set(bound)

    @property
    def is_async(self) -> bool:
        return any(map(inspect.iscoroutinefunction, (self.target, type(self.target).__call__)))

    def takes(self, name: str) -> bool:
        return name in self.parameters or (self.takes_any and name not in self._bound)

    def check(self, offered: Collection[str]) -> None:
        """Refuse a parameter that has no default and that nothing would fill."""
        for name, parameter in self.parameters.items():
            if name not in offered and parameter.default is parameter.empty:
                raise InputError(
                    f"{self.title}: nothing fills its parameter {name!r}; it may take {', '.join(offered)}"
                )

    def __call__(self, offered: Mapping[str, Any]) -> Any:
        return self.target(**{name: offered[name] for name in offered if self.takes(name)})


@dataclass(frozen=True)
class Shipment:
    """What another process needs in order to `load` functions as this one does."""

    folder: str
    import_path: tuple[str, ...]
    pickled: Mapping[str, bytes] = field(repr=False)

    @classmethod
    def of(cls, names: Iterable[str] | None = None) -> "Shipment":
        """With the objects of these names; by default, with all that have been `pack`ed."""
        pickled = dict(_pickled) if names is None else {name: _pickled[name] for name in names if name in _pickled}
        return cls(os.getcwd(), tuple(map(os.path.abspath, sys.path)), pickled)

    def unpack(self) -> None:
        sys.path[:] = dict.fromkeys([*sys.path, *self.import_path])
        _folders[:] = [self.folder]
        _pickled.update(self.pickled)


def give(target: Any) -> str:
    """The name under which `load` finds this object from now on."""
    inner = target
    while isinstance(inner, partial):
        inner = inner.func
    attribute = getattr(target, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)
    module = getattr(target, "__module__", None) or "__main__"
    if module == "__main__" or getattr(sys.modules.get(module), attribute, None) is not target:
        module = _NO_MODULE
    name = f"{module}:{attribute.strip('<>')}@{fingerprint(target)}"
    while _given.setdefault(name, target) is not target:  # another object that the digest cannot tell from this one
        name = f"{without_digest(name)}@{fingerprint(name)}"
    return name


def pack(name: str) -> None:
    """Make an object that was given ready for a `Shipment`."""
    try:
        _pickled[name] = cloudpickle.dumps(_given[name])
    except Exception as error:
        raise InputError(
            f"{short_name(name)} cannot be sent to a worker ({describe(error)}). Make what it refers to inside it, "
            "move it to a module, or set cluster.local=true"
        ) from None


def forget(names: Iterable[str]) -> None:
    for name in names:
        _given.pop(name, None)
        _pickled.pop(name, None)


def without_digest(name: str) -> str:
    return _DIGEST.sub("", name)


def short_name(name: str) -> str:
    return without_digest(name).rpartition(":")[2]


def load(name: str, role: str) -> Any:
    """The object of this name. Modules and files are looked for in the current folder too."""
    if name in _given:
        return _given[name]
    place, _, attribute = without_digest(name).rpartition(":")
    if not (place and attribute):
        raise InputError(f"{role}: {name!r} should be module:function or file.py:function")
    if place == _NO_MODULE and name not in _pickled:
        raise InputError(
            f"{role} {attribute} was defined in a script or notebook, and has to be given again from there"
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        if name in _pickled:
            return _given.setdefault(name, cloudpickle.loads(_pickled[name]))
        module = _module_in(place) if place.endswith(".py") else importlib.import_module(place)
        return operator.attrgetter(attribute)(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {role} {without_digest(name)!r}: {describe(error)}") from None


def _module_in(file: str) -> Any:
    paths = [Path(folder, os.path.expanduser(file)) for folder in (*_folders, os.getcwd())]
    if not (path := next(filter(Path.is_file, paths), None)):
        raise InputError(f"there is no file {paths[0]}")
    return _run_file(path.resolve(), path.read_bytes())


@cache
def _run_file(path: Path, source: bytes) -> Any:
    """Once for each content, so that a notebook sees an edit. The name is its own, and so it shadows no module."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + source).hexdigest()[:8]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:  # for the files beside it
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))  # cached bytecode could miss a quick edit
    return module
