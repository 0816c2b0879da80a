"""Turn the values in the names of Hive folders into typed Arrow columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import pyarrow as pa

from tfrio.columns.tables import Table
from tfrio.errors import SchemaError
from tfrio.formats.stored import StoredFile
from tfrio.formats.text.cells import strings
from tfrio.formats.text.column_types import ColumnTypes, Evidence, TextColumn
from tfrio.formats.text.kinds import Kind, family
from tfrio.formats.text.options import CsvOptions
from tfrio.storage.sets.hive import Partition

# Hive has one spelling of null, so `country=NA` is text.
_OPTIONS = CsvOptions(missing=())


def typed_values(
    name: str, texts: Sequence[str | None], dtype: str | None, place: Callable[[int], str]
) -> pa.Array:
    """Type folders' values as a CSV column would be typed, but keep ambiguous ones as text.

    Args:
        dtype: What to parse them as, if that is known. They come in the widest type of its kind.
        place: Names a value's file, for an error.
    """
    text, stated = strings(texts), family(dtype)
    cells = TextColumn(text, (name,), stated, _OPTIONS, place)
    types = ColumnTypes({(name,): Evidence(cells.observe(Kind.NONE), stated)})
    if stated:
        types.with_example(cells).check()
    return text if types.formats[name,].doubt else cells.values(types)


def _cell(text: str | None) -> str | None:
    """Read a folder's value as a table's cell, which is Unicode, and null if it is empty."""
    return text.encode(errors="surrogateescape").decode(errors="replace") if text else None


class PartitionColumns:
    """Parquet, CSV or JSON Lines files, and the columns that their folders give them.

    Attributes:
        stated: The dtypes of the columns whose types are not to be inferred from their text.
    """

    def __init__(
        self, files: Sequence[StoredFile], partitions: Sequence[Partition], stated: dict[str, str]
    ) -> None:
        self.files, self.stated = files, stated
        self._partitions = [{n: _cell(text) for n, text in each.items()} for each in partitions]
        self._rows = {file.name: row for row, file in enumerate(files)}
        self.names = list(dict.fromkeys(name for partition in partitions for name in partition))
        self._typed: dict[str, pa.Array] = {}

    def type_of(self, name: str) -> pa.DataType:
        """Return the type of a column that no file holds itself."""
        if name not in self._typed:
            texts, stated = [each.get(name) for each in self._partitions], self.stated.get(name)
            self._typed[name] = typed_values(name, texts, stated, lambda n: self.files[n].name)
        return self._typed[name].type

    def table(self, file: StoredFile, batch: pa.RecordBatch, schema: pa.Schema) -> Table:
        """Give some rows of a file the columns and types of all the files."""
        have, arrays = dict(zip(batch.schema.names, batch.columns)), []
        for name, kind in zip(schema.names, schema.types):
            array = have[name] if name in have else self._fill(file, name, kind, len(batch))
            try:
                arrays.append(array if array.type == kind else array.cast(kind))
            except pa.ArrowException as error:
                held = f"file's values ({error})" if name in have else f"folder's '{array[0]}'"
                raise SchemaError(
                    f"{file.name}, column {name!r}: other files make it {kind}, which cannot hold "
                    f"this {held}; convert the files apart"
                ) from None
        return Table(pa.RecordBatch.from_arrays(arrays, schema=schema))

    def _fill(self, file: StoredFile, name: str, kind: pa.DataType, length: int) -> pa.Array:
        """Make a column that a file lacks, from its folder's value or else from nulls."""
        row = self._rows[file.name]
        if (text := self._partitions[row].get(name)) is None:
            return pa.nulls(length, kind)
        value = self._typed[name][row] if name in self._typed else strings([text])[0]
        return pa.repeat(value, length)
