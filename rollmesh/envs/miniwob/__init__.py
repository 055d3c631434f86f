"""MiniWoB++'s web tasks, in a real Chromium."""
