"""Read Hugging Face datasets: as Arrow, wherever that gives the same rows."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from tfrio.columns.tables import CHUNK_BYTES, Table, stream_tables
from tfrio.errors import RowError
from tfrio.formats.source import Block, BlockSource, Source
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.images import ANY_IMAGE
from tfrio.schema.ragged import Array, splits_from
from tfrio.writing.options import Options
from tfrio.writing.sources import huggingface_values as values
from tfrio.writing.sources.huggingface_values import ArrowRecords, Description
from tfrio.writing.sources.items import ItemSource

# How much of a shuffled or filtered dataset is put in order at once. Each time costs a call for
# each batch of the table that it touches, so more is faster.
GATHER_BYTES = 32 << 20
# A table up to this size is first made one batch.
COMBINE_BYTES = 256 << 20
_STREAM_ROWS = 1000
_IS_KNOWN_VERSION = hasattr(datasets, "List")  # 4.0 and later


def dataset_source(dataset: Any, options: Options, shards: int | None) -> Source:
    """Return the source for a `Dataset` or an `IterableDataset`."""
    if not isinstance(dataset, Iterable):
        raise TypeError(f"a split must be a dataset, not a value of type {type(dataset).__name__}")
    if type(dataset) not in (datasets.Dataset, datasets.IterableDataset) or not _IS_KNOWN_VERSION:
        return ItemSource(dataset, shards)  # a subclass may iterate in its own way
    types = getattr(dataset, "features", None) or {}
    widen = options.transform or options.schema or options.sidecar or options.joins_set
    description = Description(types, _labels(types), bool(widen))
    if isinstance(dataset, datasets.Dataset):
        return _table_source(dataset, description, shards)
    return _stream_source(dataset, description)


def _labels(features: Mapping[str, object]) -> Schema:
    """Return what the values cannot show: class names, and which bytes are images."""
    found = {}
    for name, feature in features.items():
        for leaf, inner in values.leaves(name, feature):
            if isinstance(inner, datasets.ClassLabel):
                found[leaf] = Feature(class_names=list(map(str, inner.names)))
            elif isinstance(inner, datasets.Image) and inner.decode:
                found[leaf] = Feature(image=ANY_IMAGE)
    return Schema(found)


def _table_source(dataset: Any, description: Description, shards: int | None) -> Source:
    form = dataset.format
    is_typed = form["type"] == "arrow"
    if (form["type"] and not is_typed) or form["format_kwargs"] or not hasattr(dataset, "_indices"):
        is_transformed = form["type"] == "custom"  # so a label may no longer be one
        return ItemSource(dataset, shards, None if is_transformed else description.labels)
    names = [name for name in dataset.column_names if name in form["columns"]]
    if form["output_all_columns"] and not is_typed:
        names += [name for name in dataset.column_names if name not in names]

    def blocks() -> Iterator[Block]:
        for table in _in_order(dataset, names):  # only the format "arrow" keeps its types
            yield Table(table, description.labels) if is_typed else ArrowRecords(table, description)

    # A struct that is null so far has not shown its fields.
    return BlockSource(blocks, len(dataset), replayable=True, fixed_columns=False)


def _in_order(dataset: Any, names: list[str]) -> Iterator[pa.Table]:
    """Yield what `select`, `shuffle` and `filter` chose. The public way goes row by row."""
    table = dataset.data.table.select(names)
    if dataset._indices is None or not len(dataset):
        yield table.slice(0, len(dataset))
        return
    indices, nbytes = dataset._indices.column(0).to_numpy().astype(np.int64), table.nbytes
    if nbytes <= COMBINE_BYTES and 8 * len(indices) > len(table):
        table = table.combine_chunks()
    batches = table.to_batches()
    firsts = splits_from([len(batch) for batch in batches])
    step = max(1, (GATHER_BYTES if len(batches) > 1 else CHUNK_BYTES) * len(table) // (nbytes + 1))
    for low in range(0, len(indices), step):
        yield _gather(batches, firsts, indices[low : low + step])


def _gather(batches: list[pa.RecordBatch], firsts: Array, rows: Array) -> pa.Table:
    """Take rows in the given order. `Table.take` would first copy the whole table to memory."""
    if len(batches) == 1:
        return pa.Table.from_batches([batches[0].take(rows)])
    order = np.argsort(rows, kind="stable")
    ascending = rows[order]
    edges = np.searchsorted(ascending, firsts)
    taken = pa.Table.from_batches(
        batches[index].take(ascending[edges[index] : edges[index + 1]] - firsts[index])
        for index in np.flatnonzero(np.diff(edges))
    )
    return taken if (ascending == rows).all() else taken.take(np.argsort(order))


def _stream_source(dataset: Any, description: Description) -> Source:
    try:
        is_formatted = dataset._formatting and dataset._formatting.format_type
        # Only if every step is Arrow already: to convert Python's values would change their types.
        is_arrow = not dataset._starting_state_dict and dataset._ex_iterable.iter_arrow
    except AttributeError:  # these are private, and differ between releases
        is_formatted = True
    if is_formatted:
        return ItemSource(dataset, None, description.labels)
    if is_arrow:
        return BlockSource(lambda: _streamed(dataset, description), fixed_columns=False)
    rows = _with_files_as_bytes(dataset) if values.holds_files(description.types) else dataset
    return ItemSource(rows, None, description.labels)


def _at_same_place(derived: Any, original: Any) -> Any:
    """Give a derived dataset the epoch and the loaded state of its original, which it forgets."""
    derived.set_epoch(original.epoch)
    if original._starting_state_dict:
        derived.load_state_dict(original._starting_state_dict)
    return derived


def _streamed(dataset: Any, description: Description) -> Iterator[Block]:
    tables = _at_same_place(dataset.with_format("arrow"), dataset).iter(_STREAM_ROWS)
    for schema, alike in itertools.groupby(tables, lambda table: table.schema):
        batches = (batch for table in alike for batch in table.to_batches())
        for joined in stream_tables(pa.RecordBatchReader.from_batches(schema, batches)):
            yield ArrowRecords(joined.frame, description)


def _with_files_as_bytes(dataset: datasets.IterableDataset) -> Iterator[object]:
    features, undecoded = dataset.features, copy.deepcopy(dataset.features)
    for _, leaf in values.leaves("", undecoded):
        if values.is_file(leaf):
            leaf.decode = False
    rows = _at_same_place(dataset.cast(datasets.Features(undecoded)), dataset)
    for number, row in enumerate(rows):
        record = {}
        for name, value in row.items():
            try:
                record[name] = values.plain_value(features.get(name), value, parse_json=False)
            except RowError as error:
                raise RowError(error.problem, number, name).at(f"row {number}") from None
        yield record
