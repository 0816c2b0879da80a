"""Loaders: ordering, batching and resuming."""
