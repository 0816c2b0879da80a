"""Serialized records in memory, and the way back from one of them to its place in a file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfrio._core import spans
from tfrio._core.typed import Batch
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.tfrecord.scan import Block, record_name

HEADER_BYTES = 12
UNKNOWN = -1  # in place of a record's number


class Origins(NamedTuple):
    """Where each of some records is stored."""

    names: Sequence[str]
    files: Array  # indices into `names`
    offsets: Array
    numbers: Array  # within the file, or UNKNOWN

    def place(self, row: int) -> str:
        """Name one of the records, for an error."""
        number = None if self.numbers[row] == UNKNOWN else int(self.numbers[row])
        return record_name(self.names[self.files[row]], number, int(self.offsets[row]))

    def take(self, rows: Array) -> Origins:
        """Choose some of the records."""
        return Origins(self.names, self.files[rows], self.offsets[rows], self.numbers[rows])

    @staticmethod
    def concat(parts: Sequence[Origins]) -> Origins:
        """Put records end to end."""
        before = splits_from([len(part.names) for part in parts])
        rows = [(part.files + first, *part[2:]) for part, first in zip(parts, before)]
        names = [name for part in parts for name in part.names]
        return Origins(names, *np.concatenate([np.zeros((3, 0), np.int64), *rows], axis=1))


class Buffer(NamedTuple):
    """Memory that holds some records."""

    data: object
    spans: Array  # of the payloads, in the order of their addresses
    origins: Callable[[Array], Origins]  # of some rows of `spans`. It should not hold `data`


def addresses(payloads: Array) -> Array:
    """Return the address of each span."""
    return payloads.view(np.int64)[::2]


def grouped(keys: Array) -> list[Array]:
    """List the rows that have each key, in the order of the keys."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _buffer_of(block: Block) -> Buffer:
    _, starts, _, file, offset, first, _ = block

    def origins(rows: Array) -> Origins:
        numbers = np.full(len(rows), UNKNOWN) if first is None else first + rows
        return Origins([file], np.zeros_like(rows), starts[rows] + offset, numbers)

    return Buffer(block.data, block.payloads(), origins)


class Payloads:
    """Some records, in any order.

    Only the spans are shuffled and sliced. A record's origin is found from its address, on the
    rare occasions when it is needed.

    Attributes:
        spans: The address and size of each record.
        owners: The buffers that the spans point into.
    """

    def __init__(self, spans: Array, owners: Sequence[Buffer]) -> None:
        self.spans, self.owners = spans, owners

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> Payloads:
        """Take all the records of these blocks."""
        owners = list(map(_buffer_of, blocks))
        parts = [owner.spans for owner in owners] or [np.zeros(0, spans.SPAN)]
        return cls(parts[0] if len(parts) == 1 else np.concatenate(parts), owners)

    @staticmethod
    def inside(data: object, payloads: Array, origins: Callable[[Array], Origins]) -> Payloads:
        """Take all the records of one `Buffer`."""
        return Payloads(payloads, (Buffer(data, payloads, origins),))

    @staticmethod
    def join(parts: Sequence[Payloads]) -> Payloads:
        """Put records end to end. If none of them has been read yet, neither is the result."""
        if len(parts) == 1:
            return parts[0]
        return type(parts[0]).concat(parts) if parts else Payloads.of(())

    @classmethod
    def concat(cls, parts: Sequence[Payloads]) -> Payloads:
        """Join several parts, of which the first is of this class."""
        owners = {id(owner): owner for part in parts for owner in part.owners}
        return Payloads(np.concatenate([part.spans for part in parts]), list(owners.values()))

    def load(self) -> Payloads:
        """Read the records now, if they have not been read yet."""
        return self

    def feed(self, batch: Batch) -> object | None:
        """Decode the records into a batch. Return what holds them, or None if they do not fit."""
        return self if batch.decode(self.spans) else None

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def nbytes(self) -> int:
        """The size of the records."""
        return spans.total_size(self.spans)

    def sizes(self) -> Array:
        """Measure each record."""
        return self.spans.view(np.int64)[1::2]

    def take(self, rows: Array) -> Payloads:
        """Choose some of the records, in any order."""
        return Payloads(self.spans.take(rows), self.owners)

    def slice(self, start: int, stop: int) -> Payloads:
        """Choose some consecutive records."""
        return Payloads(self.spans[start:stop], self.owners)

    def place(self, row: int) -> str:
        """Name one of the records, for an error."""
        return self.take(np.array([row])).origins().place(0)

    def origins(self) -> Origins:
        """Find where each record is stored."""
        wanted = addresses(self.spans)
        if not len(wanted):
            return Origins.concat(())
        owners = {addresses(each.spans).item(0): each for each in self.owners if len(each.spans)}
        starts = np.array(sorted(owners))
        holders = starts[starts.searchsorted(wanted, "right") - 1]

        def within(some: Array, start: int) -> Origins:
            return owners[start].origins(addresses(owners[start].spans).searchsorted(some))

        if len(owners) == 1:
            return within(wanted, holders.item(0))
        groups = grouped(holders)
        found = Origins.concat([within(wanted[rows], holders.item(rows[0])) for rows in groups])
        return found.take(np.argsort(np.concatenate(groups)))

    def copied(self, is_brief: bool = False) -> Payloads:
        """Copy the records, so that a few do not keep many others in memory.

        Args:
            is_brief: Whether the copy will soon be dropped. It then keeps the others' spans, which
                costs less than finding its origins now.
        """
        # With their headers, so that even empty records have distinct addresses.
        headed = self.spans.view(np.int64).reshape(-1, 2) + np.array([-HEADER_BYTES, HEADER_BYTES])
        data, edges = spans.join(headed.reshape(-1).view(spans.SPAN))
        copies = spans.spans_in(data, edges[:-1], edges[1:], HEADER_BYTES)
        if not is_brief:
            return Payloads.inside(data, copies, self.origins().take)
        places = Payloads(self.spans, [Buffer(None, *owner[1:]) for owner in self.owners])
        return Payloads.inside(data, copies, lambda rows: places.take(rows).origins())
