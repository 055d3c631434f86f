"""A practice desktop that speaks Windows Agent Arena's protocol."""
