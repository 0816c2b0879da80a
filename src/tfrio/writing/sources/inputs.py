"""Choose the `Source` for the `data` of `write`."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

from tfrio.columns.tables import Batch, Table, is_in_memory, is_loader, is_table
from tfrio.formats.source import BlockSource, Source, digest
from tfrio.schema.feature import Schema
from tfrio.system import is_instance
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.sources.datasets import DatasetInput, LoaderInput, is_dataset, tables_of
from tfrio.writing.sources.items import ItemSource
from tfrio.writing.sources.splits import SplitsSource, with_splits


def _has_own_splits(data: object) -> bool:
    return is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict")


def with_own_splits(data: Any, path: object, options: Options) -> Options:
    """Return the options, with an output for each split of an input that comes divided."""
    return with_splits(list(map(str, data)), path, options) if _has_own_splits(data) else options


def source_for(data: Any, options: Options) -> Source:
    """Return the source that reads `data`."""
    shards = None if options.shuffle else options.shards
    data = data.data if isinstance(data, Batch) else data
    if _has_own_splits(data) and options.split is None:
        raise TypeError(f"expected one dataset, but got the splits {list(data)}; choose one")
    if _has_own_splits(data) or is_instance(data, "datasets", "Dataset", "IterableDataset"):
        from tfrio.writing.sources.huggingface import dataset_source

        if not _has_own_splits(data):
            return dataset_source(data, options, shards)
        splits = {str(name): dataset_source(each, options, None) for name, each in data.items()}
        return SplitsSource(splits, shards)
    if is_instance(data, "polars", "LazyFrame"):
        # Arrow has no such integers, so the frames have to come one by one.
        is_wide = "Int128" in str(data.collect_schema())
        data = (frame for frame in data.collect_batches()) if is_wide else data.collect_batches()
    if is_in_memory(data):
        table, key = Table(data), "the schema of the input"
        return BlockSource(
            lambda: [table],
            table.length,
            replayable=True,
            describe=lambda: {key: digest(table.types())},
        )

    if is_dataset(data):
        data = DatasetInput(data)
        data.copy_if_possible(options, Schema())
    if isinstance(data, DatasetInput):
        data.length = len(data.dataset) if shards else None
        return data
    if is_loader(data):
        return LoaderInput(data, bool(shards))
    if is_table(data):
        # Counting may mean reading it all.
        length = len(data) if shards and isinstance(data, Sized) else None
        return BlockSource(lambda: tables_of(data), length)
    if isinstance(data, str | bytes | bytearray) or not (
        isinstance(data, Iterable) or hasattr(data, "__getitem__")
    ):
        hint = "; the data comes first and the path second" if isinstance(data, str) else ""
        raise TypeError(
            "expected a mapping of columns, a table, or an iterable of records, "
            f"but got a value of type {type(data).__name__}{hint}"
        )
    return ItemSource(data, shards, pixels=Plan.of(options).pixel_inputs)
