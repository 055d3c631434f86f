"""The private parts of the model libraries stay in their `*_compat.py` modules, and those libraries are bounded."""

import ast
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
SOURCES = [
    path for name in ("algorithms", "engines", "learner", "models") for path in (ROOT / "rollmesh" / name).glob("*.py")
]


def private_names(path):
    """Those that the module imports, or takes from another object than `self`."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            names.update(node.module.split("."), (alias.name for alias in node.names))
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def test_only_compat_modules_use_private_names():
    users = {path.name for path in SOURCES if private_names(path)}
    assert "peft_compat.py" in users
    assert [name for name in users if not name.endswith("_compat.py")] == []


def test_each_library_with_a_compat_module_has_an_upper_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    requirements = map(Requirement, project["dependencies"] + extras)
    bounded = {
        requirement.name
        for requirement in requirements
        if any(clause.operator in ("<", "==") for clause in requirement.specifier)
    }
    libraries = {path.name.removesuffix("_compat.py") for path in SOURCES if path.name.endswith("_compat.py")}
    assert {"deepspeed", "peft", "torch", "transformers", "vllm"} <= libraries <= bounded
