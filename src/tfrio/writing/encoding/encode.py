"""`encode(plan, chunk)`: the step that runs in parallel, in any thread, process or machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfrio._core import framing
from tfrio.codec.encode import Allocate, Framed, Rounding, Sighting, encode_wires, to_wire
from tfrio.columns.cast import nan_as_null
from tfrio.columns.chunks import Chunk, Serialized
from tfrio.columns.column import Part, Parts, span_sizes
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array
from tfrio.system import is_instance
from tfrio.writing.encoding import appending, carried, contract
from tfrio.writing.encoding.selection import select, split_keys
from tfrio.writing.plan import UNSTATED, Plan

if TYPE_CHECKING:
    import pyarrow as pa

    from tfrio.writing.encoding.partition_keys import Keys

# The first records, the "prefix", are those whose values decide each feature's kind.
PREFIX_RECORDS = 1000


class Known(NamedTuple):
    """What the records so far have shown. It saves work, and never changes the output."""

    dtypes: Mapping[str, str]
    in_prefix: bool


class Written(NamedTuple):
    """How one feature stands in a piece."""

    sightings: list[Sighting]
    kind: int | None  # None if every row is null
    typed: bool  # False if its empty lists were written with no kind
    present: int


@dataclasses.dataclass
class Piece:
    """A chunk, encoded, with all that the ordered end of the writer has to know of it."""

    framed: Framed
    features: dict[str, Written] | None = None  # None for records that came serialized
    inputs: list[str] = dataclasses.field(default_factory=list)  # the chunk's columns
    rounding: dict[str, Rounding] = dataclasses.field(default_factory=dict)
    renamed: list[str] = dataclasses.field(default_factory=list)  # names in `rename` that it had
    labels: Array | None = None  # each record's split, if a key decides that
    partitions: Keys | None = None
    sidecar: pa.Table | None = None
    in_slot_at: int | None = None  # where its bytes are, on their way from a worker process
    row_nbytes: Array | None = None  # of the first rows, in the input, while the prefix is open
    # The features that a dataset or loader brought, as they were written.
    brought: dict[str, Feature] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The number of records."""
        return len(self.framed.crcs)


def encode(
    plan: Plan,
    known: Known,
    chunk: Chunk,
    place: Sequence[int],
    allocate: Allocate | None = None,
) -> Piece:
    """Transform, choose, conform and encode a chunk. Raises RowError for a bad value.

    Args:
        place: Numbers that tell this chunk from the write's others, to seed random transforms.
    """
    if isinstance(chunk, Serialized):
        return _frame(plan, chunk, allocate)
    selected = select(plan, chunk, place)
    parts = selected.parts
    brought = carried.input_features(plan, chunk.features or {}, selected.origins, parts)
    plan = plan.with_features(brought)
    _mark_pandas_gaps(plan, chunk, parts)
    contract.apply(plan, parts, chunk.rows)
    wires, features = {}, {}
    for name, found in parts.items():
        try:
            stated = plan.schema.get(name, UNSTATED)
            if (stored := plan.stored.get(name)) and not plan.user_schema.get(name, UNSTATED).dtype:
                found = appending.as_stored(name, found, stored)
            is_key = name in plan.partition_by
            wire, sightings = to_wire(found, chunk.rows, stated, known.dtypes.get(name), is_key)
        except RowError as error:
            raise RowError(error.problem, error.row, name) from None
        if name in brought:
            sightings = _as_declared(stated, sightings)
        features[name] = Written(sightings, None, True, 0)
        if wire is not None:
            wires[name] = wire
            features[name] = Written(sightings, wire.kind, not wire.typed_from, wire.present())
    framed, rounding = encode_wires(wires, chunk.rows, plan.sequence_examples, allocate)
    piece = Piece(framed, features, chunk.names, rounding, selected.renamed, brought=brought)
    if known.in_prefix:
        piece.row_nbytes = _first_row_sizes(parts, chunk.rows)
    if plan.split is not None and plan.split.by:
        from tfrio.transforms.split import labels_by_key

        piece.labels = labels_by_key(plan.split, chunk.rows, split_keys(plan.split.by, chunk))
    if plan.partition_by:
        from tfrio.writing.encoding.partition_keys import keys_of

        seen = {name: written.sightings for name, written in features.items()}
        piece.partitions = keys_of(plan, wires, seen, chunk.rows)
    piece.sidecar = _sidecar_rows(plan, chunk)
    return piece


def _sidecar_rows(plan: Plan, chunk: Chunk) -> pa.Table | None:
    """Join the sidecar rows that came with a dataset's records to the columns in `sidecar=`."""
    table: pa.Table | None = getattr(chunk, "sidecar", None)
    if not plan.sidecar or isinstance(chunk, Serialized):
        return table
    from tfrio.writing.encoding.sidecar_rows import sidecar_rows

    own = sidecar_rows(chunk, plan.sidecar)
    if table is None:
        return own
    return own.from_arrays(table.columns + own.columns, table.column_names + own.column_names)


def _as_declared(feature: Feature, sightings: list[Sighting]) -> list[Sighting]:
    """Sightings with the feature's own shape, where its values alone would show a narrower one."""
    if feature.dtype is not None and not sightings:
        sightings = [Sighting(0, feature.dtype, feature.shape, False)]
    if feature.shape is None:
        return sightings
    return [sighting._replace(shape=feature.shape) for sighting in sightings]


def _mark_pandas_gaps(plan: Plan, chunk: Chunk, parts: Parts) -> None:
    """Take NaN as null in a pandas column that is stated to hold integers, as pandas means it."""
    for name in parts.keys() & plan.user_schema.keys():
        has_floats = any(part.column.dtype in dtypes.FLOATS for part in parts[name])
        if has_floats and plan.user_schema[name].dtype in dtypes.INTEGERS:
            origin = plan.before_rename(name)
            column = chunk.native_column(origin) if origin in chunk.names else None
            if is_instance(column, "pandas", "Series"):
                parts[name] = [Part(part.rows, nan_as_null(part.column)) for part in parts[name]]


def _frame(plan: Plan, chunk: Serialized, allocate: Allocate | None) -> Piece:
    if plan.needs_values:
        raise RowError(
            "the record is already serialized, so transform, rename, columns, strict, sidecar, "
            "partition_by and a split's by= cannot apply to it"
        )
    if plan.appends and not getattr(chunk, "features", None):
        appending.check_serialized(plan, chunk.payloads)
    sizes = span_sizes(chunk.payloads)
    if sizes.max(initial=0) > framing.MAX_RECORD_BYTES:
        problem = f"the record takes {sizes.max()} bytes, over protobuf's limit of 2 GiB; split it"
        raise RowError(problem, int(sizes.argmax()))
    framed = Framed(*framing.frame(chunk.payloads, allocate))
    return Piece(
        framed, sidecar=_sidecar_rows(plan, chunk), row_nbytes=sizes[:PREFIX_RECORDS].copy()
    )


def _first_row_sizes(parts: Parts, rows: int) -> Array:
    sizes = np.zeros(min(rows, PREFIX_RECORDS), np.int64)
    for part in (part for found in parts.values() for part in found):
        count = len(sizes) if part.rows is None else int(np.searchsorted(part.rows, len(sizes)))
        where = slice(None) if part.rows is None else part.rows[:count]
        sizes[where] += part.column.slice(0, count).row_nbytes()
    return sizes
