"""A digest of what a user's function does: the same at each start of a script, and another after an edit."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from re import Pattern
from types import CodeType, ModuleType
from typing import Any

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLAIN = str, bytes, int, float, bool, type(None), PurePath


def fingerprint(value: Any) -> str:
    """It covers code, and the functions and constants that the code refers to; not comments, or a library's code.

    A list or a mapping that a function refers to is left out, since that is where functions keep their own records.
    """
    return hashlib.sha256(repr(_outline(value, set())).encode(errors="replace")).hexdigest()[:8]


def _outline(value: Any, seen: set[int]) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, Pattern):
        return value.pattern, value.flags
    if isinstance(value, tuple | list):
        return [_outline(item, seen) for item in value]
    if isinstance(value, frozenset | set):
        return sorted(repr(_outline(item, seen)) for item in value)
    if isinstance(value, Mapping):
        return [(_outline(key, seen), _outline(item, seen)) for key, item in value.items()]
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_varnames, _outline(value.co_consts, seen)
    if isinstance(value, partial):
        return _outline((value.func, value.args, value.keywords), seen)
    if isinstance(value, staticmethod | classmethod):
        return _outline(value.__func__, seen)
    if inspect.ismethod(value):
        return _outline((value.__func__, value.__self__), seen)
    if id(value) in seen:
        return None
    seen.add(id(value))
    if inspect.isfunction(value):
        return _function(value, seen)
    kind = value if isinstance(value, type) else type(value)
    if _in_library(kind) and not (callable(value) and value is not kind):
        return kind.__name__
    members = {name: member for name, member in getattr(value, "__dict__", {}).items() if not name.startswith("_abc")}
    if value is kind:
        members = {name: member for name, member in members.items() if callable(member) or not name.startswith("__")}
    return kind.__name__, _outline(kind.__bases__ if value is kind else kind, seen), _constants(members, seen)


def _function(function: Any, seen: set[int]) -> Any:
    referred = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            referred[name] = cell.cell_contents
    if _in_library(function):
        return function.__qualname__, _constants(referred, seen)
    names = _names(function.__code__)
    referred |= {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, value in list(referred.items()):
        referred |= _attributes(name, value, names, set())
    own = function.__code__, function.__defaults__, function.__kwdefaults__
    return _outline(own, seen), _constants(referred, seen)


def _attributes(prefix: str, module: Any, names: list[str], passed: set[int]) -> dict[str, Any]:
    """What a function with these names may take from a module of the user's, as in `helpers.grade(text)`."""
    if not isinstance(module, ModuleType) or id(module) in passed or _is_library(module.__name__):
        return {}
    found = {f"{prefix}.{name}": vars(module)[name] for name in names if name in vars(module)}
    for name, value in list(found.items()):
        found |= _attributes(name, value, names, passed | {id(module)})
    return found


def _constants(values: Mapping[str, Any], seen: set[int]) -> Any:
    return [
        (name, _outline(member, seen)) for name, member in values.items() if not isinstance(member, list | dict | set)
    ]


def _names(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant)]
    return [*code.co_names, *inner]


def _in_library(value: Any) -> bool:
    return _is_library(value.__module__ or "")


def _is_library(module: str) -> bool:
    if module.partition(".")[0] in (*sys.stdlib_module_names, "rollmesh") and module != "__main__":
        return True
    return module != "__main__" and (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_LIBRARIES)
