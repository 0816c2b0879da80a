"""Steps as items: those of an exploded view, and windows along lists.

Where a step can be read by itself, steps are numbered and shuffled as records are. Elsewhere a
shuffle holds whole records, and permutes their steps. Saved states rely on these rules.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Container, Generator, Sequence

import numpy as np

from tfrio.columns.column import Column, span_sizes
from tfrio.columns.to_numpy import plain_values
from tfrio.parallel import Workers
from tfrio.reading import in_order, random_access
from tfrio.reading.payloads import Payloads
from tfrio.reading.steps.gather import Held, Steps
from tfrio.reading.steps.reader import StepReader
from tfrio.reading.steps.shape import Output, StepShape
from tfrio.reading.views import View
from tfrio.schema.ragged import Array, take_rows
from tfrio.training.items import Columns, ItemKind, Items, Names, Records
from tfrio.training.orders import lanes
from tfrio.training.orders.lanes import FileLanes, Lanes, Layout, NumberedLanes
from tfrio.training.orders.window_shapes import WindowShape
from tfrio.training.streams import Plan

_HELD_RECORDS, _MOST_HELD_BYTES = 64, 4 << 30  # that a shuffle holds by default
_SAMPLED_RECORDS = 8


class StepItems(Records):
    """Steps, which count for the records that they hold."""

    payloads: Steps

    @property
    def held_bytes(self) -> int:
        """The size of the whole records, or of the steps if those are unread."""
        held = [part.nbytes for part in self.payloads.parts if isinstance(part, Held)]
        return sum(held) + 16 * len(self) if held else super().held_bytes

    def compacted(self) -> StepItems:
        """Gather the steps now, if they are a small part of the records that they hold."""
        return self.copied() if 4 * self.nbytes < self.held_bytes - 48 * len(self) else self


class StepKind(ItemKind):
    """The steps of a view of a `StepReader`."""

    counts_by_records = False

    def __init__(self, view: View) -> None:
        assert isinstance(view.reader, StepReader)
        super().__init__(view.decoder)
        self._view, self.reader = view, view.reader

    def items(self, steps: Payloads) -> StepItems:
        """Make steps into items."""
        return StepItems(steps, self.decoder)

    def series(self, first: int = 0) -> Callable[[Payloads], Items]:
        """Return a function that filters stored records, and lists their steps."""
        reader, parent = self.reader, self.reader.parent

        def items(records: Payloads) -> Items:
            if parent.filters:
                records = in_order.kept(records, parent.passing(records))
            return self.items(Held.of(reader.shape, reader.decoder.source, records).steps())

        return items

    def numbered(self, view: View) -> NumberedSteps:
        """Count the steps of a view."""
        return NumberedSteps(self, view)

    def lanes(self, plan: Plan, layout: Layout, filters_late: bool) -> Lanes:
        """Choose the lanes of a streaming order."""
        view = self._view.unfiltered() if filters_late else self._view
        parent, parts = self.reader.parent, plan.parts if plan.shuffle else None
        if layout.reads_steps and (plan.shuffle or plan.parts > 1):
            return NumberedLanes(self.reader, self, NumberedSteps(self, view), parts)
        if not (view.selection or view.filters or parent.selection) and parent.reader.is_stored:
            return _FileLanes(self, layout, parts)
        if self.reader.numbering.reads_parts and not plan.shuffle:
            return NumberedLanes(self.reader, self, NumberedSteps(self, view), None)
        return _RecordLanes(self, NumberedSteps(self, view), parts)

    def with_buffer(self, plan: Plan, layout: Layout) -> Plan:
        """Give a shuffle of whole records room for enough of them, unless the user has set it."""
        if not plan.shuffle or plan.shuffle_buffer is not None or layout.reads_steps:
            return plan
        # A buffer has two groups for each worker: see `Shuffled`.
        group = max(_HELD_RECORDS * self._record_bytes, lanes.GROUP_BYTES)
        nbytes = min(2 * plan.worker_count * group, _MOST_HELD_BYTES)
        return dataclasses.replace(plan, shuffle_buffer=nbytes)

    @functools.cached_property
    def _record_bytes(self) -> int:
        """Measure the first few records, since the files may not have been counted."""
        sizes: list[int] = []
        largest = max(self.reader.files, key=lambda file: file.size)
        with contextlib.closing(largest.blocks(16 << 10, read_ahead=False)) as blocks:
            while len(sizes) < _SAMPLED_RECORDS and (block := next(blocks, None)):
                sizes += (block.ends - block.starts)[: _SAMPLED_RECORDS - len(sizes)].tolist()
        return sum(sizes) // max(len(sizes), 1)


class NumberedSteps:
    """The steps of a view, by their positions in it.

    Attributes:
        holds: Whether to read their whole records, even if the steps could be read by themselves.
    """

    def __init__(self, kind: StepKind, view: View) -> None:
        self._kind, self._numbers, self.holds = kind, view.numbers(), False
        self.count = len(self._numbers)
        self.records_per_item = 0.0 if kind.reader.numbering.reads_parts else 1.0

    def holding(self) -> NumberedSteps:
        """Number the same steps, but read them with their whole records."""
        changed = copy.copy(self)
        changed.holds = True
        return changed

    def record_edges(self) -> Array:
        """List the positions at which another record's steps start, and then the count."""
        firsts, numbers = self._kind.reader.numbering.firsts, self._numbers
        if isinstance(numbers, range) and numbers.step == 1:
            return np.unique(np.append(firsts - numbers.start, 0).clip(0, self.count))
        rows = firsts.searchsorted(random_access.as_array(numbers), "right")
        return np.append(np.flatnonzero(np.diff(rows, prepend=-1)), self.count)

    def read(self, numbers: Array) -> StepItems:
        """Fetch the steps at these positions."""
        numbering, numbers = self._kind.reader.numbering, random_access.take(self._numbers, numbers)
        steps = (
            numbering.hold(*numbering.locate(numbers)) if self.holds else numbering.fetch(numbers)
        )
        return self._kind.items(steps)


class _FileLanes(FileLanes):
    """Lanes of stored records, whose steps are counted by the step index."""

    def __init__(self, kind: StepKind, layout: Layout, parts: int | None) -> None:
        super().__init__(kind.reader.stored, kind, layout, parts)
        self._steps = kind.reader

    def counts(self) -> Array:
        if self._counts is None:
            self._steps.count()
            plain, numbering = copy.copy(self), self._steps.numbering
            plain.kind = ItemKind(self.kind.decoder)
            edges = np.append(0, FileLanes.counts(plain).cumsum())
            self._counts = np.diff(numbering.firsts[numbering.records.searchsorted(edges)])
        return self._counts


class _WholeRecords:
    """Numbers the records that some steps lie in. Reading one gives its steps."""

    records_per_item = 1.0

    def __init__(self, steps: NumberedSteps) -> None:
        self._steps, self.edges = steps.holding(), steps.record_edges()
        self.count = len(self.edges) - 1

    def read(self, numbers: Array) -> Items:
        return self._steps.read(take_rows(self.edges, numbers)[1])


class _RecordLanes(NumberedLanes):
    """Ranges of numbered steps that end where records do, so that each record is read once."""

    def __init__(self, kind: StepKind, steps: NumberedSteps, parts: int | None) -> None:
        records = _WholeRecords(steps)
        self._steps = records.edges
        super().__init__(kind.reader.parent.reader, kind, records, parts)
        self.sizes = (np.diff(self._edges) * self._item_bytes).astype(np.int64)

    def counts(self) -> Array:
        return np.asarray(np.diff(self._steps[self._edges]))

    def seekable_count(self, lane: int) -> int:
        return int(self._steps[-1])

    def between(
        self, lane: int, start: int, stop: int | None, workers: Workers
    ) -> tuple[int, Generator[Items, None, None], int]:
        first = int(self._steps.searchsorted(start, "right")) - 1
        last = None if stop is None else int(self._steps[:-1].searchsorted(stop))
        return int(self._steps[first]), *super().between(lane, first, last, workers)[1:]


class _AlongItems(StepItems):
    """Windows, whose columns have a row for each member, as those over records do."""

    decoder: _AlongDecoder

    def place(self, name: str, row: int) -> str:
        offsets = self.decoder.outputs[name].offsets
        return Payloads.place(self.payloads, row // (1 if offsets is None else len(offsets)))


class _AlongDecoder:
    """Gathers windows. Strings become objects, which windows share, except for `as_bytes`."""

    def __init__(self, reader: StepReader, as_bytes: Container[str]) -> None:
        self._steps, self.outputs, self._as_bytes = reader.decoder, reader.shape.outputs, as_bytes
        self.schema, self.no_rows = self._steps.schema, self._steps.no_rows

    def only(self, names: Names) -> _AlongDecoder:
        return self

    def decode(self, payloads: Payloads) -> Columns:
        columns = self._steps.decode(payloads)
        for key, column in columns.items():
            if self.outputs[key].offsets is not None and column.splits:
                column = column.replace(splits=column.splits[1:])
            elif self.outputs[key].offsets is not None:
                count, length, *inner = column.values.shape
                column = column.replace(values=column.values.reshape(count * length, *inner))
            columns[key] = (
                _shared(column) if column.is_spans and key not in self._as_bytes else column
            )
        return columns


def _shared(column: Column) -> Column:
    """Make one object of each string, however many windows it is in."""
    values = np.ascontiguousarray(column.values).reshape(-1)
    # An empty string may have the address of the next one.
    keys = 2 * values.view(np.int64)[::2] + (span_sizes(values) > 0)
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    objects = plain_values(Column(column.dtype, values[firsts]))[inverse]
    return column.replace(values=objects.reshape(column.values.shape), owners=None)


class WindowsAlong(StepKind):
    """Windows over the lists in each record of a view: steps whose offsets all lie inside them."""

    is_decoded = True

    def __init__(
        self, view: View, window: WindowShape, any_length: Sequence[str], as_bytes: Container[str]
    ) -> None:
        outputs = {}
        distinct: dict[int, Array] = {}  # features that share an array are read together
        for key, (name, rows) in window.outputs(view.schema).items():
            offsets = None if rows is None else distinct.setdefault(int(rows[0]), rows)
            outputs[key] = Output("record" if rows is None else "item", name, offsets)
        shape = StepShape(window.along, outputs, None, window.span, window.shift, "slide")
        super().__init__(View(StepReader(view, shape, any_length)))
        self.decoder, self._windows = (
            self.reader.decoder.source,
            _AlongDecoder(self.reader, as_bytes),
        )

    def items(self, steps: Payloads) -> StepItems:
        """Make steps into windows."""
        return _AlongItems(steps, self._windows)

    def numbered(self, view: View) -> NumberedSteps:
        """Count the windows."""
        windows, reader = NumberedSteps(self, self._view), self.reader
        windows.records_per_item *= reader.record_bytes / reader.parent.reader.record_bytes
        return windows

    def explain_nothing(self) -> str:
        """Say how many values a window takes."""
        shape = self.reader.shape
        return (
            f"there is no window at all: each takes {shape.span} values of {shape.names[0]!r}, "
            "and no record has that many"
        )
