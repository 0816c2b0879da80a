"""Chooses the `Source` for the `data` of `write`."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sized
from typing import Any

from tfrio.columns.tables import Batch, Table, is_in_memory, is_loader, is_table
from tfrio.formats.source import Block, Source, digest
from tfrio.schema.feature import Schema
from tfrio.system import is_instance
from tfrio.writing.options import Options
from tfrio.writing.sources.datasets import DatasetInput, LoaderInput, is_dataset
from tfrio.writing.sources.items import ItemSource, tables_of
from tfrio.writing.sources.splits import SplitsSource, with_splits


class _TableSource(Source):
    """Columns or a table in memory."""

    replayable = True

    def __init__(self, table: Table) -> None:
        self._table, self.length = table, table.length

    def identity(self) -> Mapping[str, object]:
        return {"the schema of the input": digest(self._table.types())}

    def parts(self, start: int) -> Generator[Block, None, None]:
        yield self._table


class _StreamSource(Source):
    """Anything with `__arrow_c_stream__`."""

    def __init__(self, data: object, needs_length: bool) -> None:
        self._data = data
        # Counting may mean reading it all.
        self.length = len(data) if needs_length and isinstance(data, Sized) else None

    def parts(self, start: int) -> Generator[Block, None, None]:
        yield from tables_of(self._data)


def _has_own_splits(data: object) -> bool:
    return is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict")


def with_own_splits(data: Any, path: object, options: Options) -> Options:
    """Return the options, with an output for each split of an input that comes divided."""
    return with_splits(list(map(str, data)), path, options) if _has_own_splits(data) else options


def _huggingface_source(data: Any, options: Options, shards: int | None) -> Source:
    from tfrio.writing.sources.huggingface import dataset_source

    if not _has_own_splits(data):
        return dataset_source(data, options, shards)
    if options.split is None:
        raise TypeError(f"expected one dataset, but got the splits {list(data)}; choose one")
    sources = {str(name): dataset_source(split, options, None) for name, split in data.items()}
    return SplitsSource(sources, shards)


def source_for(data: Any, options: Options) -> Source:
    """Return the source that reads `data`."""
    shards = None if options.shuffle else options.shards
    needs_length = bool(shards)
    data = data.data if isinstance(data, Batch) else data
    if _has_own_splits(data) or is_instance(data, "datasets", "Dataset", "IterableDataset"):
        return _huggingface_source(data, options, shards)
    if is_instance(data, "polars", "LazyFrame"):
        # Arrow has no such integers, so the frames have to come one by one.
        is_wide = "Int128" in str(data.collect_schema())
        data = (frame for frame in data.collect_batches()) if is_wide else data.collect_batches()
    if is_dataset(data):
        data = DatasetInput(data)
        data.copy_if_possible(options, Schema())
    if isinstance(data, DatasetInput):
        data.length = len(data.dataset) if needs_length else None
        return data
    if is_loader(data):
        return LoaderInput(data, needs_length)
    if is_in_memory(data):
        return _TableSource(Table(data))
    if is_table(data):
        return _StreamSource(data, needs_length)
    if isinstance(data, str | bytes | bytearray) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        hint = "; the data comes first and the path second" if isinstance(data, str) else ""
        raise TypeError(
            "expected a mapping of columns, a table, or an iterable of records, "
            f"but got a value of type {type(data).__name__}{hint}"
        )
    return ItemSource(data, shards)
