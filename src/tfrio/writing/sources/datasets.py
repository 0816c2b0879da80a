"""Datasets and loaders as the input of a write, with all that they know of their records.

`Readable` and `Batched` are the parts of `Dataset` and `Loader` that writing uses.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard

import numpy as np

from tfrio.columns.chunks import Chunk, Records, Serialized
from tfrio.columns.column import Column, Part, span_sizes
from tfrio.columns.from_any import Collected
from tfrio.columns.from_python import values_parts
from tfrio.columns.tables import Table, is_loader
from tfrio.columns.to_numpy import to_rows
from tfrio.errors import SchemaError, TfrioError
from tfrio.formats.source import Block, Source, digest
from tfrio.frameworks.outputs import Output
from tfrio.schema import dtypes, merge
from tfrio.schema.feature import Feature, Schema, covers, is_loose
from tfrio.schema.provenance import Provenance, merge_provenance
from tfrio.storage.stores.paths import is_open_file
from tfrio.system import is_instance
from tfrio.writing.destination import OutputPath, originals_of, stored_manifests, stored_schema
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan

if TYPE_CHECKING:
    import pyarrow as pa

_FRAMING_BYTES = 16


class Readable(Protocol):
    """A `Dataset`. Its records come as `Payloads`."""

    @property
    def schema(self) -> Schema: ...

    @property
    def _is_verbatim(self) -> bool: ...

    @property
    def _origin(self) -> Any: ...

    def __len__(self) -> int: ...

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...

    def infer_schema(self) -> Schema: ...

    def sidecar(self) -> pa.Table: ...

    def _payloads(self) -> Iterator[Any]: ...

    def _decoded(self) -> Generator[tuple[dict[str, Column], Any], None, None]: ...


class Batched(Protocol):
    """A `Loader`."""

    _plan: Any

    def __iter__(self) -> Iterator[dict[str, Any]]: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None: ...

    def _outputs(self) -> Mapping[str, Output]: ...


def is_dataset(data: object) -> TypeGuard[Readable]:
    """Return whether this is a `Dataset`."""
    return hasattr(type(data), "_is_verbatim")


class DatasetInput(Source):
    """A dataset's records: decoded, or copied as they are.

    Attributes:
        features: How the records are to be written, where `schema=` does not say.
        sidecar: A row for each record, if the dataset's sidecars are carried over.
    """

    as_arrow = True  # how a user's function gets the columns; otherwise as NumPy arrays

    def __init__(self, dataset: Readable, features: Schema | None = None) -> None:
        self.dataset = dataset
        self.features = dataset.schema if features is None else features
        self.sidecar: pa.Table | None = None
        self.copies = self._has_gap = False
        self._stated = Schema()

    def copy_if_possible(self, options: Options, stored: Schema) -> None:
        """Skip decoding, unless the options or the set that is appended to need the values."""
        self.copies = self.described = _can_copy(self.dataset, options, stored)
        self._stated = options.schema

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
                sidecar = None if self.sidecar is None else self.sidecar.slice(row, len(payloads))
                row += len(payloads)
                yield _Block(self, columns, payloads, sidecar)

    def _look_for_gap(self, payloads: Any, end: tuple[str, int] | None) -> tuple[str, int]:
        """Check that each record follows the one before it, or starts a file.

        Takes and returns the file and the offset at which the records so far end.
        """
        origins = payloads.origins()
        names, starts = np.array(origins.names, object)[origins.files], origins.offsets
        ends = starts + span_sizes(payloads.spans) + _FRAMING_BYTES
        name, offset = end or (names[0], starts[0])
        is_same_file = names == np.append(np.array([name], object), names[:-1])
        expected = np.where(is_same_file, np.append(offset, ends[:-1]), 0)
        self._has_gap = bool((starts != expected).any())
        return names[-1], int(ends[-1])


def _can_copy(dataset: Readable, options: Options, stored: Schema) -> bool:
    """Return whether the records' bytes can be written unchanged."""
    schema = dataset.schema
    if Plan.of(options).needs_values or not dataset._is_verbatim:
        return False
    # Readers that have no manifest must find in the records what only a manifest would give.
    if (options.tfds or not options.manifest) and any(
        feature.default is not None or feature._unset_is_empty for feature in schema.values()
    ):
        return False
    try:
        merge.merge_stored_schemas([stored, schema])
    except SchemaError:
        return False
    return all(feature == schema.get(name) for name, feature in options.schema.items())


def prepare_datasets(
    data: Any, path: OutputPath, options: Options, given: Mapping[str, object]
) -> tuple[Any, Options]:
    """Turn a dataset, or those in a list, into inputs, and add what they bring to the options.

    Args:
        given: The options as the user passed them.
    """
    if is_loader(data):
        return data, _with_provenance(options, lambda: getattr(data, "_provenance", Provenance()))
    items = data if isinstance(data, list | tuple) else [data]
    # Looking at the ends only spares a pass over a long list of records.
    if not any(map(is_dataset, items if len(items) < 1000 else [items[0], items[-1]])):
        return data, options
    stored = stored_schema(path, options)
    if is_dataset(data):
        source = DatasetInput(data)
        options = options_for([source], path, options, given, stored)
        source.copy_if_possible(options, stored)
        return source, options
    items = [DatasetInput(item) if is_dataset(item) else item for item in items]
    return items, options_for(items, path, options, given, stored)


def options_for(
    items: Sequence[object],
    path: OutputPath,
    options: Options,
    given: Mapping[str, object],
    stored: Schema,
) -> Options:
    """Check that the datasets among an input's items agree, and add what they bring."""
    inputs = [item for item in items if isinstance(item, DatasetInput)]
    _merge_features(inputs, Plan.of(options), stored)
    options = _with_provenance(
        options, lambda: merge_provenance((each.provenance() for each in inputs), options.schema)
    )
    sets = [pair for each in inputs for pair in each.dataset._origin.sets]
    if originals := originals_of(path, options, sets):
        old = next(filter(None, originals))
        options = dataclasses.replace(options, originals=originals)
        if options.compression == "infer" and old.compression:
            options = dataclasses.replace(options, compression=old.compression)
        if given.get("partition_by") is None and old.partition_by:
            if options.shards:
                raise ValueError(
                    f"the set is partitioned by {list(old.partition_by)}, which does not go with "
                    "shards=; use max_shard_bytes, or drop the partitions with partition_by=[]"
                )
            keys = tuple(map(Plan.of(options).renamed, old.partition_by))
            options = dataclasses.replace(options, partition_by=keys)
    takes_sidecars = all(old.shards[0].sidecar for old in stored_manifests(path, options))
    is_declined = given.get("sidecar") is not None and not options.sidecar
    if is_declined or is_open_file(path, "write"):
        return options
    if any(manifest.shards[0].sidecar for _, manifest in sets) and takes_sidecars:
        names = _read_sidecars(items)
        own = tuple(name for name in options.sidecar if not any(covers(name, n) for n in names))
        options = dataclasses.replace(options, sidecar=names + own, input_sidecar=names)
    return options


def _with_provenance(options: Options, provenance: Callable[[], Provenance]) -> Options:
    """Give the options the input's provenance. Raises if that rules out their split."""
    split, known = options.split, provenance()
    if split is not None:
        from tfrio.transforms.split import split_for

        split = split_for(split, known)
    return dataclasses.replace(options, split=split, provenance=provenance)


def _merge_features(inputs: Sequence[DatasetInput], plan: Plan, stored: Schema) -> None:
    """Refuse ids whose meanings disagree, before any work, and widen numbers to one dtype."""
    merged: dict[str, Feature] = {}
    for each in () if callable(plan.transform) else inputs:
        for name, feature in each.features.items():
            new_name = plan.renamed(name)
            if name in (plan.transform or ()) or not plan.keeps(new_name):
                continue
            if new_name in plan.schema and not plan.strict:
                continue
            if new_name in stored:
                merge.merge_meanings(new_name, stored[new_name], feature, merge.APPENDING)
            merged[name] = feature = merge.merge_meanings(name, merged.get(name, feature), feature)
    floats = {
        name
        for each in inputs
        for name, feature in each.features.items()
        if feature.dtype in dtypes.FLOATS and not feature.encoding
    }
    for each in inputs:
        widened = {
            name: dataclasses.replace(feature, dtype="float32")
            for name, feature in each.features.items()
            if name in floats and feature.dtype in dtypes.INTEGERS and not feature.encoding
        }
        each.features = Schema({**each.features, **widened}) if widened else each.features


def _read_sidecars(items: Sequence[object]) -> tuple[str, ...]:
    """Give each input its sidecar rows, and return their column names."""
    cure = "pass sidecar=[] to write the records without them"
    names: dict[frozenset[str], list[str]] = {}
    for item in items:
        if not isinstance(item, DatasetInput):
            raise SchemaError(f"only some items of the input have sidecars; {cure}")
        try:
            item.sidecar = table = item.dataset.sidecar()
        except TfrioError as error:
            raise SchemaError(f"the input's sidecars cannot be copied: {error}; {cure}") from None
        item.sidecar = table.select(
            names.setdefault(frozenset(table.column_names), table.column_names)
        )
    if len(names) > 1:
        raise SchemaError(f"the inputs' sidecars differ: {list(names.values())}; {cure}")
    return tuple(*names.values())


class _Block:
    """Some records of a dataset, with their columns if they were decoded."""

    def __init__(
        self,
        source: DatasetInput,
        columns: Mapping[str, Column] | None,
        payloads: Any,
        sidecar: pa.Table | None,
    ) -> None:
        self._source, self._columns, self._payloads = source, columns, payloads
        self._sidecar, self.length = sidecar, len(payloads)

    def chunks(self, start: int, stop: int) -> Iterator[Any]:
        source = self._source
        chunk: Any
        if self._columns is None:
            chunk = Serialized(self._payloads.spans[start:stop], self._payloads)
        else:
            columns = {name: column.slice(start, stop) for name, column in self._columns.items()}
            nbytes = sum(map(_nbytes, columns.values()))
            if source.as_arrow:
                chunk = _ArrowChunk(columns, source.dataset.schema, stop - start, nbytes)
            else:
                parts = {name: _parts(name, column) for name, column in columns.items()}
                chunk = Records(parts, stop - start, nbytes)
        chunk.features = source.features
        chunk.sidecar = None if self._sidecar is None else self._sidecar.slice(start, stop - start)
        yield chunk


def _nbytes(column: Column) -> int:
    if column.values.dtype == object:
        return sum(array.nbytes for array in column.values if array is not None)
    return int(span_sizes(column.values).sum()) if column.is_spans else column.values.nbytes


def _parts(name: str, column: Column) -> list[Part]:
    """Convert a decoded column to the form that the encoder takes."""
    if column.values.dtype != object:
        return [Part(None, column)]
    return values_parts(name, to_rows(column))[name]  # tensors, each of its own shape


class _ArrowChunk(Chunk):
    """Decoded records. A user's function gets them as Arrow, like any other Arrow stream."""

    def __init__(
        self, columns: Mapping[str, Column], schema: Schema, rows: int, nbytes: int
    ) -> None:
        self._columns, self._schema, self.rows, self.nbytes = columns, schema, rows, nbytes
        self.names = list(columns)
        self._lent: dict[Hashable, tuple[str, Any]] = {}  # held, so that no address is reused

    def column(self, name: str) -> Collected:
        return Collected(_parts(name, self._columns[name]), self.rows)

    def native_column(self, name: str) -> Any:
        import pyarrow as pa

        from tfrio.columns.to_arrow import to_arrow

        array = pa.chunked_array([to_arrow(self._columns[name], self._schema[name])])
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


class LoaderInput(Source):
    """The next pass of a loader."""

    identified = True

    def __init__(self, loader: Batched, needs_length: bool) -> None:
        self._loader, self._start = loader, copy.copy(loader).state_dict()
        self._was_read = False
        if needs_length:
            self.length = sum(table.length for table in loader_tables(copy.copy(loader)))

    def identity(self) -> Mapping[str, object]:
        return {"the fingerprint of the loader's state": digest(self._start)}

    def parts(self, start: int) -> Generator[Block, None, None]:
        self._was_read = True
        yield from loader_tables(self._loader)

    def put_back(self) -> None:
        if self._was_read:
            self._loader.load_state_dict(self._start)  # a resume needs this epoch, not the next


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
