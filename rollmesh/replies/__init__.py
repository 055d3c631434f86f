"""Reads what a model wrote: its thoughts, its text and its tool calls."""
