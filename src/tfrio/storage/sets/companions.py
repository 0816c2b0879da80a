"""Moved to `find.classify`."""

from tfrio.storage.sets.find.classify import find_sidecar

__all__ = ["find_sidecar"]
