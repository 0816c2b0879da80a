"""Moved to `find.catalog`."""

from tfrio.storage.sets.find.catalog import Folder, likely_sets, split

__all__ = ["Folder", "likely_sets", "split"]
