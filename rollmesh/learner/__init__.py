"""The update: prefix trees, scoring, sharding and the optimizer."""
