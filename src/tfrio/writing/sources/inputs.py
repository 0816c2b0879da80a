"""Which source reads the `data` of `write`, and the `RowInput` for each kind of table."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Generator, Iterable, Mapping, Sized
from typing import Any

from tfrio.columns.tables import Batch, Table, is_in_memory, is_loader, is_table
from tfrio.formats.rows import RowBlock, RowInput, digest
from tfrio.schema.feature import Schema
from tfrio.storage.stores.paths import is_open_file, path_text
from tfrio.system import is_instance
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.sources.base import Source
from tfrio.writing.sources.datasets import Batched, Readable, is_dataset, loader_tables
from tfrio.writing.sources.items import SerializedPart, tables_of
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
    """Anything with `__arrow_c_stream__`, or a dataset whose records have to be decoded."""

    def __init__(self, data: object, needs_length: bool) -> None:
        self._data = data
        # Counting may mean reading it all.
        self.length = len(data) if needs_length and isinstance(data, Sized) else None

    def parts(self, start: int) -> Generator[RowBlock, None, None]:
        yield from tables_of(self._data)


class _CopiedInput(RowInput):
    """A dataset whose records need no change."""

    described = True

    def __init__(self, dataset: Readable, needs_length: bool) -> None:
        self._dataset = dataset
        self.length = len(dataset) if needs_length else None

    def copied_schema(self) -> Schema:
        # The manifest vouches for every record, so a sample will not do.
        return copy.copy(self._dataset).infer_schema()

    def parts(self, start: int) -> Generator[RowBlock, None, None]:
        return (SerializedPart(some.spans, some.owners) for some in self._dataset._payloads())


class _LoaderInput(RowInput):
    """The next pass of a loader."""

    def __init__(self, loader: Batched, needs_length: bool) -> None:
        self._loader, self._start = loader, copy.copy(loader).state_dict()
        self._was_read = False
        if needs_length:
            self.length = sum(table.length for table in loader_tables(copy.copy(loader)))

    def identity(self) -> Mapping[str, object]:
        return {"the fingerprint of the loader's state": digest(self._start)}

    def parts(self, start: int) -> Generator[RowBlock, None, None]:
        self._was_read = True
        yield from loader_tables(self._loader)

    def put_back(self) -> None:
        if self._was_read:
            self._loader.load_state_dict(self._start)  # a resume needs this epoch, not the next


def _can_copy(dataset: Readable, options: Options) -> bool:
    plan = Plan.of(options)
    if plan.needs_values:
        return False
    schema = dataset.schema
    # With no manifest, the values that only a manifest gives have to go into the records.
    if not options.manifest and any(
        feature.default is not None or feature._unset_is_empty for feature in schema.values()
    ):
        return False
    return dataset._is_verbatim and all(f == schema.get(n) for n, f in plan.schema.items())


def _has_own_splits(data: object) -> bool:
    return is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict")


def with_own_splits(data: Any, path: object, options: Options) -> Options:
    """The options, with an output for each split of an input that comes divided."""
    if not _has_own_splits(data):
        return options
    from tfrio.transforms.split import Split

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
    # The fractions are not used: the source says where each record goes.
    return dataclasses.replace(options, split=Split(dict.fromkeys(names, 1 / len(names))))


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
    if is_dataset(data) and _can_copy(data, options):
        return RowSource(_CopiedInput(data, needs_length))
    if is_loader(data):
        return RowSource(_LoaderInput(data, needs_length))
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
