"""A config as it is stored, for comparing by dotted key."""

import yaml

from rollmesh.config import dump_config


def settings(config):
    """Every key but the tasks."""
    return dict(_flat(yaml.safe_load(dump_config(config)) | {"tasks": {}}, ""))


def _flat(tree, prefix):
    for key, value in tree.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
