"""Starts or joins Ray, plans resources, wires a run together and tears it down."""
