"""What is to be read from each record, and how: from the manifests, the user and the records."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from tfrio.codec import decode as from_wire
from tfrio.codec.decode import Cells
from tfrio.codec.typed import KnownFeatures
from tfrio.columns.column import Column, Part, merge, text_column
from tfrio.columns.to_numpy import detached, to_rows
from tfrio.errors import RowError, SchemaError
from tfrio.formats.tfds.layouts import AssembledSchema, Layout
from tfrio.reading.decoding.folder_columns import FolderColumn
from tfrio.reading.decoding.inference import Observed, Survey
from tfrio.reading.decoding.merging import (
    Field,
    SetField,
    holds_times,
    meaning,
    merge_features,
    stated_over,
)
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Feature, Schema, is_empty_list, lineage, unknown_names
from tfrio.schema.ragged import Record

GUESSED = (
    "The schema was inferred from the first records; state the feature in schema=, "
    "or call infer_schema() first, which looks at them all"
)
_UNDESCRIBED = {
    "manifest": "Its manifest is wrong; pass manifest=False",
    "features.json": "features.json does not list it; choose those that it does with columns=",
}
_ABSENT = (
    "the record lacks it, although features.json says that all have it; to allow that, state "
    "Feature(nullable=True) or a default in schema="
)


class Fields:
    """The features to read. Picklable.

    Attributes:
        columns: The names that were asked for, or None for all.
        closed: Whether the records are known to hold no other features.
        file_column: The name of an extra feature, which holds each record's file.
        folders: The features that Hive folders give to records that lack them.
        described_by: What describes the features, for messages.
    """

    def __init__(
        self,
        described: Sequence[Schema],
        complete: bool,
        stated: Schema,
        columns: tuple[str, ...] | None,
        folders: Iterable[FolderColumn] = (),
    ) -> None:
        self._described = described
        # The features on which sets differ, by set. The last stands for files with no manifest.
        self._by_set: dict[str, list[SetField]] = {}
        self._set_of_file: dict[str, int] = {}
        self.columns, self.closed, self._stated = columns, complete, stated
        self.fields: dict[str, Field] = {}
        self.file_column: str | None = None
        self.folders = {each.name: each for each in folders if self._is_chosen(each.name)}
        self.described_by = "manifest"
        self._layouts: dict[str, Layout] = {}  # of features that are put together from other keys
        self._required: list[str] = []  # features that every record must have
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

    def __getstate__(self) -> dict[str, object]:
        # Copies come through here too, and a copy is made in order to be changed.
        return {key: value for key, value in vars(self).items() if key not in ("_known", "_parts")}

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
        if meaning(first) == meaning(second) or not (first.dtype and second.dtype):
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
            meanings = {meaning(self._stored_in(each, field)) for each in own}
            defaults = {repr(each.default) for each in own}
            if meanings == {meaning(field.stored)} and defaults == {repr(field.wanted.default)}:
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

    def follow_tfds(self, layouts: Mapping[str, Layout]) -> None:
        """Take the features for TFDS's: they have these layouts, and no nulls unless optional."""
        self.described_by = "features.json"
        self._layouts = {name: layout for name, layout in layouts.items() if name in self.fields}
        self._required = [
            name
            for name, field in self.fields.items()
            if self._described[0].get(name, _UNKNOWN.stored).dtype
            and not field.wanted.nullable
            and field.wanted.default is None
        ]

    @property
    def is_as_stored(self) -> bool:
        """Whether the schema describes all of every record, just as it is stored."""
        changes = self._stated or self.converted or self._by_set or self.file_column
        return self.columns is None and not (changes or self._layouts or self.folders)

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
        if holds_times(field.stored) and holds_times(
            field.wanted
        ):  # a count in the unit that is stated
            return dataclasses.replace(field.stored, dtype=field.wanted.dtype)
        return field.stored

    def _is_chosen(self, name: str) -> bool:
        return self.columns is None or any(parent in self.columns for parent in lineage(name))

    def _check_names(self, present: Iterable[str], cure: str = "") -> None:
        present = list({*present, *self.folders})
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
        parts = [key for layout in self._layouts.values() for key in layout.keys]
        keys = list(dict.fromkeys([*self.fields, *parts])) if self._is_exact else None
        tracks = from_wire.parse(payloads.spans, keys)
        assembled: dict[str, Cells | None] = {}
        for name, layout in self._layouts.items():
            own = {key: tracks.pop(key) for key in layout.keys if key in tracks}
            try:
                assembled[name] = layout.cells(own, len(payloads), payloads)
            except RowError as error:
                raise from_wire.named(name, error) from None
        plain = {
            name: self._unpack(name, self._for_survey(name), track, payloads)
            if name in self.fields or self._is_chosen(name)
            else None
            for name, track in tracks.items()
        }
        return plain | assembled

    def _for_survey(self, name: str) -> Field:
        """How to unpack a feature in the records of all sets at once."""
        field = self.fields.get(name, _UNKNOWN)
        if name in self._by_set:
            stored = [self._stored_in(own, field) for own in self._by_set[name]]
            if any(each.encoding for each in stored) and len(set(map(meaning, stored))) > 1:
                return _PRESENCE
        return field

    def _unpack(self, name: str, field: Field, track: from_wire.Track, owners: object) -> Cells:
        if field is _PRESENCE:
            track = track._replace(values={})
        try:
            cells = from_wire.unpack(
                track, field.stored, owners, field.wanted.dtype if field.converts else None
            )
        except RowError as error:
            raise self._explained(name, error) from None
        stored, wanted = field.stored, field.wanted
        if stored.dtype != wanted.dtype and holds_times(stored) and holds_times(wanted):
            return from_wire.as_times(cells, str(stored.dtype))
        return cells

    def _explained(self, name: str, error: RowError) -> RowError:
        guessed = name in self.fields and self.fields[name].guessed
        return RowError(
            f"{error.problem}. {GUESSED}" if guessed else error.problem, error.row, name
        )

    def inferred(self, survey: Survey) -> Fields:
        """These fields, with whatever was open taken from the records that were counted."""
        if survey.rows and not self.closed:
            self._check_names(survey.names, "" if survey.is_whole else f". {GUESSED}")
        fields = {}
        for name in [*self.fields, *sorted(set(survey.features) - set(self.fields))]:
            field, observed = self.fields.get(name, _UNKNOWN), survey.features.get(name, Observed())
            wanted = field.wanted
            fallback = "float32" if wanted.encoding else observed.hint or "bytes"
            has_defaults = any(own.default is not None for own in self._by_set.get(name, ()))
            any_rank = wanted.encoding == "tensor"
            shape = observed.shapes[0] if observed.shapes else None if any_rank else ()
            shape = shape if wanted.shape is None else wanted.shape
            if is_empty_list(wanted.default) and shape and not wanted.sequence:
                shape = (None, *shape[1:])
            wanted = dataclasses.replace(
                wanted,
                dtype=wanted.dtype or observed.dtype or fallback,
                shape=shape,
                sequence=wanted.sequence or observed.sequence,
                nullable=wanted.nullable or (observed.present < survey.rows and not has_defaults),
            )
            stored = field.stored if field.stored.dtype else wanted
            guessed = field.is_open and survey.rows > 0 and not survey.is_whole
            fields[name] = Field(stored, wanted, field.converts, guessed)
        folders = {}
        for name, folder in self.folders.items():
            is_held = name in survey.features or any(name in each for each in self._described)
            wanted = fields[name].wanted if is_held else self._stated.get(name, Feature())
            if (typed := folder.typed(wanted, is_held)) is not None:
                # The default comes last, for what neither a record nor its folder has.
                wanted = dataclasses.replace(typed.feature, default=None)
                known = fields[name] if is_held else Field(wanted, wanted, converts=True)
                folders[name], fields[name] = typed, dataclasses.replace(known, wanted=wanted)
        order = {name: index for index, name in enumerate(self.columns or ())}
        ranks = {n: min(order.get(parent, len(order)) for parent in lineage(n)) for n in fields}
        result = copy.copy(self)
        result.fields = {name: fields[name] for name in sorted(fields, key=ranks.__getitem__)}
        result.folders = folders
        result.closed = self.closed or survey.is_whole
        if self.file_column in result.fields:
            raise SchemaError(f"file_column={self.file_column!r} is already a feature's name")
        return result

    @property
    def schema(self) -> Schema:
        """The features as they are read."""
        extra = {} if self.file_column is None else {self.file_column: Feature("string", ())}
        features = {name: field.wanted for name, field in self.fields.items()} | extra
        features |= {name: folder.feature for name, folder in self.folders.items()}
        return AssembledSchema(features, min(self._layouts)) if self._layouts else Schema(features)

    def shaped(self, unpacked: Mapping[str, Cells | None], payloads: Payloads) -> dict[str, Column]:
        """The columns of inferred fields. Raises RowError for records that do not fit them."""
        for name, cells in unpacked.items():
            if cells is not None and name not in self.fields:
                row = cells.track.first_row()
                why = _UNDESCRIBED[self.described_by] if self.closed else GUESSED
                raise RowError(f"the schema has no such feature. {why}", row, name)
        rows = len(payloads)
        apart = self._set_by_set(payloads) if self._by_set and rows else {}
        columns = {
            name: apart[name] if name in apart else self._column(name, f, unpacked.get(name), rows)
            for name, f in self.fields.items()
        }
        return self._finished(columns, payloads)

    def _finished(self, columns: dict[str, Column], payloads: Payloads) -> dict[str, Column]:
        """Check the decoded columns, and add what the records' files tell."""
        for name in self._required:
            valid = columns[name].valid
            if valid is not None and not valid.all():
                raise RowError(_ABSENT, int(valid.argmin()), name)
        if not self.folders and self.file_column is None:
            return columns
        origins = payloads.origins()
        for name, folder in self.folders.items():
            columns[name] = folder.filled(columns[name], origins)
        if self.file_column is not None:
            names = [name.encode(errors="backslashreplace") for name in origins.names]
            columns[self.file_column] = text_column("string", names).take(origins.files)
        return columns

    def _column(self, name: str, field: Field, cells: Cells | None, rows: int) -> Column:
        if cells is None:
            cells = self._unpack(name, field, from_wire.absent(rows, field.wanted.sequence), None)
        try:
            return from_wire.to_column(cells, field.wanted)
        except RowError as error:
            raise self._explained(name, error) from None

    def _set_by_set(self, payloads: Payloads) -> dict[str, Column]:
        """The columns on which the sets differ, with each set's rows decoded by themselves."""
        origins = payloads.origins()
        sets = np.array([self._set_of_file[name] for name in origins.names])[origins.files]
        parts: dict[str, list[Part]] = {name: [] for name in self._by_set}
        for number in np.unique(sets).tolist():
            rows = np.flatnonzero(sets == number)
            try:
                tracks = from_wire.parse(payloads.spans[rows], list(parts))
                for name, by_set in self._by_set.items():
                    own, joint = by_set[number], self.fields[name]
                    default = None if name in self.folders else own.default
                    wanted = dataclasses.replace(joint.wanted, default=default)
                    field = Field(self._stored_in(own, joint), wanted, joint.converts)
                    cells = None
                    if name in tracks:
                        cells = self._unpack(name, field, tracks[name], payloads)
                    parts[name].append(Part(rows, self._column(name, field, cells, len(rows))))
            except RowError as error:
                raise RowError(error.problem, int(rows[error.row]), error.feature) from None
        return {name: merge(found, len(sets)) for name, found in parts.items()}

    def no_rows(self) -> dict[str, Column]:
        """Empty columns, of the right types."""
        return self.shaped({}, Payloads.of(()))

    def states_all(self, names: Iterable[str]) -> bool:
        """Whether these features need no inference."""
        return not any(self.fields.get(name, _UNKNOWN).is_open for name in [*names, *self.fields])

    def with_any_length(self, names: Iterable[str]) -> Fields:
        """These fields, no longer guessing that the named ones have a fixed length."""
        result = copy.copy(self)
        result.fields = dict(self.fields)
        for name in names:
            field = self.fields.get(name, _UNKNOWN)
            if field.guessed and not field.wanted.sequence:
                wanted = dataclasses.replace(
                    field.wanted, shape=(None, *(field.wanted.shape or ())[1:])
                )
                result.fields[name] = dataclasses.replace(field, wanted=wanted)
        return result

    def only(self, names: tuple[str, ...] | None) -> Fields:
        """Some of these inferred fields, or for None all. The other features are passed over."""
        if names is None:
            return self
        parts: dict[tuple[str, ...], Fields] = vars(self).setdefault("_parts", {})
        if names not in parts:
            part = copy.copy(self)
            part.fields = {name: self.fields[name] for name in names if name != self.file_column}
            part.columns = tuple(part.fields)
            part.file_column = self.file_column if self.file_column in names else None
            part._by_set = {name: own for name, own in self._by_set.items() if name in names}
            part._layouts = {name: own for name, own in self._layouts.items() if name in names}
            part.folders = {name: own for name, own in self.folders.items() if name in names}
            part._required = [name for name in self._required if name in names]
            parts[names] = part
        return parts[names]

    @property
    def plain_bytes(self) -> list[str]:
        """The features whose values reach the user just as they are stored."""
        return [
            name
            for name, field in self.fields.items()
            if meaning(field.stored) == (None, None)
            and field.stored.dtype == field.wanted.dtype == "bytes"
            and name not in self._by_set
            and name not in self._layouts
            and name not in self.folders
        ]

    @functools.cached_property
    def _known(self) -> KnownFeatures:
        pairs = {name: (field.stored, field.wanted) for name, field in self.fields.items()}
        return KnownFeatures({} if self._by_set or self._layouts else pairs, self._is_exact)

    def decode(self, payloads: Payloads) -> dict[str, Column]:
        """The columns of these records. One with large values comes with objects, not spans."""
        columns = self._known.columns(payloads.spans, payloads)
        if columns is None:
            with located(payloads):
                columns = self.shaped(self.unpack(payloads), payloads)
        elif self._required or self.folders or self.file_column is not None:
            with located(payloads):
                self._finished(columns, payloads)
        if large := payloads.large_values():
            columns = {name: detached(column, large) for name, column in columns.items()}
        return columns

    def records(self, payloads: Payloads) -> list[Record]:
        """Each of these records as a dict."""
        found = None if self.file_column or self.folders else self._known.records(payloads.spans)
        if found and any(record[name] is None for name in self._required for record in found):
            found = None
        return to_records(self.decode(payloads), len(payloads)) if found is None else found


def to_records(columns: Mapping[str, Column], count: int) -> list[Record]:
    """The rows of some columns, of which there may be none."""
    rows = zip(*map(to_rows, columns.values())) if columns else [()] * count
    return [dict(zip(columns, row)) for row in rows]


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
        raise error.at(payloads.place(error.row) if len(payloads) else "no record") from None
