"""The built-in environments. The registry finds each by its name, and none imports another."""
