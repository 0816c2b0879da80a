"""The one in-memory layout of a column, shared by writing and reading."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from tfrio._core import spans
from tfrio._core.hashing import Hasher
from tfrio.errors import RowError
from tfrio.schema.feature import Shape
from tfrio.schema.ragged import Array, row_in, splits_from, take_rows

T = TypeVar("T")
WIDEST = 5120  # the most columns that a batch grows for


class JoinedText(NamedTuple):
    """The `owners` of a column whose strings may lie end to end in `data`, as Arrow keeps them."""

    data: Array
    others: object
    spans: Array | None = None  # the values that `offsets` describes
    offsets: Array | None = None


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Column:
    """Rows of one dtype.

    Attributes:
        dtype: None when there are only nulls and empty lists.
        values: Of shape (items, *inner), with any strides. Text is held as spans.
        splits: For each dimension that varies, outermost first, where each row starts in the next
            level. Each runs from 0 to that level's length. With none, an item is a row.
        valid: False for null rows, which are empty or hold filler; None if there are none.
        owners: The objects that spans point into.
    """

    dtype: str | None
    values: Array
    splits: tuple[Array, ...] = ()
    valid: Array | None = None
    owners: object = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a column holds addresses, and cannot leave its process")

    def __len__(self) -> int:
        return len(self.splits[0]) - 1 if self.splits else len(self.values)

    @property
    def shape(self) -> Shape:
        """The shape of a row."""
        return (*[None] * len(self.splits), *self.values.shape[1:])

    @property
    def width(self) -> int:
        """The number of values in an item."""
        return math.prod(self.values.shape[1:])

    @property
    def is_spans(self) -> bool:
        """Whether the values are addresses."""
        return self.values.dtype == spans.SPAN

    def replace(self, **changes: object) -> Column:
        """Return a shallow copy with some attributes changed."""
        column = Column(self.dtype, self.values, self.splits, self.valid, self.owners)
        for name, value in changes.items():
            setattr(column, name, value)
        return column

    def row_of(self, position: int) -> int:
        """Return the row that holds the value at this position of the flattened values."""
        index = position // max(self.width, 1)
        for splits in reversed(self.splits):
            index = row_in(splits, index)
        return index

    def row_nbytes(self) -> Array:
        """Return the size in memory of each row's values."""
        if self.is_spans:
            sizes = (span_sizes(self.values) + 16).reshape(len(self.values), self.width).sum(1)
            if not self.splits:
                return np.asarray(sizes)
            ends = splits_from(sizes)[self.splits[-1]]
        elif not self.splits:
            return np.full(len(self), self.width * self.values.itemsize)
        else:
            ends = self.splits[-1] * (self.width * self.values.itemsize)
        for splits in reversed(self.splits[:-1]):
            ends = ends[splits]
        return np.diff(ends)

    def slice(self, start: int, stop: int) -> Column:
        """Return a view of some rows."""
        valid = None if self.valid is None else self.valid[start:stop]
        levels = []
        for splits in self.splits:
            kept = splits[start : stop + 1]
            start, stop = kept[0], kept[-1]
            levels.append(kept - start)
        return Column(self.dtype, self.values[start:stop], tuple(levels), valid, self.owners)

    def take(self, rows: Array) -> Column:
        """Return a copy of some rows."""
        valid = None if self.valid is None else self.valid[rows]
        levels = []
        for splits in self.splits:
            taken, rows = take_rows(splits, rows)
            levels.append(taken)
        return Column(self.dtype, self.values.take(rows, 0), tuple(levels), valid, self.owners)

    def without_nulls(self) -> Column:
        """Return the rows that are not null. `spread` undoes this."""
        if self.valid is None:
            return self
        return self.replace(valid=None).take(np.flatnonzero(self.valid))

    def as_lists(self) -> Column:
        """Make the first dimension one that may vary. A scalar becomes a list of one."""
        if self.splits:
            return self
        values = self.without_nulls().values
        values = values if values.ndim > 1 else values[:, None]
        present = np.ones(len(self), np.int64) if self.valid is None else self.valid
        items = values.reshape(len(values) * values.shape[1], *values.shape[2:])
        return self.replace(values=items, splits=(splits_from(present) * values.shape[1],))

    def tightened(self, keep: int = 0) -> Column:
        """Turn inner levels whose lists all have one length into fixed dimensions."""
        values, levels = self.values, list(self.splits)
        while len(levels) > keep:
            lengths = np.diff(levels[-1])
            if not len(lengths) or not lengths[0] or (lengths != lengths[0]).any():
                break
            values = values.reshape(len(lengths), lengths[0], *values.shape[1:])
            levels.pop()
        return self.replace(values=values, splits=tuple(levels))

    def loosened(self, levels: int) -> Column:
        """Turn the first `levels` dimensions into ones that may vary. This undoes `tightened`."""
        column = self if self.splits or not levels else self.as_lists()
        while len(column.splits) < levels:
            items = column.replace(splits=(), valid=None).as_lists()
            column = column.replace(values=items.values, splits=column.splits + items.splits)
        return column

    def spread(self, valid: Array) -> Column:
        """Put these rows at the True places of `valid`, and nulls at the others."""
        if self.splits:
            splits = self.splits[0][splits_from(valid)]
            return self.replace(splits=(splits, *self.splits[1:]), valid=valid)
        values = np.zeros((len(valid), *self.values.shape[1:]), self.values.dtype)
        values[valid] = self.values
        return self.replace(values=values, valid=valid)


class Part(NamedTuple):
    """The rows of a chunk in which a feature has one type. `rows` is None for all of them."""

    rows: Array | None
    column: Column

    def row(self, index: int) -> int:
        """Return the chunk's row for one of the column's rows."""
        return index if self.rows is None else int(self.rows[index])

    def without_nulls(self) -> Part:
        """Return the part of the rows that are not null."""
        if (valid := self.column.valid) is None:
            return self
        rows = np.flatnonzero(valid) if self.rows is None else self.rows[valid]
        return Part(rows, self.column.without_nulls())


# What is to be written under each name. Rows that are in no part are null.
Parts: TypeAlias = dict[str, list[Part]]


class errors_in:  # not a generator, which would cost three times as much for each column
    """A context that names a RowError's feature if it has none, and translates its row."""

    def __init__(self, feature: str | None = None, *, row: Callable[[int], Any] = int) -> None:
        self._feature, self._row = feature, row

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, RowError):
            feature = error.feature or self._feature
            raise RowError(error.problem, self._row(error.row), feature) from None


class BytesObjects(NamedTuple):
    """Owns values that are bytes objects already, so that none is copied again."""

    spans: Array
    objects: Array


def concat(columns: Sequence[Column]) -> Column:
    """Join columns of one dtype and shape end to end."""
    first = columns[0]
    if len(columns) == 1:
        return first
    levels = tuple(
        splits_from(np.concatenate([np.diff(column.splits[level]) for column in columns]))
        for level in range(len(first.splits))
    )
    valid = None
    if any(column.valid is not None for column in columns):
        masks = [np.ones(len(c), bool) if c.valid is None else c.valid for c in columns]
        valid = np.concatenate(masks)
    values = np.concatenate([column.values for column in columns])
    owners = [column.owners for column in columns] if first.is_spans else None
    return Column(first.dtype, values, levels, valid, owners)


def merge(parts: Sequence[Part], count: int) -> Column:
    """Join parts of one dtype and shape into a column of `count` rows, in row order."""
    if parts[0].rows is None:
        return parts[0].column
    rows = np.concatenate([part.rows for part in parts])
    column = concat([part.column for part in parts])
    if len(parts) > 1:
        column = column.take(np.argsort(rows, kind="stable"))
    if len(rows) == count:
        return column
    valid = np.zeros(count, bool)
    valid[rows] = True
    return column.spread(valid)


def first_misfit(counts: Array, valid: Array | None, shape: Shape) -> int | None:
    """Find the first row whose count of values does not fill a shape. Nulls fit any."""
    size, varies = math.prod(dim for dim in shape if dim is not None), None in shape
    if varies and size == 1:
        return None
    bad = counts % size != 0 if varies and size else counts != size
    bad = bad if valid is None else bad & valid
    return int(bad.argmax()) if bad.any() else None


def folded(flat: Column, counts: Array, valid: Array | None, shape: Any) -> Column:
    """Group values into rows of a shape, which each row's count fits. Nulls have no values."""
    if shape[:1] == (None,):
        size = math.prod(shape[1:])
        splits = splits_from(counts if size <= 1 else counts // size)
        values = flat.values.reshape(splits[-1], *shape[1:])
        return Column(flat.dtype, values, (splits,), valid, flat.owners)
    present = len(counts) if valid is None else int(valid.sum())
    column = Column(flat.dtype, flat.values.reshape(present, *shape), (), None, flat.owners)
    return column if valid is None else column.spread(valid)


def batch_bytes(columns: int, usual: int, narrow: int) -> int:
    """Return a batch's size: `usual` up to `narrow` columns, and then in proportion.

    Each column of each batch has a fixed cost, so with batches of one size the time would grow
    with the square of the width. Past `WIDEST` it does, since memory has to stay bounded.
    """
    return usual * min(max(columns, narrow), WIDEST) // narrow


def gathered(items: Iterable[T], weigh: Callable[[T], int], goal: int) -> Iterator[list[T]]:
    """Group consecutive items, and end each group as soon as it weighs `goal`."""
    group, weight = [], 0
    for item in items:
        group.append(item)
        if (weight := weight + weigh(item)) >= goal:
            yield group
            group, weight = [], 0
    if group:
        yield group


def hash_spans(hasher: Hasher, strings: Array) -> Array:
    """Return the hash of each span in a flat array."""
    hashes = np.empty(len(strings), np.int64)
    hasher.strings(strings, hashes)
    return hashes


def span_sizes(values: Array) -> Array:
    """Return the length of each span, flattened."""
    return np.ascontiguousarray(values).reshape(-1).view(np.int64)[1::2]


def joined_text(column: Column) -> tuple[Array, Array]:
    """Return a text column's bytes end to end, and their offsets. Copy only if they lie apart."""
    owners = column.owners
    if isinstance(owners, JoinedText) and owners.spans is column.values:
        assert owners.offsets is not None
        return owners.data, owners.offsets
    return spans.join(np.ascontiguousarray(column.values).reshape(-1))


def text_column(dtype: str, strings: Sequence[bytes]) -> Column:
    """Make a column with a row for each string."""
    data = b"".join(strings)
    offsets = splits_from([len(string) for string in strings])
    return Column(dtype, spans.spans_in(data, offsets[:-1], offsets[1:]), owners=data)
