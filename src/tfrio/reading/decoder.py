"""What is to be read from each record, and how: from the manifests, the user and the records."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core.spans import SPAN
from tfrio.codec import decode as from_wire
from tfrio.codec.decode import Cells
from tfrio.columns.column import Column, Part, merge
from tfrio.columns.garbage import fewer_collections
from tfrio.errors import RowError, SchemaError
from tfrio.reading.inference import Census, Tally
from tfrio.schema import dtypes
from tfrio.schema.feature import (
    Feature,
    Schema,
    is_empty_list,
    lineage,
    merge_shapes,
    unknown_names,
)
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
    files: Callable[[], tuple[list[str], Array]] | None = None  # names, and each record's index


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


class SetField(NamedTuple):
    """How one set holds a feature, where the sets that are read together differ."""

    stored: Feature | None  # None if its manifest does not say
    default: Any


def _is_time(feature: Feature) -> bool:
    return feature.dtype is not None and dtypes.is_time(feature.dtype)


def _meaning(stored: Feature) -> tuple[str | None, str | None]:
    """What decides the values that the stored bytes stand for."""
    return stored.encoding, stored.dtype if stored.encoding or _is_time(stored) else None


def _default_in(feature: Feature, dtype: str | None) -> Any:
    """A feature's default, for reading as `dtype`. A time that is a bare count gets its unit."""
    default = feature.default
    if default is None or dtype in (None, feature.dtype) or not _is_time(feature):
        return default
    given, stored = np.array(default), dtypes.storage(str(feature.dtype))
    if given.dtype.kind == "i" and dtypes.is_time(str(dtype)):
        return given.astype(stored)[()]
    return default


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
        default=_default_in(known, stated.dtype) if stated.default is None else stated.default,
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
        self._described = described
        # The features on which sets differ, by set. The last stands for files with no manifest.
        self._by_set: dict[str, list[SetField]] = {}
        self._set_of_file: dict[str, int] = {}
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
            # Raw uint8 values are the bytes as they are, whatever those stand for.
            as_raw = stated[name].encoding == "raw" and stated[name].dtype != "uint8"
            if as_raw and any(s.get(name, _UNKNOWN.stored).encoding == "tensor" for s in described):
                raise SchemaError(
                    f"feature {name!r} was written with encoding='tensor', so it cannot be "
                    "read as 'raw'; leave the encoding out of schema="
                )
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
            if name not in self._stated or earlier is None:
                raise
            merged = self._merged_as_stated(name, earlier.wanted, feature)
        converts = merged.converts or bool(earlier and earlier.converts)
        self.fields[name] = dataclasses.replace(merged, converts=converts)

    def _merged_as_stated(self, name: str, first: Feature, second: Feature) -> Field:
        """A feature whose sets do not agree, but which the user has stated."""
        if _meaning(first) == _meaning(second) or not (first.dtype and second.dtype):
            return Field()
        dtype = self._stated[name].dtype
        loose = (
            first.encoding != second.encoding
            and first.encoding == "tensor"
            and from_wire.is_loose(first)
        )
        if dtype is None or (loose and dtype != "bytes"):
            return merge_features(
                name, first, second
            )  # raises, since what is stated cannot settle it
        try:
            # Each set is decoded as it was stored, so only the shapes have to agree.
            alike = dataclasses.replace(second, dtype=first.dtype, encoding=first.encoding)
            return merge_features(name, first, alike)
        except SchemaError:
            return Field()

    def tell_sets_apart(self, set_of_file: Mapping[str, int | None]) -> None:
        """Let each file's records keep the units, encodings and defaults of their own set.

        Args:
            set_of_file: For each file's name, the place of its schema among those described, or
                None if it has no manifest.
        """
        sets: list[Schema | None] = list(self._described)
        if None in set_of_file.values():
            sets.append(None)
        for name, field in self.fields.items() if len(sets) > 1 else ():
            features = [None if schema is None else schema.get(name) for schema in sets]
            own = [self._set_field(name, feature) for feature in features]
            meanings = {_meaning(self._stored_in(each, field)) for each in own}
            defaults = {repr(each.default) for each in own}
            if meanings == {_meaning(field.stored)} and defaults == {repr(field.wanted.default)}:
                continue
            self._by_set[name] = own
            # The schema shows a default only if it holds for every null.
            fills = [
                each.default
                for each, feature, schema in zip(own, features, sets)
                if schema is not None and (feature is None or feature.nullable)
            ]
            if sets[-1] is not None and len(set(map(repr, fills))) <= 1:
                wanted = dataclasses.replace(field.wanted, default=(fills or [own[0].default])[0])
            elif len(defaults) > 1:
                nullable = any(fill is None for fill in fills)
                wanted = dataclasses.replace(field.wanted, default=None, nullable=nullable)
            else:
                wanted = field.wanted
            self.fields[name] = dataclasses.replace(field, wanted=wanted)
        if self._by_set:
            self._set_of_file = {file: -1 if n is None else n for file, n in set_of_file.items()}

    @property
    def is_as_stored(self) -> bool:
        """Whether the schema describes all of every record, just as it is stored."""
        return self.columns is None and not (self._stated or self.converted or self._by_set)

    def _set_field(self, name: str, feature: Feature | None) -> SetField:
        stated = self._stated.get(name, _UNKNOWN.wanted)
        if feature is None:
            return SetField(None, stated.default)
        own = stated_over(Field(feature, feature), stated)
        default, shape = own.wanted.default, own.wanted.shape or ()
        joint_shape = self.fields[name].wanted.shape or ()
        was_fixed = None in joint_shape and None not in shape and not feature.sequence
        if was_fixed and default is not None and stated.default is None:
            default = np.broadcast_to(
                np.array(default, object), tuple(d or 0 for d in shape)
            ).tolist()
        return SetField(own.stored if feature.dtype else None, default)

    @staticmethod
    def _stored_in(own: SetField, field: Field) -> Feature:
        if own.stored is not None:
            return own.stored
        if _is_time(field.stored) and _is_time(field.wanted):  # a count in the unit that is stated
            return dataclasses.replace(field.stored, dtype=field.wanted.dtype)
        return field.stored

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
            name: self._unpack(name, self._for_census(name), track, payloads.owners)
            if name in self.fields or self._is_chosen(name)
            else None
            for name, track in tracks.items()
        }

    def _for_census(self, name: str) -> Field:
        """How to unpack a feature in the records of all sets at once."""
        field = self.fields.get(name, _UNKNOWN)
        if name in self._by_set:
            stored = [self._stored_in(own, field) for own in self._by_set[name]]
            if any(each.encoding for each in stored) and len(set(map(_meaning, stored))) > 1:
                return _PRESENCE
        return field

    def _unpack(self, name: str, field: Field, track: from_wire.Track, owners: Any) -> Cells:
        if field is _PRESENCE:
            track = track._replace(values={})
        try:
            cells = from_wire.unpack(
                track, field.stored, owners, field.wanted.dtype if field.converts else None
            )
        except RowError as error:
            raise self._explained(name, error) from None
        stored, wanted = field.stored, field.wanted
        if stored.dtype != wanted.dtype and _is_time(stored) and _is_time(wanted):
            return from_wire.as_times(cells, str(stored.dtype))
        return cells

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
            has_defaults = any(own.default is not None for own in self._by_set.get(name, ()))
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
                nullable=wanted.nullable or (tally.present < census.rows and not has_defaults),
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

    def shaped(self, unpacked: Mapping[str, Cells | None], payloads: Payloads) -> dict[str, Column]:
        """The columns of inferred fields. Raises RowError for records that do not fit them."""
        for name, cells in unpacked.items():
            if cells is not None and name not in self.fields:
                row = cells.track.first_row()
                why = "Its manifest is wrong; pass manifest=False" if self.closed else GUESSED
                raise RowError(f"the schema has no such feature. {why}", row, name)
        rows = len(payloads.spans)
        apart = self._set_by_set(payloads) if self._by_set and rows else {}
        return {
            name: apart[name] if name in apart else self._column(name, f, unpacked.get(name), rows)
            for name, f in self.fields.items()
        }

    def _column(self, name: str, field: Field, cells: Cells | None, rows: int) -> Column:
        if cells is None:
            cells = self._unpack(name, field, from_wire.absent(rows, field.wanted.sequence), None)
        try:
            return from_wire.to_column(cells, field.wanted)
        except RowError as error:
            raise self._explained(name, error) from None

    def _set_by_set(self, payloads: Payloads) -> dict[str, Column]:
        """The columns on which the sets differ, with each set's rows decoded by themselves."""
        assert payloads.files is not None
        files, indices = payloads.files()
        sets = np.array([self._set_of_file[file] for file in files])[indices]
        parts: dict[str, list[Part]] = {name: [] for name in self._by_set}
        for number in np.unique(sets).tolist():
            rows = np.flatnonzero(sets == number)
            try:
                tracks = from_wire.parse(payloads.spans[rows], list(parts))
                for name, by_set in self._by_set.items():
                    own, joint = by_set[number], self.fields[name]
                    wanted = dataclasses.replace(joint.wanted, default=own.default)
                    field = Field(self._stored_in(own, joint), wanted, joint.converts)
                    cells = None
                    if name in tracks:
                        cells = self._unpack(name, field, tracks[name], payloads.owners)
                    parts[name].append(Part(rows, self._column(name, field, cells, len(rows))))
            except RowError as error:
                raise RowError(error.problem, int(rows[error.row]), error.feature) from None
        return {name: merge(found, len(sets)) for name, found in parts.items()}

    def no_rows(self) -> dict[str, Column]:
        """Empty columns, of the right types."""
        return self.shaped({}, Payloads(np.zeros(0, SPAN), None, str))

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
            return self.shaped(self.unpack(payloads), payloads)


_UNKNOWN = Field()
_PRESENCE = Field()  # unpacks only which records have the feature


@contextlib.contextmanager
def located(payloads: Payloads) -> Iterator[None]:
    """Turns an error about a row into one that names the file and the record."""
    try:
        yield
    except (RowError, MemoryError) as error:
        if not isinstance(error, RowError):
            error = RowError("decoding from here on takes more memory than there is")
        raise error.at(payloads.place(error.row) if len(payloads.spans) else "no record") from None
