"""Serialized records in memory, and the way back from one of them to its place in a file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrio._core import spans
from tfrio._core.typed import Batch
from tfrio.schema.ragged import Array
from tfrio.storage.tfrecord.scan import Block, record_name

HEADER_BYTES, FOOTER_BYTES = 12, 4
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


class Buffer(NamedTuple):
    """Runs of consecutive records, from anywhere in a dataset, in one array."""

    data: Array
    spans: Array  # of the payloads, in the order of their addresses
    names: Sequence[str]
    extents: Array  # for each run: its file among `names`, and the number of its first record
    places: Array  # for each run: its first span, and its file's offset at the start of `data`

    def origins(self, addresses: Array) -> Origins:
        """Find where the records with these payload addresses are stored."""
        rows = _addresses(self.spans).searchsorted(addresses)
        runs = self.places[:, 0].searchsorted(rows, "right") - 1
        offsets = addresses - HEADER_BYTES - self.data.ctypes.data + self.places[runs, 1]
        numbers = self.extents[runs, 1] + rows - self.places[runs, 0]
        return Origins(self.names, self.extents[runs, 0], offsets, numbers)


Owner: TypeAlias = Block | Buffer


def _addresses(payloads: Array) -> Array:
    return payloads.view(np.int64)[::2]


def _block_origins(block: Block, addresses: Array) -> Origins:
    starts = addresses - HEADER_BYTES - block.data.ctypes.data
    rows = block.starts.searchsorted(starts)
    numbers = np.full(len(rows), UNKNOWN) if block.first is None else block.first + rows
    return Origins([block.file], np.zeros(len(rows), np.int64), starts + block.offset, numbers)


def _first_address(owner: Owner) -> int:
    if isinstance(owner, Buffer):
        return int(_addresses(owner.spans)[0])
    return int(owner.data.ctypes.data + owner.starts[0]) + HEADER_BYTES


class Payloads:
    """Some records, in any order.

    Only the spans are shuffled and sliced. A record's origin is found from its address, on the
    rare occasions when it is needed.

    Attributes:
        spans: The address and size of each record.
        owners: The buffers that the spans point into.
    """

    def __init__(self, spans: Array, owners: Sequence[Owner]) -> None:
        self.spans, self.owners = spans, owners

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> Payloads:
        """Take all the records of these blocks."""
        parts = [block.payloads() for block in blocks] or [np.zeros(0, spans.SPAN)]
        return cls(parts[0] if len(parts) == 1 else np.concatenate(parts), blocks)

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
        return int(self.spans.view(np.int64)[1::2].sum())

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
        addresses = _addresses(self.spans)
        owners = [o for o in self.owners if len(o.spans if isinstance(o, Buffer) else o.starts)]
        owners.sort(key=_first_address)
        holders = np.searchsorted([_first_address(o) for o in owners], addresses, "right") - 1
        names: list[str] = []
        files, offsets, numbers = np.empty((3, len(addresses)), np.int64)
        for holder in np.unique(holders).tolist():
            owner, rows = owners[holder], np.flatnonzero(holders == holder)
            if isinstance(owner, Buffer):
                found = owner.origins(addresses[rows])
            else:
                found = _block_origins(owner, addresses[rows])
            files[rows] = len(names) + found.files
            offsets[rows], numbers[rows] = found.offsets, found.numbers
            names += found.names
        return Origins(names, files, offsets, numbers)

    def copied(self) -> Payloads:
        """Copy the records, so that a few do not keep many others in memory."""
        # With their headers, so that even empty records have distinct addresses.
        headed = self.spans.view(np.int64).reshape(-1, 2) + np.array([-HEADER_BYTES, HEADER_BYTES])
        data, edges = spans.join(headed.reshape(-1).view(spans.SPAN))
        copies = spans.spans_in(data, edges[:-1], edges[1:], HEADER_BYTES)
        names, files, offsets, numbers = self.origins()
        extents = np.stack([files, numbers], axis=1)
        places = np.stack([np.arange(len(files)), offsets - edges[:-1]], axis=1)
        return Payloads(copies, (Buffer(data, copies, names, extents, places),))
