"""Serialized records in memory, and the way back from one of them to its place in a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrio._core import spans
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
        """Names one of the records, for an error."""
        number = None if self.numbers[row] == UNKNOWN else int(self.numbers[row])
        return record_name(self.names[self.files[row]], number, int(self.offsets[row]))


class Gathered(NamedTuple):
    """Records from anywhere in a dataset, in one buffer."""

    data: Array
    starts: Array  # of each record's header, in `data`
    origins: Origins
    large: Mapping[int, bytes] | None = None  # as in `Block`


Owner: TypeAlias = Block | Gathered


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
        """All the records of these blocks."""
        parts = [block.payloads() for block in blocks] or [np.zeros(0, spans.SPAN)]
        return cls(parts[0] if len(parts) == 1 else np.concatenate(parts), blocks)

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def nbytes(self) -> int:
        """The size of the records."""
        return int(self.spans.view(np.int64)[1::2].sum())

    def take(self, rows: Array) -> Payloads:
        """Some of the records."""
        return Payloads(self.spans.take(rows), self.owners)

    def slice(self, start: int, stop: int) -> Payloads:
        """Some of the records."""
        return Payloads(self.spans[start:stop], self.owners)

    def place(self, row: int) -> str:
        """Names one of the records, for an error."""
        return self.take(np.array([row])).origins().place(0)

    def large_values(self) -> dict[int, bytes]:
        """The values that were read into objects of their own, by the address of their hole."""
        found: dict[int, bytes] = {}
        for owner in self.owners:
            found.update(owner.large or ())
        return found

    def origins(self) -> Origins:
        """Where each record is stored."""
        headers = self.spans.view(np.int64)[::2] - HEADER_BYTES
        owners = [owner for owner in self.owners if len(owner.starts)]
        bases = [owner.data.ctypes.data for owner in owners]
        firsts = np.array([base + o.starts[0] for base, o in zip(bases, owners)], np.int64)
        by_address = np.argsort(firsts)
        holders = by_address[np.searchsorted(firsts[by_address], headers, "right") - 1]
        names: list[str] = []
        files, offsets, numbers = np.empty((3, len(headers)), np.int64)
        for holder in np.unique(holders).tolist():
            owner, rows = owners[holder], np.flatnonzero(holders == holder)
            starts = headers[rows] - bases[holder]
            at = np.searchsorted(owner.starts, starts)
            if isinstance(owner, Block):
                files[rows], offsets[rows] = len(names), starts + owner.offset
                numbers[rows] = UNKNOWN if owner.first is None else owner.first + at
                names.append(owner.file)
            else:
                known = owner.origins
                files[rows], offsets[rows] = len(names) + known.files[at], known.offsets[at]
                numbers[rows] = known.numbers[at]
                names += known.names
        return Origins(names, files, offsets, numbers)

    def copied(self) -> Payloads:
        """The records in a buffer of their own, so that a few do not keep many others in memory."""
        # With their headers, so that even empty records have distinct addresses.
        headed = self.spans.view(np.int64).reshape(-1, 2) + np.array([-HEADER_BYTES, HEADER_BYTES])
        data, edges = spans.join(headed.reshape(-1).view(spans.SPAN))
        copies = spans.spans_in(data, edges[:-1], edges[1:], HEADER_BYTES)
        return Payloads(copies, (Gathered(data, edges[:-1], self.origins()),))


class GivenPayloads(Payloads):
    """Records that came from the caller, and from no file."""

    def __init__(self, spans: Array, memory: object, first: int) -> None:
        super().__init__(spans, ())
        self._memory, self._first = memory, first

    def place(self, row: int) -> str:
        """See `Payloads`."""
        return f"record {self._first + row}"
