"""Read datasets and loaders as the input of a write, with all that they know of their records."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Generator, Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from tfrio._core.buffers import Buffers
from tfrio.columns.chunks import Chunk, Serialized
from tfrio.columns.column import Column, Part, span_sizes
from tfrio.columns.from_any import Collected
from tfrio.columns.from_python import values_parts
from tfrio.columns.tables import Batch, Table, is_in_memory, is_loader, stream_tables
from tfrio.columns.to_numpy import to_rows
from tfrio.errors import SchemaError
from tfrio.formats.source import Block, Source, digest
from tfrio.frameworks.outputs import Output
from tfrio.schema import merge
from tfrio.schema.feature import Feature, Schema, is_loose
from tfrio.schema.provenance import Provenance
from tfrio.system import is_instance
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan

_FRAMING_BYTES = 16


def is_dataset(data: object) -> bool:
    """Return whether this is a `Dataset`, which writing cannot import."""
    return hasattr(type(data), "_is_verbatim")


def tables_of(data: object) -> Iterator[Block]:
    """Yield the rows of any table, dataset or loader in blocks."""
    data = data.data if isinstance(data, Batch) else data
    if is_in_memory(data):
        return iter([Table(data)])
    data = DatasetInput(data) if is_dataset(data) else data
    if isinstance(data, DatasetInput):
        return data.parts(0)
    return _loader_tables(data) if is_loader(data) else stream_tables(data)


class DatasetInput(Source):
    """A dataset's records: decoded, or copied as they are."""

    as_arrow = True  # how a user's function gets the columns; otherwise as NumPy arrays

    def __init__(self, dataset: Any, features: Schema | None = None) -> None:
        self.dataset = dataset
        # How the records are to be written, where `schema=` does not say.
        self.features: Schema = dataset.schema if features is None else features
        self.sidecar: Any = None  # an Arrow table with a row for each record, if it is carried over
        self.copies = self._has_gap = False
        self._stated = Schema()

    def copy_if_possible(self, options: Options, stored: Schema) -> None:
        """Skip decoding, unless the options or the set that is appended to need the values."""
        if not self.copy_messages(options):
            self.copies = self.described = _can_copy(self.dataset, options, stored)
            self._stated = options.schema

    def copy_messages(self, options: Options) -> bool:
        """Copy records that were read as `serialized`, unless the options change that feature."""
        messages = self.dataset._messages
        if messages is None or options.transform or options.rename or options.schema:
            return False
        self.copies, self.described, self.features = True, bool(messages), messages
        return True

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Stream the dataset. Having this method makes it a table among a list's items."""
        return self.dataset.__arrow_c_stream__(requested_schema)

    def provenance(self) -> Provenance:
        """Return the dataset's provenance, with any gap in the records read so far."""
        provenance: Provenance = self.dataset._origin.provenance
        return provenance.with_gaps("reordered or thinned") if self._has_gap else provenance

    def copied_schema(self) -> Schema | None:
        if not self.copies:
            return None
        if self.dataset._messages is not None:
            return self.features
        # The manifest vouches for every record, so a sample will not do.
        schema = copy.copy(self.dataset).infer_schema()
        stated = {n: merge.overlay(f, schema[n]) for n, f in self._stated.items()}
        return Schema({**schema, **stated})

    def parts(self, start: int) -> Generator[Block, None, None]:
        dataset, row, end = self.dataset, 0, None
        batches = ((None, p) for p in dataset._payloads()) if self.copies else dataset._decoded()
        with contextlib.closing(batches):
            for columns, payloads in batches:
                if dataset._origin.is_thinned and len(payloads) and not self._has_gap:
                    end = self._look_for_gap(payloads, end)
                sidecar = self.sidecar and self.sidecar[row : row + len(payloads)]
                row += len(payloads)
                if columns is None:
                    yield Serialized(payloads.spans, payloads, self.features, sidecar)
                else:
                    yield _Decoded(self, columns, len(payloads), sidecar)

    def _look_for_gap(self, payloads: Any, end: tuple[str, int] | None) -> tuple[str, int]:
        """Check that each record follows the one before it, or starts a file.

        Takes and returns the file and the offset at which the records so far end.
        """
        origins = payloads.origins()
        names, starts = np.array(origins.names, object)[origins.files], origins.offsets
        ends = starts + payloads.sizes() + _FRAMING_BYTES
        name, offset = end or (names[0], starts[0])
        is_same_file = names == np.append(np.array([name], object), names[:-1])
        expected = np.where(is_same_file, np.append(offset, ends[:-1]), 0)
        self._has_gap = bool((starts != expected).any())
        return names[-1], int(ends[-1])


def _can_copy(dataset: Any, options: Options, stored: Schema) -> bool:
    """Return whether the records' bytes can be written unchanged."""
    schema, plan = dataset.schema, Plan.of(options)
    # The lengths of an episode's steps have to be checked.
    if plan.needs_values or not dataset._is_verbatim or any(map(plan.is_step, schema)):
        return False
    # Readers that have no manifest must find in the records what only a manifest would give.
    has_defaults = any(f.default is not None or f._unset_is_empty for f in schema.values())
    if has_defaults and (options.tfds or not options.manifest):
        return False
    # Only the files' headers can tell whether they are the images that the output is to hold.
    wanted = {name: f.image for each in (stored, options.schema) for name, f in each.items()}
    if any(i and name in schema and i != schema[name].image for name, i in wanted.items()):
        return False
    try:
        merge.merge_stored_schemas([stored, schema])
    except SchemaError:
        return False
    return all(feature == schema.get(name) for name, feature in options.schema.items())


def _nbytes(column: Column) -> int:
    if column.values.dtype == object:
        return sum(array.nbytes for array in column.values if array is not None)
    return int(span_sizes(column.values).sum()) if column.is_spans else column.values.nbytes


class _Decoded(Chunk):
    """Decoded records."""

    def __init__(
        self, source: DatasetInput, columns: Mapping[str, Column], rows: int, sidecar: Any
    ) -> None:
        self._source, self._columns, self.names = source, columns, list(columns)
        self.rows, self.nbytes = rows, sum(map(_nbytes, columns.values()))
        self.features, self.sidecar = source.features, sidecar
        self._lent: dict[Hashable, tuple[str, Any]] = {}  # held, so that no address is reused

    def slice(self, start: int, stop: int) -> _Decoded:
        columns = {name: column.slice(start, stop) for name, column in self._columns.items()}
        sidecar = self.sidecar and self.sidecar[start:stop]
        return _Decoded(self._source, columns, stop - start, sidecar)

    def column(self, name: str) -> Collected:
        column = self._columns[name]
        if column.values.dtype == object:  # tensors, each of its own shape
            return Collected(values_parts(name, to_rows(column))[name], self.rows)
        return Collected([Part(None, column)], self.rows)

    def buffers(self) -> Buffers:
        columns = self._columns.values()
        parts = [None if c.values.dtype == object else [Part(None, c)] for c in columns]
        return Buffers(self.names, self.rows, parts)

    def native_column(self, name: str) -> Any:
        if not self._source.as_arrow:
            return super().native_column(name)
        import pyarrow as pa

        from tfrio.columns.to_arrow import to_arrow

        array = pa.chunked_array([to_arrow(self._columns[name], self._source.dataset.schema[name])])
        self._lent[_memory(array)] = name, array
        return array

    def native(self) -> Any:
        if not self._source.as_arrow:
            return super().native()
        import pyarrow as pa

        return pa.table(super().native())

    def origin(self, result: Any) -> str | None:
        if not is_instance(result, "pyarrow", "ChunkedArray"):
            return None
        return self._lent.get(_memory(result), (None,))[0]


def _memory(array: Any) -> Hashable:
    return tuple(
        (part.type, part.offset, len(part), *(b.address for b in part.buffers() if b is not None))
        for part in array.chunks
    )


class LoaderInput(Source):
    """The next pass of a loader."""

    identified = True

    def __init__(self, loader: Any, needs_length: bool) -> None:
        self._loader, self._start = loader, copy.copy(loader).state_dict()
        self._was_read = False
        if needs_length:
            self.length = sum(table.length for table in _loader_tables(copy.copy(loader)))

    def identity(self) -> Mapping[str, object]:
        return {"the fingerprint of the loader's state": digest(self._start)}

    def parts(self, start: int) -> Generator[Block, None, None]:
        self._was_read = True
        yield from _loader_tables(self._loader)

    def put_back(self) -> None:
        if self._was_read:
            self._loader.load_state_dict(self._start)  # a resume needs this epoch, not the next


def _loader_tables(loader: Any) -> Iterator[Table]:
    """Yield one pass, with a row for each record or window."""
    if loader._plan.epochs is None:
        raise ValueError("a loader with epochs=None never ends, so it cannot be written")
    schema = Schema({name: _stored(output) for name, output in loader._outputs().items()})
    batch = None
    for batch in loader:
        table = Table(batch)
        # Arrow fields that pass through a function keep their features in their metadata.
        table.features = Schema({**schema, **table.features}) if table.features else schema
        yield table
    if batch is None:
        yield Table({name: np.zeros(0, object) for name in schema}, schema)


def _stored(output: Output) -> Feature:
    """Describe one key of a loader's batches as it is written."""
    feature = output.feature
    if output.is_padded:
        # A sequence's steps are padded too, so they may come in any length.
        shape = feature.shape if feature.sequence else (output.width, *(feature.shape or ())[1:])
        feature = dataclasses.replace(feature, shape=shape, default=None)
    return feature if output.length is None else _windowed(feature, output.length)


def _windowed(feature: Feature, length: int) -> Feature:
    """Describe `length` records together: as a sequence, if they can differ in shape."""
    shape = feature.shape or ()
    if feature.sequence:
        fits = None not in shape and not is_loose(feature)
        encoding = feature.encoding if fits else "tensor"
        step = None if is_loose(feature) else (None, *shape)
        return dataclasses.replace(feature, shape=step, encoding=encoding, default=None)
    if None in shape or is_loose(feature):
        return dataclasses.replace(feature, sequence=True, default=None)
    return dataclasses.replace(feature, shape=(length, *shape), default=None)
