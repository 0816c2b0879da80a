"""Compute statistics in one pass.

Threads reduce each batch to a few small updates of the totals. The caller applies those in order,
so that the estimates do not depend on the threads' timing.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from tfrio._core import spans
from tfrio._core.hashing import Hasher
from tfrio.columns.column import Column, gathered, hash_spans, span_sizes
from tfrio.columns.to_numpy import attached
from tfrio.errors import SchemaError
from tfrio.parallel import Workers
from tfrio.reading.filters import known_names
from tfrio.reading.payloads import Payloads
from tfrio.reading.views import View
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, column_names, is_loose
from tfrio.schema.ragged import Array
from tfrio.stats import figures, sketches
from tfrio.stats.figures import Distribution, FeatureStats, Sizes
from tfrio.stats.results import Stats
from tfrio.stats.sketches import Moments, Points, run_edges

_HASHER = Hasher(sketches.HASH_RANGE, None, None)
_SLICE = 1 << 15  # values whose temporary arrays stay in the processor's cache
# Each feature of each batch costs some Python in the one thread that adds them up, so batches are
# larger than for plain reading.
_FEATURE_BYTES, _BATCH_BYTES = 512 << 10, 12 << 20
_WIDE = {"f": np.float64, "i": np.int64, "u": np.uint64}

_Updates: TypeAlias = Iterator[Callable[[], object]]


def _is_varied(ordered: Array) -> bool:
    """Return whether a sample already has more distinct values than can be kept."""
    glance = ordered[:: len(ordered) // (2 * sketches.CAPACITY)]
    return len(run_edges(glance)) - 1 > sketches.CAPACITY


class _Numbers:
    """Add up a feature's numbers, or the lengths of its lists."""

    def __init__(self, distinct: sketches.Distinct | None = None) -> None:
        self.counts = Counter(nans=0, infinities=0, zeros=0)
        self._distinct, self._quantiles = distinct, sketches.Quantiles()
        self._moments: Moments | None = None

    def updates(self, values: Array) -> _Updates:
        if values.dtype.kind == "c":
            is_nan = np.isnan(values)
            nans, infinities = int(is_nan.sum()), int(np.isinf(values[~is_nan]).sum())
            yield partial(self.counts.update, nans=nans, infinities=infinities)
            return
        size, infinities = len(values), 0
        if values.dtype.kind in "mM":
            values = values[~np.isnat(values)].view(np.int64)
        if values.dtype.itemsize < 4:  # NumPy sorts wider types faster
            values = values.astype(np.int32 if values.dtype.kind in "biu" else np.float32)
        ordered = np.sort(values)
        if ordered.dtype.kind == "f":
            infinity = ordered.dtype.type(np.inf)
            start, end = ordered.searchsorted([-infinity, infinity], "right").tolist()
            ordered = ordered[start : ordered.searchsorted(infinity)]
            infinities = end - len(ordered)
        nans, zero = size - infinities - len(ordered), ordered.dtype.type(0)
        zeros = int(ordered.searchsorted(zero, "right") - ordered.searchsorted(zero))
        yield partial(self.counts.update, nans=nans, infinities=infinities, zeros=zeros)
        if len(ordered):
            yield from self._of_finite(ordered)

    def _of_finite(self, ordered: Array) -> _Updates:
        wide, size = _WIDE[ordered.dtype.kind], len(ordered)
        if self._distinct is None and size > _SLICE and _is_varied(ordered):
            # Finding the distinct values of a large tensor would copy it all.
            slices = (ordered[low : low + _SLICE].astype(wide) for low in range(0, size, _SLICE))
            ones = np.ones(_SLICE)
            moments = reduce(Moments.merged, (Moments.of(s, ones[: len(s)]) for s in slices))
            points = sketches.thin(size, lambda ranks: ordered[ranks].astype(wide))
        else:
            edges = run_edges(ordered)
            values, counts = ordered[edges[:-1]].astype(wide, copy=False), edges[1:] - edges[:-1]
            moments, points = Moments.of(values, counts), Points(values, counts).thinned()
            if self._distinct is not None:
                hashes = hash_spans(_HASHER, spans.spans_of_rows(values[:, None]))
                yield partial(self._distinct.add, hashes)
        yield partial(self._add, moments, points)

    def _add(self, moments: Moments, points: Points) -> None:
        self._moments = moments.merged(self._moments) if self._moments else moments
        self._quantiles.add(points)

    def result(self, dtype: str) -> Distribution | None:
        return self._moments and Distribution(dtype, self._moments, self._quantiles.points())


def _hash_order(hashes: Array) -> tuple[Array, Array]:
    """Return an argsort and the sorted hashes. Sorting positions in the low bits is faster."""
    mask = (1 << len(hashes).bit_length()) - 1
    order = hashes & ~mask
    order |= np.arange(len(hashes))
    order.sort()
    order &= mask
    ordered = hashes[order]
    if (ordered[1:] < ordered[:-1]).any():  # two hashes differ only in those bits
        order = hashes.argsort()
        ordered = hashes[order]
    return order, ordered


def _dimensions(name: str, feature: Feature) -> list[Feature]:
    """Return the feature without its last axis, once for each position on that axis."""
    if feature.shape == ():
        raise ValueError(f"by_dimension names {name!r}, which is a scalar and has no dimensions")
    if feature.shape is None or (width := feature.shape[-1]) is None:
        raise SchemaError(
            f"by_dimension names {name!r}, whose last axis has no fixed length; if it is the same "
            "in every record, state its shape in schema="
        )
    return [dataclasses.replace(feature, shape=feature.shape[:-1], default=None)] * width


def _at_position(column: Column, feature: Feature, position: int) -> Column:
    """Take one position of the last axis."""
    if not is_loose(feature):
        return column.replace(values=column.values[..., position])
    values = np.empty(len(column.values), object)
    for index, tensor in enumerate(column.values):
        values[index] = tensor[..., position] if np.ndim(tensor) else tensor  # or a null's filler
    return column.replace(values=values)


def _pooled(column: Column, feature: Feature) -> tuple[Array, Array | None]:
    """Return the values of the records that are not null, and their lengths if they are lists."""
    valid, values, lengths = column.valid, column.values, None
    if column.splits:
        lengths = np.diff(column.splits[0])
        lengths = lengths if valid is None else lengths[valid]
    elif valid is not None and not valid.all():
        values = values.take(valid.nonzero()[0], 0)
    if is_loose(feature):  # each item is a tensor with a shape of its own
        tensors = [np.asarray(v, object) if isinstance(v, str | bytes) else v for v in values]
        if lengths is None:
            lengths = np.array([len(each) if each.ndim else 1 for each in tensors], np.int64)
        values = np.concatenate([each.reshape(-1) for each in tensors] or [np.zeros(0)])
    elif lengths is None and values.ndim > 1:
        lengths = np.full(len(values), values.shape[1])
    return np.ascontiguousarray(values).reshape(-1), lengths


class _Totals:
    """Add up one feature, and each of its dimensions."""

    def __init__(self, feature: Feature, dimensions: Sequence[Feature] = ()) -> None:
        self._feature, self._dimensions = feature, list(map(_Totals, dimensions))
        self._counts = Counter(nulls=0, num_values=0)
        self._distinct, self._frequent = sketches.Distinct(), sketches.Frequent()
        self._has_distinct = feature.dtype not in (*dtypes.FLOATS, *dtypes.COMPLEX)
        self._numbers = _Numbers(self._distinct if self._has_distinct else None)
        self._lengths = _Numbers()
        self._sizes: tuple[int, int, int] | None = None  # of text: the least, greatest and sum

    def updates(self, column: Column) -> _Updates:
        """Reduce a batch, and change nothing yet. Any thread may call this."""
        feature, valid = self._feature, column.valid
        for position, totals in enumerate(self._dimensions):
            yield from totals.updates(_at_position(column, feature, position))
        values, lengths = _pooled(column, feature)
        nulls = 0 if valid is None else len(valid) - int(np.count_nonzero(valid))
        yield partial(self._counts.update, nulls=nulls, num_values=len(values))
        if lengths is not None:
            yield from self._lengths.updates(lengths)
        if len(values) and feature.dtype in dtypes.TEXT:
            text = attached(Column(feature.dtype, values, owners=column.owners))
            order, hashes = _hash_order(hash_spans(_HASHER, text.values))
            edges = run_edges(hashes)
            strings, counts = text.take(order[edges[:-1]]), edges[1:] - edges[:-1]
            sizes = span_sizes(strings.values)
            yield partial(self._add_sizes, int(sizes.min()), int(sizes.max()), int(sizes @ counts))
            yield partial(self._add_text, hashes[edges[:-1]], counts, strings)
        elif len(values):
            yield from self._numbers.updates(values)

    def _add_sizes(self, low: int, high: int, total: int) -> None:
        before = self._sizes or (low, high, 0)
        self._sizes = min(low, before[0]), max(high, before[1]), total + before[2]

    def _add_text(self, hashes: Array, counts: Array, strings: Column) -> None:
        def labels_at(positions: Array) -> Array:
            chosen = strings.values[positions]
            sizes = span_sizes(chosen)  # a view
            np.minimum(sizes, figures.LONGEST_VALUE + 1, out=sizes)
            return spans.to_object_array(chosen, False)

        self._distinct.add(hashes)
        self._frequent.add(hashes, counts, labels_at)

    def result(self, rows: int) -> FeatureStats:
        counts, sizes = {**self._counts, **self._numbers.counts}, self._sizes
        distinct, is_exact = self._distinct.count()
        known = counts["num_values"] - counts["nans"]
        return FeatureStats(
            feature=self._feature,
            count=rows - counts["nulls"],
            **counts,
            distinct=min(distinct, known) if self._has_distinct else None,
            lengths=self._lengths.result("int64"),
            sizes=sizes and Sizes(sizes[0], sizes[1], sizes[2] / known),
            numbers=self._numbers.result(str(self._feature.dtype)),
            dimensions=[totals.result(rows) for totals in self._dimensions] or None,
            _frequent=self._frequent if sizes else None,
            _distinct_is_exact=is_exact,
        )


def _one_pass(view: View, by_dimension: Sequence[str]) -> Stats:
    decoder, schema, rows = view.decoder, view.schema, 0
    covered = known_names("by_dimension", by_dimension, schema)
    # A group stands for those of its features that have a last axis of fixed length.
    named = [n for n in covered if n in by_dimension or (schema[n].shape or [None])[-1] is not None]
    totals = {n: _Totals(f, _dimensions(n, f) if n in named else ()) for n, f in schema.items()}

    def updates_of(payloads: Payloads) -> tuple[int, list[Callable[[], object]]]:
        columns = decoder.decode(payloads)
        return len(payloads), [each for n in schema for each in totals[n].updates(columns.pop(n))]

    with Workers(view.reader.workers) as workers, closing(view.payloads(workers)) as parts:
        # A feature takes some memory in every row, null or not.
        goal = min(len(schema) * _FEATURE_BYTES, _BATCH_BYTES)
        groups = gathered(parts, lambda some: some.nbytes + len(some) * len(schema), goal)
        joined, ahead = map(Payloads.join, groups), workers.count + 2
        with closing(workers.map(updates_of, joined, lambda some: some.nbytes, ahead)) as batches:
            for count, updates in batches:
                rows += count
                for update in updates:
                    update()
    features = {name: totals.pop(name).result(rows) for name in schema}
    is_view = not (view.is_whole and view.is_stored)
    return Stats(features, rows, [file.name for file in view.reader.files], is_view)


def collect(view: View, by_dimension: str | Sequence[str] | None = None) -> Stats:
    """Compute the statistics of every record."""
    given = () if by_dimension is None else by_dimension
    names = column_names("by_dimension", given, allow_empty=True)
    try:
        return _one_pass(view, names)
    except SchemaError:
        # With no manifest the schema is a guess from the first records, which may have been wrong.
        guess = view.reader.resolved
        if guess is None or View(view.reader).infer_schema().schema == guess.schema:
            raise
    return _one_pass(view, names)
