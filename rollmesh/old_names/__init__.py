"""Keeps the names of earlier releases working, by a hook on imports that reads `table.py`."""

import functools
import importlib
import operator
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from rollmesh.old_names.table import MODULES, NAMES


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in MODULES and name not in NAMES:
            return None
        if name in MODULES and not MODULES[name].startswith(f"{name}."):
            return ModuleSpec(name, _Alias(name, ""))
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec


class _Alias(SourceFileLoader):
    """The old path gives the very same module, so that classes and state are shared."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(MODULES[self.name])


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = functools.partial(_old_attribute, module)
        for old, new in NAMES.get(self.name, {}).items():
            if "(" in old:
                _accept_keyword(module, old, new)
            elif "." in old:
                _add_member(module, old, new)


def install() -> None:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _old_attribute(module: ModuleType, name: str) -> Any:
    names = NAMES.get(module.__name__, {})
    if name in names:
        return pkgutil.resolve_name(names[name]) if ":" in names[name] else getattr(module, names[name])
    # A module that has become a package passes on what it held. Its own submodules are left to the import system.
    if module.__name__ in MODULES and not name.startswith("__"):
        if not PathFinder.find_spec(name, module.__path__):
            return getattr(importlib.import_module(MODULES[module.__name__]), name)
    elif name == "__all__":  # for `import *`
        return [key for key in (*vars(module), *names) if key.isidentifier() and not key.startswith("_")]
    raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")


def _add_member(module: ModuleType, old: str, new: str) -> None:
    owner, _, member = old.partition(".")
    kind = getattr(module, owner)
    if ":" in new:
        setattr(kind, member, pkgutil.resolve_name(new))
        return
    field = property(operator.attrgetter(new), lambda self, value: setattr(self, new, value))
    setattr(kind, member, vars(kind)[new] if callable(getattr(kind, new, None)) else field)


def _accept_keyword(module: ModuleType, old: str, new: str) -> None:
    path, _, keyword = old.removesuffix(")").partition("(")
    *owners, name = path.split(".")
    owner: Any = functools.reduce(getattr, owners, module)
    member = vars(owner)[name]
    is_wrapped = isinstance(member, classmethod | staticmethod)
    function: Callable[..., Any] = member.__func__ if is_wrapped else member

    @functools.wraps(function)
    def accepting(*arguments: Any, **keywords: Any) -> Any:
        if keyword in keywords:
            keywords[new] = keywords.pop(keyword)
        return function(*arguments, **keywords)

    setattr(owner, name, type(member)(accepting) if is_wrapped else accepting)
