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
from tfrio.columns.column import Column, errors_in, span_sizes
from tfrio.columns.to_numpy import attached
from tfrio.errors import RowError, SchemaError
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array, take_rows
from tfrio.training.items import Columns, Items, Names
from tfrio.training.padding import filler
from tfrio.training.transforming import Transforms

# Saved states rely on these. A best-fit pool has so many rows' worth of tokens, within the bounds.
POOL_ROWS = 256
POOL_TOKENS = 4 << 20
FEWEST_POOL_ROWS = 16


class _Tokens(NamedTuple):
    """The bytes of one feature of some documents, and whatever those point into."""

    data: Array
    address: int
    owners: object


class Packer:
    """The `pack` options: turns records into documents.

    Args:
        features: Those that are packed, as they are after their early transforms.
        keeps_whole: Whether documents are never divided. Long ones are then cut if `truncate`.

    Attributes:
        schema: The features of a packed row.
    """

    def __init__(
        self,
        features: Mapping[str, Feature],
        width: int,
        pad_value: object,
        keeps_whole: bool,
        truncate: bool,
        transforms: Transforms,
    ) -> None:
        self.names, self.width, self.keeps_whole = tuple(features), width, keeps_whole
        self._truncate, self._transforms = truncate, transforms
        self.transforms_lengths = self.names[0] in transforms.early
        self._fillers = {name: filler(pad_value, name, each) for name, each in features.items()}
        self.schema: dict[str, Feature] = {}
        for name, token in self._fillers.items():
            self.schema[name] = Feature(
                features[name].dtype,
                (width, *token.shape[1:]),
                encoding="raw" if token.dtype.kind == "c" else None,
                vocabulary=features[name].vocabulary,
            )
            for key in _label_names(name):
                if key in features:
                    raise SchemaError(f"packing {name!r} gives {key!r}, which is packed too")
                self.schema[key] = Feature("int32", (width,))
        self.token_bytes = [self.filler(name).values.nbytes for name in self.names]
        # Half of the true size: rows are already decoded, so their tasks can safely be larger.
        self.row_bytes = width * sum(size + 8 for size in self.token_bytes) / 2

    def filler(self, name: str) -> Column:
        """Make one token of padding. It is not kept, since a column cannot be pickled."""
        return attached(Column(self.schema[name].dtype, self._fillers[name]))

    @property
    def pool_tokens(self) -> int:
        """The tokens that best-fit packing arranges at a time."""
        return min(POOL_ROWS * self.width, max(POOL_TOKENS, FEWEST_POOL_ROWS * self.width))

    def lengths(self, records: Items) -> Array:
        """Count each record's tokens, before any is cut."""
        return self._transforms.lengths(records, self.names[0])

    def documents(self, records: Items) -> Documents:
        """Decode a document from each record."""
        columns = self._transforms.decode(records, self.names)
        try:
            lists = {name: self._as_lists(name, columns[name]) for name in self.names}
            lengths = self._fitting(lists)
        except RowError as error:
            raise error.at(records.place(str(error.feature), error.row)) from None
        parts, owners = [], []
        for column, size in zip(lists.values(), self.token_bytes):
            data = np.ascontiguousarray(column.values).reshape(-1).view(np.uint8)
            starts = column.splits[0][:-1] * size
            parts.append(spans.spans_in(data, starts, starts + lengths * size))
            owners.append(_Tokens(data, data.ctypes.data, column.owners))
        return Documents(self, np.stack(parts, axis=1), owners)

    def _as_lists(self, name: str, column: Column) -> Column:
        """Cast to the filler's type, which a transform or a mixture's source may not give."""
        lists, shape = column.as_lists(), (None, *self._fillers[name].shape[1:])
        if lists.values.size and lists.shape != shape:
            raise RowError(f"expected a list of shape {shape}", 0, name)
        with errors_in(name):
            return cast(lists, str(self.schema[name].dtype))

    def _fitting(self, lists: Columns) -> Array:
        """Return the documents' lengths, once cut. Raises RowError for one that cannot be used."""
        lengths, *others = (np.diff(column.splits[0]) for column in lists.values())
        for name, theirs in zip(self.names[1:], others):
            if (differ := theirs != lengths).any():
                row = int(differ.argmax())
                raise RowError(
                    f"it has {theirs[row]} values and {self.names[0]!r} has {lengths[row]}, but "
                    "features that are packed together must be equally long",
                    row,
                    name,
                )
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


def _label_names(name: str) -> tuple[str, str]:
    return f"{name}_segments", f"{name}_positions"


class Documents(Items):
    """Decoded lists. Each document is a row of `spans`, with one span for each packed feature."""

    def __init__(self, packer: Packer, spans: Array, owners: Sequence[_Tokens]) -> None:
        self.packer, self.spans, self.owners = packer, spans, owners

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def nbytes(self) -> int:
        return spans.total_size(self.spans)

    def slice(self, start: int, stop: int) -> Documents:
        return Documents(self.packer, self.spans[start:stop], self.owners)

    def take(self, rows: Array) -> Documents:
        return Documents(self.packer, self.spans.take(rows, 0), self.owners)

    @classmethod
    def concat(cls, parts: Sequence[Documents]) -> Documents:
        """Put documents end to end, whichever datasets they are from."""
        every = np.concatenate([part.spans for part in parts])
        owners = {id(owner): owner for part in parts for owner in part.owners}
        return Documents(parts[0].packer, every, list(owners.values()))

    def sizes(self) -> Array:
        return span_sizes(self.spans[:, 0]) // self.packer.token_bytes[0]

    def rows(self, pieces: Array) -> PackedRows:
        """Make the rows that these pieces fill. `_core/packing.pyx` says what a piece is."""
        return PackedRows(self, pieces, int(pieces[-1, 3]) + 1)


class PackedRows(Items):
    """Rows that are known by their pieces, and are filled only when they are decoded."""

    def __init__(self, documents: Documents, pieces: Array, count: int) -> None:
        self._documents, self._pieces, self._count = documents, np.ascontiguousarray(pieces), count

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        return int(self._count * self._documents.packer.row_bytes)

    def slice(self, start: int, stop: int) -> PackedRows:
        pieces = packing.slice_rows(self._pieces, start, stop)
        return PackedRows(self._documents, pieces, max(min(stop, self._count) - start, 0))

    def take(self, rows: Array) -> PackedRows:
        firsts = self._pieces[:, 3].searchsorted(np.arange(self._count + 1))
        splits, taken = take_rows(firsts, rows)
        pieces = self._pieces[taken]
        pieces[:, 3] = np.arange(len(rows)).repeat(np.diff(splits))
        return PackedRows(self._documents, pieces, len(rows))

    @classmethod
    def concat(cls, parts: Sequence[PackedRows]) -> PackedRows:
        pieces, documents, rows = [], 0, 0
        for part in parts:
            pieces.append(part._pieces + np.array([documents, 0, 0, rows]))
            documents, rows = documents + len(part._documents), rows + part._count
        every = Documents.concat([part._documents for part in parts])
        return PackedRows(every, np.concatenate(pieces), rows)

    def _in_place(self, documents: Array, size: int) -> Array | None:
        """Return a view of the pieces, if they lie end to end as they were decoded."""
        count, width = self._count, self._documents.packer.width
        first = packing.address_of_rows(documents, self._pieces, count, width, size)
        for data, address, _ in self._documents.owners if first else ():
            start, end = first - address, first - address + count * width * size
            if start >= 0 and end <= len(data) and data.flags.writeable:
                return data[start:end]
        return None

    def decode(self, names: Names = None) -> Columns:
        """Fill the rows, and label each token with its segment and its position."""
        packer, count = self._documents.packer, self._count
        pieces, width, columns = self._pieces, packer.width, {}
        features = np.ascontiguousarray(self._documents.spans.T)
        for documents, name in zip(features, packer.names):
            filler = packer.filler(name)
            if (data := self._in_place(documents, filler.values.nbytes)) is None:
                data = packing.fill_rows(documents, pieces, count, width, filler.values.tobytes())
            values = data.view(filler.values.dtype).reshape(count, width, *filler.values.shape[1:])
            owners = self._documents.owners, filler.owners
            columns[name] = Column(filler.dtype, values, owners=owners)
            for key, labels in zip(_label_names(name), packing.label_rows(pieces, count, width)):
                columns[key] = Column("int32", labels.reshape(count, width))
        return columns
