"""Environments, and the guards that every environment runs behind."""
