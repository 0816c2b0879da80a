"""Moved to `find.catalog`."""

from tfrio.storage.sets.find.catalog import likely_sets
from tfrio.storage.sets.listings import Folder, split

__all__ = ["Folder", "likely_sets", "split"]
