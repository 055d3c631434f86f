"""A client for OpenEnv's servers."""
