"""The HTTP APIs for outside clients."""
