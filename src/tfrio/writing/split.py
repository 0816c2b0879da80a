"""Where pickles from version 0.1 look for `Split`."""

from tfrio.transforms.split import Split

__all__ = ["Split"]
