"""Turn the values in the names of Hive folders into typed Arrow columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import pyarrow as pa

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
    """The columns that the folders of Parquet, CSV or JSON Lines files give them."""

    def __init__(
        self,
        files: Sequence[StoredFile],
        partitions: Sequence[Partition],
        stated: Mapping[str, str],
    ) -> None:
        self._files, self._stated = files, stated
        self._partitions = [{n: _cell(text) for n, text in each.items()} for each in partitions]
        self._rows = {file.name: row for row, file in enumerate(files)}
        self.names = list(dict.fromkeys(name for partition in partitions for name in partition))
        self._typed: dict[str, pa.Array] = {}

    def type_of(self, name: str) -> pa.DataType:
        """Return the type of a column that no file holds itself."""
        if name not in self._typed:
            texts, stated = [each.get(name) for each in self._partitions], self._stated.get(name)
            self._typed[name] = typed_values(name, texts, stated, lambda n: self._files[n].name)
        return self._typed[name].type

    def fill(self, file: StoredFile, name: str, kind: pa.DataType, length: int) -> pa.Array:
        """Make a column that a file lacks, from its folder's value or else from nulls."""
        row = self._rows[file.name]
        text = self._partitions[row].get(name)
        if text is None:
            return pa.nulls(length, kind)
        if name in self._typed:
            return pa.repeat(self._typed[name][row], length)
        try:
            return pa.repeat(strings([text])[0], length).cast(kind)
        except pa.ArrowException:
            raise SchemaError(
                f"{file.name}, column {name!r}: other files make it {kind}, which cannot hold "
                f"this folder's {text!r}; convert the files apart"
            ) from None
