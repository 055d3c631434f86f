"""Playing episodes: what to play, the chat that records them, and retries."""
