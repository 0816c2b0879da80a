"""Register the format with Spark, and extend its `DataFrameWriter`.

Spark gives a Python data source only the save modes "append" and "overwrite", and refuses
`partitionBy` for it. So for this format alone, `save` passes the mode and the partition columns as
options. It changes nothing for any other format.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from tfrio.spark import FORMAT
from tfrio.system import require

if TYPE_CHECKING:
    from pyspark.sql import DataFrameWriter, SparkSession

_CALLS = "_tfrio_calls"  # on a writer: the last arguments of the methods below
_OVERWRITE_MODE = "spark.sql.sources.partitionOverwriteMode"
_NOTED = ("format", "mode", "partitionBy")


def register_spark(spark: SparkSession) -> None:
    """Add the format "tfrio" to a Spark session, for `df.write` and `spark.read`.

    Executors encode and write the shards, and the driver publishes them in one commit. So tfrio
    must be installed on all of them, and they must all reach the path.
    """
    require("pyspark.sql.datasource", "spark")
    from tfrio.spark.source import TfrioDataSource

    if not hasattr(spark, "dataSource"):
        raise TypeError(f"expected a SparkSession of Spark 4, not a {type(spark).__name__}")
    spark.dataSource.register(TfrioDataSource)
    writer = type(spark.range(0).write)
    if not hasattr(writer, _CALLS):
        setattr(writer, _CALLS, {})
        for name in _NOTED:
            setattr(writer, name, _noting(name, getattr(writer, name)))
        writer.save = _passing_options(writer.save)


def _noting(name: str, method: Callable[..., DataFrameWriter]) -> Callable[..., DataFrameWriter]:
    """Wrap a method to record its arguments, since a writer has no way to ask for them."""

    @functools.wraps(method)
    def noting(writer: DataFrameWriter, *values: object, **named: object) -> DataFrameWriter:
        result = method(writer, *values, **named)
        given = [*values, *named.values()]
        if given != [None]:
            flat = given[0] if given and isinstance(given[0], list | tuple) else given
            setattr(writer, _CALLS, {**getattr(writer, _CALLS), name: list(flat)})
        return result

    return noting


def _passing_options(save: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(save)
    def passing_options(
        writer: DataFrameWriter,
        path: str | None = None,
        format: str | None = None,
        mode: str | None = None,
        partitionBy: str | list[str] | None = None,
        **options: object,
    ) -> None:
        if (format or getattr(writer, _CALLS).get("format", [""])[0]).lower() != FORMAT:
            return save(writer, path, format, mode, partitionBy, **options)
        writer.mode(mode)
        if partitionBy is not None:
            writer.partitionBy(partitionBy)
        calls = getattr(writer, _CALLS)
        (mode,), columns = calls.get("mode", ["error"]), calls.get("partitionBy", [])
        options |= {"save_mode": mode, "save_partition_by": json.dumps(columns)}
        options["save_overwrite_mode"] = writer._spark.conf.get(_OVERWRITE_MODE)
        try:
            return save(writer, path, format, "append", [], **options)
        finally:  # the writer may be used again
            writer.mode(mode).partitionBy(columns)

    return passing_options
