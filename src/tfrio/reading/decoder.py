"""`Decoder`: what the records of a view hold, and how to get their columns."""

from __future__ import annotations

from typing import Protocol

from tfrio.columns.column import Column
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Schema


class Decoder(Protocol):
    """Turns a view's records into columns. It pickles, and any thread may call it."""

    @property
    def schema(self) -> Schema:
        """The features that `decode` returns."""

    def only(self, names: tuple[str, ...] | None) -> Decoder:
        """Return a decoder for some of the features, or for all if `names` is None."""

    def decode(self, payloads: Payloads) -> dict[str, Column]:
        """Decode these records. An error names the file and the record."""

    def no_rows(self) -> dict[str, Column]:
        """Return empty columns of the right types."""


class Content(Protocol):
    """What a view's records hold, where that is not what the files store."""

    @property
    def decoder(self) -> Decoder:
        """The decoder, which may have to be found by reading some records."""
