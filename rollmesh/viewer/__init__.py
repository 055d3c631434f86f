"""Web pages over run folders. They only read, and need neither Ray nor torch."""
