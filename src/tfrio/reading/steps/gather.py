"""`Steps`, which are only numbers, and how their columns are gathered from records."""

from __future__ import annotations

import abc
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NoReturn, TypeAlias

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import BytesObjects, Column, concat, span_sizes
from tfrio.errors import RowError
from tfrio.reading.decoder import Decoder
from tfrio.reading.decoding.plan import located
from tfrio.reading.payloads import Origins, Payloads, grouped
from tfrio.reading.steps.shape import Output, StepShape
from tfrio.schema.feature import Schema
from tfrio.schema.ragged import Array, splits_from

Columns: TypeAlias = dict[str, Column]
Outputs: TypeAlias = Mapping[str, Output]

_MOST_BYTES = 4 << 30  # of one feature with offsets, in one batch
_PLACE_BYTES = 32  # for each item that is being gathered
_FEW_ITEMS = 2048  # in a batch, which are not worth measuring
_MOST_APART = 8  # held parts that steps are gathered from one by one; more are joined


def list_lengths(columns: Columns, shape: StepShape) -> Array:
    """Return the length of each record's lists. Raises RowError where they differ."""
    first = shape.names[0]
    lengths, *others = (np.diff(columns[name].as_lists().splits[0]) for name in shape.names)
    for name, theirs in zip(shape.names[1:], others):
        if (differ := theirs != lengths).any():
            row = int(differ.argmax())
            (few, _), (many, longer) = sorted([(theirs[row], name), (lengths[row], first)])
            problem = (
                f"it has {theirs[row]} values and {first!r} has {lengths[row]}, but features that "
                f"{shape.verb} together must be equally long"
            )
            if few and not many % few and len(columns[longer].as_lists().shape) == 1:
                stated = {longer: (None, int(many // few))}
                problem += f". If {longer!r} is stored flat, read it with schema={stated}"
            raise RowError(problem, row, name)
    return np.asarray(lengths)


def _check_fits(name: str, steps: int, offsets: int, item_bytes: float) -> None:
    nbytes = steps * offsets * (item_bytes + _PLACE_BYTES)
    if offsets > 1 and nbytes > _MOST_BYTES:
        raise RowError(
            f"{offsets:,} offsets for each of {steps:,} steps would take {nbytes / 2**30:,.0f} GiB "
            "in one batch; use fewer offsets, or smaller batches",
            0,
            name,
        )


def mean_bytes(column: Column) -> float:
    """Measure an average row."""
    total = column.values.nbytes
    if column.values.dtype == object:
        total = sum(getattr(array, "nbytes", 0) for array in column.values)
    elif column.is_spans:
        total += int(span_sizes(column.values).sum())
    return total / max(len(column), 1)


def _items(lists: Column) -> Column:
    return lists.replace(splits=lists.splits[1:], valid=None)


def take_items(name: str, lists: Column, places: Array) -> Column:
    """Take the items at these places among all the lists' items, a row of them after another."""
    items = _items(lists)
    if places.shape[1] > 1 and places.size > _FEW_ITEMS:
        sample = items.take(places[:: max(len(places) // 16, 1), 0])
        _check_fits(name, len(places), places.shape[1], mean_bytes(sample))
    taken = items.take(places.reshape(-1))
    if isinstance(lists.owners, BytesObjects):
        taken.owners = BytesObjects(taken.values, lists.owners.objects.take(places.reshape(-1)))
    return taken


def own_copy(column: Column) -> Column:
    """Copy a column's text, so that it keeps no other rows alive."""
    if not column.is_spans:
        return column
    data, offsets = spans.join(np.ascontiguousarray(column.values).reshape(-1))
    values = spans.spans_in(data, offsets[:-1], offsets[1:]).reshape(column.values.shape)
    return column.replace(values=values, owners=data)


def _folded(items: Column, count: int) -> Column:
    """Make a row of each `count` items."""
    if items.splits or items.values.dtype == object:
        return items.replace(splits=(np.arange(0, len(items) + 1, count), *items.splits))
    return items.replace(values=items.values.reshape(len(items) // count, count, *items.shape))


class RecordLists(abc.ABC):
    """Records that steps lie in. Any thread may use them.

    Attributes:
        lengths: The length of each one's lists.
    """

    lengths: Array
    shape: StepShape

    @property
    @abc.abstractmethod
    def step_bytes(self) -> float:
        """The approximate size of one step's values."""

    @abc.abstractmethod
    def origins(self, rows: Array) -> Origins:
        """Find where these records are stored."""

    @abc.abstractmethod
    def whole(self, names: tuple[str, ...], rows: Array) -> Columns:
        """Return some features of these records."""

    @abc.abstractmethod
    def items(self, names: tuple[str, ...], rows: Array, at: Array, offsets: Array) -> Columns:
        """Return the items at some offsets from each step, or else the nearest."""

    def nearest(self, rows: Array, at: Array, offsets: Array) -> Array:
        """Return the items' positions, with a row for each step."""
        wanted = np.maximum(at[:, None] + offsets, 0)
        return np.asarray(np.minimum(wanted, self.lengths[rows, None] - 1, out=wanted))

    def gather(self, outputs: Outputs, rows: Array, at: Array) -> Columns:
        """Make the columns of the steps at these positions in these records."""
        groups: dict[object, list[str]] = {}
        for key, output in outputs.items():
            groups.setdefault((output.kind, id(output.offsets)), []).append(key)
        columns = {}
        for keys in groups.values():
            kind, _, given = outputs[keys[0]]
            offsets = np.zeros(1, np.int64) if given is None else given
            names = tuple(outputs[key].name for key in keys)
            _check_fits(keys[0], len(rows), len(offsets), 0)
            if kind == "position":
                columns[keys[0]] = Column("int64", at.copy())
            elif kind == "mask":
                wanted = at[:, None] + offsets
                inside = (wanted >= 0) & (wanted < self.lengths[rows, None])
                columns |= {key: Column("bool", inside.copy()) for key in keys}
            elif kind == "record":
                columns |= self.whole(names, rows)
            else:
                found = self.items(names, rows, at, offsets)
                for key, name in zip(keys, names):
                    columns[key] = (
                        found[name] if given is None else _folded(found[name], len(given))
                    )
        return {key: columns[key] for key in outputs}


class Held(RecordLists):
    """Whole records, decoded.

    Attributes:
        nbytes: Their size, as stored or with 8 bytes for each string. Saved states rely on this.
    """

    def __init__(self, shape: StepShape, columns: Columns, origins: Origins, stored: int) -> None:
        self.shape, self.lengths, self._origins = shape, list_lengths(columns, shape), origins
        self.columns = columns | {name: columns[name].as_lists() for name in shape.names}
        sizes = (
            8 * c.values.size if c.is_spans else c.values.nbytes for c in self.columns.values()
        )
        self.nbytes = max(sum(sizes), stored)

    @classmethod
    def of(cls, shape: StepShape, decoder: Decoder, payloads: Payloads) -> Held:
        """Decode some records. Raises if their lists are not equally long."""
        payloads = payloads.load()
        columns = decoder.decode(payloads) if len(payloads) else decoder.no_rows()
        with located(payloads):
            return cls(shape, columns, payloads.origins(), payloads.nbytes)

    @classmethod
    def joined(cls, parts: Sequence[Held]) -> Held:
        """Put records end to end."""
        columns = {
            name: concat([part.columns[name] for part in parts]) for name in parts[0].columns
        }
        origins = Origins.concat([part._origins for part in parts])
        return cls(parts[0].shape, columns, origins, sum(part.nbytes for part in parts))

    def steps(self) -> Steps:
        """List all their steps."""
        counts = self.shape.counts(self.lengths)
        rows = np.arange(len(counts)).repeat(counts)
        return Steps.at(
            self, rows, (np.arange(len(rows)) - splits_from(counts)[rows]) * self.shape.shift
        )

    @functools.cached_property
    def step_bytes(self) -> float:
        """The size of an average step."""
        total = 0.0
        for kind, name, offsets in self.shape.outputs.values():
            count = 1 if offsets is None else len(offsets)
            column = self.columns.get(name)
            if kind in ("item", "record") and column is not None:
                total += count * mean_bytes(_items(column) if kind == "item" else column)
        return total + 8

    def origins(self, rows: Array) -> Origins:
        """Find where these records are stored."""
        return self._origins.take(rows)

    def whole(self, names: tuple[str, ...], rows: Array) -> Columns:
        """Take some rows."""
        return {name: self.columns[name].take(rows) for name in names}

    def items(self, names: tuple[str, ...], rows: Array, at: Array, offsets: Array) -> Columns:
        """Take items from the lists."""
        places = self.nearest(rows, at, offsets) + self.columns[names[0]].splits[0][rows, None]
        return {name: take_items(name, self.columns[name], places) for name in names}


class _Gathered:
    """Steps with columns of their own, which keep no record in memory."""

    shape: StepShape

    def __init__(self, steps: Steps) -> None:
        self.shape, self._origins = steps.parts[0].shape, steps.origins()
        self.step_bytes = steps.nbytes / len(steps)
        self._columns = {key: own_copy(c) for key, c in steps.gather(self.shape.outputs).items()}

    def origins(self, rows: Array) -> Origins:
        return self._origins.take(rows)

    def gather(self, outputs: Outputs, rows: Array, at: Array) -> Columns:
        return {key: self._columns[key].take(rows) for key in outputs}


class Steps(Payloads):
    """Some steps, in any order. Their values are gathered, and perhaps read, when they are decoded.

    Attributes:
        parts: What they lie in.
        table: For each step, its part, its record there, and its position in that record.
    """

    def __init__(self, parts: Sequence[RecordLists | _Gathered], table: Array) -> None:
        self.parts, self.table = parts, table

    @classmethod
    def at(cls, part: RecordLists | _Gathered, rows: Array, at: Array) -> Steps:
        """Name the steps at these positions in these records."""
        table = np.zeros((len(rows), 3), np.int64)
        table[:, 1], table[:, 2] = rows, at
        return cls([part], table)

    @classmethod
    def concat(cls, parts: Sequence[Payloads]) -> Steps:
        """Put the steps of one view end to end."""
        places: dict[RecordLists | _Gathered, int] = {}
        tables = []
        for steps in parts:
            assert isinstance(steps, Steps)
            own = [places.setdefault(part, len(places)) for part in steps.parts]
            tables.append(table := steps.table.copy() if len(places) > 1 else steps.table)
            if len(places) > 1:
                table[:, 0] = np.array(own, np.int64)[table[:, 0]]
        table, held = np.concatenate(tables), [part for part in places if isinstance(part, Held)]
        if len(places) > len(held) or len(held) <= _MOST_APART:
            return Steps(list(places), table)
        rows = table[:, 1] + splits_from([len(part.lengths) for part in held])[table[:, 0]]
        return Steps.at(Held.joined(held), rows, table[:, 2])

    def __len__(self) -> int:
        return len(self.table)

    @property
    def spans(self) -> NoReturn:  # type: ignore[override]
        """Raise, since steps are not stored as records."""
        raise ValueError("the records of this view are not stored; tfrio.encode(view) makes them")

    def sizes(self) -> Array:
        """Estimate the size of each step."""
        return np.array([math.ceil(part.step_bytes) for part in self.parts])[self.table[:, 0]]

    @property
    def nbytes(self) -> int:
        """The approximate size of the steps' values."""
        if len(self.parts) > 1:
            return int(self.sizes().sum())
        return len(self) and len(self) * math.ceil(self.parts[0].step_bytes)

    def take(self, rows: Array) -> Steps:
        """Choose some of the steps, in any order."""
        return Steps(self.parts, self.table.take(rows, 0))

    def slice(self, start: int, stop: int) -> Steps:
        """Choose some consecutive steps."""
        return Steps(self.parts, self.table[start:stop])

    def copied(self, is_brief: bool = False) -> Steps:
        """Gather the steps now, if they would otherwise keep whole records in memory."""
        if not any(isinstance(part, Held) for part in self.parts):
            return self
        if not len(self):
            return Steps([], self.table.copy())
        return Steps.at(_Gathered(self), np.arange(len(self)), self.table[:, 2])

    def _by_part(self) -> tuple[list[tuple[RecordLists | _Gathered, Array]], Array | None]:
        """Sort the table by part. Also return the order that undoes that, if one is needed."""
        if len(self.parts) == 1:
            return [(self.parts[0], self.table)], None
        groups = grouped(self.table[:, 0])
        parts = [(self.parts[self.table[rows[0], 0]], self.table[rows]) for rows in groups]
        return parts, np.argsort(np.concatenate(groups))

    def origins(self) -> Origins:
        """Find where each step's record is stored."""
        if not len(self):
            return Origins.concat(())
        parts, order = self._by_part()
        found = Origins.concat([part.origins(table[:, 1]) for part, table in parts])
        return found if order is None else found.take(order)

    def place(self, row: int) -> str:
        """Name one of the steps, for an error."""
        return f"{super().place(row)}, item {self.table[row, 2]}"

    def gather(self, outputs: Outputs) -> Columns:
        """Make some of the columns of one or more steps."""
        parts, order = self._by_part()
        with located(self):
            found = [part.gather(outputs, table[:, 1], table[:, 2]) for part, table in parts]
        if len(found) == 1:
            return found[0]
        assert order is not None
        return {key: concat([each[key] for each in found]).take(order) for key in outputs}


@dataclasses.dataclass(frozen=True, eq=False)
class StepDecoder:
    """Gathers the features in `schema`, from records whose own decoder is `source`."""

    source: Decoder
    shape: StepShape
    schema: Schema

    def only(self, names: tuple[str, ...] | None) -> StepDecoder:
        """Return a decoder that gathers, and reads, only these features."""
        if names is None:
            return self
        return dataclasses.replace(self, schema=Schema({name: self.schema[name] for name in names}))

    def decode(self, payloads: Payloads) -> Columns:
        """Gather the columns of these steps."""
        if not len(payloads):
            return self.no_rows()
        assert isinstance(payloads, Steps)
        return payloads.gather({key: self.shape.outputs[key] for key in self.schema})

    def no_rows(self) -> Columns:
        """Return empty columns of the right types."""
        steps = Held.of(self.shape, self.source, Payloads.of(())).steps()
        return steps.gather({key: self.shape.outputs[key] for key in self.schema})
