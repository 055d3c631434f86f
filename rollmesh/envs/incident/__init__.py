"""Incidents on Kubernetes, simulated or real. docs/guides/incidents.md is the manual."""
