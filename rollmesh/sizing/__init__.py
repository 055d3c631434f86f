"""Whether a run fits its hardware, found before it starts."""
