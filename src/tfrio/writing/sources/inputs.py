"""Which source reads the `data` of `write`, and the `RowInput` for each kind of table."""

from __future__ import annotations

import dataclasses
from collections.abc import Generator, Iterable, Mapping, Sized
from typing import Any

from tfrio.columns.tables import Batch, Table, is_in_memory, is_loader, is_table
from tfrio.formats.source import RowBlock, RowInput, digest
from tfrio.schema.feature import Schema
from tfrio.storage.stores.paths import is_open_file, path_text
from tfrio.system import is_instance
from tfrio.writing.options import Options
from tfrio.writing.sources.base import Source
from tfrio.writing.sources.datasets import DatasetInput, LoaderInput, is_dataset
from tfrio.writing.sources.items import tables_of
from tfrio.writing.sources.splits import SplitsSource
from tfrio.writing.sources.threads import ItemSource, RowSource


class _TableInput(RowInput):
    """Columns or a table in memory."""

    replayable = True

    def __init__(self, table: Table) -> None:
        self._table, self.length = table, table.length

    def identity(self) -> Mapping[str, object]:
        return {"the schema of the input": digest(self._table.types())}

    def parts(self, start: int) -> Generator[RowBlock, None, None]:
        yield self._table


class _StreamInput(RowInput):
    """Anything with `__arrow_c_stream__`."""

    def __init__(self, data: object, needs_length: bool) -> None:
        self._data = data
        # Counting may mean reading it all.
        self.length = len(data) if needs_length and isinstance(data, Sized) else None

    def parts(self, start: int) -> Generator[RowBlock, None, None]:
        yield from tables_of(self._data)


def _has_own_splits(data: object) -> bool:
    return is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict")


def with_own_splits(data: Any, path: object, options: Options) -> Options:
    """The options, with an output for each split of an input that comes divided."""
    if not _has_own_splits(data):
        return options

    from tfrio.transforms.split import GivenSplit

    names = list(map(str, data))
    if not names:
        raise ValueError("the DatasetDict has no splits, so there is nothing to write")
    if options.split is not None:
        raise ValueError(f"split= divides one dataset, but this input already has splits: {names}")
    if is_open_file(path, "write") or "{split}" not in path_text(path):
        raise ValueError(
            f"the input has the splits {names}, so the path needs '{{split}}', as in "
            f"'out/{{split}}.tfrecord'; or write one of them, such as data[{names[0]!r}]"
        )
    return dataclasses.replace(options, split=GivenSplit(names))


def _huggingface_source(data: Any, options: Options) -> Source:
    from tfrio.writing.sources.huggingface import dataset_source

    if not _has_own_splits(data):
        return dataset_source(data, options)
    if options.split is None:
        raise TypeError(f"expected one dataset, but got the splits {list(data)}; choose one")
    sources = {str(name): dataset_source(dataset, options) for name, dataset in data.items()}
    return SplitsSource(sources, None if options.shuffle else options.shards)


def source_for(data: Any, options: Options) -> Source:
    """The source that reads `data`."""
    needs_length = bool(options.shards) and not options.shuffle
    data = data.data if isinstance(data, Batch) else data
    if _has_own_splits(data) or is_instance(data, "datasets", "Dataset", "IterableDataset"):
        return _huggingface_source(data, options)
    if is_instance(data, "polars", "LazyFrame"):
        # Arrow has no such integers, so the frames have to come one by one.
        is_wide = "Int128" in str(data.collect_schema())
        data = (frame for frame in data.collect_batches()) if is_wide else data.collect_batches()
    if is_dataset(data):
        data = DatasetInput(data)
        data.copy_if_possible(options, Schema())
    if isinstance(data, DatasetInput):
        data.length = len(data.dataset) if needs_length else None
        return RowSource(data)
    if is_loader(data):
        return RowSource(LoaderInput(data, needs_length))
    if is_in_memory(data):
        table = Table(data)
        is_small = table.length < 2 or next(table.chunks(0, table.length)).rows == table.length
        return RowSource(_TableInput(table), is_small)
    if is_table(data):
        return RowSource(_StreamInput(data, needs_length))
    if isinstance(data, str | bytes | bytearray) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        hint = "; the data comes first and the path second" if isinstance(data, str) else ""
        raise TypeError(
            "expected a mapping of columns, a table, or an iterable of records, "
            f"but got a value of type {type(data).__name__}{hint}"
        )
    return ItemSource(data)
