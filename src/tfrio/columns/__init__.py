"""The one layout of a column in memory, and each way into and out of it."""
