"""`python -m tests.support.bare MODULE ...` runs it with only torch, Transformers and requirements/gpu-check.txt."""

import runpy
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def required_by(*names):
    found, waiting = set(), list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            needs = map(Requirement, metadata.requires(name) or ())
            waiting += [one.name for one in needs if not one.marker or one.marker.evaluate({"extra": ""})]
    return found


if __name__ == "__main__":
    _, *lines = (Path(__file__).parents[2] / "requirements/gpu-check.txt").read_text().splitlines()
    allowed = required_by("torch", "transformers", *(Requirement(line).name for line in lines)) | {"rollmesh"}
    for module, owners in metadata.packages_distributions().items():
        if not allowed & set(map(canonicalize_name, owners)) and module not in ("benchmarks", "tests"):
            sys.modules.setdefault(module, None)  # importing it now fails, and `find_spec` finds nothing
    assert sys.modules["datasets"] is sys.modules["fastapi"] is sys.modules["ray"] is None
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")
