"""A client for AgentGym's environment servers."""
