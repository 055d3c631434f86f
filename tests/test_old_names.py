"""Every module, name, member and parameter of each release is still there."""

import dataclasses
import importlib
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rollmesh.old_names.table import MODULES, NAMES

NEEDS = {"rollmesh.engines.vllm": "vllm", "rollmesh.engines.vllm_worker": "vllm"}


def released():
    for path in sorted(Path(__file__).with_name("fixtures").glob("names-*.txt")):
        for block in re.split(r"\n(?! )", path.read_text().strip()):
            module, *names = block.split()
            yield module, names


def unwrapped(value):
    """The class behind a Ray actor or a Serve deployment."""
    if type(value).__module__.startswith("ray."):
        return getattr(value, "func_or_class", value)
    return value.__ray_actor_class__ if type(value).__name__.startswith("ActorClass") else value


def has_member(kind, member):
    if hasattr(kind, member) or any(member in vars(base).get("__annotations__", ()) for base in kind.__mro__):
        return True
    return f"self.{member}" in inspect.getsource(kind)


def problem_with(module, entry):
    path, _, parameters = entry.removesuffix(")").partition("(")
    name, _, member = path.partition(".")
    if not hasattr(module, name):
        return "is gone"
    value = unwrapped(getattr(module, name))
    if member and not has_member(value, member):
        return "is gone"
    if not entry.endswith(")"):
        return None
    function = getattr(value, member) if member else value
    if not callable(function):  # a decorator has made something else of it
        return None
    now = dict(inspect.signature(function).parameters)
    now.pop("self", None)
    for old, new in NAMES.get(function.__module__, {}).items():
        if old.startswith(f"{function.__qualname__}("):
            now = {old[:-1].partition("(")[2] if key == new else key: one for key, one in now.items()}
    positional, _, named = parameters.partition("*")
    before = [name.rstrip("=") for name in positional.split(",") if name]
    required = {name for name in parameters.split(",") if not name.endswith("=")}
    if list(now)[: len(before)] != before or any(name.rstrip("=") not in now for name in named.split(",") if name):
        return f"now takes {', '.join(now)}"
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    needed = {name for name, one in now.items() if one.default is one.empty and one.kind in kinds}
    return f"now needs {needed - required}" if needed - required else None


@pytest.mark.slow
def test_all_that_a_release_offered_is_still_there():
    problems, count = [], 0
    for name, entries in released():
        if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
            continue
        module = importlib.import_module(name)
        problems += [f"{name}: {entry} {problem}" for entry in entries if (problem := problem_with(module, entry))]
        count += len(entries)
    assert not problems, "\n".join(problems)
    assert count > 3000


def test_the_check_finds_a_name_that_is_gone_and_a_changed_signature():
    module = importlib.import_module("rollmesh.rollout.schedule")
    entries = ["absent", "Schedule.absent", "Schedule.training(epoch)", "Schedule.training(step=)"]
    assert all(problem_with(module, entry) for entry in entries)
    assert not problem_with(module, "Schedule.training(step)")


def test_an_old_path_gives_the_same_module_and_an_old_pickle_the_same_class():
    from rollmesh.envs.base import Env

    from rollmesh.harness import env
    from rollmesh.types import Opening, ResetResult

    assert Env is env.Env and sys.modules["rollmesh.envs.base"] is env and env.__spec__.name == "rollmesh.harness.env"
    assert Opening is ResetResult is pickle.loads(b"crollmesh.types\nOpening\n.")
    exec("from rollmesh.types import *", space := {})
    assert space["Opening"] is space["ResetResult"]
    with pytest.raises(ImportError):
        from rollmesh.models import absent  # noqa: F401


@pytest.mark.slow
def test_old_paths_work_in_a_fresh_process():
    code = "from rollmesh.web import Access; import rollmesh.desktop.tasks as t; from rollmesh import redaction as r"
    output = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(Access.__module__, t.__name__, r.__name__)"]
    )
    assert output.split() == [b"rollmesh.web.server", b"rollmesh.envs.waa.practice.tasks", b"rollmesh.utils.redaction"]


def test_the_source_uses_no_old_path():
    root = Path(__file__).parents[1]
    gone = [name for name in MODULES if not (root / name.replace(".", "/") / "__init__.py").exists()]
    pattern = re.compile(rf"^\s*(?:from|import) (?:{'|'.join(map(re.escape, gone))})\b", re.MULTILINE)
    folders = "rollmesh", "actors", "cluster", "jobs", "serve", "benchmarks", "examples"
    assert not [path for name in folders for path in (root / name).rglob("*.py") if pattern.search(path.read_text())]


def test_a_renamed_field_can_still_be_given_read_and_replaced():
    from rollmesh.algorithms.credit import Scored

    scored = Scored(episode=None, readings=(), costs=((1.0, 2.0),))
    assert (scored.cost, scored.costs) == (scored.kl_penalty, scored.kl_penalties) == (3, ((1, 2),))
    assert dataclasses.replace(scored, costs=((5.0,),)).kl_penalty == 5
