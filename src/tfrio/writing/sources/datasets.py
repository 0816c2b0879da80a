"""Datasets and loaders as input: tables that bring the features they were stored with.

`Readable` and `Batched` are all that writing knows of reading.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Generator, Hashable, Iterator, Mapping
from typing import Any, Protocol, TypeGuard

import numpy as np

from tfrio.codec.decode import is_loose
from tfrio.columns.column import Column, Part, span_sizes
from tfrio.columns.from_any import Collected
from tfrio.columns.from_python import values_parts
from tfrio.columns.tables import Chunk, Table
from tfrio.columns.to_numpy import to_rows
from tfrio.frameworks.outputs import Output
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.ragged import Array
from tfrio.system import is_instance


class Payloads(Protocol):
    """Serialized records: spans, and what they point into."""

    @property
    def spans(self) -> Array: ...

    @property
    def owners(self) -> object: ...


class Readable(Protocol):
    """A `Dataset`."""

    schema: Schema
    _is_verbatim: bool

    def __len__(self) -> int: ...

    def infer_schema(self) -> Schema: ...

    def _payloads(self) -> Iterator[Payloads]: ...

    def _column_batches(self) -> Generator[tuple[dict[str, Column], int], None, None]: ...


class Batched(Protocol):
    """A `Loader`."""

    _plan: Any

    def __iter__(self) -> Iterator[dict[str, Any]]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...

    def _outputs(self) -> Mapping[str, Output]: ...


def is_dataset(data: object) -> TypeGuard[Readable]:
    """Whether this is a `Dataset`."""
    return hasattr(type(data), "_column_batches")


def decoded_parts(name: str, column: Column) -> list[Part]:
    """A column that was read, as the encoder takes it."""
    if column.values.dtype != object:
        return [Part(None, column)]
    return values_parts(name, to_rows(column))[name]  # tensors, each of its own shape


class _DecodedChunk(Chunk):
    """Decoded records. A user's function gets them as Arrow, like any other Arrow stream."""

    def __init__(
        self, columns: Mapping[str, Column], features: Schema, rows: int, nbytes: int
    ) -> None:
        self._columns, self.rows, self.nbytes = columns, rows, nbytes
        self.features: Schema = features
        self.names = list(columns)
        self._lent: dict[Hashable, tuple[str, Any]] = {}  # held, so that no address is reused

    def column(self, name: str) -> Collected:
        return Collected(decoded_parts(name, self._columns[name]), self.rows)

    def native_column(self, name: str) -> Any:
        import pyarrow as pa

        from tfrio.columns.to_arrow import to_arrow

        array = pa.chunked_array([to_arrow(self._columns[name], self.features[name])])
        self._lent[_memory(array)] = name, array
        return array

    def native(self) -> Any:
        import pyarrow as pa

        return pa.table({name: self.native_column(name) for name in self.names})

    def origin(self, result: Any) -> str | None:
        if not is_instance(result, "pyarrow", "ChunkedArray"):
            return None
        return self._lent.get(_memory(result), (None,))[0]


def _memory(array: Any) -> Hashable:
    return tuple(
        (part.type, part.offset, len(part), *(b.address for b in part.buffers() if b is not None))
        for part in array.chunks
    )


class _DecodedTable:
    def __init__(self, columns: Mapping[str, Column], features: Schema, length: int) -> None:
        self._columns, self._features, self.length = columns, features, length

    def chunks(self, start: int, stop: int) -> Iterator[Chunk]:
        columns = {name: column.slice(start, stop) for name, column in self._columns.items()}
        nbytes = sum(map(_nbytes, columns.values()))
        yield _DecodedChunk(columns, self._features, stop - start, nbytes)


def _nbytes(column: Column) -> int:
    if column.values.dtype == object:
        return sum(array.nbytes for array in column.values if array is not None)
    return int(span_sizes(column.values).sum()) if column.is_spans else column.values.nbytes


def dataset_tables(dataset: Readable) -> Iterator[_DecodedTable]:
    """The records, decoded."""
    schema = dataset.schema
    with contextlib.closing(dataset._column_batches()) as batches:
        for columns, rows in batches:
            yield _DecodedTable(columns, schema, rows)


def loader_tables(loader: Batched) -> Iterator[Table]:
    """One pass, with a row for each record or window."""
    if loader._plan.epochs is None:
        raise ValueError("a loader with epochs=None never ends, so it cannot be written")
    schema = Schema({name: _stored(output) for name, output in loader._outputs().items()})
    batch = None
    for batch in loader:
        yield Table(batch, schema)
    if batch is None:
        yield Table({name: np.zeros(0, object) for name in schema}, schema)


def _stored(output: Output) -> Feature:
    feature = _padded(output.feature, output.width) if output.is_padded else output.feature
    return feature if output.length is None else _windowed(feature, output.length)


def _padded(feature: Feature, width: int | None) -> Feature:
    if feature.sequence:  # its steps are padded too, so they may come in any length
        return dataclasses.replace(feature, default=None)
    return dataclasses.replace(feature, shape=(width, *(feature.shape or ())[1:]), default=None)


def _windowed(feature: Feature, length: int) -> Feature:
    """The feature of `length` records together: a step for each, if they can differ in shape."""
    shape = feature.shape or ()
    if feature.sequence:
        fits = None not in shape and not is_loose(feature)
        encoding = feature.encoding if fits else "tensor"
        step = None if is_loose(feature) else (None, *shape)
        return Feature(feature.dtype, step, encoding=encoding, sequence=True)
    if None in shape or is_loose(feature):
        return Feature(feature.dtype, feature.shape, encoding=feature.encoding, sequence=True)
    return Feature(feature.dtype, (length, *shape), encoding=feature.encoding)
