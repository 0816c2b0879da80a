"""`DecodePlan`: turn a dataset's serialized records into columns, Arrow batches or dicts."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tfrio.codec import decode as general
from tfrio.codec.decode import Cells, Track
from tfrio.codec.typed import KnownFeatures
from tfrio.columns.column import Column, Part, errors_in, merge, text_column
from tfrio.columns.to_numpy import to_rows
from tfrio.errors import RowError
from tfrio.formats.tfds.layouts import AssembledSchema, Layout
from tfrio.reading.decoding.fields import Field, SetField, holds_times, meaning
from tfrio.reading.decoding.folder_columns import FolderColumn
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Feature, Schema, lineage
from tfrio.schema.ragged import Record

if TYPE_CHECKING:
    import pyarrow as pa

# Each feature's values before they have a shape, or None for one that was not chosen.
Unpacked: TypeAlias = dict[str, Cells | None]

GUESSED = (
    "The schema was inferred from the first records; state the feature in schema=, "
    "or call infer_schema() first, which looks at them all"
)
_ABSENT = (
    "the record lacks it, although features.json says that all have it; to allow that, state "
    "Feature(nullable=True) or a default in schema="
)
_UNKNOWN = Field()


@dataclasses.dataclass(frozen=True, eq=False)
class DecodePlan:
    """How to decode each feature. It is compiled on first use, pickles, and serves any thread.

    Usual records take one native call. Others go through `unpack` and `shaped`, which name errors.

    Attributes:
        columns: The features and groups that were asked for, or None for all.
        skips_others: Whether keys that are not in `fields` are passed over.
        closed: Whether the records are known to hold no other features.
        by_set: The features on which the sets differ, as each set holds them.
        set_of_file: Each file's place in those lists.
        layouts: The features that are put together from other keys.
        required: The features that every record must have.
        folders: The features that Hive folders give to records that lack them.
        file_column: The name of an extra feature, which holds each record's file.
        serialized: The name of the one feature, if that is each record's bytes.
    """

    fields: Mapping[str, Field]
    columns: tuple[str, ...] | None = None
    skips_others: bool = False
    closed: bool = False
    by_set: Mapping[str, Sequence[SetField]] = dataclasses.field(default_factory=dict)
    set_of_file: Mapping[str, int] = dataclasses.field(default_factory=dict)
    layouts: Mapping[str, Layout] = dataclasses.field(default_factory=dict)
    required: tuple[str, ...] = ()
    folders: Mapping[str, FolderColumn] = dataclasses.field(default_factory=dict)
    file_column: str | None = None
    serialized: str | None = None

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def schema(self) -> Schema:
        """The features as they are read."""
        extra = {} if self.file_column is None else {self.file_column: Feature("string", ())}
        features = {name: field.wanted for name, field in self.fields.items()} | extra
        features |= {name: folder.feature for name, folder in self.folders.items()}
        return AssembledSchema(features, min(self.layouts)) if self.layouts else Schema(features)

    @functools.cached_property
    def arrow_schema(self) -> pa.Schema:
        """The schema of the batches that `arrow` returns."""
        from tfrio.columns.to_arrow import arrow_schema

        return arrow_schema(self.schema)

    def only(self, names: tuple[str, ...] | None) -> DecodePlan:
        """Return the plan for some features, or for all if `names` is None."""
        if names is None:
            return self
        parts: dict[tuple[str, ...], DecodePlan] = vars(self).setdefault("_parts", {})
        if names not in parts:
            fields = {name: self.fields[name] for name in names if name != self.file_column}
            parts[names] = dataclasses.replace(
                self,
                fields=fields,
                columns=tuple(fields),
                skips_others=True,
                by_set={name: own for name, own in self.by_set.items() if name in fields},
                layouts={name: own for name, own in self.layouts.items() if name in fields},
                required=tuple(name for name in self.required if name in fields),
                folders={name: own for name, own in self.folders.items() if name in fields},
                file_column=self.file_column if self.file_column in names else None,
            )
        return parts[names]

    def with_any_length(self, names: Iterable[str]) -> DecodePlan:
        """Return a plan that no longer guesses that these features have a fixed length."""
        changed = {}
        for name in names:
            field = self.fields.get(name, _UNKNOWN)
            if field.guessed and not field.wanted.sequence:
                changed[name] = field.wanting(shape=(None, *(field.wanted.shape or ())[1:]))
        return dataclasses.replace(self, fields={**self.fields, **changed}) if changed else self

    # Decoding

    @functools.cached_property
    def _native(self) -> KnownFeatures | None:
        if self.by_set or self.layouts or self.serialized:
            return None
        pairs = {name: (field.stored, field.wanted) for name, field in self.fields.items()}
        try:
            return KnownFeatures(pairs, self.skips_others)
        except ValueError:
            return None

    @functools.cached_property
    def _uses_files(self) -> bool:
        """Whether some values come from the names of the records' files."""
        return bool(self.folders) or self.file_column is not None

    def decode(self, payloads: Payloads) -> dict[str, Column]:
        """Decode these records to columns. An error names the file and the record."""
        if self._uses_files:
            payloads = payloads.load()
        columns = self._native.columns(payloads.feed) if self._native else None
        if columns is not None and not (self.required or self._uses_files):
            return columns
        with located(payloads):
            if columns is None:
                return self.shaped(self.unpack(payloads), payloads)
            return self._finished(columns, payloads)

    def arrow(self, payloads: Payloads) -> pa.RecordBatch:
        """Decode these records to an Arrow batch."""
        if self._native and not self._uses_files:
            batch = self._native.arrow(payloads.feed, self.arrow_schema)
            if batch is not None and not any(batch[name].null_count for name in self.required):
                return batch
        from tfrio.columns.to_arrow import record_batch

        return record_batch(self.decode(payloads), self.schema, len(payloads))

    def records(self, payloads: Payloads) -> list[Record]:
        """Decode each of these records to a dict."""
        native = None if self._uses_files else self._native
        found = native.records(payloads.feed) if native else None
        if found is None or any(each[name] is None for name in self.required for each in found):
            return to_records(self.decode(payloads), len(payloads))
        return found

    def no_rows(self) -> dict[str, Column]:
        """Return empty columns of the right types."""
        return self.shaped({}, Payloads.of(()))

    # The general path

    def unpack(self, payloads: Payloads) -> Unpacked:
        """Undo each feature's encoding. This needs no shapes, so inference uses it too."""
        parts = [key for layout in self.layouts.values() for key in layout.keys]
        keys = list(dict.fromkeys([*self.fields, *parts])) if self.skips_others else None
        if self.serialized is None:
            tracks = general.parse(payloads.spans, keys)
        else:
            tracks = {self.serialized: general.whole_records(payloads.spans)}
        assembled: Unpacked = {}
        for name, layout in self.layouts.items():
            own = {key: tracks.pop(key) for key in layout.keys if key in tracks}
            with errors_in(name):
                assembled[name] = layout.cells(own, len(payloads), payloads)
        plain: Unpacked = dict.fromkeys(tracks)
        for name, track in tracks.items():
            field = self.fields.get(name, _UNKNOWN)
            stored = [own.stored_for(field) for own in self.by_set.get(name, ())]
            if any(each.encoding for each in stored) and len(set(map(meaning, stored))) > 1:
                # The sets share no encoding, so this shows only which records have the feature.
                field, track = _UNKNOWN, track._replace(values={})
            if name in self.fields or is_chosen(name, self.columns):
                plain[name] = self._unpack(name, field, track, payloads)
        return plain | assembled

    def _unpack(self, name: str, field: Field, track: Track, owners: object) -> Cells:
        stored, wanted = field.stored, field.wanted
        try:
            cells = general.unpack(track, stored, owners, wanted.dtype if field.converts else None)
        except RowError as error:
            raise self._explained(name, error) from None
        if stored.dtype != wanted.dtype and holds_times(stored) and holds_times(wanted):
            return general.as_times(cells, str(stored.dtype))
        return cells

    def _explained(self, name: str, error: RowError) -> RowError:
        advice = f". {GUESSED}" if self.fields.get(name, _UNKNOWN).guessed else ""
        return RowError(error.problem + advice, error.row, name)

    def shaped(self, unpacked: Unpacked, payloads: Payloads) -> dict[str, Column]:
        """Give unpacked values their types and shapes. Raises RowError for any that do not fit."""
        for name, cells in unpacked.items():
            if cells is not None and name not in self.fields:
                why = "Its manifest is wrong; pass manifest=False" if self.closed else GUESSED
                row = cells.track.first_row()
                raise RowError(f"the schema has no such feature. {why}", row, name)
        rows = len(payloads)
        apart = self._set_by_set(payloads) if self.by_set and rows else {}
        columns = {
            name: apart[name] if name in apart else self._column(name, f, unpacked.get(name), rows)
            for name, f in self.fields.items()
        }
        return self._finished(columns, payloads)

    def _column(self, name: str, field: Field, cells: Cells | None, rows: int) -> Column:
        if cells is None:
            cells = self._unpack(name, field, general.absent(rows, field.wanted.sequence), None)
        try:
            return general.to_column(cells, field.wanted)
        except RowError as error:
            raise self._explained(name, error) from None

    def _set_by_set(self, payloads: Payloads) -> dict[str, Column]:
        """Decode the features on which the sets differ, each set's rows by themselves."""
        origins = payloads.origins()
        sets = np.array([self.set_of_file[name] for name in origins.names])[origins.files]
        parts: dict[str, list[Part]] = {name: [] for name in self.by_set}
        for number in np.unique(sets).tolist():
            rows = np.flatnonzero(sets == number)
            with errors_in(row=rows.item):
                tracks = general.parse(payloads.spans[rows], list(parts))
                for name, by_set in self.by_set.items():
                    own, joint = by_set[number], self.fields[name]
                    default = None if name in self.folders else own.default
                    field = joint.wanting(default=default)._replace(stored=own.stored_for(joint))
                    track = tracks.get(name)
                    cells = track and self._unpack(name, field, track, payloads)
                    parts[name].append(Part(rows, self._column(name, field, cells, len(rows))))
        return {name: merge(found, len(sets)) for name, found in parts.items()}

    def _finished(self, columns: dict[str, Column], payloads: Payloads) -> dict[str, Column]:
        """Check the required features, and add those that the records' files give."""
        for name in self.required:
            valid = columns[name].valid
            if valid is not None and not valid.all():
                raise RowError(_ABSENT, int(valid.argmin()), name)
        if not self._uses_files:
            return columns
        origins = payloads.origins()
        for name, folder in self.folders.items():
            columns[name] = folder.filled(columns[name], origins)
        if self.file_column is not None:
            names = [name.encode(errors="backslashreplace") for name in origins.names]
            columns[self.file_column] = text_column("string", names).take(origins.files)
        return columns


def is_chosen(name: str, columns: Sequence[str] | None) -> bool:
    """Tell whether `columns=` asks for this feature, by its own name or by a group's."""
    return columns is None or any(parent in columns for parent in lineage(name))


def to_records(columns: Mapping[str, Column], count: int) -> list[Record]:
    """Turn columns, of which there may be none, into a dict for each row."""
    rows = zip(*map(to_rows, columns.values())) if columns else [()] * count
    return [dict(zip(columns, row)) for row in rows]


@contextlib.contextmanager
def located(payloads: Payloads) -> Iterator[None]:
    """Turn an error about a row into one that names the file and the record."""
    try:
        yield
    except (RowError, MemoryError) as error:
        if not isinstance(error, RowError):
            error = RowError("decoding from here on takes more memory than there is")
        raise error.at(payloads.place(error.row) if len(payloads) else "no record") from None
