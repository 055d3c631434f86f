import subprocess
import sys
from functools import partial
from types import ModuleType

import pytest

from rollmesh.errors import InputError
from rollmesh.utils import functions
from rollmesh.utils.fingerprint import fingerprint
from tests.support.datasets import exact

SCRIPT = """
import re
LIMIT, WORDS, seen = 5, frozenset({"a", "b", "c"}), []
PATTERN = re.compile("x+")
def helper(text): return len(text)
class Grader:
    def __init__(self, scale): self.scale = scale
    def __call__(self, text): return self.scale * helper(text)
grader = Grader(2)
def reward(completion, floor=0):
    seen.append(completion)
    return max(floor, grader(completion) < LIMIT, completion in WORDS, bool(PATTERN.match(completion)))
"""


def defined(source):
    exec(source, namespace := {"__name__": "__main__"})
    return namespace["reward"]


@pytest.mark.parametrize(
    ("old", "new"),
    [("= 5", "= 6"), ("len(text)", "len(text) + 1"), ("Grader(2)", "Grader(3)"), ("floor=0", "floor=1"), ("x+", "y+")],
)
def test_the_digest_follows_an_edit_of_anything_that_the_function_uses(old, new):
    assert fingerprint(defined(SCRIPT)) != fingerprint(defined(SCRIPT.replace(old, new)))


def test_the_digest_ignores_comments_use_and_the_process():
    reward = defined("# moved down\n" + SCRIPT)
    reward("a")
    code = SCRIPT + "from rollmesh.utils.fingerprint import fingerprint\nprint(fingerprint(reward))"
    elsewhere = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert fingerprint(reward) == fingerprint(defined(SCRIPT)) == elsewhere


def test_a_name_outlives_its_process_only_where_the_function_can_be_imported():
    importable, own = functions.give(exact), functions.give(partial(exact, answer="5"))
    assert functions.load(own, "reward")("5") == 1
    functions.forget([importable, own])
    assert functions.load(importable, "reward") is exact
    with pytest.raises(InputError, match="reward exact was defined in a script or notebook"):
        functions.load(own, "reward")


def test_objects_that_the_digest_cannot_tell_apart_keep_their_own_names():
    def counter(record):
        return lambda: record

    names = [functions.give(counter([number])) for number in range(3)]
    assert [functions.load(name, "reward")() for name in names] == [[0], [1], [2]]
    functions.forget(names)


def test_a_file_finds_its_neighbours_shadows_no_module_and_is_read_again_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour_of_json.py").write_text("BASE = 10")
    for value in (1, 2):
        (tmp_path / "json.py").write_text(f"from neighbour_of_json import BASE\ndef f(): return BASE + {value}")
        assert functions.load(f"{tmp_path}/json.py:f", "reward")() == 10 + value
    assert hasattr(sys.modules["json"], "dumps")


def test_the_digest_follows_what_a_function_takes_from_a_module_of_the_users():
    def digest(limit, unused):
        package, inner = ModuleType("mine"), ModuleType("mine.inner")
        package.inner, inner.mine = inner, package
        exec(f"def grade(text): return len(text) < {limit}\nother = {unused}", vars(inner))
        exec("def reward(text): return mine.inner.grade(text)", space := {"__name__": "__main__", "mine": package})
        return fingerprint(space["reward"])

    assert digest(5, 0) == digest(5, 1) != digest(6, 0)
