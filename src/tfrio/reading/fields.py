"""What is to be read from each record, and how: from the manifests, the user and the records."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tfrio.errors import RowError, SchemaError
from tfrio.reading.census import Census, Tally
from tfrio.schema import dtypes, from_wire
from tfrio.schema.column import Column
from tfrio.schema.feature import (
    Feature,
    Schema,
    is_empty_list,
    lineage,
    merge_shapes,
    unknown_names,
)
from tfrio.schema.from_wire import Cells
from tfrio.schema.garbage import fewer_collections
from tfrio.schema.ragged import Array

GUESSED = (
    "The schema was inferred from the first records; state the feature in schema=, "
    "or call infer_schema() first, which looks at them all"
)


class Payloads(NamedTuple):
    """Serialized records."""

    spans: Array
    owners: Any
    place: Callable[[int], str]  # names one of them, for an error


@dataclasses.dataclass(frozen=True)
class Field:
    """How to read one feature. In either of the two, None is what is still to be inferred."""

    stored: Feature = dataclasses.field(default_factory=Feature)
    wanted: Feature = dataclasses.field(default_factory=Feature)
    converts: bool = False  # the dtype was stated, so lists of any kind are converted to it
    guessed: bool = False

    @property
    def is_open(self) -> bool:
        """Whether the records have to be looked at."""
        return self.wanted.dtype is None or self.wanted.shape is None


def merge_features(name: str, first: Feature, second: Feature) -> Field:
    """One feature of two sets that are read together."""
    dtype = first.dtype or second.dtype
    if first.dtype and second.dtype:
        dtype = dtypes.promote(first.dtype, second.dtype)
        if first.encoding and first.dtype != second.dtype:
            dtype = None
    shape = merge_shapes(first.shape, second.shape, freely=first.encoding == "tensor")
    if not (first.dtype and second.dtype):  # nothing but nulls says nothing of the shape
        shape = first.shape if first.dtype else second.shape
    unshaped = (
        shape is None and None not in (first.shape, second.shape) and first.encoding != "tensor"
    )
    if (
        (first.encoding, first.sequence) != (second.encoding, second.sequence)
        or (dtype is None and first.dtype)
        or unshaped
    ):
        raise SchemaError(
            f"feature {name!r} is {first!r} in one set and {second!r} in another; read them apart, "
            "state it in schema=, or leave it out with columns="
        )
    merged = dataclasses.replace(
        first,
        dtype=dtype,
        shape=shape,
        nullable=first.nullable or second.nullable,
        _unset_is_empty=first._unset_is_empty or second._unset_is_empty,
    )
    kinds = {dtypes.kind_of(f.dtype) for f in (first, second) if f.dtype}
    return Field(merged, merged, converts=len(kinds) > 1)


def stated_over(field: Field | None, stated: Feature) -> Field:
    """What the user stated, over what a manifest says."""
    if field is None:
        return Field(stated, stated, converts=stated.dtype is not None)
    known = field.wanted
    as_bytes = stated.dtype == "bytes" and not stated.encoding and known.dtype not in dtypes.TEXT
    if as_bytes or stated.encoding not in (None, known.encoding):
        return stated_over(None, dataclasses.replace(stated, nullable=known.nullable))
    wanted = dataclasses.replace(
        known,
        dtype=stated.dtype or known.dtype,
        shape=known.shape if stated.shape is None else stated.shape,
        sequence=known.sequence or stated.sequence,
        default=known.default if stated.default is None else stated.default,
        nullable=known.nullable or stated.nullable,
    )
    if field.stored.dtype is None:
        return Field(wanted, wanted, converts=wanted.dtype is not None)
    return Field(field.stored, wanted, field.converts)


class Fields:
    """The features to read. Picklable.

    Attributes:
        columns: The names that were asked for, or None for all.
        closed: Whether the records are known to hold no other features.
    """

    def __init__(
        self,
        described: Sequence[Schema],
        complete: bool,
        stated: Schema,
        columns: tuple[str, ...] | None,
    ) -> None:
        self.columns, self.closed, self._stated = columns, complete, stated
        self.fields: dict[str, Field] = {}
        for schema in described:
            for name, feature in schema.items():
                if self._is_chosen(name):
                    self._add_described(name, feature)
        for name, field in self.fields.items():
            if not all(name in schema for schema in described):
                nullable = dataclasses.replace(field.wanted, nullable=True)
                self.fields[name] = dataclasses.replace(field, wanted=nullable)
        if complete:
            self._check_names({name for schema in described for name in schema})
        self._reinterpreted = False
        for name in filter(self._is_chosen, stated):
            known = self.fields.get(name)
            field = self.fields[name] = stated_over(known, stated[name])
            self._reinterpreted |= field.is_open and (not known or field.stored is not known.stored)

    def _add_described(self, name: str, feature: Feature) -> None:
        earlier = self.fields.get(name)
        try:
            merged = (
                merge_features(name, earlier.wanted, feature)
                if earlier
                else Field(feature, feature)
            )
        except SchemaError:
            if name not in self._stated:
                raise
            merged = Field()
        converts = merged.converts or bool(earlier and earlier.converts)
        self.fields[name] = dataclasses.replace(merged, converts=converts)

    def _is_chosen(self, name: str) -> bool:
        return self.columns is None or any(parent in self.columns for parent in lineage(name))

    def _check_names(self, present: Iterable[str], cure: str = "") -> None:
        present = list(present)
        covered = {parent for name in present for parent in lineage(name)}
        # A feature with a stated dtype may be absent: it is null, or its default.
        covered |= {name for name, feature in self._stated.items() if feature.dtype}
        for option, names in (("columns", self.columns or ()), ("schema", self._stated)):
            if missing := [name for name in names if name not in covered and self._is_chosen(name)]:
                raise SchemaError(f"{unknown_names(option, missing, sorted(present))}{cure}")

    @property
    def needs_records(self) -> bool:
        """Whether anything is left that only the records can tell."""
        if self.closed:
            return self._reinterpreted
        return not self._is_exact or any(field.is_open for field in self.fields.values())

    @property
    def _is_exact(self) -> bool:
        """Whether the names to decode are known, and all others can be passed over."""
        return self.columns is not None and (
            self.closed or all(name in self.fields for name in self.columns)
        )

    @property
    def converted(self) -> set[str]:
        """The features whose lists may be of any kind."""
        return {name for name, field in self.fields.items() if field.converts}

    def unpack(self, payloads: Payloads) -> dict[str, Cells | None]:
        """Each feature's cells, or None if it was not chosen. Raises RowError."""
        tracks = from_wire.parse(payloads.spans, list(self.fields) if self._is_exact else None)
        return {
            name: self._unpack(name, track, payloads.owners)
            if name in self.fields or self._is_chosen(name)
            else None
            for name, track in tracks.items()
        }

    def _unpack(self, name: str, track: from_wire.Track, owners: Any) -> Cells:
        field = self.fields.get(name, _UNKNOWN)
        try:
            return from_wire.unpack(
                track, field.stored, owners, field.wanted.dtype if field.converts else None
            )
        except RowError as error:
            raise self._explained(name, error) from None

    def _explained(self, name: str, error: RowError) -> RowError:
        guessed = name in self.fields and self.fields[name].guessed
        return RowError(
            f"{error.problem}. {GUESSED}" if guessed else error.problem, error.row, name
        )

    def inferred(self, census: Census) -> Fields:
        """These fields, with whatever was open taken from the records that were counted."""
        if census.rows and not self.closed:
            self._check_names(census.names, "" if census.is_whole else f". {GUESSED}")
        fields = {}
        for name in [*self.fields, *sorted(set(census.tallies) - set(self.fields))]:
            field, tally = self.fields.get(name, _UNKNOWN), census.tallies.get(name, Tally())
            wanted = field.wanted
            fallback = "float32" if wanted.encoding else tally.hint or "bytes"
            any_rank = wanted.encoding == "tensor"
            shape = tally.shapes[0] if tally.shapes else None if any_rank else ()
            shape = shape if wanted.shape is None else wanted.shape
            if is_empty_list(wanted.default) and shape and not wanted.sequence:
                shape = (None, *shape[1:])
            wanted = dataclasses.replace(
                wanted,
                dtype=wanted.dtype or tally.dtype or fallback,
                shape=shape,
                sequence=wanted.sequence or tally.sequence,
                nullable=wanted.nullable or tally.present < census.rows,
            )
            stored = field.stored if field.stored.dtype else wanted
            guessed = field.is_open and census.rows > 0 and not census.is_whole
            fields[name] = Field(stored, wanted, field.converts, guessed)
        order = {name: index for index, name in enumerate(self.columns or ())}
        ranks = {n: min(order.get(parent, len(order)) for parent in lineage(n)) for n in fields}
        result = copy.copy(self)
        result.fields = {name: fields[name] for name in sorted(fields, key=ranks.__getitem__)}
        result.closed = self.closed or census.is_whole
        return result

    @property
    def schema(self) -> Schema:
        """The features as they are read."""
        return Schema({name: field.wanted for name, field in self.fields.items()})

    def shaped(self, unpacked: Mapping[str, Cells | None], rows: int) -> dict[str, Column]:
        """The columns of inferred fields. Raises RowError for records that do not fit them."""
        for name, cells in unpacked.items():
            if cells is not None and name not in self.fields:
                track = cells.track
                row = int(
                    (
                        track.kinds != dtypes.ABSENT if track.steps is None else track.steps >= 0
                    ).argmax()
                )
                why = "Its manifest is wrong; pass manifest=False" if self.closed else GUESSED
                raise RowError(f"the schema has no such feature. {why}", row, name)
        columns = {}
        for name, field in self.fields.items():
            found = unpacked.get(name) or self._unpack(
                name, from_wire.absent(rows, field.wanted.sequence), None
            )
            try:
                columns[name] = from_wire.to_column(found, field.wanted)
            except RowError as error:
                raise self._explained(name, error) from None
        return columns

    def no_rows(self) -> dict[str, Column]:
        """Empty columns, of the right types."""
        return self.shaped({}, 0)

    def states_all(self, names: Iterable[str]) -> bool:
        """Whether these features need no inference."""
        return not any(self.fields.get(name, _UNKNOWN).is_open for name in [*names, *self.fields])

    def with_any_length(self, names: Iterable[str]) -> Fields:
        """These fields, no longer guessing that the named ones have a fixed length."""
        result = copy.copy(self)
        result.fields = dict(self.fields)
        for name in names:
            field = self.fields[name]
            if field.guessed and not field.wanted.sequence:
                wanted = dataclasses.replace(
                    field.wanted, shape=(None, *(field.wanted.shape or ())[1:])
                )
                result.fields[name] = dataclasses.replace(field, wanted=wanted)
        return result

    def decode(self, payloads: Payloads) -> dict[str, Column]:
        """The columns of these records."""
        with located(payloads), fewer_collections(len(self.fields)):
            return self.shaped(self.unpack(payloads), len(payloads.spans))


_UNKNOWN = Field()


@contextlib.contextmanager
def located(payloads: Payloads) -> Iterator[None]:
    """Turns an error about a row into one that names the file and the record."""
    try:
        yield
    except (RowError, MemoryError) as error:
        if not isinstance(error, RowError):
            error = RowError("decoding from here on takes more memory than there is")
        raise error.at(payloads.place(error.row) if len(payloads.spans) else "no record") from None
