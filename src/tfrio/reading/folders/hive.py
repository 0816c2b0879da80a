"""Hive folders when reading: the features that they add, and the files that a filter can skip."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tfrio.codec.decode import with_default
from tfrio.columns.cast import cast
from tfrio.columns.column import Column
from tfrio.errors import RowError, SchemaError
from tfrio.reading.decoding.fields import Fields
from tfrio.reading.decoding.folder_columns import FolderColumn, parsed
from tfrio.reading.files import DataFile
from tfrio.reading.filters import Filter
from tfrio.schema.feature import Feature, Schema, schema_from_json
from tfrio.schema.ragged import Array
from tfrio.storage.sets.find.search import Found
from tfrio.storage.sets.hive import Partition
from tfrio.storage.sets.manifest import Manifest

if TYPE_CHECKING:
    import pyarrow.compute as pc


def _not_in_manifests(found: Found) -> list[Partition]:
    """For each file, the values of its folders that its manifest, if any, knows nothing of."""
    pairs = zip(found.manifests, found.partitions)
    manifests = {id(manifest): manifest for manifest, values in pairs if manifest and values}
    schemas = {key: schema_from_json(manifest.schema) for key, manifest in manifests.items()}
    return [
        {name: text for name, text in values.items() if name not in schemas.get(id(manifest), ())}
        for manifest, values in zip(found.manifests, found.partitions)
    ]


def folder_columns(found: Found) -> list[FolderColumn]:
    """The features that some files may have only in the names of their folders."""
    texts: dict[str, dict[str, str | None]] = {}
    for file, values in zip(found.files, _not_in_manifests(found)):
        for name, text in values.items():
            texts.setdefault(name, {})[file.name] = text
    count = len({file.name for file in found.files}) if texts else 0
    return [FolderColumn(name, own, len(own) == count) for name, own in texts.items()]


def pruner_for(found: Found) -> Pruner | None:
    """None if no file lies in a Hive folder."""
    if not any(found.partitions):
        return None

    # A feature that merely shares a folder's name may differ from it, as a time does from its day.
    def written_by(manifest: Manifest | None, values: Partition) -> Partition:
        return {n: text for n, text in values.items() if manifest and n in manifest.partition_by}

    each = zip(found.files, found.manifests, found.partitions, _not_in_manifests(found))
    return Pruner({f.name: {**added, **written_by(m, values)} for f, m, values, added in each})


class _Dataset(Protocol):
    """A `Reader`."""

    files: Sequence[DataFile]
    given: Fields
    resolved: Fields | None


class Verdict(NamedTuple):
    """For each file, whether a filter may pass any record of it."""

    kept: Array
    names: tuple[str, ...]  # the folders' columns that this rests on

    def holds_for(self, fields: Fields) -> bool:
        """False if records turn out to have these features, which may differ from their folders."""
        return not any(
            name in fields.folders and fields.folders[name].is_held for name in self.names
        )


class _Table(NamedTuple):
    """A row for each distinct combination of the folders' values."""

    columns: dict[str, Column]
    schema: Schema
    known: dict[str, Array]  # False where no folder gives the value
    row_of_file: Array


class Pruner:
    """Tests a filter on the values in the folders' names, without opening any file.

    Args:
        values: By the name of each file, the values that all its records are known to have.
    """

    def __init__(self, values: Mapping[str, Partition]) -> None:
        self._values = values
        self._names = list(dict.fromkeys(name for each in values.values() for name in each))

    def knows(self, names: Iterable[str], reader: _Dataset) -> bool:
        """Whether all these are features of the dataset, and have folders."""
        fields = reader.given
        return all(n in self._names and (n in fields.folders or n in fields.fields) for n in names)

    def _table(self, names: Iterable[str], reader: _Dataset) -> _Table:
        """Columns whose folders cannot be read as their feature's type are left out."""
        fields, names = reader.resolved or reader.given, list(names)
        rows: dict[tuple[tuple[str, str | None], ...], int] = {}
        values = (self._values[file.name] for file in reader.files)
        keys = (tuple((name, each[name]) for name in names if name in each) for each in values)
        row_of_file = np.array([rows.setdefault(key, len(rows)) for key in keys])
        distinct = [dict(key) for key in rows]
        columns, features, known = {}, {}, {}
        for name in names:
            try:
                stored, wanted = _types(name, fields)
                column = parsed(name, [each.get(name) for each in distinct], stored.dtype)
                columns[name] = with_default(cast(column, str(wanted.dtype)), wanted)
            except (RowError, SchemaError):
                continue
            features[name], known[name] = wanted, np.array([name in each for each in distinct])
        return _Table(columns, Schema(features), known, row_of_file)

    def by_filter(self, test: Filter, reader: _Dataset) -> Verdict | None:
        """None unless the folders give every feature that the test needs."""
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
        return Verdict(kept[table.row_of_file], test.names)

    def by_expression(self, expression: pc.Expression, reader: _Dataset) -> Verdict | None:
        """Arrow simplifies the expression for each folder, so it may use other features too."""
        import pyarrow as pa
        import pyarrow.compute as pc
        import pyarrow.dataset as arrow_dataset
        import pyarrow.fs

        from tfrio.columns.to_arrow import arrow_schema, to_arrow

        text = str(expression)
        names = [name for name in self._names if name in text and self.knows([name], reader)]
        table = self._table(names, reader)
        if not table.columns or "FieldPath(" in text:
            return None
        arrays = {name: to_arrow(column) for name, column in table.columns.items()}

        def guarantee(row: int) -> pc.Expression:
            cells = [
                (pc.field(n), array[row]) for n, array in arrays.items() if table.known[n][row]
            ]
            facts = (field == cell if cell.is_valid else field.is_null() for field, cell in cells)
            return functools.reduce(operator.and_, facts, pc.scalar(True))

        rows = range(int(table.row_of_file.max()) + 1)
        # The other features' types may not be known yet. The null type fits most operations.
        types = dict.fromkeys(re.findall(r"[^\s(),]+", text), pa.null())
        fields = reader.resolved or reader.given
        settled = {name: field.wanted for name, field in fields.fields.items() if not field.is_open}
        for field in arrow_schema(Schema({**settled, **table.schema})):
            types[field.name] = field.type
        try:
            # Nothing is read: the paths are only the numbers of the rows.
            stand_in = arrow_dataset.FileSystemDataset.from_paths(
                [str(row) for row in rows],
                pa.schema(types),
                arrow_dataset.IpcFileFormat(),
                pyarrow.fs.LocalFileSystem(),
                [guarantee(row) for row in rows],
            )
            kept = [int(fragment.path) for fragment in stand_in.get_fragments(expression)]
        except pa.ArrowException:
            return None
        return Verdict(np.isin(table.row_of_file, kept), tuple(table.columns))


def _types(name: str, fields: Fields) -> tuple[Feature, Feature]:
    """The type that a folder's name spells, and the one that its feature is read as."""
    field = fields.fields.get(name)
    if name not in fields.folders:
        if field is None or field.wanted.dtype is None or field.wanted.shape != ():
            raise SchemaError(f"{name!r} is not one value")
        return field.stored, field.wanted
    folder: FolderColumn | None = fields.folders[name]
    if folder and folder.feature.dtype is None:
        folder = folder.typed(field.wanted if field else Feature(), is_held=False)
    assert folder is not None
    return folder.feature, folder.feature
