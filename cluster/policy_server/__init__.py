"""`rollmesh serve`, and attaching a run to it."""
