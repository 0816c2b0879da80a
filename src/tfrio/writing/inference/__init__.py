"""Infer a write's schema from its pieces, in order."""
