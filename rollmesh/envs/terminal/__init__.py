"""Terminal tasks, in the formats of terminal-bench and Harbor, each episode in containers of its own."""
