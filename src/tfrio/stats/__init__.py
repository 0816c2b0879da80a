"""Compute a dataset's statistics in one pass, show them, and compare them."""
