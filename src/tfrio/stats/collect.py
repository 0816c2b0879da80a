"""Compute statistics: threads reduce each batch to values and counts, which the caller adds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from tfrio._core import spans
from tfrio._core.hashing import Hasher
from tfrio.columns.column import Column, span_sizes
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


class _NumberBatch(NamedTuple):
    nans: int = 0
    infinities: int = 0
    zeros: int = 0
    moments: Moments | None = None
    points: Points | None = None
    hashes: Array | None = None


class _TextBatch(NamedTuple):
    hashes: Array  # distinct and ascending
    counts: Array
    strings: Column  # one for each hash
    sizes: tuple[int, int, int]  # the least, the greatest and the sum


class _Batch(NamedTuple):
    nulls: int
    size: int
    lengths: _NumberBatch | None
    content: _NumberBatch | _TextBatch | None
    dimensions: list[_Batch]


def _is_varied(ordered: Array) -> bool:
    """Return whether a sample already has more distinct values than can be kept."""
    glance = ordered[:: len(ordered) // (2 * sketches.CAPACITY)]
    return len(run_edges(glance)) - 1 > sketches.CAPACITY


def _reduce_varied(ordered: Array) -> _NumberBatch:
    """Reduce a large tensor without finding its distinct values, which would copy it all."""
    wide, ones = _WIDE[ordered.dtype.kind], np.ones(_SLICE)
    slices = (ordered[low : low + _SLICE].astype(wide) for low in range(0, len(ordered), _SLICE))
    moments = functools.reduce(Moments.merged, (Moments.of(s, ones[: len(s)]) for s in slices))
    zero = ordered.dtype.type(0)
    zeros = int(ordered.searchsorted(zero, "right") - ordered.searchsorted(zero))
    points = sketches.thin(len(ordered), lambda ranks: ordered[ranks].astype(wide))
    return _NumberBatch(zeros=zeros, moments=moments, points=points)


def _reduce_numbers(values: Array, hashed: bool = False) -> _NumberBatch:
    if values.dtype.kind == "c":
        is_nan = np.isnan(values)
        return _NumberBatch(int(is_nan.sum()), int(np.isinf(values[~is_nan]).sum()))
    if values.dtype.kind in "mM":
        known = values[~np.isnat(values)].view(np.int64)
        return _reduce_numbers(known, hashed)._replace(nans=len(values) - len(known))
    if values.dtype.itemsize < 4:  # NumPy sorts wider types faster
        values = values.astype(np.int32 if values.dtype.kind in "biu" else np.float32)
    ordered, nans, infinities = np.sort(values), 0, 0
    if ordered.dtype.kind == "f":
        infinity = ordered.dtype.type(np.inf)
        start, stop = ordered.searchsorted(-infinity, "right"), ordered.searchsorted(infinity)
        nans = len(ordered) - int(ordered.searchsorted(infinity, "right"))
        ordered = ordered[start:stop]
        infinities = len(values) - nans - len(ordered)
    if not len(ordered):
        return _NumberBatch(nans, infinities)
    if not hashed and len(ordered) > _SLICE and _is_varied(ordered):
        return _reduce_varied(ordered)._replace(nans=nans, infinities=infinities)
    edges = run_edges(ordered)
    distinct = ordered[edges[:-1]].astype(_WIDE[ordered.dtype.kind], copy=False)
    counts, hashes = edges[1:] - edges[:-1], None
    if hashed:
        hashes = np.empty(len(distinct), np.int64)
        _HASHER.strings(spans.spans_of_rows(distinct[:, None]), hashes)
    zeros = int(counts[distinct == 0].sum())
    points = Points(distinct, counts).thinned()
    return _NumberBatch(nans, infinities, zeros, Moments.of(distinct, counts), points, hashes)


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


def _reduce_text(column: Column) -> _TextBatch:
    strings = column.values
    hashes = np.empty(len(strings), np.int64)
    _HASHER.strings(strings, hashes)
    order, hashes = _hash_order(hashes)
    edges = run_edges(hashes)
    distinct, counts = column.take(order[edges[:-1]]), edges[1:] - edges[:-1]
    sizes = span_sizes(distinct.values)
    extent = int(sizes.min()), int(sizes.max()), int(sizes @ counts)
    return _TextBatch(hashes[edges[:-1]], counts, distinct, extent)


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


def _reduce(column: Column, feature: Feature, width: int = 0) -> _Batch:
    """Reduce a batch of one feature, and each of `width` positions of its last axis."""
    dimensions = [_reduce(_at_position(column, feature, n), feature) for n in range(width)]
    valid, values, lengths = column.valid, column.values, None
    nulls = 0 if valid is None else len(valid) - int(np.count_nonzero(valid))
    if column.splits:
        lengths = np.diff(column.splits[0])
        lengths = lengths[valid] if nulls else lengths
    elif nulls and valid is not None:
        values = values.take(valid.nonzero()[0], 0)
    if is_loose(feature):  # each item is a tensor with a shape of its own
        tensors = [
            np.asarray(each, object) if isinstance(each, str | bytes) else each for each in values
        ]
        if lengths is None:
            lengths = np.array([len(each) if each.ndim else 1 for each in tensors], np.int64)
        values = np.concatenate([each.reshape(-1) for each in tensors] or [np.zeros(0)])
    elif lengths is None and values.ndim > 1:
        lengths = np.full(len(values), values.shape[1])
    values = np.ascontiguousarray(values).reshape(-1)
    content: _NumberBatch | _TextBatch | None = None
    if len(values) and feature.dtype in dtypes.TEXT:
        content = _reduce_text(attached(Column(feature.dtype, values, owners=column.owners)))
    elif len(values):
        content = _reduce_numbers(values, hashed=_has_distinct(feature))
    reduced_lengths = None if lengths is None else _reduce_numbers(lengths)
    return _Batch(nulls, len(values), reduced_lengths, content, dimensions)


def _has_distinct(feature: Feature) -> bool:
    return feature.dtype not in (*dtypes.FLOATS, *dtypes.COMPLEX)


class _Numbers:
    """Add up the batches of one set of numbers."""

    def __init__(self) -> None:
        self.nans = self.infinities = self.zeros = 0
        self._moments: Moments | None = None
        self._quantiles = sketches.Quantiles()

    def add(self, batch: _NumberBatch) -> None:
        self.nans += batch.nans
        self.infinities += batch.infinities
        self.zeros += batch.zeros
        if batch.moments is not None and batch.points is not None:
            self._moments = batch.moments.merged(self._moments) if self._moments else batch.moments
            self._quantiles.add(batch.points)

    def result(self, dtype: str) -> Distribution | None:
        return self._moments and Distribution(dtype, self._moments, self._quantiles.points())


class _Totals:
    """Add up the batches of one feature."""

    def __init__(self, feature: Feature, dimensions: Sequence[Feature] = ()) -> None:
        self._feature, self._dimensions = feature, list(map(_Totals, dimensions))
        self._nulls = self._size = 0
        self._numbers, self._lengths = _Numbers(), _Numbers()
        self._distinct, self._frequent = sketches.Distinct(), sketches.Frequent()
        self._sizes: tuple[int, int, int] | None = None

    def reduce(self, column: Column) -> _Batch:
        """Prepare a batch for `add`. Any thread may call this."""
        return _reduce(column, self._feature, len(self._dimensions))

    def add(self, batch: _Batch) -> None:
        for totals, part in zip(self._dimensions, batch.dimensions):
            totals.add(part)
        self._nulls += batch.nulls
        self._size += batch.size
        if batch.lengths is not None:
            self._lengths.add(batch.lengths)
        if batch.content is not None and batch.content.hashes is not None:
            self._distinct.add(batch.content.hashes)
        if isinstance(batch.content, _NumberBatch):
            self._numbers.add(batch.content)
        elif batch.content is not None:
            self._add_text(batch.content)

    def _add_text(self, batch: _TextBatch) -> None:
        def labels_at(positions: Array) -> Array:
            strings = batch.strings.values[positions]
            sizes = span_sizes(strings)  # a view
            np.minimum(sizes, figures.LONGEST_VALUE + 1, out=sizes)
            return spans.to_object_array(strings, False)

        self._frequent.add(batch.hashes, batch.counts, labels_at)
        low, high, total = self._sizes or (*batch.sizes[:2], 0)
        self._sizes = min(low, batch.sizes[0]), max(high, batch.sizes[1]), total + batch.sizes[2]

    def result(self, rows: int) -> FeatureStats:
        feature, numbers, sizes = self._feature, self._numbers, self._sizes
        distinct, is_exact = self._distinct.count()
        return FeatureStats(
            feature=feature,
            count=rows - self._nulls,
            nulls=self._nulls,
            num_values=self._size,
            nans=numbers.nans,
            infinities=numbers.infinities,
            zeros=numbers.zeros,
            distinct=min(distinct, self._size - numbers.nans) if _has_distinct(feature) else None,
            lengths=self._lengths.result("int64"),
            sizes=sizes and Sizes(sizes[0], sizes[1], sizes[2] / self._size),
            numbers=numbers.result(str(feature.dtype)),
            dimensions=[totals.result(rows) for totals in self._dimensions] or None,
            _frequent=self._frequent if sizes else None,
            _distinct_is_exact=is_exact,
        )


def _joined(parts: Iterable[Payloads], features: int) -> Iterator[Payloads]:
    """Join records into larger parts. A feature takes some memory in every row, null or not."""
    goal = min(features * _FEATURE_BYTES, _BATCH_BYTES)
    held: list[Payloads] = []
    nbytes = 0
    for part in parts:
        held.append(part)
        nbytes += part.nbytes + len(part) * features
        if nbytes >= goal:
            yield Payloads.join(held)
            held, nbytes = [], 0
    if held:
        yield Payloads.join(held)


def _one_pass(view: View, by_dimension: Sequence[str]) -> Stats:
    decoder, schema, rows = view.decoder, view.schema, 0
    covered = known_names("by_dimension", by_dimension, schema)
    # A group stands for those of its features that have a last axis of fixed length.
    named = [n for n in covered if n in by_dimension or (schema[n].shape or [None])[-1] is not None]
    totals = {n: _Totals(f, _dimensions(n, f) if n in named else ()) for n, f in schema.items()}

    def reduce(payloads: Payloads) -> tuple[int, dict[str, _Batch]]:
        columns = decoder.decode(payloads)
        return len(payloads), {name: totals[name].reduce(columns.pop(name)) for name in schema}

    with Workers(view.reader.workers) as workers, closing(view.payloads(workers)) as parts:
        joined, ahead = _joined(parts, len(schema)), workers.count + 2
        with closing(workers.map(reduce, joined, lambda some: some.nbytes, ahead)) as reduced:
            for count, batches in reduced:
                rows += count
                for name, batch in batches.items():
                    totals[name].add(batch)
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
