"""The stages that pack documents into rows of one length.

`Documents` decodes each record's lists. `Concatenating` joins them and cuts wherever a row ends,
and `BestFit` keeps them whole. In rows of 4, documents of 3, 2 and 2 tokens give the segments:

    concatenated  [1 1 1 2] [1 2 2 0]        best fit  [1 1 1 0] [1 1 2 2]
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrio._core import packing, spans
from tfrio.codec.decode import named
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, span_sizes
from tfrio.columns.to_numpy import attached
from tfrio.errors import RowError
from tfrio.parallel import Workers
from tfrio.reading.orders.filtering import not_empty
from tfrio.reading.orders.runs import (
    Columns,
    Decoder,
    Names,
    Plan,
    Position,
    Positions,
    Run,
    Stream,
    divided,
    joined,
    number_in,
    subset,
)
from tfrio.reading.orders.tasks import Task, tasks
from tfrio.schema.ragged import Array, splits_from
from tfrio.training.orders.windows import equal_lengths
from tfrio.training.stages.pools import Pooling

# Saved states rely on these. A best-fit pool has so many rows' worth of tokens, within the bounds.
POOL_ROWS = 256
POOL_TOKENS = 4 << 20
FEWEST_POOL_ROWS = 16


def label_names(name: str) -> tuple[str, str]:
    """The keys under which a packed feature's segments and positions come."""
    return f"{name}_segments", f"{name}_positions"


class _Rows(NamedTuple):
    """The store of a run whose items are the numbers of packed rows."""

    documents: Array
    pieces: Array  # see `_core/packing.pyx`
    owners: Sequence[object]

    def pieces_of(self, first: int, count: int) -> Array:
        low, high = self.pieces[:, 3].searchsorted([first, first + count])
        return self.pieces[low:high]


def _joined_rows(runs: Sequence[Run]) -> _Rows:
    """One store for the rows of several runs, numbered from 0, so that they are filled at once."""
    stores: list[_Rows] = [run.store[0] for run in runs]
    pieces, documents, rows = [], 0, 0
    for run, store in zip(runs, stores):
        first, count = int(run.items[0]), len(run.items)
        pieces.append(store.pieces_of(first, count) + np.array([documents, 0, 0, rows - first]))
        documents, rows = documents + store.documents.shape[1], rows + count
    every = np.concatenate([store.documents for store in stores], axis=1)
    return _Rows(np.ascontiguousarray(every), np.concatenate(pieces), stores)


class _Tokens(NamedTuple):
    """The bytes of one feature of some documents, and whatever those point into."""

    data: Array
    owners: object


def _in_place(documents: Array, pieces: Array, size: int, store: _Rows) -> Array | None:
    """A view of the pieces, if they lie end to end as they were decoded. A token has this size."""
    starts = documents.view(np.int64)[2 * pieces[:, 0]] + size * pieces[:, 1]
    ends = starts + size * pieces[:, 2]
    if (starts[1:] == ends[:-1]).all():
        for data in (each.data for each in store.owners if isinstance(each, _Tokens)):
            start, end = starts[0] - data.ctypes.data, ends[-1] - data.ctypes.data
            if start >= 0 and end <= len(data) and data.flags.writeable:
                return data[start:end]
    return None


class Packer:
    """What is packed, and the `Decoder` of the packed rows.

    A document is one span of decoded values for each feature.

    Args:
        fillers: For each feature, a column with one token of padding.
        longest: Documents that are longer are cut if `truncate`, and are otherwise an error.
    """

    def __init__(
        self, fillers: Mapping[str, Column], width: int, longest: int | None, truncate: bool
    ) -> None:
        self.names, self.width = tuple(fillers), width
        # Not as columns, which cannot be pickled.
        self._paddings = {name: (filler.dtype, filler.values) for name, filler in fillers.items()}
        self._longest, self._truncate = longest, truncate
        self._token_bytes = [attached(filler).values.nbytes for filler in fillers.values()]
        # Half of the true size: rows are already decoded, so their tasks can safely be larger.
        self.row_bytes = width * sum(size + 8 for size in self._token_bytes) / 2

    @property
    def _fillers(self) -> dict[str, Column]:
        return {name: Column(*padding) for name, padding in self._paddings.items()}

    def lengths(self, documents: Array) -> Array:
        """The number of tokens in each."""
        return span_sizes(documents[:, 0]) // self._token_bytes[0]

    def documents(self, columns: Columns) -> tuple[Array, list[object]]:
        """A document for each row, and the memory that they point into. Raises RowError."""
        lists = {name: self._as_lists(name, columns[name]) for name in self.names}
        lengths = equal_lengths(lists, self.names[0], self.names[1:], "are packed together")
        if self._longest is not None and lengths.max(initial=0) > self._longest:
            if not self._truncate:
                row = int((lengths > self._longest).argmax())
                raise RowError(
                    f"it has {lengths[row]} values, and packing='best_fit' cannot keep that whole "
                    f"in a row of {self._longest}; pass truncate=True, or packing='concatenate'",
                    row,
                    self.names[0],
                )
            lengths = lengths.clip(max=self._longest)
        parts, owners = [], list[object]()
        for column, size in zip(lists.values(), self._token_bytes):
            data = np.ascontiguousarray(column.values).reshape(-1).view(np.uint8)
            starts = column.splits[0][:-1] * size
            parts.append(spans.spans_in(data, starts, starts + lengths * size))
            owners.append(_Tokens(data, column.owners))
        return np.stack(parts, axis=1), owners

    def _as_lists(self, name: str, column: Column) -> Column:
        """In the filler's type, which a transform or another dataset of a mixture may not give."""
        filler, lists = self._fillers[name], column.as_lists()
        if lists.values.size and lists.shape != (None, *filler.shape):
            raise RowError(f"expected a list of shape {(None, *filler.shape)}", 0, name)
        try:
            return cast(lists, str(filler.dtype))
        except RowError as error:
            raise named(name, error) from None

    def run(self, documents: Run, pieces: Array) -> Run:
        """The rows that these pieces of the documents fill."""
        items = documents.items["item"] if documents.items.dtype.names else documents.items
        store = _Rows(np.ascontiguousarray(items.T), np.ascontiguousarray(pieces), documents.store)
        return Run(np.arange(pieces[-1, 3] + 1), (store,), self.row_bytes)

    def decode(self, runs: Sequence[Run], names: Names = None) -> Columns:
        """See `Decoder`."""
        store, first = runs[0].store[0], int(runs[0].items[0])
        if len(runs) > 1:
            store, first = _joined_rows(runs), 0
        count = sum(len(run.items) for run in runs)
        pieces = store.pieces_of(first, count)
        where, is_full = (
            (pieces, first, count, self.width),
            pieces[:, 2].sum() == count * self.width,
        )
        columns = {}
        for documents, (name, filler) in zip(store.documents, self._fillers.items()):
            filler = attached(filler)
            data = _in_place(documents, pieces, filler.values.nbytes, store) if is_full else None
            if data is None:
                data = packing.fill_rows(documents, *where, filler.values.tobytes())
            shape = count, self.width, *filler.values.shape[1:]
            values = data.view(filler.values.dtype).reshape(shape)
            columns[name] = Column(filler.dtype, values, owners=(store.owners, filler.owners))
            for key, labels in zip(label_names(name), packing.label_rows(*where)):
                columns[key] = Column("int32", labels.reshape(count, self.width))
        return columns

    def place(self, runs: Sequence[Run], name: str, row: int) -> str:
        """See `Decoder`."""
        return "a packed row"


class Documents:
    """A `Stream` of the documents that are not empty. Its position is that of their records.

    Args:
        decode: Gives the columns that are packed.
    """

    def __init__(
        self,
        source: Stream,
        packer: Packer,
        decode: Callable[[Decoder, Sequence[Run]], Columns],
        plan: Plan,
    ) -> None:
        self._source, self._decode, self._plan = source, decode, plan
        self.decoder = packer
        self.start, self.check = source.start, source.check

    def _documents(self, task: Task) -> Run:
        records, decoder = joined(task.runs), self._source.decoder
        try:
            documents, owners = self.decoder.documents(self._decode(decoder, [records]))
        except RowError as error:
            raise error.at(decoder.place([records], str(error.feature), error.row)) from None
        run = records._replace(items=documents, store=owners)
        return subset(run, self.decoder.lengths(documents).nonzero()[0])

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""
        records = self._source.runs(first_epoch, position, workers)
        # Little is decoded ahead, so that it is still in the processor's cache when it is packed.
        parts, depth = tasks(records, len(self.decoder.names)), workers.count + 2
        documents = workers.map(self._documents, parts, lambda task: task.nbytes, depth)
        yield from not_empty(documents, self._plan, "tokens")


def _lengths(packer: Packer, run: Run) -> Array:
    return packer.lengths(run.items["item"] if run.items.dtype.names else run.items)


def _cut_position(source: Positions, edges: Array, skip: int, width: int, rows: int) -> Position:
    token = min(skip + rows * width, int(edges[-1]))
    used = int(edges.searchsorted(token, "right")) - 1  # documents that are wholly used
    before = source(used)
    return {"epoch": before["epoch"], "from": before, "tokens": token - int(edges[used])}


class Concatenating:
    """A `Stream` of full rows. Its position is a document, and the tokens of it that are used."""

    def __init__(self, source: Stream, packer: Packer) -> None:
        self._source, self.decoder = source, packer

    def start(self, epoch: int) -> Position:
        """See `Stream`."""
        return {"epoch": epoch, "from": self._source.start(epoch), "tokens": 0}

    def check(self, position: Position) -> None:
        """See `Stream`."""
        number_in(position, "tokens")
        self._source.check(position["from"])

    def _rows(self, held: list[Run], skip: int, stop: int) -> Run:
        """Rows of the tokens from `skip` to `stop` of these documents."""
        documents, width = joined(held), self.decoder.width
        edges = splits_from(_lengths(self.decoder, documents))
        inside = edges[(edges > skip) & (edges < stop)]
        cuts = np.concatenate([np.arange(skip, stop, width), inside[(inside - skip) % width > 0]])
        cuts.sort()
        numbers = edges.searchsorted(cuts, "right") - 1
        pieces = numbers, cuts - edges[numbers], np.diff(cuts, append=stop), (cuts - skip) // width
        after = functools.partial(_cut_position, Positions(held), edges, skip, width)
        return self.decoder.run(documents, np.stack(pieces, axis=1))._replace(position=after)

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""
        held: list[Run] = []
        lengths, skip, width = np.zeros(0, np.int64), position["tokens"], self.decoder.width
        with contextlib.closing(self._source.runs(first_epoch, position["from"], workers)) as runs:
            for run in runs:
                held.append(run)
                lengths = np.concatenate([lengths, _lengths(self.decoder, run)])
                edges = splits_from(lengths)
                stop = skip + (int(edges[-1]) - skip) // width * width
                if stop > skip:
                    yield self._rows(held, skip, stop)
                    used = int(edges.searchsorted(stop, "right")) - 1
                    held, lengths = divided(held, used)[1], lengths[used:]
                    skip = stop - int(edges[used])
        if lengths.sum() > skip:
            yield self._rows(held, skip, int(lengths.sum()))


class BestFit(Pooling):
    """Packs each pool longest first, each document into the fullest row that has room for it."""

    def __init__(self, source: Stream, packer: Packer) -> None:
        most = max(POOL_TOKENS, FEWEST_POOL_ROWS * packer.width)
        super().__init__(source, min(POOL_ROWS * packer.width, most))
        self.decoder = packer

    def _weights(self, run: Run) -> Array:
        return _lengths(self.decoder, run)

    def _arranged(self, pool: Run, first_epoch: int, number: int) -> Run:
        lengths = self._weights(pool)
        longest_first, rows = np.argsort(-lengths, kind="stable"), np.empty_like(lengths)
        rows[longest_first] = packing.best_fit(lengths[longest_first], self.decoder.width)
        # Rows come in the order of their first documents, and not sorted by length.
        firsts = np.unique(rows, return_index=True)[1]
        rows = np.argsort(np.argsort(firsts))[rows]
        order = np.argsort(rows, kind="stable")
        pieces = order, np.zeros_like(order), lengths[order], rows[order]
        return self.decoder.run(pool, np.stack(pieces, axis=1))
