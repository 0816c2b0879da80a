"""Documents, and the rows of one length that they are packed into.

In rows of 4, documents of 3, 2 and 2 tokens give these segments:

    concatenated  [1 1 1 2] [1 2 2 0]        best fit  [1 1 1 0] [1 1 2 2]
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfrio._core import packing, spans
from tfrio.columns.cast import cast
from tfrio.columns.column import Column, span_sizes
from tfrio.columns.to_numpy import attached
from tfrio.errors import RowError
from tfrio.schema.ragged import Array, take_rows
from tfrio.training.items import Columns, Items, Names
from tfrio.training.transforming import Transforms

# Saved states rely on these. A best-fit pool has so many rows' worth of tokens, within the bounds.
POOL_ROWS = 256
POOL_TOKENS = 4 << 20
FEWEST_POOL_ROWS = 16


def label_names(name: str) -> tuple[str, str]:
    """Return the keys under which a packed feature's segments and positions come."""
    return f"{name}_segments", f"{name}_positions"


def equal_lengths(columns: Columns, names: Sequence[str], why: str) -> Array:
    """Return the length of each row in columns of lists. Raises RowError where they differ."""
    lengths: Array = np.diff(columns[names[0]].splits[0])
    for name in names[1:]:
        theirs = np.diff(columns[name].splits[0])
        if (differ := theirs != lengths).any():
            row = int(differ.argmax())
            raise RowError(
                f"it has {theirs[row]} values and {names[0]!r} has {lengths[row]}, but features "
                f"that {why} must be equally long",
                row,
                name,
            )
    return lengths


class _Tokens(NamedTuple):
    """The bytes of one feature of some documents, and whatever those point into."""

    data: Array
    owners: object


class Packer:
    """The `pack` options: turns records into documents.

    Args:
        fillers: For each feature, a column with one token of padding.
        keeps_whole: Whether documents are never divided. Long ones are then cut if `truncate`.
    """

    def __init__(
        self,
        fillers: Mapping[str, Column],
        width: int,
        keeps_whole: bool,
        truncate: bool,
        transforms: Transforms,
    ) -> None:
        self.names, self.width, self.keeps_whole = tuple(fillers), width, keeps_whole
        # Not as columns, which cannot be pickled.
        self._paddings = {name: (filler.dtype, filler.values) for name, filler in fillers.items()}
        self._truncate, self._transforms = truncate, transforms
        self.transforms_lengths = self.names[0] in transforms.early
        self.token_bytes = [attached(filler).values.nbytes for filler in fillers.values()]
        # Half of the true size: rows are already decoded, so their tasks can safely be larger.
        self.row_bytes = width * sum(size + 8 for size in self.token_bytes) / 2

    @property
    def fillers(self) -> dict[str, Column]:
        """One token of padding for each feature."""
        return {name: Column(*padding) for name, padding in self._paddings.items()}

    @property
    def pool_tokens(self) -> int:
        """The tokens that best-fit packing arranges at a time."""
        return min(POOL_ROWS * self.width, max(POOL_TOKENS, FEWEST_POOL_ROWS * self.width))

    def lengths(self, records: Items) -> Array:
        """Count each record's tokens, before any is cut."""
        (column,) = self._transforms.decode(records, self.names[:1]).values()
        return np.diff(column.as_lists().splits[0])

    def documents(self, records: Items) -> Documents:
        """Decode a document from each record."""
        columns = self._transforms.decode(records, self.names)
        try:
            lists = {name: self._as_lists(name, columns[name]) for name in self.names}
            lengths = self._fitting(equal_lengths(lists, self.names, "are packed together"))
        except RowError as error:
            raise error.at(records.place(str(error.feature), error.row)) from None
        parts, owners = [], []
        for column, size in zip(lists.values(), self.token_bytes):
            data = np.ascontiguousarray(column.values).reshape(-1).view(np.uint8)
            starts = column.splits[0][:-1] * size
            parts.append(spans.spans_in(data, starts, starts + lengths * size))
            owners.append(_Tokens(data, column.owners))
        return Documents(self, np.stack(parts, axis=1), owners)

    def _as_lists(self, name: str, column: Column) -> Column:
        """Cast to the filler's type, which a transform or a mixture's source may not give."""
        filler, lists = self.fillers[name], column.as_lists()
        if lists.values.size and lists.shape != (None, *filler.shape):
            raise RowError(f"expected a list of shape {(None, *filler.shape)}", 0, name)
        try:
            return cast(lists, str(filler.dtype))
        except RowError as error:
            raise RowError(error.problem, error.row, name) from None

    def _fitting(self, lengths: Array) -> Array:
        if not self.keeps_whole or lengths.max(initial=0) <= self.width:
            return lengths
        if self._truncate:
            return lengths.clip(max=self.width)
        row = int((lengths > self.width).argmax())
        raise RowError(
            f"it has {lengths[row]} values, and packing='best_fit' cannot keep that whole in a "
            f"row of {self.width}; pass truncate=True, or packing='concatenate'",
            row,
            self.names[0],
        )

    def best_fit(self, lengths: Array) -> Array:
        """Place documents longest first, each in the fullest row with room. Returns the pieces."""
        longest_first, rows = np.argsort(-lengths, kind="stable"), np.empty_like(lengths)
        rows[longest_first] = packing.best_fit(lengths[longest_first], self.width)
        # Rows come in the order of their first documents, and not sorted by length.
        firsts = np.unique(rows, return_index=True)[1]
        rows = np.argsort(np.argsort(firsts))[rows]
        order = np.argsort(rows, kind="stable")
        return np.stack([order, np.zeros_like(order), lengths[order], rows[order]], axis=1)


def _all_owners(parts: Sequence[Documents]) -> list[_Tokens]:
    return list({id(owner): owner for part in parts for owner in part.owners}.values())


class Documents(Items):
    """Decoded lists. Each document is a row of `spans`, with one span for each packed feature."""

    def __init__(self, packer: Packer, spans: Array, owners: Sequence[_Tokens]) -> None:
        self.packer, self.spans, self.owners = packer, spans, owners

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def nbytes(self) -> int:
        """The size of the tokens."""
        return int(span_sizes(self.spans).sum())

    def slice(self, start: int, stop: int) -> Documents:
        """Return consecutive documents."""
        return Documents(self.packer, self.spans[start:stop], self.owners)

    def take(self, rows: Array) -> Documents:
        """Return the documents in these rows."""
        return Documents(self.packer, self.spans.take(rows, 0), self.owners)

    @classmethod
    def concat(cls, parts: Sequence[Documents]) -> Documents:
        """Put documents end to end, whichever datasets they are from."""
        every = np.concatenate([part.spans for part in parts])
        return Documents(parts[0].packer, every, _all_owners(parts))

    def decode(self, names: Names = None) -> Columns:
        """Refuse: only the rows that documents are packed into have columns."""
        raise TypeError("documents are packed before they are batched")

    def place(self, name: str, row: int) -> str:
        """Say that the record is no longer known."""
        return "a packed document"

    def sizes(self) -> Array:
        """Count each document's tokens."""
        return span_sizes(self.spans[:, 0]) // self.packer.token_bytes[0]

    def rows(self, pieces: Array) -> PackedRows:
        """Make the rows that these pieces fill. `_core/packing.pyx` says what a piece is."""
        return PackedRows(self, pieces, int(pieces[-1, 3]) + 1)


class PackedRows(Items):
    """Rows that are known by their pieces, and are filled only when they are decoded."""

    def __init__(self, documents: Documents, pieces: Array, count: int) -> None:
        self._documents, self._pieces, self._count = documents, pieces, count

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        """The approximate size of the rows and their labels."""
        return int(self._count * self._documents.packer.row_bytes)

    def slice(self, start: int, stop: int) -> PackedRows:
        """Return consecutive rows."""
        low, high = self._pieces[:, 3].searchsorted([start, stop])
        pieces = self._pieces[low:high] - np.array([0, 0, 0, start])
        return PackedRows(self._documents, pieces, max(min(stop, self._count) - start, 0))

    def take(self, rows: Array) -> PackedRows:
        """Return these rows."""
        firsts = self._pieces[:, 3].searchsorted(np.arange(self._count + 1))
        splits, taken = take_rows(firsts, rows)
        pieces = self._pieces[taken]
        pieces[:, 3] = np.arange(len(rows)).repeat(np.diff(splits))
        return PackedRows(self._documents, pieces, len(rows))

    @classmethod
    def concat(cls, parts: Sequence[PackedRows]) -> PackedRows:
        """Put rows end to end."""
        pieces, documents, rows = [], 0, 0
        for part in parts:
            pieces.append(part._pieces + np.array([documents, 0, 0, rows]))
            documents, rows = documents + len(part._documents), rows + part._count
        every = Documents.concat([part._documents for part in parts])
        return PackedRows(every, np.concatenate(pieces), rows)

    def _in_place(self, documents: Array, size: int) -> Array | None:
        """Return a view of the pieces, if they lie end to end as they were decoded."""
        pieces = self._pieces
        starts = documents.view(np.int64)[2 * pieces[:, 0]] + size * pieces[:, 1]
        ends = starts + size * pieces[:, 2]
        if (starts[1:] == ends[:-1]).all():
            for data, _ in self._documents.owners:
                start, end = starts[0] - data.ctypes.data, ends[-1] - data.ctypes.data
                if start >= 0 and end <= len(data) and data.flags.writeable:
                    return data[start:end]
        return None

    def decode(self, names: Names = None) -> Columns:
        """Fill the rows, and label each token with its segment and its position."""
        packer, count = self._documents.packer, self._count
        pieces, width = np.ascontiguousarray(self._pieces), packer.width
        is_full, columns = pieces[:, 2].sum() == count * width, {}
        features = np.ascontiguousarray(self._documents.spans.T)
        for documents, (name, filler) in zip(features, packer.fillers.items()):
            filler = attached(filler)
            data = self._in_place(documents, filler.values.nbytes) if is_full else None
            if data is None:
                data = packing.fill_rows(documents, pieces, count, width, filler.values.tobytes())
            values = data.view(filler.values.dtype).reshape(count, width, *filler.values.shape[1:])
            owners = self._documents.owners, filler.owners
            columns[name] = Column(filler.dtype, values, owners=owners)
            for key, labels in zip(label_names(name), packing.label_rows(pieces, count, width)):
                columns[key] = Column("int32", labels.reshape(count, width))
        return columns

    def place(self, name: str, row: int) -> str:
        """Say that the record is no longer known."""
        return "a packed row"
