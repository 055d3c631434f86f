"""Every parser that rollmesh has, with what must hold of it on any input. For the property tests and the fuzzer."""

from tests.support.parsers import files, operations, replies, settings  # noqa: F401
from tests.support.parsers.listing import AWKWARD, PARSERS

__all__ = ["AWKWARD", "PARSERS"]
