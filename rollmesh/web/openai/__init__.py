"""OpenAI's chat API as it goes over the wire. `rollout/conversation.py` answers its requests."""
