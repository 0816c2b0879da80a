"""The class that Spark is given."""

from __future__ import annotations

from pyspark.sql.datasource import DataSource
from pyspark.sql.types import StructType

from tfrio.dataset.dataset import Dataset
from tfrio.spark import FORMAT, reader, to_spark, writer


class TfrioDataSource(DataSource):  # type: ignore[misc]
    """Spark calls each method in a process of its own choosing, and pickles the object between."""

    _dataset: Dataset | None = None  # so that the files read are those that the schema came from

    @classmethod
    def name(cls) -> str:
        return FORMAT

    def schema(self) -> StructType:
        self._dataset = reader.open_dataset(self.options, None)
        return to_spark.spark_schema(self._dataset.schema)

    def reader(self, schema: StructType) -> reader.Reader:
        # Every task is sent this object, and needs only its own file.
        dataset, self._dataset = self._dataset, None
        if dataset is None:
            dataset = reader.open_dataset(self.options, schema)
        return reader.Reader(dataset, schema, self.options)

    def writer(self, schema: StructType, overwrite: bool) -> writer.Writer:
        return writer.Writer(schema, self.options, overwrite)
