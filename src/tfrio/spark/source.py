"""The class that Spark is given."""

from __future__ import annotations

from pyspark.sql.datasource import DataSource
from pyspark.sql.types import StructType

from tfrio.dataset.dataset import Dataset
from tfrio.spark import FORMAT, reader, to_spark, writer
from tfrio.storage.stores.secrets import Shared


class TfrioDataSource(DataSource):  # type: ignore[misc]
    """Spark calls each method in a process of its own choosing, and pickles the object between."""

    _dataset: Shared[Dataset] | None = None  # so that the schema and the records match

    @classmethod
    def name(cls) -> str:
        return FORMAT

    def schema(self) -> StructType:
        self._dataset = Shared(reader.open_dataset(self.options, None))
        return to_spark.spark_schema(self._dataset.value.schema)

    def reader(self, schema: StructType) -> reader.Reader:
        # Every task is sent this object, and needs only its own file.
        opened, self._dataset = self._dataset, None
        dataset = reader.open_dataset(self.options, schema) if opened is None else opened.value
        return reader.Reader(dataset, schema, self.options)

    def writer(self, schema: StructType, overwrite: bool) -> writer.Writer:
        return writer.Writer(schema, self.options, overwrite)
