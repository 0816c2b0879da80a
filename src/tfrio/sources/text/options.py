"""Where pickles from version 0.1 look for `CsvOptions`."""

from tfrio.formats.text.options import CsvOptions

__all__ = ["CsvOptions"]
