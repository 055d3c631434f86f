"""What rollmesh uses of OmegaConf that it does not document: its YAML loader."""

from typing import Any

from omegaconf._yaml import get_yaml_loader


def yaml_loader() -> Any:
    """A PyYAML loader class that reads 1e-6 as a number and a date as text, and refuses a key given twice.

    The public `OmegaConf.load` has the same rules, but it would also parse every `${` in a prompt.
    """
    return get_yaml_loader()
