"""Moved to `stored`."""

from tfrio.formats.stored import INPUT_FORMATS, OUTPUT_FORMATS

__all__ = ["INPUT_FORMATS", "OUTPUT_FORMATS"]
