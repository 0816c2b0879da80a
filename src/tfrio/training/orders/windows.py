"""Windows as items. Records are decoded first, once, and windows are gathered from the rows.

`Windows` slide over consecutive records, and `WindowsAlong` over the lists inside each record.
"""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Container, Generator, Iterable, Iterator, Sequence

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import Column, concat
from tfrio.columns.to_numpy import attached, detached, plain_values
from tfrio.errors import RowError, SchemaError
from tfrio.parallel import Workers
from tfrio.reading import random_access
from tfrio.reading.decoding.fields import Fields, located
from tfrio.reading.orders import order_v1
from tfrio.reading.orders.items import Chosen, Numbered, Records
from tfrio.reading.orders.runs import Columns, Names, Position, Run, Stream, mean_bytes
from tfrio.reading.payloads import UNKNOWN, Payloads
from tfrio.reading.reader import Reader
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.tfrecord.scan import Block, record_name
from tfrio.training.orders.window_shapes import WindowShape

_SPARSE_STRIDE = 8  # from here on, a read for each member costs less than decoding them all
_ORIGIN = "\0origin"  # a column of each row's file, number and offset, which is never given out
_ORIGIN_DTYPE = np.dtype([("file", object), ("number", np.int64), ("offset", np.int64)])


def _nbytes(columns: Columns) -> int:
    """Saved states rely on this. A string counts for 8 bytes, as an object or as a span."""
    counted = (column for name, column in columns.items() if name != _ORIGIN)
    return sum(8 * c.values.size if c.is_spans else c.values.nbytes for c in counted)


def _own_copy(column: Column) -> Column:
    """The column with its text in memory of its own, so that it keeps no other rows alive."""
    if not column.is_spans:
        return column
    data, offsets = spans.join(np.ascontiguousarray(column.values).reshape(-1))
    values = spans.spans_in(data, offsets[:-1], offsets[1:]).reshape(column.values.shape)
    return column.replace(values=values, owners=data)


def _row_count(columns: Columns) -> int:
    return len(next(iter(columns.values()), ()))


def changes(column: Column) -> Array:
    """For each row after the first, whether it differs from the one before. NaN equals NaN."""
    values = plain_values(column).reshape(len(column), column.width)
    before, after = values[:-1], values[1:]
    changed = ((before != after) & ((before == before) | (after == after))).any(axis=1)
    valid = column.valid
    return np.asarray(changed if valid is None else changed | (valid[:-1] != valid[1:]))


class _Members(dict[str, Column]):
    """A store with each window's members alone, one after another, and so with no stride."""


class _AnyWindows(Records, abc.ABC):
    """A run's store is one dict of columns, which may be a `_Members`.

    Args:
        tracks_origins: Keep each row's place in its file, for errors that come after decoding.
        as_bytes: Text features that stay spans. The others become objects, which windows share.
    """

    def __init__(
        self, fields: Fields, shape: WindowShape, tracks_origins: bool, as_bytes: Container[str]
    ) -> None:
        super().__init__(fields)
        self._as_bytes = as_bytes
        self.shape, self._tracks_origins = shape, tracks_origins
        self._outputs = shape.outputs(fields.schema)
        self._adjacent_outputs = dataclasses.replace(shape, stride=1).outputs(fields.schema)

    def identity(self) -> list[object]:
        shape = self.shape
        known: list[object] = [shape.length, shape.shift, shape.span - 1, list(shape.by)]
        return known if shape.is_released else [*known, shape.horizon, list(shape.along)]

    def step_bytes(self, usual: int, features: int | None = None) -> int:
        count = len(self.fields.fields) if features is None else features
        return order_v1.window_step_bytes(count, usual)

    def rows(self, payloads: Payloads) -> Columns:
        """The records, decoded so that the columns do not hold on to them."""
        columns = {
            name: _own_copy(attached(column)) if name in self._as_bytes else detached(column)
            for name, column in self.fields.decode(payloads).items()
        }
        if self._tracks_origins:
            found, origins = payloads.origins(), np.empty(len(payloads), _ORIGIN_DTYPE)
            origins["file"] = np.array(found.names, object)[found.files]
            origins["number"], origins["offset"] = found.numbers, found.offsets
            columns[_ORIGIN] = Column(None, origins)
        return columns

    def shuffled(self, runs: Sequence[Run], order: Array) -> Run:
        stores = [run.store[0] for run in runs]
        columns = {name: concat([store[name] for store in stores]) for name in stores[0]}
        firsts = splits_from([_row_count(store) for store in stores])
        items = np.concatenate([self._moved(run.items, first) for run, first in zip(runs, firsts)])
        return Run(items[order], (columns,), mean_bytes(runs))

    def compacted(self, run: Run) -> Run:
        """The same windows, in a store of their own if they use little of this one.

        With a long shift or stride, a batch would otherwise keep all the rows between them alive.
        """
        used, (store,) = len(run.items) * run.item_bytes, run.store
        if isinstance(store, _Members) or 4 * used > _nbytes(store):
            return run
        steps = np.arange(self.shape.length + self.shape.horizon) * self.shape.stride
        items, store = self._members(run.items, store, steps)
        store.update({name: _own_copy(column) for name, column in store.items()})
        return run._replace(items=items, store=(store,), held_bytes=_nbytes(store))

    def _outputs_in(self, run: Run) -> dict[str, tuple[str, Array | None]]:
        return self._adjacent_outputs if isinstance(run.store[0], _Members) else self._outputs

    def decode(self, runs: Sequence[Run], names: Names = None) -> Columns:
        """The rows of these windows, one window after another."""
        parts = [self._gathered(run) for run in runs]
        return {key: concat([part[key] for part in parts]) for key in self._outputs}

    def place(self, runs: Sequence[Run], name: str, row: int) -> str:
        steps = self._outputs[name][1]
        window, step = divmod(row, 1 if steps is None else len(steps))
        for run in runs:
            if window < len(run.items):
                break
            window -= len(run.items)
        steps = self._outputs_in(run)[name][1]
        stored = self._record_row(run.items[window], 0 if steps is None else int(steps[step]))
        file, number, offset = run.store[0][_ORIGIN].values[stored].tolist()
        return record_name(file, None if number == UNKNOWN else number, offset)

    @abc.abstractmethod
    def _moved(self, items: Array, rows: int) -> Array:
        """The items, for a store with so many more rows at its start."""

    @abc.abstractmethod
    def _members(self, items: Array, store: Columns, steps: Array) -> tuple[Array, _Members]:
        """The items, and a store of just these steps of each."""

    @abc.abstractmethod
    def _gathered(self, run: Run) -> Columns: ...

    @abc.abstractmethod
    def _record_row(self, item: Array, step: int) -> int: ...


class Compacting:
    """A `Stream` of another's windows, which does not hold on to the rows between them."""

    def __init__(self, source: Stream) -> None:
        assert isinstance(source.decoder, _AnyWindows)
        self._source, self.decoder = source, source.decoder
        self.start, self.check = source.start, source.check

    def runs(
        self, first_epoch: int, position: Position, workers: Workers
    ) -> Generator[Run, None, None]:
        """See `Stream`."""
        with contextlib.closing(self._source.runs(first_epoch, position, workers)) as runs:
            yield from map(self.decoder.compacted, runs)


class Windows(_AnyWindows):
    """Windows over consecutive records. An item is a window's first row."""

    def __init__(
        self, fields: Fields, shape: WindowShape, tracks_origins: bool, as_bytes: Container[str]
    ) -> None:
        super().__init__(fields, shape, tracks_origins, as_bytes)
        self.overlap = shape.span - 1
        self.can_cut = shape.shift == 1  # otherwise, where windows start depends on all before
        self.counts_by_records = not shape.by

    def items_in(self, records: int) -> int:
        """See `Records`."""
        return len(range(0, records - self.overlap, self.shape.shift))

    def explain_nothing(self) -> str:
        """See `Records`."""
        within = f"one value of {', '.join(self.shape.by)}" if self.shape.by else "one file"
        return (
            f"there is no window at all: each takes {self.shape.span} consecutive records "
            f"within {within}, and there are never that many"
        )

    def runs(self, steps: Iterable[list[Block]], is_cell: bool) -> Iterator[Run]:
        """See `Records`."""
        series = _Series(self, carries=not is_cell)
        return map(series.advance, steps)

    def run(self, starts: Array, columns: Columns, stored_bytes: int = 0) -> Run:
        """The windows that start at these rows."""
        nbytes, rows = _nbytes(columns), _row_count(columns)
        for name in self.shape.constants:
            seen = splits_from(changes(columns[name]))
            if (seen[starts + self.overlap] != seen[starts]).any():
                raise SchemaError(
                    f"constants names {name!r}, but its value changes within a window; pass "
                    f"by={name!r} to end windows where it changes"
                )
        item_bytes = (self.shape.length + self.shape.horizon) * nbytes / max(rows, 1) + 8
        return Run(starts, (columns,), item_bytes, max(nbytes, stored_bytes) + 8 * len(starts))

    def numbered(self, view: Chosen) -> Numbered:
        """See `Records`. A series ends at a gap in the view, a new file, or a change of key."""
        numbers, file_starts = view.numbers(), view.reader.numbering.firsts
        if isinstance(numbers, range) and numbers.step == 1:
            breaks = [file_starts - numbers.start]
        else:
            listed = random_access.as_array(numbers)
            breaks = [np.flatnonzero((np.diff(listed) != 1) | np.isin(listed[1:], file_starts)) + 1]
        last: Columns = {}
        first = 0  # the position of the first row in `keys`
        for columns in view.decoded(self.shape.by) if self.shape.by else ():
            keys = {name: detached(column) for name, column in columns.items()}
            keys = {name: concat([last[name], c]) if last else c for name, c in keys.items()}
            breaks += [first + 1 + np.flatnonzero(changes(column)) for column in keys.values()]
            rows = _row_count(keys)
            last, first = {n: c.slice(rows - 1, rows) for n, c in keys.items()}, first + rows - 1
        edges = np.unique(np.concatenate([[0, len(numbers)], *breaks]).clip(0, len(numbers)))
        firsts = random_access.take(numbers, edges[:-1])
        return _NumberedWindows(self, view.reader, firsts, np.diff(edges))

    def _moved(self, items: Array, rows: int) -> Array:
        return items + rows

    def _members(self, items: Array, store: Columns, steps: Array) -> tuple[Array, _Members]:
        rows = (items[:, None] + steps).reshape(-1)
        members = _Members({name: column.take(rows) for name, column in store.items()})
        return np.arange(len(items)) * len(steps), members

    def _record_row(self, item: Array, step: int) -> int:
        return int(item) + step

    def _gathered(self, run: Run) -> Columns:
        (store,) = run.store
        rows: dict[int, Array] = {}  # by the first step, since many features share the same rows
        columns = {}
        for key, (name, steps) in self._outputs_in(run).items():
            if steps is not None and steps[0] not in rows:
                rows[steps[0]] = (run.items[:, None] + steps).reshape(-1)
            columns[key] = store[name].take(run.items if steps is None else rows[steps[0]])
        return columns


class _Series:
    """Finds the windows in consecutive records, which arrive a step at a time."""

    def __init__(self, kind: Windows, carries: bool) -> None:
        self._kind, self._carries = kind, carries
        self._carried: Columns = {}  # rows that windows of the next step may start in
        self._rows = 0
        self._age = 0  # how far into its series the first carried row is
        self._behind = 0  # carried rows that are only there to compare the next key with

    def advance(self, blocks: list[Block]) -> Run:
        kind, shape, payloads = self._kind, self._kind.shape, Payloads.of(blocks)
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
        if self._carries:
            self._carried = {name: _own_copy(c.slice(done, rows)) for name, c in columns.items()}
            self._rows = rows - done
        return kind.run(starts, columns, order_v1.stored_bytes(blocks, rows))

    def _starts_by_key(self, columns: Columns, rows: int, done: int) -> tuple[Array, Array]:
        shape, changed = self._kind.shape, np.zeros(rows, bool)
        for name in shape.by:
            changed[1:] |= changes(columns[name])
        numbers = np.arange(rows)
        firsts = np.maximum.accumulate(np.where(changed, numbers, -self._age))
        ages = numbers - firsts
        whole = firsts[shape.span - 1 :] == firsts[:done] if done else np.zeros(0, bool)
        return np.flatnonzero(whole & (ages[:done] % shape.shift == 0)), ages


class _SeriesTable:
    """Numbers the windows of some series, given each one's first record and length."""

    def __init__(self, shape: WindowShape, reader: Reader, firsts: Array, lengths: Array) -> None:
        counts = shape.counts(lengths)
        self._shape, self._reader = shape, reader
        self._firsts, self._before = firsts[counts > 0], splits_from(counts[counts > 0])
        self.count = int(self._before[-1])

    def _find(self, numbers: Array) -> tuple[Array, Array]:
        """For each window, the first record of its series, and how far into that it starts."""
        series = np.searchsorted(self._before, numbers, "right") - 1
        return self._firsts[series], (numbers - self._before[series]) * self._shape.shift


class _NumberedWindows(_SeriesTable):
    def __init__(self, kind: Windows, reader: Reader, firsts: Array, lengths: Array) -> None:
        super().__init__(kind.shape, reader, firsts, lengths)
        self._kind, self.records_per_item = kind, float(kind.shape.span)

    def run(self, numbers: Array) -> Run:
        starts, which = np.unique(np.add(*self._find(numbers)), return_inverse=True)
        # Windows that overlap share their records.
        lengths = np.minimum(np.diff(starts, append=2**62), self._shape.span)
        rows = splits_from(lengths)
        records = np.repeat(starts - rows[:-1], lengths) + np.arange(rows[-1])
        columns = self._kind.rows(self._reader.numbering.fetch(records))
        return self._kind.run(rows[which], columns)


class _NumberedMembers:
    """Reads only the members of windows, and not the records that their stride passes over."""

    def __init__(self, windows: _NumberedWindows) -> None:
        shape = windows._shape
        self._windows, self.count = windows, windows.count
        self._steps = np.arange(shape.length + shape.horizon) * shape.stride
        self.records_per_item = float(len(self._steps))

    def run(self, numbers: Array) -> Run:
        windows, kind = self._windows, self._windows._kind
        records = (np.add(*windows._find(numbers))[:, None] + self._steps).reshape(-1)
        members = _Members(kind.rows(windows._reader.numbering.fetch(records)))
        return kind.run(np.arange(len(numbers)) * len(self._steps), members)


def scattered(items: Numbered) -> Numbered:
    """The same items, for an order in which neighbours seldom come together."""
    if not isinstance(items, _NumberedWindows):
        return items
    # A constant is checked in every record of a window's span.
    is_sparse = items._shape.stride >= _SPARSE_STRIDE and not items._shape.constants
    return _NumberedMembers(items) if is_sparse else items


class WindowsAlong(_AnyWindows):
    """Windows over the lists in each record. An item is a row, and a position in its lists."""

    counts_by_records = False

    def explain_nothing(self) -> str:
        """See `Records`."""
        return (
            f"there is no window at all: each takes {self.shape.span} values of "
            f"{self.shape.along[0]!r}, and no record has that many"
        )

    def _lengths(self, columns: Columns) -> Array:
        """Makes lists of the features that slide. Raises RowError if they differ in length."""
        first, *others = self.shape.along
        columns.update({name: columns[name].as_lists() for name in self.shape.along})
        return equal_lengths(columns, first, others, "slide together")

    def runs(self, steps: Iterable[list[Block]], is_cell: bool) -> Iterator[Run]:
        """See `Records`."""
        return (self.run(Payloads.of(blocks), None) for blocks in steps)

    def run(self, payloads: Payloads, items: Array | None) -> Run:
        """These windows of the records, or else all that they have."""
        columns = self.rows(payloads)
        with located(payloads):
            lengths = self._lengths(columns)
        if items is None:
            counts = self.shape.counts(lengths)
            rows = np.arange(len(counts)).repeat(counts)
            starts = (np.arange(len(rows)) - splits_from(counts)[rows]) * self.shape.shift
            items = np.stack([rows, starts], axis=1)
        nbytes = _nbytes(columns)
        sliding = _nbytes({name: columns[name] for name in self.shape.along})
        steps = self.shape.length + self.shape.horizon
        item_bytes = steps * sliding / max(lengths.sum(), 1) + (nbytes - sliding) / len(lengths)
        return Run(items, (columns,), item_bytes + 16, max(nbytes, payloads.nbytes) + items.nbytes)

    def numbered(self, view: Chosen) -> Numbered:
        """See `Records`."""
        name = self.shape.along[0]
        parts = [np.diff(columns[name].as_lists().splits[0]) for columns in view.decoded((name,))]
        lengths = np.concatenate([np.zeros(0, np.int64), *parts])
        return _NumberedAlong(self, view.reader, random_access.as_array(view.numbers()), lengths)

    def _moved(self, items: Array, rows: int) -> Array:
        return np.asarray(items + np.array([rows, 0]))

    def _record_row(self, item: Array, step: int) -> int:
        return int(item[0])

    def _members(self, items: Array, store: Columns, steps: Array) -> tuple[Array, _Members]:
        members, numbers = _Members(), np.arange(len(items) + 1)
        for name, column in store.items():
            if name in self.shape.along:
                taken = _elements(column, items, steps)
                members[name] = taken.replace(splits=(numbers * len(steps), *taken.splits))
            else:
                members[name] = column.take(items[:, 0])
        return numbers[:-1, None] * np.array([1, 0]), members

    def _gathered(self, run: Run) -> Columns:
        (store,), items = run.store, run.items
        return {
            key: store[name].take(items[:, 0]) if at is None else _elements(store[name], items, at)
            for key, (name, at) in self._outputs_in(run).items()
        }


def _elements(lists: Column, items: Array, steps: Array) -> Column:
    """These steps of each window along the lists, one window after another."""
    firsts = lists.splits[0][items[:, 0]] + items[:, 1]
    elements = lists.replace(splits=lists.splits[1:], valid=None)
    return elements.take((firsts[:, None] + steps).reshape(-1))


class _NumberedAlong(_SeriesTable):
    records_per_item = 1.0

    def __init__(self, kind: WindowsAlong, reader: Reader, firsts: Array, lengths: Array) -> None:
        super().__init__(kind.shape, reader, firsts, lengths)
        self._kind = kind

    def run(self, numbers: Array) -> Run:
        records, starts = self._find(numbers)
        distinct, rows = np.unique(records, return_inverse=True)
        items = np.stack([rows, starts], axis=1)
        return self._kind.run(self._reader.numbering.fetch(distinct), items)


def equal_lengths(columns: Columns, first: str, others: Iterable[str], why: str) -> Array:
    """The length of each row in columns of lists. Raises RowError where they differ."""
    lengths: Array = np.diff(columns[first].splits[0])
    for name in others:
        theirs = np.diff(columns[name].splits[0])
        if (differ := theirs != lengths).any():
            row = int(differ.argmax())
            raise RowError(
                f"it has {theirs[row]} values and {first!r} has {lengths[row]}, but features that "
                f"{why} must be equally long",
                row,
                name,
            )
    return lengths
