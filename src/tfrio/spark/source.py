"""Define Spark's data source and its reader, with a task for each file or large range."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import pyarrow as pa
from pyspark.sql.datasource import DataSource, DataSourceReader, InputPartition
from pyspark.sql.types import StructType

from tfrio.columns.tables import spark_arrow_schema
from tfrio.dataset.dataset import Dataset
from tfrio.dataset.read import read
from tfrio.reading.exports import parts
from tfrio.schema.feature import Feature, Schema
from tfrio.spark import FORMAT, options, to_spark, writer
from tfrio.storage.stores.base import parse_size
from tfrio.storage.stores.secrets import Shared

PARTITION_BYTES = "128MiB"  # as for Spark's own formats


class TfrioDataSource(DataSource):  # type: ignore[misc]
    """Serve Spark, which calls each method in any process and pickles the object in between."""

    _dataset: Shared[Dataset] | None = None  # so that the schema and the records match

    @classmethod
    def name(cls) -> str:
        return FORMAT

    def schema(self) -> StructType:
        self._dataset = Shared(_open_dataset(self.options, None))
        return to_spark.spark_schema(self._dataset.value.schema)

    def reader(self, schema: StructType) -> Reader:
        # Every task is sent this object, and needs only its own file.
        opened, self._dataset = self._dataset, None
        dataset = _open_dataset(self.options, schema) if opened is None else opened.value
        return Reader(dataset, schema, self.options)

    def writer(self, schema: StructType, overwrite: bool) -> writer.Writer:
        return writer.Writer(schema, self.options, overwrite)


def _open_dataset(given: Mapping[str, str], wanted: StructType | None) -> Dataset:
    """Open the dataset that the options name, with only the columns of `wanted`, if given."""
    parsed = options.parse(given, options.READING)
    paths = [*filter(None, [parsed.pop("path", None)]), *parsed.pop("paths", ())]
    source = paths[0] if len(paths) == 1 else paths
    parsed.pop("partition_bytes", None)
    infers = parsed.pop("infer_schema", False)
    if wanted is not None:
        stated = _stated_by(wanted, read(source, **parsed)) | dict(Schema(parsed.get("schema")))
        parsed |= {"columns": wanted.names, "schema": stated}
    dataset = read(source, **parsed)
    if infers:
        dataset.infer_schema()
    return dataset


def _stated_by(wanted: StructType, dataset: Dataset) -> dict[str, Feature]:
    """Take Spark's types for the features that no manifest describes, in place of a guess."""
    given = dataset._reader.given
    names = [] if given.closed else wanted.names
    known = {*given.fields, given.file_column}
    plain = {n: to_spark.plain_feature(wanted[n].dataType) for n in names if n not in known}
    return {name: feature for name, feature in plain.items() if feature is not None}


class Reader(DataSourceReader):  # type: ignore[misc]
    """Read the parts of a dataset. Spark does not say which columns a query uses.

    So only those are pruned that the user leaves out of `.schema()` or the option `columns`.
    """

    def __init__(self, dataset: Dataset, schema: StructType, given: Mapping[str, str]) -> None:
        size = parse_size("partition_bytes", given.get("partition_bytes", PARTITION_BYTES))
        self._parts, self._schema = parts.split(dataset._view, size), schema

    def __getstate__(self) -> dict[str, object]:
        return {"_schema": self._schema}  # a task gets its own part as its partition

    def partitions(self) -> list[InputPartition]:
        return [InputPartition(Shared(part)) for part in self._parts]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        part: parts.Part = partition.value.value
        layout = spark_arrow_schema(self._schema)
        for payloads in part.payloads():
            arrays = to_spark.arrow_arrays(part.fields.decode(payloads), part.fields.schema)
            pairs = zip(self._schema, layout.types)
            columns = [to_spark.as_field(arrays, field, kind) for field, kind in pairs]
            yield pa.RecordBatch.from_arrays(columns, schema=layout)
