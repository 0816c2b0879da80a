"""Windows as items. Records are decoded first, once, and windows are gathered from the rows.

A *series* is a stretch of records that windows may slide over.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import Column, concat
from tfrio.columns.to_numpy import attached, detached, plain_values, to_rows
from tfrio.errors import SchemaError
from tfrio.reading import random_access
from tfrio.reading.decoder import Decoder
from tfrio.reading.payloads import UNKNOWN, Payloads
from tfrio.reading.steps.gather import own_copy
from tfrio.reading.views import View
from tfrio.schema.ragged import Array, splits_from, take_rows
from tfrio.storage.tfrecord.scan import record_name
from tfrio.training.items import Columns, ItemKind, Items, Names, Numbered
from tfrio.training.orders.window_shapes import WindowShape

_SPARSE_STRIDE = 8  # from here on, a read for each member costs less than decoding them all
_ORIGIN = "\0origin"  # a column of each row's file, number and offset, which is never given out
_ORIGIN_DTYPE = np.dtype([("file", object), ("number", np.int64), ("offset", np.int64)])


def _nbytes(columns: Columns) -> int:
    """Add up the columns, with 8 bytes for each string. Saved states rely on this."""
    counted = (column for name, column in columns.items() if name != _ORIGIN)
    return sum(8 * c.values.size if c.is_spans else c.values.nbytes for c in counted)


def _row_count(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


class _Part(NamedTuple):
    """Some windows, and the decoded rows that they lie in.

    Attributes:
        starts: Each window's first row.
        is_compact: Whether the rows are just each window's members, and so have no stride.
    """

    starts: Array
    rows: Columns
    item_bytes: float
    is_compact: bool = False


class WindowItems(Items):
    """Windows that have yet to be gathered from their rows."""

    def __init__(self, kind: Windows, parts: Sequence[_Part], held_bytes: int = 0) -> None:
        self._kind, self._parts, self._held_bytes = kind, parts, held_bytes
        self._count = sum([len(part.starts) for part in parts])

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        """The size of the windows once they are gathered."""
        return int(sum(len(part.starts) * part.item_bytes for part in self._parts))

    @property
    def held_bytes(self) -> int:
        """The size of the rows that were decoded for them."""
        return self._held_bytes

    def slice(self, start: int, stop: int) -> WindowItems:
        parts = []
        for part in self._parts:
            parts.append(part._replace(starts=part.starts[max(start, 0) : max(stop, 0)]))
            start, stop = start - len(part.starts), stop - len(part.starts)
        return WindowItems(self._kind, [p for p in parts if len(p.starts)] or parts[:1])

    def take(self, rows: Array) -> WindowItems:
        """Return these windows, with all the rows in one set of columns."""
        parts, first = self._parts, self._parts[0]
        columns = {name: concat([part.rows[name] for part in parts]) for name in first.rows}
        before = splits_from([_row_count(part.rows) for part in parts])
        starts = np.concatenate([p.starts + n for p, n in zip(parts, before)])
        item_bytes = self.nbytes / max(len(starts), 1)
        return WindowItems(self._kind, [_Part(starts[rows], columns, item_bytes, first.is_compact)])

    @classmethod
    def concat(cls, parts: Sequence[WindowItems]) -> WindowItems:
        """Put windows end to end, each still with its own rows."""
        return WindowItems(parts[0]._kind, [part for each in parts for part in each._parts])

    def compacted(self) -> WindowItems:
        """Copy out the members, if a long shift or stride leaves most of the rows unused."""
        return WindowItems(self._kind, [self._kind.compacted(part) for part in self._parts])

    def decode(self, names: Names = None) -> Columns:
        """Gather the rows of each window, one window after another."""
        parts = [self._kind.gathered(part) for part in self._parts]
        return {key: concat([part[key] for part in parts]) for key in parts[0]}

    def place(self, name: str, row: int) -> str:
        """Name the record behind one member of one window."""
        steps = self._kind.outputs[False][name][1]
        window, step = divmod(row, 1 if steps is None else len(steps))
        (part,) = self.slice(window, window + 1)._parts
        steps = self._kind.outputs[part.is_compact][name][1]
        stored = part.starts[0] + (0 if steps is None else steps[step])
        file, number, offset = part.rows[_ORIGIN].values[stored].tolist()
        return record_name(file, None if number == UNKNOWN else number, offset)


class Windows(ItemKind):
    """Windows over consecutive records.

    Args:
        tracks_origins: Keep each row's place in its file, for errors that come after decoding.
        as_bytes: Text features that stay spans. The others become objects, which windows share.
    """

    is_decoded = True

    def __init__(
        self, decoder: Decoder, shape: WindowShape, tracks_origins: bool, as_bytes: Container[str]
    ) -> None:
        super().__init__(decoder)
        self.shape, self._tracks_origins, self._as_bytes = shape, tracks_origins, as_bytes
        names = decoder.schema
        # By `is_compact`: each key's feature, and its rows from a window's start.
        self.outputs = shape.outputs(names), dataclasses.replace(shape, stride=1).outputs(names)
        self.overlap, self.shift = shape.span - 1, shape.shift
        # Windows are counted from the last change of key, which may lie anywhere before.
        self.can_cut = shape.shift == 1 or not shape.by
        self.counts_by_records = not shape.by

    def rows(self, payloads: Payloads) -> Columns:
        """Decode records, into columns that do not hold on to them."""
        columns = {
            name: own_copy(attached(column)) if name in self._as_bytes else detached(column)
            for name, column in self.decoder.decode(payloads).items()
        }
        if self._tracks_origins:
            found, origins = payloads.origins(), np.empty(len(payloads), _ORIGIN_DTYPE)
            origins["file"] = np.array(found.names, object)[found.files]
            origins["number"], origins["offset"] = found.numbers, found.offsets
            columns[_ORIGIN] = Column(None, origins)
        return columns

    def compacted(self, part: _Part) -> _Part:
        """Give windows rows of their own, if they use little of those that they lie in."""
        if part.is_compact or 4 * len(part.starts) * part.item_bytes > _nbytes(part.rows):
            return part
        steps = self.shape.members
        members = (part.starts[:, None] + steps).reshape(-1)
        rows = {name: own_copy(column.take(members)) for name, column in part.rows.items()}
        return _Part(np.arange(len(part.starts)) * len(steps), rows, part.item_bytes, True)

    def explain_nothing(self) -> str:
        shape = self.shape
        limits = [f"one value of {', '.join(shape.by)}"] * bool(shape.by)
        limits += ["one file"] * (not shape.across_files)
        within = f" within {' and '.join(limits)}" * bool(limits)
        cure = "; pass across_files=True if the files go on from one another"
        return (
            f"there is no window at all: each takes {shape.span} consecutive records{within}, and "
            f"there are never that many{cure * (not shape.across_files)}"
        )

    def series(self, first: int = 0) -> Callable[[Payloads], Items]:
        """Return a function that finds windows, and carries the last rows on to its next call."""
        return _Series(self, first).advance

    def items(
        self, starts: Array, columns: Columns, stored_bytes: int = 0, is_compact: bool = False
    ) -> WindowItems:
        """Make the windows that start at these rows."""
        nbytes, rows = _nbytes(columns), _row_count(columns)
        for name in self.shape.constants:
            changes = np.flatnonzero(_changes(columns[name]))
            if (changes.searchsorted(starts + self.overlap) != changes.searchsorted(starts)).any():
                raise SchemaError(
                    f"constants names {name!r}, but its value changes within a window; pass "
                    f"by={name!r} to end windows where it changes"
                )
        item_bytes = (self.shape.length + self.shape.horizon) * nbytes / max(rows, 1) + 8
        held_bytes = max(nbytes, stored_bytes) + 8 * len(starts)
        return WindowItems(self, [_Part(starts, columns, item_bytes, is_compact)], held_bytes)

    def numbered(self, view: View) -> Numbered:
        return _NumberedWindows(self, view)

    def gathered(self, part: _Part) -> Columns:
        """Take each window's rows."""
        rows: dict[int, Array] = {}  # by the first step, since many features share the same rows
        columns, starts = {}, part.starts
        is_dense = part.is_compact or self.shape.stride == 1
        for key, (name, steps) in self.outputs[part.is_compact].items():
            column = part.rows[name]
            if steps is None:
                columns[key] = column.take(starts)
            elif is_dense and _is_plain(column):
                columns[key] = _stretches(column, starts + steps[0], len(steps))
            else:
                if steps[0] not in rows:
                    rows[steps[0]] = (starts[:, None] + steps).reshape(-1)
                columns[key] = column.take(rows[steps[0]])
        return columns


def _is_plain(column: Column) -> bool:
    values = column.values
    is_flat = values.size and values.flags.c_contiguous and not values.dtype.hasobject
    return bool(is_flat) and not column.splits and column.valid is None


def _stretches(column: Column, starts: Array, length: int) -> Column:
    """Copy so many consecutive rows from each start, each stretch in one piece."""
    values = column.values
    data, size = values.reshape(-1).view(np.uint8), values.nbytes // len(values)
    joined, _ = spans.join(spans.spans_in(data, starts * size, (starts + length) * size))
    return column.replace(values=joined.view(values.dtype).reshape(-1, *values.shape[1:]))


class _Series:
    """Finds the windows in consecutive records, which arrive a few at a time."""

    def __init__(self, kind: Windows, first: int) -> None:
        self._kind = kind
        self._carried: Columns = {}  # rows that windows of the next call may start in
        self._rows = 0
        self._age = first  # how far into its series the first carried row is
        self._behind = 0  # carried rows that are only there to compare the next key with

    def advance(self, payloads: Payloads) -> WindowItems:
        kind, shape = self._kind, self._kind.shape
        columns, rows = kind.rows(payloads), self._rows + len(payloads)
        if self._rows:
            columns = {name: concat([self._carried[name], c]) for name, c in columns.items()}
        done = max(rows - kind.overlap, 0)  # the rows whose windows are complete
        if shape.by:
            starts, ages = self._starts_by_key(columns, rows, done)
            starts = starts[starts >= self._behind]
            if done:
                done, self._behind, self._age = done - 1, 1, int(ages[done - 1])
        else:
            starts = np.arange(-self._age % shape.shift, done, shape.shift)
            self._age += done
        carried = np.arange(done, rows)
        self._carried = {name: own_copy(c.take(carried)) for name, c in columns.items()}
        self._rows, framed = rows - done, payloads.nbytes + 16 * len(payloads)
        return kind.items(starts, columns, int(framed / max(len(payloads), 1) * rows))

    def _starts_by_key(self, columns: Columns, rows: int, done: int) -> tuple[Array, Array]:
        shape, changed = self._kind.shape, np.zeros(rows, bool)
        for name in shape.by:
            changed[1:] |= _changes(columns[name])
        numbers = np.arange(rows)
        firsts = np.maximum.accumulate(np.where(changed, numbers, -self._age))
        ages = numbers - firsts
        whole = firsts[shape.span - 1 :] == firsts[:done] if done else np.zeros(0, bool)
        return np.flatnonzero(whole & (ages[:done] % shape.shift == 0)), ages


class _NumberedWindows:
    """Numbers the windows in each series of a view."""

    def __init__(self, kind: Windows, view: View) -> None:
        self._records, edges = _series_of(view, kind.shape)
        counts = kind.shape.counts(np.diff(edges))
        self.kind, self._reader = kind, view.reader
        self._firsts, self._before = edges[:-1][counts > 0], splits_from(counts[counts > 0])
        self.count, self.records_per_item = int(self._before[-1]), float(kind.shape.span)
        self.reads_members = False  # and not the records that the stride passes over

    def read(self, numbers: Array) -> WindowItems:
        kind, shape = self.kind, self.kind.shape
        series = np.searchsorted(self._before, numbers, "right") - 1
        starts = self._firsts[series] + (numbers - self._before[series]) * shape.shift
        if self.reads_members:
            places = (starts[:, None] + shape.members).reshape(-1)
            rows = np.arange(len(numbers)) * len(shape.members)
        else:
            # Windows that overlap share their records.
            starts, which = np.unique(starts, return_inverse=True)
            lengths = np.minimum(np.diff(starts, append=2**62), shape.span)
            edges = splits_from(lengths)
            places = np.repeat(starts - edges[:-1], lengths) + np.arange(edges[-1])
            rows = edges[which]
        records = self._reader.numbering.fetch(random_access.take(self._records, places))
        return kind.items(rows, kind.rows(records), is_compact=self.reads_members)


def scattered(items: Numbered) -> Numbered:
    """Adapt numbered items to an order in which neighbours seldom come together."""
    if isinstance(items, _NumberedWindows):
        shape = items.kind.shape
        # A constant is checked in every record of a window's span.
        if shape.stride >= _SPARSE_STRIDE and not shape.constants:
            items = copy.copy(items)
            items.reads_members, items.records_per_item = True, float(len(shape.members))
    return items


def _changes(column: Column) -> Array:
    """Mark each row after the first that differs from the one before. NaN equals NaN."""
    values = plain_values(column).reshape(len(column), column.width)
    before, after = values[:-1], values[1:]
    changed = before != after
    if values.dtype != object:
        changed &= (before == before) | (after == after)
    changed, valid = changed.any(axis=1), column.valid
    return np.asarray(changed if valid is None else changed | (valid[:-1] != valid[1:]))


def _series_of(view: View, shape: WindowShape) -> tuple[Array | range, Array]:
    """Return the numbers of a view's records, series after series, and where each series starts.

    A series ends at a gap in the view, a change of key and, unless `across_files`, a new file.
    """
    if shape.across_files and shape.by:
        return _series_by_key(view, shape.by)
    numbers = view.numbers()
    file_starts = view.reader.numbering.firsts[: 0 if shape.across_files else None]
    if isinstance(numbers, range) and numbers.step == 1:
        breaks = file_starts - numbers.start
    else:
        listed = random_access.as_array(numbers)
        breaks = np.flatnonzero((np.diff(listed) != 1) | np.isin(listed[1:], file_starts)) + 1
    edges = np.concatenate([[0, len(numbers)], breaks, _key_changes(view, shape.by)])
    return numbers, np.unique(edges.clip(0, len(numbers)))


def _key_changes(view: View, by: tuple[str, ...]) -> Array:
    """Find the positions of the records whose key differs from that of the record before."""
    found, first = [np.zeros(0, np.int64)], 0  # the position of the first row in `keys`
    last: dict[str, Column] = {}
    for columns in view.decoded(by) if by else ():
        keys = {name: detached(column) for name, column in columns.items()}
        keys = {name: concat([last[name], c]) if last else c for name, c in keys.items()}
        found += [first + 1 + np.flatnonzero(_changes(column)) for column in keys.values()]
        rows = len(keys[by[0]])
        last, first = {n: c.slice(rows - 1, rows) for n, c in keys.items()}, first + rows - 1
    return np.concatenate(found)


def _series_by_key(view: View, by: tuple[str, ...]) -> tuple[Array, Array]:
    """Join each key's first stretch in a file to its last stretch in the files before.

    Stretches are found among all the records, so that those which the view drops leave gaps.
    """
    whole = view.unselected()
    count, file_starts = len(whole.numbers()), view.reader.numbering.firsts
    edges = np.unique(np.concatenate([[0, count], file_starts, _key_changes(whole, by)]))
    files = file_starts.searchsorted(edges[:-1], "right").tolist()
    columns = whole.decoder.only(by).decode(whole.fetch(edges[:-1])).values()
    keys = zip(*([repr(np.asarray(row).tolist()) for row in to_rows(c)] for c in columns))
    latest: dict[tuple[str, ...], tuple[int, int]] = {}  # the file and series of each key
    series = np.empty(len(files), np.int64)
    for number, (key, file) in enumerate(zip(keys, files)):
        before, continued = latest.get(key, (file, 0))
        series[number] = continued if before < file else number
        latest[key] = file, int(series[number])
    order = np.argsort(series, kind="stable")
    splits, numbers = take_rows(edges, order)
    is_first = np.zeros(count, bool)
    is_first[splits[:-1][np.diff(series[order], prepend=-1) != 0]] = True
    if not view.is_whole:
        is_kept = np.isin(numbers, view.numbers())
        is_first[1:] |= ~is_kept[:-1]
        numbers, is_first = numbers[is_kept], is_first[is_kept]
    return numbers, np.append(np.flatnonzero(is_first), len(numbers))
