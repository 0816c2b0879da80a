"""Compare the values of two datasets.

Each record is reduced to a keyed 63-bit hash of its values, so neither dataset is ever in memory.
Only the first records that differ are then read again, to say how they do.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tfrio._core import spans
from tfrio._core.hashing import Hasher
from tfrio.columns.column import Column, hash_spans
from tfrio.columns.to_numpy import attached, to_rows
from tfrio.dataset.dataset import Dataset, view_of
from tfrio.dataset.read import read
from tfrio.display import values as words
from tfrio.errors import whole_number
from tfrio.reading.decoding.plan import to_records
from tfrio.reading.payloads import Payloads
from tfrio.reading.views import View
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, is_loose
from tfrio.schema.merge import meaning_conflict
from tfrio.schema.ragged import Array, Ragged, Record
from tfrio.storage.documents import PathLike

_NULL = -1  # no hash is negative


@dataclasses.dataclass(frozen=True, eq=False)
class Difference:
    """Describe one way in which two datasets differ.

    Attributes:
        kind: "feature" if a feature is in only one, or has two types, or ids that mean different
            things; "value" if a record's values differ; and "record" if a record is in only one.
        feature: The feature's name, or None for a whole record.
        record: The record's position in the dataset that has it, or None for a feature's type.
        a: What the first has: a `Feature`, a value or a record. None if it has none.
        b: The same of the second.
    """

    kind: Literal["feature", "value", "record"]
    feature: str | None
    record: int | None
    a: object
    b: object

    def __str__(self) -> str:
        side, present = ("second", self.b) if self.a is None else ("first", self.a)
        if self.kind == "record" and isinstance(present, Mapping):
            cells = (f"{name}={words.abridged(v, 24, quote=True)}" for name, v in present.items())
            content = words.abridged(", ".join(cells), 120)
            return f"record {self.record} is only in the {side}: {content}"
        if self.kind == "value":
            where, a, b = _first_mismatch(self.a, self.b)
            shown = [words.abridged(value, 60, quote=True) for value in (a, b)]
            return f"record {self.record}, {self.feature!r}{where}: {shown[0]} != {shown[1]}"
        if isinstance(self.a, Feature) and isinstance(self.b, Feature):
            types = f"{words.full_type(self.a)} != {words.full_type(self.b)}"
            return f"feature {self.feature!r}: {meaning_conflict(self.a, self.b) or types}"
        return f"feature {self.feature!r} is only in the {side}"


def _first_mismatch(a: object, b: object) -> tuple[str, object, object]:
    """Narrow long values to where they differ, which abridging them would hide."""
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.shape == b.shape and a.ndim:
        unequal = np.argwhere((a != b) & ((a == a) | (b == b)))
        if len(unequal):
            index = tuple(unequal[0].tolist())
            return str(list(index)), a[index], b[index]
    if isinstance(a, str | bytes) and isinstance(b, str | bytes) and type(a) is type(b):
        same = next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))
        if same > (40 if isinstance(a, str) else 3):
            return f"[{same}:]", a[same:], b[same:]
    return "", a, b


@dataclasses.dataclass(frozen=True, repr=False)
class DiffResult:
    """Report what `diff` found. Test `equal`: the result itself is neither true nor false.

    Attributes:
        equal: Whether the datasets have the same features, types and records.
        differences: Those of the features, and then those in the first records that differ.
        num_records: The records in each dataset.
        num_different: The records that differ, or are in only one dataset.
    """

    equal: bool
    differences: list[Difference]
    num_records: tuple[int, int]
    num_different: int

    def __bool__(self) -> bool:
        raise TypeError("a diff could be true for 'equal' or for 'different'; test its .equal")

    def __repr__(self) -> str:
        first = words.counted(self.num_records[0], "record")
        if self.equal:
            return f"Equal: {first}"
        verb = "differs" if self.num_different == 1 else "differ"
        counts = f"{first} against {self.num_records[1]:,}, of which {self.num_different:,} {verb}"
        return "\n".join([*map(str, self.differences), f"Different: {counts}"])


class _Rule(NamedTuple):
    """Say how one feature is converted to the same form on both sides."""

    dtype: str
    by_row: bool  # one side has tensors whose shapes vary freely


def _rank(feature: Feature) -> int | None:
    return None if feature.shape is None else len(feature.shape) + feature.sequence


def _match(first: Schema, second: Schema) -> tuple[dict[str, _Rule], list[Difference]]:
    """Return the features whose values can be compared, and how the schemas differ."""
    rules, differences = {}, []
    for name in dict.fromkeys([*first, *second]):
        a, b = first.get(name), second.get(name)
        dtype = a and b and dtypes.widen(a.dtype, b.dtype)
        if dtype and (_rank(a) == _rank(b) or None in (_rank(a), _rank(b))):
            rules[name] = _Rule(dtype, is_loose(a) or is_loose(b))
        is_same_type = name in rules and (a.dtype, a.sequence) == (b.dtype, b.sequence)
        if not is_same_type or meaning_conflict(a, b):
            differences.append(Difference("feature", name, None, a, b))
    return rules, differences


class _Hashes:
    """Hash values under a random key. Equal values hash alike in any list layout."""

    def __init__(self, rules: Mapping[str, _Rule]) -> None:
        self.rules = rules
        self._hasher = Hasher(2**63 - 1, None, [secrets.randbits(63), secrets.randbits(63)])

    def _of_lists(self, items: Array, splits: Array) -> Array:
        edges = splits.astype(np.int64) * items.itemsize
        return hash_spans(self._hasher, spans.spans_in(items.view(np.uint8), edges[:-1], edges[1:]))

    def _of_values(self, column: Column, dtype: str) -> Array:
        column = attached(column)
        shape, items = column.values.shape, np.ascontiguousarray(column.values).reshape(-1)
        if column.is_spans:
            items = hash_spans(self._hasher, items)
        else:
            items = items.astype(np.float32 if dtype == "bfloat16" else dtypes.storage(dtype))
        if items.dtype.kind in "fc":
            parts = items.view(items.real.dtype)
            parts[parts == 0] = 0  # the negative zero
            parts[np.isnan(parts)] = np.nan  # of any sign and payload
        inner = [np.arange(np.prod(shape[:n]) + 1) * shape[n] for n in range(1, len(shape))]
        for splits in reversed([*column.splits, *inner] or [np.arange(len(items) + 1)]):
            items = self._of_lists(items, splits)
        return items

    def _of_row(self, row: object, dtype: str) -> int:
        is_tensors = isinstance(row, np.ndarray) and row.ndim == 1 and row.dtype == object
        if isinstance(row, Ragged) or (is_tensors and any(isinstance(r, np.ndarray) for r in row)):  # type: ignore[attr-defined]
            steps = np.array([self._of_row(step, dtype) for step in row], np.int64)  # type: ignore[attr-defined]
            return int(self._of_lists(steps, np.array([0, len(steps)]))[0])
        array = np.asarray(row, object if dtype in dtypes.TEXT else None)
        return int(self._of_values(Column(dtype, array[None]), dtype)[0])

    def of_features(self, columns: Mapping[str, Column], rows: int) -> Array:
        """Return a hash for each row and feature."""
        table = np.empty((rows, len(self.rules)), np.int64)
        for hashes, (name, rule) in zip(table.T, self.rules.items()):
            column = columns[name]
            if rule.by_row:
                values = to_rows(column)
                hashes[:] = [_NULL if v is None else self._of_row(v, rule.dtype) for v in values]
            else:
                hashes[:] = self._of_values(column, rule.dtype)
            if column.valid is not None:
                hashes[~column.valid] = _NULL
        return table

    def of_records(self, view: View) -> Array:
        """Return a hash for each record."""
        decoder = view.decoder.only(tuple(self.rules) or None)

        def hashed(payloads: Payloads) -> Array:
            rows = len(payloads)
            table = self.of_features(decoder.decode(payloads) if self.rules else {}, rows)
            return self._of_lists(table.reshape(-1), np.arange(rows + 1) * len(self.rules))

        return np.concatenate([np.zeros(0, np.int64), *view.map(hashed)])


def _surplus(hashes: Array, others: Array) -> Array:
    """Return the positions of the hashes that have no match in `others`, counting repeats."""
    order = hashes.argsort(kind="stable")
    ordered, others = hashes[order], np.sort(others)
    copies_before = np.arange(len(ordered)) - ordered.searchsorted(ordered)
    available = others.searchsorted(ordered, "right") - others.searchsorted(ordered)
    return np.sort(order[copies_before >= available])


def _records_at(view: View, positions: Array, hashes: _Hashes) -> dict[int, tuple[Record, Array]]:
    """Read the records at these positions, with their features' hashes, without an index."""
    found: dict[int, tuple[Record, Array]] = {}
    first = 0
    with contextlib.closing(view.stream()) as parts:
        while len(found) < len(positions) and (part := next(parts, None)) is not None:
            here = positions[(positions >= first) & (positions < first + len(part))]
            if len(here):
                columns = view.decoder.decode(part.take(here - first))
                table = hashes.of_features(columns, len(here))
                found.update(zip(here.tolist(), zip(to_records(columns, len(here)), table)))
            first += len(part)
    return found


def diff(
    a: Dataset | PathLike | Sequence[PathLike],
    b: Dataset | PathLike | Sequence[PathLike],
    *,
    ordered: bool = True,
    max_records: int = 10,
) -> DiffResult:
    """Compare the values of two datasets, however they are sharded, compressed and encoded.

    NaN equals NaN, and a null equals only a null.

    Args:
        a: A dataset, a view, or whatever `read` takes.
        b: Another.
        ordered: False ignores the order of the records, but not how often each occurs.
        max_records: How many differing records to describe; for `ordered=False`, of each side.
    """
    most = whole_number("max_records", max_records, 0)
    views = [view_of(side if isinstance(side, Dataset) else read(side)) for side in (a, b)]
    rules, differences = _match(*(view.infer_schema().schema for view in views))
    hashes = _Hashes(rules)
    first, second = map(hashes.of_records, views)
    if ordered:
        common = min(len(first), len(second))
        unequal = np.flatnonzero(first[:common] != second[:common])
        surplus = [np.arange(common, len(side)) for side in (first, second)]
        room = max(most - len(unequal), 0)
    else:
        unequal, room = np.zeros(0, np.int64), most
        surplus = [_surplus(first, second), _surplus(second, first)]
    left, right = (
        _records_at(view, np.concatenate([unequal[:most], extra[:room]]), hashes)
        for view, extra in zip(views, surplus)
    )
    for position in unequal[:most].tolist():
        (one, one_hashes), (other, other_hashes) = left.pop(position), right.pop(position)
        for name in itertools.compress(rules, one_hashes != other_hashes):
            differences.append(Difference("value", name, position, one[name], other[name]))
    differences += [Difference("record", None, at, only, None) for at, (only, _) in left.items()]
    differences += [Difference("record", None, at, None, only) for at, (only, _) in right.items()]
    count = len(unequal) + sum(map(len, surplus))
    return DiffResult(not (differences or count), differences, (len(first), len(second)), count)
