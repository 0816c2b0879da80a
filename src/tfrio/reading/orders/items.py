"""The kinds of item that a loader can batch. Records are the plain kind; see also `windows`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from tfrio.reading import random_access
from tfrio.reading.decoding.fields import Fields
from tfrio.reading.orders import order_v1
from tfrio.reading.orders.runs import Columns, Names, Run, joined
from tfrio.reading.payloads import Payloads
from tfrio.reading.reader import Reader
from tfrio.schema.ragged import Array
from tfrio.storage.tfrecord.scan import Block


class Numbered(Protocol):
    """Items that have been counted, so that any of them can be read by its number."""

    count: int
    records_per_item: float  # that have to be read for an item by itself

    def run(self, numbers: Array) -> Run:
        """These items, in this order. Any thread may call it."""


class Chosen(Protocol):
    """A `View`, as far as numbering its items needs one."""

    reader: Reader

    def numbers(self) -> Array | range:
        """The dataset's number for each record."""

    def decoded(self, names: tuple[str, ...]) -> Iterator[Columns]:
        """Some features of all the records, in order."""


class Records:
    """Items that are single records. They are shuffled as bytes, and decoded last.

    Args:
        large_keys: Features whose large values are read straight into bytes objects.
    """

    overlap = 0  # the records after its first that an item needs
    can_cut = True  # whether the items in a range of a file can be found without those before
    counts_by_records = True  # whether `items_in` knows

    def __init__(self, fields: Fields, large_keys: tuple[bytes, ...] = ()) -> None:
        self.fields, self.large_keys = fields, large_keys

    def identity(self) -> list[object]:
        """What a saved state must agree on."""
        return []

    def items_in(self, records: int) -> int:
        """The number of items in so many consecutive records."""
        return records

    def step_bytes(self, usual: int, features: int | None = None) -> int:
        """How much of a file to read at a time, if it has so many features or those being read."""
        return usual

    def runs(self, steps: Iterable[list[Block]], is_cell: bool) -> Iterator[Run]:
        """The items in one series of consecutive records. Some runs may be empty."""
        for step in steps:
            for blocks in ([block] for block in step) if is_cell else [step]:
                yield record_run(blocks)

    def shuffled(self, runs: Sequence[Run], order: Array) -> Run:
        """One run of all these items, in this order."""
        run = joined(runs)
        return Run(run.items.take(order), run.store, run.item_bytes)

    def decode(self, runs: Sequence[Run], names: Names = None) -> Columns:
        """See `Decoder`."""
        return self.fields.only(names).decode(payloads_of(runs))

    def place(self, runs: Sequence[Run], name: str, row: int) -> str:
        """See `Decoder`."""
        return payloads_of(runs).place(row)

    def numbered(self, view: Chosen) -> Numbered:
        """The items of a view, counted."""
        return _NumberedRecords(view.reader, view.numbers(), self.large_keys)

    def explain_nothing(self) -> str | None:
        """The error for a dataset that has no such item, if that is one."""
        return None


def record_run(blocks: Sequence[Block]) -> Run:
    """The records of consecutive blocks."""
    spans = Payloads.of(blocks).spans
    nbytes = sum(int(block.ends[-1] - block.starts[0]) for block in blocks if len(block.starts))
    return Run(spans, blocks, nbytes / max(len(spans), 1), nbytes + 16 * len(spans))


def payloads_of(runs: Sequence[Run]) -> Payloads:
    """Runs of records, end to end."""
    run = joined(runs)
    return Payloads(run.items, run.store)


def cell_bytes(kind: Records) -> int:
    """The size of a shuffle's steps."""
    return kind.step_bytes(order_v1.CELL_BYTES)


class _NumberedRecords:
    records_per_item = 1.0

    def __init__(self, reader: Reader, numbers: Array | range, keys: tuple[bytes, ...]) -> None:
        self._reader, self._numbers, self._large_keys = reader, numbers, keys
        self.count = len(numbers)

    def run(self, numbers: Array) -> Run:
        wanted = random_access.take(self._numbers, numbers)
        payloads = self._reader.numbering.fetch(wanted, self._large_keys)
        nbytes = payloads.nbytes + 32 * len(payloads)
        return Run(payloads.spans, payloads.owners, nbytes / max(len(payloads), 1), nbytes)
