"""Moved to `find.search`."""

from tfrio.storage.sets.find.search import Found, as_list, discover

__all__ = ["Found", "as_list", "discover"]
