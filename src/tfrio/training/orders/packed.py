"""Packed rows as a sequence, worked out from the documents' lengths without reading them.

The documents are taken a chunk at a time. Finding a row means adding up the chunks before it, so a
saved position notes one chunk's total, and a resumed pass goes on from there.
"""

from __future__ import annotations

import abc
import bisect
import functools
from collections.abc import Sequence

import numpy as np

from tfrio.parallel import Workers
from tfrio.reading import in_order
from tfrio.reading.extents import file_parts
from tfrio.reading.files import DataFile
from tfrio.reading.payloads import Payloads
from tfrio.reading.views import View
from tfrio.schema.ragged import Array, splits_from, take_rows
from tfrio.system import ProcessLock
from tfrio.training.documents import Documents, Packer
from tfrio.training.items import ItemKind, Items, Numbered, Records
from tfrio.training.orders.sequences import ENDLESS, Epochs, ItemSequence, Selection
from tfrio.training.streams import Position, number_in

CHUNK_DOCUMENTS = 4096
_DOCUMENTS_AT_ONCE = 1 << 15
_SMALLEST_KEPT = 256 << 10  # the lengths in a smaller file cost less to find again than to keep


def document_lengths(view: View, kind: ItemKind, packer: Packer) -> Array:
    """Find each record's number of tokens. Those that are stored are kept like an index."""
    reader, name = view.reader, packer.names[0]

    def lengths(payloads: Payloads) -> Array:
        return packer.lengths(Records(payloads, kind.decoder))

    def of_file(file: DataFile) -> Array:
        def build() -> Array:
            with Workers(max(reader.workers // len(reader.files), 1)) as workers:
                parts = in_order.regrouped(file_parts(file, workers), None, 1, workers)
                return np.concatenate([np.zeros(0, np.int64), *workers.map(lengths, parts)])

        label = f"lengths of {name}: {kind.decoder.schema[name]!r}"
        return (file.derived(label, build) if file.size >= _SMALLEST_KEPT else build()).astype("i4")

    is_large = view.selection is None or (reader.is_counted and 4 * view.count() > reader.count())
    if not (is_large and view.is_stored) or packer.transforms_lengths:
        return np.concatenate([np.zeros(0, np.int32), *view.map(lengths)], dtype=np.int32)
    found = np.concatenate(reader.each_file(of_file))
    return found if view.is_whole else found[view.numbers()]


class NumberedDocuments:
    """The documents that numbered records hold."""

    def __init__(self, records: Numbered, packer: Packer) -> None:
        self._records, self._packer = records, packer
        self.count, self.records_per_item = records.count, records.records_per_item or 1.0

    def read(self, numbers: Array) -> Documents:
        """Read these records, and decode the features that are packed."""
        return self._packer.documents(self._records.read(numbers))


class _Packed(ItemSequence):
    """Rows that are made from an endless sequence of documents.

    Args:
        lengths: Those of the documents, for each of the sequence's eras.
    """

    def __init__(
        self, documents: Epochs, lengths: Sequence[Array], packer: Packer, start: int, count: int
    ) -> None:
        self._documents, self._lengths, self._packer = documents, lengths, packer
        self._start, self._stop, self._chunk_length = start, start + count, CHUNK_DOCUMENTS
        self._tokens = int(lengths[0].sum(dtype=np.int64))
        self._per_row = packer.width * len(lengths[0]) / max(self._tokens, 1)  # documents
        self.item_bytes = documents.item_bytes * self._per_row + packer.row_bytes
        self.span = int(_DOCUMENTS_AT_ONCE / max(self._per_row, 1))
        # The amount before each chunk from number `_first` on: tokens, or else rows.
        self._first, self._totals = 0, [0]
        self._lock = ProcessLock()
        self._chunk = functools.lru_cache(16)(self._chunk_lengths)

    @abc.abstractmethod
    def _amount(self, chunk: int) -> int:
        """Count a chunk's tokens, or its rows."""

    @abc.abstractmethod
    def _pieces(self, offsets: Array) -> Array:
        """List each row's pieces as (document offset, start, length, row, document length)."""

    def _lengths_at(self, offsets: Array) -> Array:
        eras, numbers = self._documents.locate(offsets)
        found = np.empty(len(offsets), np.int64)
        for era, lengths in enumerate(self._lengths):
            found[eras == era] = lengths[numbers[eras == era]]
        return found

    def _chunk_lengths(self, chunk: int) -> Array:
        return self._lengths_at(np.arange(self._chunk_length) + chunk * self._chunk_length)

    def _find(self, amount: int) -> tuple[int, int]:
        """Find the chunk that holds this token or row, and the amount before that chunk."""
        with self._lock:
            if amount < self._totals[0]:
                self._first, self._totals = 0, [0]
            totals = self._totals
            while totals[-1] <= amount:
                totals.append(totals[-1] + self._amount(self._first + len(totals) - 1))
            index = bisect.bisect(totals, amount) - 1
            return self._first + index, totals[index]

    def restore(self, marks: Sequence[Position]) -> None:
        """Start adding up at the chunk that a saved position noted."""
        if marks and "chunk" in marks[0]:
            chunk, before = number_in(marks[0], "chunk"), number_in(marks[0], "before")
            with self._lock:
                if not self._first <= chunk < self._first + len(self._totals):
                    self._first, self._totals = chunk, [before]

    def select(self, offsets: Array) -> Selection:
        """Work out which parts of which documents fill these rows."""
        pieces = self._pieces(offsets)

        def read(rows: slice) -> Items:
            low, high = pieces[:, 3].searchsorted([rows.start, rows.stop])
            own = pieces[low:high, :4] - (0, 0, 0, rows.start)
            distinct, own[:, 0] = np.unique(own[:, 0], return_inverse=True)
            documents = self._documents.select(distinct)(slice(0, len(distinct)))
            assert isinstance(documents, Documents)
            if (documents.sizes()[own[:, 0]] != pieces[low:high, 4]).any():
                raise ValueError(
                    f"the transform of {self._packer.names[0]!r} gave a record another length than "
                    "it did before; under pack, it must always give the same result for a record"
                )
            return documents.rows(own)

        return read


class Concatenated(_Packed):
    """Documents end to end, cut into rows: the `count` tokens from number `start` on."""

    def __init__(
        self, documents: Epochs, lengths: Sequence[Array], packer: Packer, start: int, count: int
    ) -> None:
        super().__init__(documents, lengths, packer, start, count)
        self.count = ENDLESS if count == ENDLESS else -(-count // packer.width)
        self.count *= bool(self._tokens)
        self.per_epoch = -(-self._tokens // packer.width)

    def _amount(self, chunk: int) -> int:
        return int(self._chunk(chunk).sum())

    def _pieces(self, offsets: Array) -> Array:
        starts = self._start + offsets * self._packer.width
        ends = np.minimum(starts + self._packer.width, self._stop)
        (first, before), (last, _) = self._find(int(starts.min())), self._find(int(ends.max()) - 1)
        lengths = np.concatenate([self._chunk(chunk) for chunk in range(first, last + 1)])
        edges = before + splits_from(lengths)
        low, high = edges.searchsorted(starts, "right") - 1, edges.searchsorted(ends)
        splits = splits_from(high - low)
        rows = np.arange(len(offsets)).repeat(high - low)
        numbers = np.arange(splits[-1]) + (low - splits[:-1])[rows]
        cuts = np.maximum(starts[rows], edges[numbers])
        sizes = np.minimum(ends[rows], edges[numbers + 1]) - cuts
        found = numbers + first * self._chunk_length, cuts - edges[numbers], sizes, rows
        return np.asarray(np.stack([*found, lengths[numbers]], axis=1)[sizes > 0])

    def marks(self, offset: int) -> list[Position]:
        """Tell the epoch of the last token before this row, and the chunk that holds it."""
        if not self._tokens:
            return self._documents.marks(0)
        token = max(min(self._start + offset * self._packer.width, self._stop) - 1, 0)
        chunk, before = self._find(token)
        started = int(splits_from(self._chunk(chunk)).searchsorted(token - before, "right"))
        (mark,) = self._documents.marks(chunk * self._chunk_length + started)
        return [mark | {"chunk": chunk, "before": before}]


class BestFitted(_Packed):
    """Whole documents, each chunk packed by itself: the `count` from number `start` on."""

    def __init__(
        self, documents: Epochs, lengths: Sequence[Array], packer: Packer, start: int, count: int
    ) -> None:
        super().__init__(documents, lengths, packer, start, count)
        self._chunk_length = int(packer.pool_tokens / packer.width * self._per_row) + 1
        self._fitted = functools.lru_cache(16)(self._fit)
        self.count = ENDLESS * bool(self._tokens)
        if count < ENDLESS:
            amounts = map(self._amount, range(-(-count // self._chunk_length)))
            self._totals = splits_from(list(amounts)).tolist()
            self.count = self._totals[-1]

    def _fit(self, chunk: int) -> tuple[Array, Array]:
        """Pack a chunk. Returns its pieces, and the first piece of each row."""
        first = self._start + chunk * self._chunk_length
        offsets = np.arange(first, min(first + self._chunk_length, self._stop))
        lengths = self._lengths_at(offsets).clip(max=self._packer.width)
        pieces = self._packer.best_fit(lengths[lengths > 0])
        pieces[:, 0] = offsets[lengths > 0][pieces[:, 0]]
        return pieces[:, [0, 1, 2, 3, 2]], splits_from(np.bincount(pieces[:, 3]))

    def _amount(self, chunk: int) -> int:
        return len(self._fitted(chunk)[1]) - 1

    def _pieces(self, offsets: Array) -> Array:
        found, rows = [], np.arange(len(offsets))
        while len(rows):
            chunk, before = self._find(int(offsets[rows].min()))
            pieces, firsts = self._fitted(chunk)
            is_inside = offsets[rows] < before + len(firsts) - 1
            splits, taken = take_rows(firsts, offsets[rows[is_inside]] - before)
            found.append(pieces[taken])
            found[-1][:, 3] = rows[is_inside].repeat(np.diff(splits))
            rows = rows[~is_inside]
        pieces = np.concatenate(found)
        return np.asarray(pieces[np.argsort(pieces[:, 3], kind="stable")])

    def marks(self, offset: int) -> list[Position]:
        """Tell the chunk of the last row before this one, and the epoch in which it ends."""
        if not self.count:
            return self._documents.marks(0)
        chunk, before = self._find(max(min(offset, self.count) - 1, 0))
        (mark,) = self._documents.marks(self._start + (chunk + 1) * self._chunk_length)
        return [mark | {"chunk": chunk, "before": before}]
