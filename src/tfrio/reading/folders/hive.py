"""Add the features that Hive folders give, and skip the files that a filter rules out."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tfrio.codec.decode import parse, with_default
from tfrio.columns.cast import cast
from tfrio.columns.column import Column
from tfrio.errors import CorruptRecordError, RowError, SchemaError
from tfrio.reading.decoding.fields import Field
from tfrio.reading.decoding.folder_columns import FolderColumn, parsed
from tfrio.reading.decoding.plan import DecodePlan
from tfrio.reading.decoding.resolver import Resolver
from tfrio.reading.files import DataFile, each_file
from tfrio.reading.filters import Filter
from tfrio.schema.feature import Feature, Schema, schema_from_json
from tfrio.schema.ragged import Array
from tfrio.storage.sets.find.search import Found
from tfrio.storage.sets.hive import Partition
from tfrio.storage.sets.listings import Folder, split
from tfrio.storage.stores.base import Location

if TYPE_CHECKING:
    import pyarrow.compute as pc


def _schemas(found: Found) -> list[Schema]:
    """Return the schema in each partitioned file's manifest, and an empty one for other files."""
    pairs = zip(found.manifests, found.partitions)
    manifests = {id(manifest): manifest for manifest, values in pairs if manifest and values}
    schemas = {key: schema_from_json(manifest.schema) for key, manifest in manifests.items()}
    empty = Schema()
    return [schemas.get(id(manifest), empty) for manifest in found.manifests]


def folder_columns(found: Found) -> list[FolderColumn]:
    """Return the features that some files may have only in the names of their folders."""
    texts: dict[str, dict[str, str | None]] = {}
    for file, values, schema in zip(found.files, found.partitions, _schemas(found)):
        for name in (name for name in values if name not in schema):
            texts.setdefault(name, {})[file.name] = values[name]
    count = len({file.name for file in found.files}) if texts else 0
    return [FolderColumn(name, own, len(own) == count) for name, own in texts.items()]


def pruner_for(found: Found) -> Pruner | None:
    """Make a `Pruner`, or return None if no file lies in a Hive folder."""
    return Pruner(found) if any(found.partitions) else None


class _Dataset(Protocol):
    """The part of `Reader` that is used here."""

    files: Sequence[DataFile]
    given: Resolver
    resolved: DecodePlan | None
    workers: int


class KeptFiles(NamedTuple):
    """For each file, whether a filter may pass any of its records."""

    kept: Array
    names: tuple[str, ...]  # the folders' columns that this rests on

    def holds_for(self, fields: DecodePlan) -> bool:
        """Return False if records have these features too, which may differ from their folders."""
        return not any(each.is_held for n, each in fields.folders.items() if n in self.names)


class _Table(NamedTuple):
    """A row for each distinct combination of the folders' values."""

    columns: dict[str, Column]
    schema: Schema
    known: dict[str, Array]  # False where no folder gives the value
    row_of_file: Array


class Pruner:
    """Tests a filter on the values in the folders' names."""

    def __init__(self, found: Found) -> None:
        files = list(zip(found.files, found.manifests, found.partitions, _schemas(found)))
        types = {(n, own[n].dtype) for *_, values, own in files for n in values if n in own}
        counts = collections.Counter(name for name, _ in types)
        # By file, the values that all its records are known to have. `wait=5` may count seconds
        # here and minutes there; and a feature that merely shares a folder's name may differ.
        self._values: dict[str, Partition] = {}
        for file, manifest, values, schema in files:
            keys = manifest.partition_by if manifest else ()
            sure = [n for n in values if counts[n] < 2 and (n in keys or n not in schema)]
            self._values[file.name] = {name: values[name] for name in sure}
        self._names = list(dict.fromkeys(name for each in self._values.values() for name in each))
        self._undescribed = {file.name for file, m, *_ in files if not (m and m.complete)}
        self._held: dict[str, set[str]] = {}  # by file, the folders' features that records have

    def knows(self, names: Iterable[str], reader: _Dataset) -> bool:
        """Return whether all these are features of the dataset, and have folders."""
        fields = reader.given
        return all(n in self._names and (n in fields.folders or n in fields.fields) for n in names)

    def _table(self, names: Sequence[str], reader: _Dataset) -> _Table:
        """Parse the folders' values. Leave out a column that does not fit its feature's type."""
        plan = reader.resolved or reader.given.draft
        rows: dict[tuple[tuple[str, str | None], ...], int] = {}
        values = (self._values[file.name] for file in reader.files)
        keys = (tuple((name, each[name]) for name in names if name in each) for each in values)
        row_of_file = np.array([rows.setdefault(key, len(rows)) for key in keys])
        distinct = [dict(key) for key in rows]
        columns, features, known = {}, {}, {}
        for name in names:
            try:
                stored, wanted = _types(name, plan)
                column = parsed(name, [each.get(name) for each in distinct], stored.dtype)
                columns[name] = with_default(cast(column, str(wanted.dtype)), wanted)
            except (RowError, SchemaError):
                continue
            features[name], known[name] = wanted, np.array([name in each for each in distinct])
        return _Table(columns, Schema(features), known, row_of_file)

    def by_filter(self, test: Filter, reader: _Dataset) -> KeptFiles | None:
        """Test each folder. Return None unless folders give every feature that the test needs."""
        if not test.names or not self.knows(test.names, reader):
            return None
        table = self._table(test.names, reader)
        if len(table.columns) < len(test.names):
            return None
        decided = np.logical_and.reduce(list(table.known.values()))
        rows, kept = np.flatnonzero(decided), ~decided
        if len(rows):
            columns = {name: column.take(rows) for name, column in table.columns.items()}
            try:
                kept[rows] = test.mask(columns, table.schema, len(rows))
            except Exception:  # if records have such values too, it is raised when they are read
                return None
        return self._confirmed(kept[table.row_of_file], test.names, reader)

    def by_expression(self, expression: pc.Expression, reader: _Dataset) -> KeptFiles | None:
        """Have Arrow simplify an expression for each folder. It may use other features too."""
        import pyarrow as pa

        from tfrio.columns.to_arrow import arrow_schema, to_arrow
        from tfrio.conditions.matching import possible_rows

        text = str(expression)
        names = [name for name in self._names if name in text and self.knows([name], reader)]
        table = self._table(names, reader)
        if not table.columns or "FieldPath(" in text:
            return None
        arrays = {name: to_arrow(column) for name, column in table.columns.items()}
        rows = range(int(table.row_of_file.max()) + 1)
        facts = [{n: arrays[n][row] for n in arrays if table.known[n][row]} for row in rows]
        # The other features' types may not be known yet. The null type fits most operations.
        types = dict.fromkeys(re.findall(r"[^\s(),]+", text), pa.null())
        fields = (reader.resolved or reader.given.draft).fields
        settled = {name: field.wanted for name, field in fields.items() if not field.is_open}
        for field in arrow_schema(Schema({**settled, **table.schema})):
            types[field.name] = field.type
        try:
            kept = possible_rows(expression, facts, pa.schema(types))
        except pa.ArrowException:
            return None
        return self._confirmed(np.isin(table.row_of_file, kept), tuple(table.columns), reader)

    def _confirmed(self, kept: Array, names: tuple[str, ...], reader: _Dataset) -> KeptFiles | None:
        """Return None if a file that would be skipped has a record with one of these features.

        A record's own value comes before its folder's, so such a file has to be filtered.
        """
        files = [(f, k) for f, k in zip(reader.files, kept) if f.name in self._undescribed]
        # Spark and Hive leave this marker, and take the folders' columns out of the records.
        is_by_job = functools.cache(lambda root: root and root.look_up(["_SUCCESS"]))
        doubtful = [file for file, is_kept in files if not (is_kept or is_by_job(_root(file)))]
        if new := [file for file in doubtful if file.name not in self._held]:
            found = each_file(lambda file: _held(file, self._names), new, reader.workers)
            self._held.update(zip((file.name for file in new), found))
        held = [self._held[file.name] for file in doubtful]
        if not (reader.given.needs_records or kept.all()):  # no sample will show it to `holds_for`
            held += [_held(file, names, 1) for file in [f for f, is_kept in files if is_kept][:1]]
        return None if any(each.intersection(names) for each in held) else KeptFiles(kept, names)


def _root(file: DataFile) -> Folder | None:
    """Return the folder above a file's Hive folders."""
    place = file.file.location
    return list(split(place)[0].roots())[-1][0] if isinstance(place, Location) else None


def _held(file: DataFile, names: Sequence[str], most_blocks: int | None = None) -> set[str]:
    """Return those of these features that any record of a file has."""
    held: set[str] = set()
    blocks = file.blocks(read_ahead=most_blocks is None)
    with contextlib.suppress(CorruptRecordError, RowError), contextlib.closing(blocks):
        for block in itertools.islice(blocks, most_blocks):
            held.update(parse(block.payloads(), names))
            if len(held) == len(names):
                break
    return held


def _types(name: str, plan: DecodePlan) -> tuple[Feature, Feature]:
    """Return the type that a folder's name spells, and the one that its feature is read as."""
    stored, wanted, *_ = plan.fields.get(name, Field())
    if folder := plan.folders.get(name):
        stored = wanted = folder.feature if folder.feature.dtype else folder.typed(wanted).feature
    elif wanted.dtype is None or wanted.shape != ():
        raise SchemaError(f"{name!r} is not one value")
    return stored, wanted
