"""Each of these fails when OmegaConf's private loader changes in a way that config files would notice."""

import re
from pathlib import Path

import pytest
import yaml

from rollmesh.config.omegaconf_compat import yaml_loader


def test_the_loader_reads_values_as_hydra_does_and_leaves_a_prompt_alone():
    text = "lr: 1e-6\nday: 2026-01-02\nprompt: pay ${ now\na: &a {x: 1, z: 3}\nb: {<<: *a, x: 2}"
    expected = {"lr": 1e-6, "day": "2026-01-02", "prompt": "pay ${ now", "a": {"x": 1, "z": 3}, "b": {"x": 2, "z": 3}}
    assert yaml.load(text, yaml_loader()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: 1\na: 2", "duplicate key a"), ("a: !!python/name:len", "could not determine a constructor")],
)
def test_the_loader_refuses_a_key_given_twice_and_python_objects(text, message):
    with pytest.raises(yaml.YAMLError, match=message):
        yaml.load(text, yaml_loader())


def test_no_other_module_uses_a_private_part():
    root = Path(__file__).parents[2]
    paths = [
        path for name in ("actors", "cluster", "jobs", "rollmesh", "serve") for path in (root / name).rglob("*.py")
    ]
    users = [path.name for path in paths if re.search(r"omegaconf(\.| import )_", path.read_text())]
    assert users == ["omegaconf_compat.py"]
