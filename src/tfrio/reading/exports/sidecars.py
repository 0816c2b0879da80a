"""Read the rows of the Parquet files that lie beside a view's shards."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tfrio.columns.column import Column
from tfrio.columns.to_arrow import to_arrow
from tfrio.errors import CorruptRecordError, SchemaError, TfrioError
from tfrio.reading import random_access
from tfrio.reading.files import DataFile, each_file
from tfrio.reading.views import View
from tfrio.schema.feature import covers, unknown_names
from tfrio.schema.ragged import Array
from tfrio.storage.sets.find.catalog import find_sidecar
from tfrio.storage.stores.base import Location, changed


def read_sidecars(view: View, columns: Sequence[str] | None) -> pa.Table:
    """Read a row for each record, from the sidecars of just the files that hold any."""
    reader = view.reader.stored
    rows: dict[DataFile, Array | None] = dict.fromkeys(reader.files)
    order = None
    if not view.is_whole:
        numbers = view.reader.stored_numbers(random_access.as_array(view.numbers()))
        if (numbers[1:] <= numbers[:-1]).any():
            numbers, order = np.unique(numbers, return_inverse=True)
        firsts = reader.numbering.firsts
        parts = zip(reader.files, firsts, np.split(numbers, np.searchsorted(numbers, firsts[1:])))
        rows = {file: part - first for file, first, part in parts if len(part)}
        rows = rows or {reader.files[0]: numbers}
    seen: set[str] = set()

    def read(file: DataFile) -> pa.Table:
        table, wanted = _sidecar_of(file, columns, seen), rows[file]
        return table if wanted is None else table.take(to_arrow(Column("int64", wanted)))

    tables = each_file(read, list(rows), reader.workers)
    try:
        filled = [table for table in tables if table.num_rows] or tables[:1]
        table = pa.concat_tables(filled, promote_options="permissive")
    except pa.ArrowException as error:
        raise SchemaError(f"the sidecars have types that do not go together: {error}") from None
    if columns is not None:
        found = {name: [n for n in table.column_names if covers(name, n)] for name in columns}
        if unknown := [name for name, leaves in found.items() if not leaves]:
            raise unknown_names("columns", unknown, sorted(seen))
        table = table.select(list(dict.fromkeys(n for leaves in found.values() for n in leaves)))
    return table if order is None else table.take(to_arrow(Column("int64", order)))


def _sidecar_of(file: DataFile, columns: Sequence[str] | None, seen: set[str]) -> pa.Table:
    """Read one file's sidecar, and add the names of all its columns to `seen`."""
    place = find_sidecar(file.file)
    if place is None:
        raise TfrioError(f"{file.name} has no sidecar; write(sidecar=[...]) makes one")
    content = pa.BufferReader(place.read())
    shard = file.file.location
    now = shard.stat() if isinstance(shard, Location) else None
    if now is None or (now.size, now.version) != (file.size, file.file.stat.version):
        raise changed(file.name, 0)  # the sidecar may be that of the new shard
    try:
        parquet = pq.ParquetFile(content)
        names = parquet.schema_arrow.names
        chosen = [n for n in names if columns is None or any(covers(c, n) for c in columns)]
        # A table needs a column to have rows, which other sidecars' columns are then null in.
        if parquet.num_row_groups:
            table = parquet.read(chosen or names[:1], use_threads=False)
        else:  # which older releases cannot read
            table = parquet.schema_arrow.empty_table().select(chosen or names[:1])
    except (pa.ArrowException, OSError) as error:
        raise CorruptRecordError(f"{place} is not valid Parquet: {error}", str(place)) from None
    seen.update(names)
    if table.num_rows != file.count():
        raise CorruptRecordError(
            f"{place} has {table.num_rows} rows, but {file.name} has {file.count()} records, "
            "so they cannot be matched",
            str(place),
        )
    return table
