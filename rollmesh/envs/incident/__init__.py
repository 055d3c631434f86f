"""Incidents on Kubernetes, simulated or real. docs/incidents.md is the manual."""
