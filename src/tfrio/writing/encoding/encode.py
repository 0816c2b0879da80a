"""Encode a chunk as a piece: the step that runs in parallel, in any thread, process or machine."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfrio._core import framing
from tfrio._core.buffers import Buffers
from tfrio.codec.encode import Allocate, Framed, ListColumn, Rounding, ValueType, conform
from tfrio.columns.chunks import Chunk, Serialized
from tfrio.columns.column import Part, Parts, errors_in, span_sizes
from tfrio.columns.tables import TableChunk
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array
from tfrio.system import is_instance
from tfrio.writing.encoding import appending, carried, contract, images
from tfrio.writing.encoding.encode_plan import EncodePlan, FeatureTypes
from tfrio.writing.encoding.partition_keys import Keys, keys_of
from tfrio.writing.encoding.rounding import Spreads, measure_encoded, measure_parts
from tfrio.writing.encoding.selection import select, split_keys
from tfrio.writing.plan import UNSTATED, Plan

if TYPE_CHECKING:
    import pyarrow as pa

# The first records, the "prefix", are those whose values decide each feature's kind.
PREFIX_RECORDS = 1000


class Known(NamedTuple):
    """What the records so far have shown. It saves work, and never changes the output."""

    dtypes: Mapping[str, str]
    in_prefix: bool
    compiled: list[EncodePlan]  # the latest that this process made, if it fits these dtypes

    def __reduce__(self) -> tuple[Any, ...]:
        return Known, (self.dtypes, self.in_prefix, [])


@dataclasses.dataclass
class Piece:
    """An encoded chunk, and what inference and the sinks need to know of it.

    Attributes:
        features: The types of each feature's values. None for records that came serialized.
        nulls: The features that some row lacks, each with a row that no value comes before.
        spreads: What rounding does to each column of the features that hold arrays.
        inputs: The names of the chunk's columns.
        renamed: The names in `rename` that the chunk had.
        inherited: The features that come from a dataset or loader, as they were written.
        labels: Each record's split, if a key decides that.
        in_slot_at: Where the bytes are in shared memory, on their way from a worker process.
        row_nbytes: The size of each of the first rows in the input, while the prefix is open.
    """

    framed: Framed
    features: dict[str, FeatureTypes] | None = None
    nulls: dict[str, int] = dataclasses.field(default_factory=dict)
    rounding: dict[str, Rounding] = dataclasses.field(default_factory=dict)
    spreads: Sequence[tuple[str, Spreads]] = ()
    inputs: Sequence[str] = ()
    renamed: Sequence[str] = ()
    inherited: dict[str, Feature] = dataclasses.field(default_factory=dict)
    labels: Array | None = None
    partitions: Keys | None = None
    sidecar: pa.Table | None = None
    in_slot_at: int | None = None
    row_nbytes: Array | None = None

    @property
    def rows(self) -> int:
        """The number of records."""
        return len(self.framed.crcs)


def encode(
    plan: Plan, known: Known, chunk: Chunk, place: Sequence[int], allocate: Allocate | None = None
) -> Piece:
    """Transform, choose, conform and encode a chunk. Raises RowError for a bad value.

    Args:
        place: Numbers that tell this chunk from the write's others, to seed random transforms.
    """
    if isinstance(chunk, Serialized):
        return _frame(plan, chunk, allocate)
    buffers, piece = chunk.buffers(), None
    key = chunk.names, buffers.types, list(chunk.features or ())
    compiled = next((each for each in known.compiled if each.key == key), None)
    if compiled is None:
        compiled = EncodePlan(plan, known.dtypes, *key)
        known.compiled[:] = [compiled]
    if compiled.features and compiled.required.isdisjoint(buffers.nulls):
        with contextlib.suppress(RowError):
            piece = _encode(compiled, known, chunk, buffers, place, allocate)
    if piece is None:  # with no direct columns, an error can name any feature
        if compiled.features:
            compiled = EncodePlan(plan, known.dtypes, chunk.names, [None] * len(chunk.names), [])
        piece = _encode(compiled, known, chunk, buffers, place, allocate)
    if plan.split is not None and plan.split.by:
        from tfrio.transforms.split import labels_by_key

        piece.labels = labels_by_key(plan.split, chunk.rows, split_keys(plan.split.by, chunk))
    piece.sidecar = _sidecar_rows(plan, chunk)
    return piece


def _encode(
    compiled: EncodePlan,
    known: Known,
    chunk: Chunk,
    buffers: Buffers,
    place: Sequence[int],
    allocate: Allocate | None,
) -> Piece:
    """Prepare the columns that are not direct, and encode them all."""
    plan, rows = compiled.others_plan, chunk.rows
    parts, origins, renamed = select(plan, chunk, place, compiled.others)
    inherited = carried.input_features(plan, origins, parts)
    plan = plan.with_features(inherited)
    _mark_pandas_gaps(plan, chunk, parts)
    contract.apply(plan, parts, rows)
    unchanged = {name: feature for name, (feature, is_same) in origins.items() if is_same}
    compressed = images.apply(compiled.others_plan, parts, unchanged)
    contract.check_steps(plan, parts, rows)

    lists, features = {}, {}
    nulls = {name: row for name, row in buffers.nulls.items() if name in compiled.features}
    for name, found in parts.items():
        with errors_in(name):
            stored, features[name] = _conformed(plan, known, name, found, rows, name in inherited)
        if stored is not None:
            lists[name] = stored
        if stored is None or stored.has_nulls():
            nulls[name] = 0
    is_sequence = plan.sequence_examples
    framed, rounding = compiled.encoder.encode(buffers, lists, rows, is_sequence, allocate)
    spreads = [(name, buffers.spreads(index)) for name, index in compiled.matrices.items()]
    for name, found in parts.items():
        if name in rounding and plan.user_schema.get(name, UNSTATED).dtype != "float32":
            spreads += measure_parts(name, found)
        elif name in plan.stored and (measure := measure_encoded(found, plan.stored[name])):
            rounding[name] = measure
    for name, measure in rounding.items():
        if measure[4] and _is_from_pandas(plan, chunk, name):  # whose gaps may have been dropped
            rounding[name] = (*measure[:5], True)

    features = compiled.with_others(features)
    for name, seen in compressed.items():
        inherited[name] = dataclasses.replace(plan.schema[name], image=seen)
    piece = Piece(framed, features, nulls, rounding, spreads, chunk.names, renamed, inherited)
    if known.in_prefix:
        sizes = buffers.row_nbytes(list(compiled.indices.values()), PREFIX_RECORDS)
        for at, column in (part for found in parts.values() for part in found):
            count = len(sizes) if at is None else int(at.searchsorted(len(sizes)))
            sizes[slice(None) if at is None else at[:count]] += column.slice(0, count).row_nbytes()
        piece.row_nbytes = sizes
    if plan.partition_by:
        piece.partitions = keys_of(plan, lists, features, rows)
    return piece


def _conformed(
    plan: Plan, known: Known, name: str, parts: list[Part], rows: int, is_inherited: bool
) -> tuple[ListColumn | None, FeatureTypes]:
    """Return one feature's stored lists, or None if every row is null, and its types."""
    stated = plan.schema.get(name, UNSTATED)
    if (old := plan.stored.get(name)) and not plan.user_schema.get(name, UNSTATED).dtype:
        parts = [appending.as_stored(name, part, old) for part in parts]
    is_dense, is_step = name in plan.partition_by, plan.is_step(name)
    stored, types = conform(parts, rows, stated, known.dtypes.get(name), is_dense, is_step)
    if is_inherited and stated.dtype and not types:
        types = [ValueType(0, stated.dtype, stated.shape, False)]
    if is_inherited and stated.shape is not None:  # the values alone may show a narrower shape
        types = [found._replace(shape=stated.shape) for found in types]
    if stored is None:
        return None, FeatureTypes(types, None)
    first_empty = next((found.row for found in types if found.present and not found.dtype), None)
    return stored, FeatureTypes(types, stored.kind, not stored.typed_from, first_empty)


def _sidecar_rows(plan: Plan, chunk: Chunk) -> pa.Table | None:
    """Join the sidecar rows that came with a dataset's records to the columns in `sidecar=`."""
    table: pa.Table | None = chunk.sidecar
    if not plan.sidecar:
        return table
    from tfrio.writing.sidecar import sidecar_rows

    own = sidecar_rows(chunk, plan.sidecar)
    if table is None:
        return own
    return own.from_arrays(table.columns + own.columns, table.column_names + own.column_names)


def _mark_pandas_gaps(plan: Plan, chunk: Chunk, parts: Parts) -> None:
    """Take NaN as null in a pandas column that is stated to hold integers, as pandas means it."""
    for name in parts.keys() & plan.user_schema.keys():
        for index, (rows, column) in enumerate(parts[name]):
            are_floats = column.dtype in dtypes.FLOATS and not column.shape
            if are_floats and plan.user_schema[name].dtype in dtypes.INTEGERS:
                valid = ~np.isnan(column.values) & (True if column.valid is None else column.valid)
                if not valid.all() and _is_from_pandas(plan, chunk, name):
                    parts[name][index] = Part(rows, column.replace(valid=valid))


def _is_from_pandas(plan: Plan, chunk: Chunk, name: str) -> bool:
    origin = plan.before_rename(name)
    if not (isinstance(chunk, TableChunk) and origin in chunk.table.columns):
        return False
    return is_instance(chunk.table.original(origin), "pandas", "Series")


def _frame(plan: Plan, chunk: Serialized, allocate: Allocate | None) -> Piece:
    if plan.needs_values:
        raise RowError(
            "the record is already serialized, so transform, rename, columns, strict, sidecar, "
            "partition_by and a split's by= cannot apply to it"
        )
    if plan.appends and not chunk.features:
        appending.check_serialized(plan, chunk.payloads)
    sizes = span_sizes(chunk.payloads)
    if sizes.max(initial=0) > framing.MAX_RECORD_BYTES:
        problem = f"the record takes {sizes.max()} bytes, over protobuf's limit of 2 GiB; split it"
        raise RowError(problem, int(sizes.argmax()))
    framed = Framed(*framing.frame(chunk.payloads, allocate))
    return Piece(framed, sidecar=chunk.sidecar, row_nbytes=sizes[:PREFIX_RECORDS].copy())
