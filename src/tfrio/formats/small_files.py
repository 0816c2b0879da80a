"""Small data files, already fetched, as Arrow tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from tfrio.errors import SchemaError
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.csv import read_csv
from tfrio.formats.text.notices import Notices
from tfrio.formats.text.options import CsvOptions
from tfrio.schema.feature import Feature


def text_types(schema: Mapping[str, Feature]) -> dict[str, str]:
    """The dtypes that a schema states, as the readers of text take them."""
    families = {"bfloat16": "float32"}
    return {
        name: families.get(feature.dtype, feature.dtype)
        for name, feature in schema.items()
        if feature.dtype is not None
    }


def read_table(
    data: bytes,
    name: str,
    csv: CsvOptions | None,
    columns: Sequence[str] | None,
    stated: Mapping[str, str],
    known: ColumnTypes,
    notices: Notices,
) -> tuple[Any, ColumnTypes]:
    """Parquet or CSV, told apart by content, and `known` with what a CSV file's cells showed."""
    if not data.startswith(b"PAR1"):
        return read_csv(
            data,
            name,
            csv,
            columns=columns,
            stated=stated,
            known=known,
            defer=True,
            notices=notices,
        )
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        require_columns(name, columns or (), file.schema_arrow.names)
        return file.read(columns and list(columns), use_threads=False), known
    except (pa.ArrowException, OSError) as error:
        raise SchemaError(f"{name} is not a whole Parquet file: {error}") from None


def require_columns(name: str, wanted: Sequence[str], present: Sequence[str]) -> None:
    """Raise if a file lacks one of these columns."""
    for column in wanted:
        if column not in present:
            raise SchemaError(
                f"{name} has no column {column!r}; it has {', '.join(map(repr, present))}"
            )
