"""Checks before a run: of a config and its host, and of an environment's conformance."""
