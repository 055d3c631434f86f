"""JSON and YAML from outside. Their libraries answer some texts with errors other than their own; these do not."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml


def parse_json(text: str | bytes) -> Any:
    """Raises JSONDecodeError; or UnicodeError, for bytes that are no text."""
    try:
        return json.loads(text)
    except RecursionError:
        raise json.JSONDecodeError("its values are nested too deeply", "", 0) from None
    except (json.JSONDecodeError, UnicodeError):
        raise
    except ValueError:
        raise json.JSONDecodeError("a number has too many digits", "", 0) from None


def parse_yaml(text: str | bytes, loader: Any = yaml.SafeLoader) -> Any:
    """Raises YAMLError."""
    with as_yaml_errors():
        return yaml.load(text, loader)


@contextmanager
def as_yaml_errors() -> Iterator[None]:
    """Around a loader, which takes it on trust that `!!bool maybe` or 2026-13-45 is what it claims to be."""
    try:
        yield
    except RecursionError:
        raise yaml.YAMLError("its values are nested too deeply") from None
    except (ValueError, LookupError, AttributeError, TypeError, OverflowError) as error:
        raise yaml.YAMLError(f"a value does not fit its type ({error})") from None
