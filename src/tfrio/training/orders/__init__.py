"""The orders in which a loader delivers items."""
