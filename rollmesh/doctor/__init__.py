"""Pre-flight checks."""
