"""The schema of a write, found from its chunks in order."""
