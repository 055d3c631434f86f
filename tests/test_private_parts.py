"""What Ray, uvicorn and CPython do not promise to keep is used in one module each, and nothing is mocked."""

import ast
import pkgutil
import re
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
RAY_COMPAT = "actors/ray_compat.py"
PRIVATE_IN_RAY = r"\bray(\.\w+)*\.(_[a-z]|experimental|v2\b|core\b)|__ray_\w+__|\._actor_id\b|\b_node_ip_address\b"


@cache
def sources():
    paths = (
        path for name in ("actors", "cluster", "jobs", "rollmesh", "serve") for path in (ROOT / name).rglob("*.py")
    )
    return {str(path.relative_to(ROOT)): path.read_text() for path in paths}


def names_from_ray(source):
    """The dotted names of all that this source takes from Ray."""
    nodes, imported = list(ast.walk(ast.parse(source))), {"ray": "ray"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and re.match(r"ray\b", node.module or ""):
            imported |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute) and (match := re.fullmatch(r"(\w+)\.([\w.]+)", ast.unparse(node))):
            names |= {f"{imported[match[1]]}.{match[2]}"} if match[1] in imported else set()
    return names


def is_unpromised(name):
    from ray.util.annotations import _get_annotation_type

    return bool(re.search(PRIVATE_IN_RAY, name)) or _get_annotation_type(pkgutil.resolve_name(name)) == "DeveloperAPI"


@pytest.mark.parametrize(
    ("pattern", "allowed"),
    [
        (r"(?m)^\s*(from|import) (unittest|mock)\b", []),
        (PRIVATE_IN_RAY, [RAY_COMPAT]),
        (r"uvicorn\.(?!Config\b)\w|from uvicorn\b", ["rollmesh/web/uvicorn_compat.py"]),
        (r"\bpythonapi\b|\bsys\._[a-z]|\.write = ", ["rollmesh/utils/cpython_compat.py"]),
    ],
    ids=["mock", "ray", "uvicorn", "cpython"],
)
def test_private_parts_stand_in_one_module(pattern, allowed):
    assert [path for path, source in sources().items() if re.search(pattern, source)] == allowed


@pytest.mark.slow
def test_no_other_module_uses_rays_developer_api():
    users = {path: source for path, source in sources().items() if re.search(r"(from|import) ray\b", source)}
    del users[RAY_COMPAT]
    assert len(users) > 10
    assert not [(path, name) for path in users for name in names_from_ray(users[path]) if is_unpromised(name)]


def test_the_check_finds_a_developer_api_and_a_private_module():
    source = "import ray\nfrom ray import _private\nfrom ray.util import metrics\nray.get(ray.nodes(), metrics.Gauge)"
    assert set(filter(is_unpromised, names_from_ray(source))) == {"ray._private", "ray.nodes", "ray.util.metrics.Gauge"}
