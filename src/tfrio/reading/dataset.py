"""`Dataset`: TFRecord files, read lazily."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Unpack

import numpy as np

from tfrio._core import spans
from tfrio.codec.decode import is_loose
from tfrio.columns.column import Column, concat
from tfrio.columns.to_numpy import detached, to_numpy, to_rows
from tfrio.errors import SchemaError, TfrioError, whole_number
from tfrio.parallel import thread_map
from tfrio.reading import random_access, whole
from tfrio.reading.decoder import Fields, Payloads
from tfrio.reading.files import DataFile
from tfrio.reading.inference import Census
from tfrio.reading.loader import shuffle
from tfrio.reading.loader.loader import Loader, LoaderOptions
from tfrio.reading.loader.runs import Records, Windows, payloads_of
from tfrio.schema.feature import Schema, column_names, unknown_names
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.stores.base import Location
from tfrio.storage.stores.paths import Locator
from tfrio.system import ProcessLock, require

Part = TypeVar("Part")


def _records(columns: Mapping[str, Column], count: int) -> list[dict[str, Any]]:
    rows = zip(*map(to_rows, columns.values())) if columns else [()] * count
    return [dict(zip(columns, row)) for row in rows]


def _detached(columns: Mapping[str, Column], _: Schema, rows: int) -> tuple[dict[str, Column], int]:
    return {name: detached(column) for name, column in columns.items()}, rows


class Dataset:
    """The records of some files. Made by `tfrio.read`.

    Iterating or indexing gives a record as a dict of NumPy scalars, arrays, str, bytes and None.
    A dataset pickles cheaply, and serves as a PyTorch map-style dataset or a Grain source.
    """

    def __init__(
        self, files: list[DataFile], fields: Fields, workers: int, locate: Locator
    ) -> None:
        self._files, self._workers, self._locate = files, workers, locate
        self._given = fields  # before anything is inferred
        self._resolved: Fields | None = None
        self._numbering = random_access.Numbering(files)
        self._lock = ProcessLock()

    def __repr__(self) -> str:
        more = f" and {len(self._files) - 1} more" if len(self._files) > 1 else ""
        return f"<tfrio.Dataset: {self._files[0].file.name}{more}>"

    def _repr_html_(self) -> str:
        from tfrio.display.html import fragment

        return fragment(self._preview(5))

    def _preview(self, count: int) -> Any:
        from tfrio.display.preview import preview

        return preview(self._files, self._given, count)

    @property
    def _fields(self) -> Fields:
        with self._lock:
            if self._resolved is None and self._given.needs_records:
                self._resolved = whole.sampled(self._given, self._files)
            elif self._resolved is None:
                self._resolved = self._given.inferred(Census(is_whole=False))
            return self._resolved

    @property
    def schema(self) -> Schema:
        """The features: from the manifest, or else from the first records of a few files."""
        return self._fields.schema

    def infer_schema(self) -> Schema:
        """Infer what no manifest tells from every record, and use that schema from now on."""
        if self._given.needs_records:
            self._resolved, _ = whole.surveyed(self._given, self._payloads(), self._workers)
        return self.schema

    @property
    def files(self) -> list[str]:
        """The paths or URLs of the files, in order."""
        places = [file.file.location for file in self._files]
        return [place.url if isinstance(place, Location) else place.name for place in places]

    def _each_file(self, function: Callable[[DataFile], Part]) -> list[Part]:
        remote = any(file.file.is_remote for file in self._files)
        workers = min(REQUESTS_AT_ONCE if remote else self._workers, len(self._files))
        return list(thread_map(function, self._files, workers))

    @property
    def compression(self) -> str:
        """For `tf.data.TFRecordDataset`: "GZIP", "ZLIB" or "". Raises if the files differ."""
        kinds = self._each_file(lambda file: (file.file.compression() or "").upper())
        found = {kind: file.file.name for kind, file in zip(kinds, self._files) if file.size}
        if len(found) > 1:
            raise TfrioError(f"the files are not all compressed alike: {found}")
        return next(iter(found), "")

    def __len__(self) -> int:
        """The number of records. With no manifest they are counted, once."""
        if any(file.listed_count is None for file in self._files):
            self._each_file(DataFile.count)
        return self._numbering.total()

    def _payloads(self) -> Iterator[Payloads]:
        known = self._resolved or (None if self._given.needs_records else self._given)
        loads = shuffle.in_order(Records(self._files), len(known.fields) if known else None)
        with contextlib.closing(loads):
            for load in loads:
                yield payloads_of(load.runs)

    @property
    def _is_verbatim(self) -> bool:
        """Whether the records' bytes, under `schema`, read as this dataset does."""
        return self._given.is_as_stored

    def _column_batches(self) -> Generator[tuple[dict[str, Column], int], None, None]:
        """The decoded records and their number, in at least one batch. For writing."""
        fields = self._fields

        def decode(payloads: Payloads) -> tuple[dict[str, Column], int]:
            return fields.decode(payloads), len(payloads.spans)

        with contextlib.closing(thread_map(decode, self._payloads(), self._workers)) as batches:
            yield next(batches, None) or (fields.no_rows(), 0)
            yield from batches

    def serialized(self) -> Iterator[bytes]:
        """Each record's bytes, whatever message they hold."""
        for payloads in self._payloads():
            yield from spans.to_objects(payloads.spans, False)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        fields = self._fields
        for payloads in self._payloads():
            yield from _records(fields.decode(payloads), len(payloads.spans))

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """One record; or, for a slice or a list of indices, a batch."""
        if (
            not isinstance(index, slice | str)
            and not np.ndim(index)
            and hasattr(index, "__index__")
        ):
            return self.__getitems__([operator.index(index)])[0]
        payloads = self._numbering.fetch(self._numbering.rows(index))
        return self._as_numpy(self._fields.decode(payloads), self.schema)

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Several records at once, which PyTorch's DataLoader asks for."""
        payloads = self._numbering.fetch(self._numbering.rows(indices))
        return _records(self._fields.decode(payloads), len(payloads.spans))

    @staticmethod
    def _as_numpy(columns: Mapping[str, Column], schema: Schema) -> dict[str, Any]:
        return {
            name: to_numpy(column, schema[name].nullable and schema[name].default is None)
            for name, column in columns.items()
        }

    def _read_all(self, convert: Callable[[Mapping[str, Column], Schema, int], Part]) -> list[Part]:
        self._resolved, parts = whole.read_all(
            self._given, self._payloads(), self._workers, convert
        )
        return parts

    def to_numpy(self) -> dict[str, Any]:
        """Every feature as an array, a masked array or a `Ragged`."""
        parts = [part for part, _ in self._read_all(_detached)]
        columns = {name: concat([part.pop(name) for part in parts]) for name in self.schema}
        return self._as_numpy(columns, self.schema)

    def to_arrow(self) -> Any:
        """Everything, as a `pyarrow.Table`."""
        import pyarrow as pa

        from tfrio.reading.dataframes import record_batch

        return pa.Table.from_batches(self._read_all(record_batch))

    def to_pandas(self) -> Any:
        """Everything, as a pandas DataFrame. Features with nulls get nullable dtypes."""
        from tfrio.reading.dataframes import data_frame

        require("pandas", "pandas")
        parts = self._read_all(lambda columns, _, rows: (columns, rows))
        return data_frame(parts, self.schema)

    def to_polars(self) -> Any:
        """Everything, as a polars DataFrame."""
        from tfrio.reading.dataframes import polars_frame

        require("polars", "polars")
        return polars_frame(self.to_arrow())

    def to_dask(self) -> Any:
        """A lazy Dask DataFrame, with a partition for each file, or range of a large one."""
        from tfrio.reading.dataframes import dask_frame

        return dask_frame(self._files, self._fields)

    def _record_batches(self) -> tuple[Any, Iterator[Any]]:
        from tfrio.reading.dataframes import arrow_schema, record_batch

        fields, schema = self._fields, self.schema

        def convert(payloads: Payloads) -> Any:
            return record_batch(fields.decode(payloads), schema, len(payloads.spans))

        return arrow_schema(schema), thread_map(convert, self._payloads(), self._workers)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        """The records as a stream of Arrow batches, for any library that takes one."""
        import pyarrow as pa

        reader = pa.RecordBatchReader.from_batches(*self._record_batches())
        return reader.__arrow_c_stream__(requested_schema)

    def batches(self, batch_size: int, **options: Unpack[LoaderOptions]) -> Loader:
        """Batches of records, each a dict of arrays that own their memory.

        Args:
            batch_size: Records in a batch. Epochs are joined before batching.
            shuffle: Mix the records, differently in each epoch, in bounded memory.
            seed: Fixes the shuffle; 0 by default, and None for a random one.
            epochs: 1 by default; None repeats for ever.
            drop_remainder: Leave out a last batch that is not full.
            rank: With `world_size`, read only this consumer's part.
            world_size: The number of consumers, whose parts are disjoint and cover everything.
            even: Give every rank the same number of steps, by counting the records first.
            pad: Maps features to a length, or to "longest"; or is "longest" for all that vary.
                They come dense, with their lengths under `<name>_length`.
            pad_value: What to pad with, or a dict of that by feature. Zero by default.
            truncate: Cut rows that are longer than `pad` says, instead of raising.
            prefetch: Loads of about a megabyte that a background thread keeps ready; 0 for none.
        """
        return Loader(Records(self._files), self._fields, self._workers, batch_size, **options)

    def windows(
        self,
        length: int,
        shift: int = 1,
        stride: int = 1,
        batch_size: int = 1,
        by: str | Sequence[str] | None = None,
        **options: Unpack[LoaderOptions],
    ) -> Loader:
        """Batches of sliding windows that never span two files: (batch, length, ...) arrays.

        Args:
            length: Records in a window.
            shift: Records from the start of one window to the start of the next.
            stride: Records from one member of a window to the next.
            batch_size: Windows in a batch, which may come from several files.
            by: Features whose change also ends a window.
            **options: Those of `batches`.
        """
        sizes = [
            whole_number(n, v)
            for n, v in (("length", length), ("shift", shift), ("stride", stride))
        ]
        keys = () if by is None else column_names("by", by)
        for key in keys:
            if key not in self.schema:
                raise unknown_names("by", [key], self.schema)
            feature = self.schema[key]
            if feature.sequence or is_loose(feature) or None in (feature.shape or ()):
                raise SchemaError(
                    f"by names {key!r}, whose length varies; a key needs a fixed shape"
                )
        kind = Windows(self._files, sizes[0], sizes[1], sizes[2], keys)
        return Loader(kind, self._fields, self._workers, batch_size, **options)

    def write_index(self, path: Any = None) -> list[str]:
        """Write the text index that DALI and the `tfrecord` package read, one for each file.

        Args:
            path: A folder for them, or, for a dataset of one file, the index's own name. By
                default `train.tfrecord` gets `train.tfindex` beside it.

        Returns:
            The indexes' paths, in the order of `files`.
        """
        return random_access.export_indexes(
            self._files, None if path is None else self._locate(path)
        )
