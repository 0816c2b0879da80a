"""`encode(plan, chunk)`: the step that runs in parallel, in any thread, process or machine."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfrio._core import framing
from tfrio.codec.encode import Allocate, Framed, Sighting, encode_wires, to_wire
from tfrio.columns import from_any
from tfrio.columns.column import Part, Parts, span_sizes
from tfrio.columns.garbage import fewer_collections
from tfrio.columns.tables import Chunk, Table, is_in_memory
from tfrio.errors import RowError, SchemaError
from tfrio.schema.feature import Feature, Schema, covers, lineage
from tfrio.schema.ragged import Array
from tfrio.writing.inference import carried
from tfrio.writing.options import Options
from tfrio.writing.sources.items import AnyChunk, Records, Serialized

if TYPE_CHECKING:
    from tfrio.writing.split import Split

PREFIX_RECORDS = 1000
UNSTATED = Feature()


class Plan(NamedTuple):
    """What decides the bytes of a record."""

    transform: Any
    columns: tuple[str, ...] | None
    schema: Schema
    split: Split | None
    sidecar: tuple[str, ...]

    @classmethod
    def of(cls, options: Options) -> Plan:
        """The part of the options that workers need."""
        return cls(*(getattr(options, name) for name in cls._fields))

    @property
    def sequence_examples(self) -> bool:
        """Whether the records are SequenceExamples."""
        return any(f.sequence and self.keeps(name) for name, f in self.schema.items())

    def with_features(self, features: Mapping[str, Feature]) -> Plan:
        """The plan, as if these features had been stated."""
        return self._replace(schema=Schema({**self.schema, **features})) if features else self

    def keeps(self, name: str) -> bool:
        """Whether a feature of this name goes into the records."""
        if self.columns is None:
            return not any(covers(side, name) for side in self.sidecar)
        return any(parent in self.columns for parent in lineage(name))

    def named_inputs(self) -> dict[str, tuple[str, ...]]:
        """The options that name columns of the input, and those names."""
        return {
            "transform": tuple(self.transform) if isinstance(self.transform, Mapping) else (),
            "sidecar": self.sidecar,
            "split": (self.split and self.split.by) or (),
        }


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
    """A chunk, encoded."""

    framed: Framed
    features: dict[str, Written] | None = None  # None for records that came serialized
    inputs: list[str] = dataclasses.field(default_factory=list)
    rounded: list[str] = dataclasses.field(default_factory=list)
    labels: Array | None = None
    sidecar: Any = None
    in_slot_at: int | None = None  # where its bytes are, on their way from a worker process
    row_nbytes: Array | None = None  # of the first rows, in the input, while the prefix is open
    # The features that the input brought, as they were written.
    brought: dict[str, Feature] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> int:
        """The number of records."""
        return len(self.framed.crcs)


def encode(plan: Plan, known: Known, chunk: AnyChunk, allocate: Allocate | None = None) -> Piece:
    """Transform, choose, conform and encode a chunk. Raises RowError for a bad value."""
    if isinstance(chunk, Serialized):
        return _frame(plan, chunk, allocate)
    with fewer_collections(len(chunk.names)):
        return _encode(plan, known, chunk, allocate)


def _encode(plan: Plan, known: Known, chunk: Chunk | Records, allocate: Allocate | None) -> Piece:
    columns = _transformed(plan.transform, chunk)
    parts = _chosen(plan, columns)
    brought = _brought(plan, chunk, columns, parts)
    plan = plan.with_features(brought)
    _share_empty_lists(plan, parts)
    wires, features = {}, {}
    for name, found in parts.items():
        try:
            stated = plan.schema.get(name, UNSTATED)
            wire, sightings = to_wire(found, chunk.rows, stated, known.dtypes.get(name))
        except RowError as error:
            raise RowError(error.problem, error.row, name) from None
        if name in brought:
            sightings = carried.as_declared(stated, sightings)
        features[name] = Written(sightings, None, True, 0)
        if wire is not None:
            wires[name], valid = wire, wire.column.valid
            present = chunk.rows if valid is None else int(np.count_nonzero(valid))
            features[name] = Written(sightings, wire.kind, not wire.typed_from, present)
    framed, rounded = encode_wires(wires, chunk.rows, plan.sequence_examples, allocate)
    piece = Piece(framed, features, chunk.names, rounded, brought=brought)
    if known.in_prefix:
        piece.row_nbytes = _first_row_sizes(parts, chunk.rows)
    if plan.split is not None and plan.split.by:
        from tfrio.writing.split import labels_by_key

        keys = {name: _before_transform(chunk, name) for name in plan.split.by}
        piece.labels = labels_by_key(plan.split, chunk.rows, keys)
    if plan.sidecar:
        from tfrio.writing.sidecar import sidecar_rows

        piece.sidecar = sidecar_rows(chunk, plan.sidecar)
    return piece


def _brought(
    plan: Plan, chunk: Chunk | Records, columns: Mapping[str, Any], parts: Parts
) -> dict[str, Feature]:
    """How to write the features of records that were read."""
    features: dict[str, Feature] = {}
    if not chunk.features:
        return features
    for name, found in parts.items():
        column = columns.get(name)
        is_new = not isinstance(column, _Lazy)
        origin = column.name if isinstance(column, _Lazy) else name
        if stored := chunk.features.get(origin):
            kept = carried.after_transform(stored, found) if is_new else stored
            features[name] = carried.completed(plan.schema.get(name, UNSTATED), kept)
    return features


def takes_empty_lists_early(stated: Feature) -> bool:
    """Whether a struct's field gets the struct's empty lists as it is encoded, and not later."""
    if stated.sequence:
        return True
    is_typed = stated.encoding == "raw" or bool(stated.encoding and stated.dtype)
    return is_typed and (stated.shape or (None,))[0] is None


def _share_empty_lists(plan: Plan, parts: Parts) -> None:
    for leaf, stated in plan.schema.items():
        if "/" in leaf and takes_empty_lists_early(stated) and plan.keeps(leaf):
            # A name that is stated is a feature in its own right, and not a struct.
            for parent in (name for name in lineage(leaf)[:-1] if name not in plan.schema):
                found = parts.get(parent, ())
                if empty := [p for p in found if p.column.dtype is None and p.column.splits]:
                    parts[leaf] = [*parts.get(leaf, ()), *empty]


def _frame(plan: Plan, chunk: Serialized, allocate: Allocate | None) -> Piece:
    if plan.transform or plan.columns or any(plan.named_inputs().values()):
        raise RowError(
            "the record is already serialized, so transform, columns, sidecar and a split's by= "
            "cannot apply to it"
        )
    sizes = span_sizes(chunk.payloads)
    if sizes.max(initial=0) > framing.MAX_RECORD_BYTES:
        problem = f"the record takes {sizes.max()} bytes, over protobuf's limit of 2 GiB; split it"
        raise RowError(problem, int(sizes.argmax()))
    framed = Framed(*framing.frame(chunk.payloads, allocate))
    return Piece(framed, row_nbytes=sizes[:PREFIX_RECORDS].copy())


def _before_transform(chunk: Chunk | Records, name: str) -> Any:
    holders = {column: chunk.column(column) for column in chunk.names if covers(column, name)}
    parts = from_any.joined(holders)
    if name not in parts and any(covers(name, leaf) for leaf in (*parts, *chunk.names)):
        raise RowError(
            "a split's key cannot be a struct; name its fields, as parent/child", 0, name
        )
    return parts.get(name, [])


class _Lazy:
    """A chunk's column, which is not read unless it is chosen."""

    __slots__ = ("chunk", "name")

    def __init__(self, chunk: Chunk | Records, name: str) -> None:
        self.chunk, self.name = chunk, name


def _transformed(transform: Any, chunk: Chunk | Records) -> dict[str, Any]:
    if transform is None or isinstance(transform, Mapping):
        columns: dict[str, Any] = {name: _Lazy(chunk, name) for name in chunk.names}
        for name, function in (transform or {}).items():
            if name not in columns:
                continue
            is_ours = hasattr(function, "_digest")
            if not chunk.rows and not is_ours:
                columns[name] = []  # users' functions need not cope with no rows
                continue
            try:
                result = function(chunk.native_column(name))
            except Exception as error:
                if is_ours and isinstance(error, SchemaError | TypeError):
                    problem = getattr(error, "problem", str(error))
                    raise RowError(problem, getattr(error, "row", 0), name) from None
                error.add_note(f"It was raised by the transform of {name!r}.")
                raise
            del columns[name]
            columns |= _checked({name: result}, chunk, f"the transform of {name!r}")
        order = {name: index for index, name in enumerate(chunk.names)}
        return dict(sorted(columns.items(), key=lambda pair: order.get(pair[0], len(order))))
    return _checked(transform(chunk.native()), chunk, "the transform") if chunk.rows else {}


def _checked(result: Any, chunk: Chunk | Records, what: str) -> dict[str, Any]:
    rows = chunk.rows
    if not is_in_memory(result):
        raise SchemaError(f"{what} must return columns or a table, not {type(result).__name__}")
    try:
        table = Table(result)
    except SchemaError as error:
        raise SchemaError(f"{what} must return a value for each row: {error}") from None
    if table.length != rows:
        raise SchemaError(f"{what} must keep the number of rows, but made {table.length} of {rows}")
    return {
        name: column[0:rows] if (origin := chunk.origin(column)) is None else _Lazy(chunk, origin)
        for name, column in table.columns.items()
    }


def _chosen(plan: Plan, columns: dict[str, Any]) -> Parts:
    chosen = set(plan.columns or ())
    parents = {parent for name in chosen for parent in lineage(name)}

    def wanted(name: str) -> bool:
        if plan.columns is None:
            return plan.keeps(name)
        return name in parents or not chosen.isdisjoint(lineage(name))

    parts = from_any.joined(
        {
            n: c.chunk.column(c.name) if isinstance(c, _Lazy) else c
            for n, c in columns.items()
            if wanted(n)
        }
    )
    return {
        leaf: found
        for leaf, found in parts.items()
        if wanted(leaf) and (leaf in chosen or leaf not in parents or _is_untyped(found))
    }


def _is_untyped(parts: list[Part]) -> bool:
    """Empty lists under a struct's name stand for empty lists of all its fields."""
    return all(part.column.dtype is None for part in parts)


def _first_row_sizes(parts: Parts, rows: int) -> Array:
    sizes = np.zeros(min(rows, PREFIX_RECORDS), np.int64)
    for part in (part for found in parts.values() for part in found):
        count = len(sizes) if part.rows is None else int(np.searchsorted(part.rows, len(sizes)))
        where: Any = slice(None) if part.rows is None else part.rows[:count]
        sizes[where] += part.column.slice(0, count).row_nbytes()
    return sizes
