"""Moved to `find.catalog`."""

from tfrio.storage.sets.find.catalog import find_sidecar

__all__ = ["find_sidecar"]
