"""`Items`: what a loader orders and batches. Records are the plain kind."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from tfrio.columns.column import Column
from tfrio.reading.decoder import Decoder
from tfrio.reading.payloads import Payloads
from tfrio.reading.views import View
from tfrio.schema.ragged import Array

Columns: TypeAlias = dict[str, Column]
Names: TypeAlias = tuple[str, ...] | None  # of features; None for all


class Items(abc.ABC):
    """Some records, windows, documents or packed rows. Any thread may use them."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The approximate size of the items."""

    @property
    def held_bytes(self) -> int:
        """The memory that they hold when they have just been read. Saved states rely on it."""
        return self.nbytes + 32 * len(self)

    @abc.abstractmethod
    def slice(self, start: int, stop: int) -> Self:
        """Return consecutive items, without reading or copying them."""

    @abc.abstractmethod
    def take(self, rows: Array) -> Self:
        """Return the items in these rows."""

    @classmethod
    @abc.abstractmethod
    def concat(cls, parts: Sequence[Any]) -> Self:
        """Put several parts of this class end to end."""

    def decode(self, names: Names = None) -> Columns:
        """Return the values of some features, or of all. Documents have none until packed."""
        raise TypeError("documents are packed before they are batched")

    def place(self, name: str, row: int) -> str:
        """Name the record behind a row of a decoded column, for an error."""
        return "a packed row"

    def sizes(self) -> Array:
        """Measure each item: a record in bytes, and a document in tokens."""
        return np.ones(len(self), np.int64)

    def copied(self) -> Self:
        """Return the same items, in memory of their own if they can be copied cheaply."""
        return self

    def compacted(self) -> Self:
        """Return the same items, copied if they use little of the memory that they keep alive."""
        return self


Some = TypeVar("Some", bound=Items)


def join(parts: Sequence[Some]) -> Some:
    """Put items of one class end to end."""
    return parts[0] if len(parts) == 1 else parts[0].concat(parts)


def interleave(owners: Array, read: Callable[[int, Array], Items]) -> Items:
    """Collect items from several owners. `read(owner, rows)` gives those of one owner."""
    parts = [read(owner, np.flatnonzero(owners == owner)) for owner in np.unique(owners).tolist()]
    if len(parts) == 1:
        return parts[0]
    return join(parts).take(np.argsort(np.argsort(owners, kind="stable")))


class Records(Items):
    """Records that are still bytes, so that shuffling them moves only their addresses."""

    def __init__(self, payloads: Payloads, decoder: Decoder) -> None:
        self.payloads, self.decoder = payloads, decoder

    def __len__(self) -> int:
        return len(self.payloads)

    @property
    def nbytes(self) -> int:
        return self.payloads.nbytes

    def slice(self, start: int, stop: int) -> Self:
        return type(self)(self.payloads.slice(start, stop), self.decoder)

    def take(self, rows: Array) -> Self:
        return type(self)(self.payloads.take(rows), self.decoder)

    @classmethod
    def concat(cls, parts: Sequence[Records]) -> Self:
        return cls(Payloads.join([part.payloads for part in parts]), parts[0].decoder)

    def decode(self, names: Names = None) -> Columns:
        return self.decoder.only(names).decode(self.payloads)

    def place(self, name: str, row: int) -> str:
        return self.payloads.place(row)

    def copied(self) -> Self:
        return type(self)(self.payloads.copied(is_brief=True), self.decoder)

    def sizes(self) -> Array:
        return self.payloads.sizes()


class Numbered(Protocol):
    """Items that have been counted, so that any of them can be read by its number."""

    count: int
    records_per_item: float  # that `read` takes for one item; 0 if it leaves that to `decode`

    def read(self, numbers: Array) -> Items:
        """Read these items, in this order. Any thread may call it."""


class NumberedRecords:
    """The records of a view, by their positions in it."""

    records_per_item = 1.0

    def __init__(self, view: View, decoder: Decoder) -> None:
        self._view, self._decoder, self.count = view, decoder, len(view.numbers())

    def read(self, numbers: Array) -> Records:
        return Records(self._view.fetch(numbers), self._decoder)


class ItemKind:
    """Makes items out of stored records. Here each record is one; subclasses make windows."""

    overlap = 0  # the records after its first that an item needs
    shift = 1  # the records from the start of one item to the start of the next
    can_cut = True  # whether the items in part of a file can be found without the records before
    counts_by_records = True  # whether `items_in` can tell their number
    is_decoded = False  # whether records are decoded before they are shuffled

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder

    def items_in(self, records: int) -> int:
        """Count the items that lie wholly within the first so many records of a file."""
        return len(range(0, records - self.overlap, self.shift))

    def series(self, first: int = 0) -> Callable[[Payloads], Items]:
        """Return a function to call on consecutive records of a file, from number `first` on."""
        return lambda payloads: Records(payloads, self.decoder)

    def numbered(self, view: View) -> Numbered:
        """Count the items of a view."""
        return NumberedRecords(view, self.decoder)

    def explain_nothing(self) -> str | None:
        """Word the error for a dataset that has no such item, if that is an error."""
        return None
