"""The defaults and the shipped recipes."""
