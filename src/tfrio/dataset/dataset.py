"""`Dataset`: the public face of a `View`."""

from __future__ import annotations

import contextlib
import numbers
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import Column, concat
from tfrio.columns.to_numpy import detached, to_arrays
from tfrio.dataset import versions
from tfrio.dataset.origin import Origin
from tfrio.errors import TfrioError, whole_number
from tfrio.reading import filters, views
from tfrio.reading.decoding.plan import to_records
from tfrio.reading.payloads import Payloads
from tfrio.reading.random_access import Index
from tfrio.reading.steps.reader import StepReader
from tfrio.reading.steps.shape import parse_explode
from tfrio.reading.views import View
from tfrio.schema.feature import Schema, column_names
from tfrio.schema.ragged import Record
from tfrio.storage.documents import PathLike
from tfrio.storage.sets.ownership import note_exported
from tfrio.storage.stores.base import Location
from tfrio.system import require
from tfrio.training.loader import Loader, LoaderOptions
from tfrio.training.orders.window_shapes import parse_shape
from tfrio.training.sources import ViewSource
from tfrio.transforms.split import Split, part_of, split_for

if TYPE_CHECKING:
    import dask.dataframe as dd
    import datasets
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    import pyarrow.compute as pc

    from tfrio.stats.results import Stats
    from tfrio.transforms.stages import Transform


def view_of(dataset: Dataset) -> View:
    """Return the view under a dataset, for the tools that are built on it."""
    return dataset._view


def _detached(columns: Mapping[str, Column], _: Schema, rows: int) -> dict[str, Column]:
    return {name: detached(column) for name, column in columns.items()}


class Dataset:
    """The records of some files, or a view of some of them. Made by `tfrio.read`.

    Iterating or indexing gives a record as a dict of NumPy scalars, arrays, str, bytes and None.
    A dataset serves as a PyTorch map-style dataset or a Grain source. It pickles cheaply, for
    sending to a process with the same version of tfrio.
    """

    def __init__(self, view: View, origin: Origin) -> None:
        self._view, self._reader, self._origin = view, view.reader, origin

    def _chosen(self, view: View) -> Dataset:
        """Wrap a view of some of these records."""
        return Dataset(view, self._origin.thinned())

    def __copy__(self) -> Dataset:
        return Dataset(self._view.as_it_is(), self._origin)

    def __repr__(self) -> str:
        files = self._reader.files
        more = f" and {len(files) - 1} more" if len(files) > 1 else ""
        is_plain = self._view.is_whole and self._view.is_stored
        return f"<tfrio.Dataset: {'' if is_plain else 'a view of '}{files[0].name}{more}>"

    def _repr_html_(self) -> str:
        from tfrio.display.html import fragment
        from tfrio.reading.exports.preview import preview

        return fragment(preview(self._view, 5))

    @property
    def schema(self) -> Schema:
        """The features: from the manifest, or else from the first records of a few files."""
        return self._view.schema

    def infer_schema(self) -> Schema:
        """Infer what no manifest tells from every record, and use that schema from now on."""
        return self._view.infer_schema().schema

    @property
    def files(self) -> list[str]:
        """The paths or URLs of the files, in order. A view leaves out only pruned folders."""
        places = [file.file.location for file in self._reader.files]
        return [place.url if isinstance(place, Location) else place.name for place in places]

    @property
    def compression(self) -> str:
        """For `tf.data.TFRecordDataset`: "GZIP", "ZLIB" or "". Raises if the files differ."""
        kinds = self._reader.each_file(lambda file: (file.file.compression() or "").upper())
        found = {kind: file.name for kind, file in zip(kinds, self._reader.files) if file.size}
        if len(found) > 1:
            raise TfrioError(f"the files are not all compressed alike: {found}")
        return next(iter(found), "")

    @property
    def version(self) -> str | None:
        """A short string that changes whenever the stored records do, for `read(version=)`.

        A view has that of its dataset. It is None if a file has no manifest.
        """
        return versions.version_of(self._origin.shards)

    @property
    def appends(self) -> list[versions.Appended]:
        """Each `append_id` of the set, oldest first, with the records that it still has there."""
        return versions.appends_of(manifest for _, manifest in self._origin.sets)

    def __len__(self) -> int:
        """Count the records. With no manifest, or under a filter, that takes one pass, once."""
        return self._view.count()

    # Views

    def filter(
        self,
        predicate: pc.Expression | Callable[[Record], object],
        *,
        columns: str | Sequence[str] | None = None,
    ) -> Dataset:
        """Return a view of the records for which the predicate is true. A null counts as false.

        The files of Hive folders whose values rule them out are not opened.

        Args:
            predicate: A pyarrow expression, such as `pc.field("label") > 0`, or a function that
                takes a batch and gives a boolean for each record. The function runs in several
                threads, and must always give the same answer for a record.
            columns: The features that the function needs; by default all. The others are decoded
                only for the records that pass.
        """
        names = None if columns is None else column_names("columns", columns)
        return self._chosen(self._view.filter(predicate, names))

    def select(self, indices: Index) -> Dataset:
        """Return a view of the records at these positions, in this order.

        Args:
            indices: A range, a slice, a list or array of integers, or a mask for every record.
        """
        view = self._view.select(views.Indices(indices))
        if view.is_counted:  # so a bad index is refused now
            view.count()
        return self._chosen(view)

    def sample(self, fraction: float, *, seed: int = 0) -> Dataset:
        """Return a view of this share of the records, chosen at random and kept in their order."""
        if not isinstance(fraction, numbers.Real) or not 0 <= fraction <= 1:
            raise ValueError(f"fraction must be a number from 0 to 1, not {fraction!r}")
        sample = views.Sample(float(fraction), whole_number("seed", seed, 0))
        return self._chosen(self._view.select(sample))

    def split(self, split: Split) -> dict[str, Dataset]:
        """Return a view for each part of a split, with the records that `write` would give it."""
        if not isinstance(split, Split):
            raise TypeError(f"split takes a tfrio.Split, not {split!r}")
        split = split_for(split, self._origin.provenance)
        return {
            name: Dataset(
                self._view.where(filters.SplitFilter(split, label, self.schema))
                if split.by
                else self._view.select(views.SplitByPosition(split, label)),
                self._origin.with_split(part_of(split, name)),
            )
            for label, name in enumerate(split.fractions)
        }

    def map(self, transform: Transform, *, columns: str | Sequence[str] | None = None) -> Dataset:
        """Return a view of the same records, with the features that a transform makes of theirs.

        Its schema comes from the first records. A function runs in several threads, and must
        treat each row by itself.

        Args:
            transform: A mapping from features to transforms or functions of their arrays, which
                passes the other features on; a function of a batch, which returns the new
                features with as many rows; or a list of those. Nothing may take `rng`.
            columns: The features to decode for the transform; by default all.
        """
        from tfrio.reading.mapping import mapped

        names = None if columns is None else column_names("columns", columns)
        return Dataset(mapped(self._view, transform, names), self._origin)

    def explode(
        self,
        names: str | Sequence[str],
        *,
        offsets: Mapping[str, Iterable[int]] | None = None,
        index_column: str | None = None,
    ) -> Dataset:
        """Return a view with a record for each item of some lists, such as an episode's steps.

        The other features repeat. In plain files that are local or cached, an item is read and
        checked without the rest of its record.

        Args:
            names: List or sequence features, or groups of them, all equally long in each record.
            offsets: Maps exploded features or groups to distances, such as `[-1, 0]`. Each gains a
                leading axis with the items at those distances. Past either end of the record the
                nearest item is repeated, and the new feature `<name>_mask` is false there.
            index_column: The name of a new feature, which holds the item's position in its record.
        """
        shape = parse_explode(self.schema, names, offsets, index_column)
        return Dataset(View(StepReader(self._view, shape)), self._origin)

    # Records

    def serialized(self) -> Iterator[bytes]:
        """Yield each record's bytes, whatever message they hold."""
        if not self._view.is_stored:
            raise ValueError(
                "the records of this view are not stored anywhere; tfrio.encode(view) makes them"
            )
        for payloads in self._view.stream():
            yield from spans.to_objects(payloads.spans, False)

    def __iter__(self) -> Iterator[Record]:
        for payloads in self._view.stream():
            for start in range(0, len(payloads), 1024):
                yield from self._records(payloads.slice(start, start + 1024))

    def _records(self, payloads: Payloads) -> list[Record]:
        if self._view.is_stored:
            return self._reader.fields.records(payloads)
        return to_records(self._view.decoder.decode(payloads), len(payloads))

    def __getitem__(self, index: Any) -> Record:
        """Read one record; or, for a slice or a list of indices, a batch."""
        if type(index) is int or (hasattr(index, "__index__") and not np.ndim(index)):
            return self._records(self._view.fetch_one(operator.index(index)))[0]
        return to_arrays(self._view.decoder.decode(self._view.fetch(index)), self.schema)

    def __getitems__(self, indices: Sequence[int]) -> list[Record]:
        """Read several records at once, which PyTorch's DataLoader asks for."""
        return self._records(self._view.fetch(indices))

    # For writing, which cannot import this module: see `writing.sources.datasets`

    def _payloads(self) -> Iterator[Payloads]:
        return self._view.stream()

    def _decoded(self) -> Generator[tuple[dict[str, Column], Payloads], None, None]:
        """Yield the records' columns, each time with the records, and at least once."""
        decoder = self._view.decoder
        batches = self._view.map(lambda payloads: (decoder.decode(payloads), payloads))
        with contextlib.closing(batches):
            yield next(batches, None) or (decoder.no_rows(), Payloads.of(()))
            yield from batches

    @property
    def _messages(self) -> Schema | None:
        """For unchanged records that are read as `serialized`, what manifests say they hold."""
        return self._reader.given.messages if self._view.is_stored else None

    @property
    def _is_verbatim(self) -> bool:
        """Whether the records' bytes, under `schema`, read as this dataset does."""
        return self._view.is_stored and self._reader.given.is_as_stored

    # Everything at once

    def stats(self, *, by_dimension: str | Sequence[str] | None = None) -> Stats:
        """Compute counts, ranges, quantiles and top values of every feature, in one parallel pass.

        Args:
            by_dimension: Features or groups that also get `dimensions`: the same figures for each
                position of the last axis, such as each joint of an action.
        """
        from tfrio.stats.collect import collect

        return collect(self._view, by_dimension)

    def _exported(self, as_arrays: bool = False) -> View:
        """Return the view, and note that a table, which has no sidecars, is being made of it."""
        note_exported((file.file for file in self._reader.files), as_arrays)
        return self._view

    def to_numpy(self) -> Record:
        """Read every feature as an array, a masked array or a `Ragged`."""
        parts = self._exported(as_arrays=True).read_all(_detached)
        columns = {name: concat([part.pop(name) for part in parts]) for name in self.schema}
        return to_arrays(columns, self.schema)

    def to_arrow(self) -> pa.Table:
        """Read everything as a `pyarrow.Table`."""
        from tfrio.reading.exports.dataframes import arrow_table

        return arrow_table(self._exported())

    def to_pandas(self) -> pd.DataFrame:
        """Read everything as a pandas DataFrame. Features with nulls get nullable dtypes."""
        from tfrio.reading.exports.dataframes import data_frame

        require("pandas", "pandas")
        parts = self._exported().read_all(lambda columns, _, rows: (columns, rows))
        return data_frame(parts, self.schema)

    def to_polars(self) -> pl.DataFrame:
        """Read everything as a polars DataFrame."""
        from tfrio.reading.exports.dataframes import polars_frame

        require("polars", "polars")
        return polars_frame(self.to_arrow())

    def to_huggingface(self) -> datasets.Dataset:
        """Read everything as a Hugging Face dataset. Class names make a `ClassLabel`."""
        from tfrio.reading.exports.dataframes import huggingface_dataset

        require("datasets", "huggingface")
        table = self.to_arrow()  # first, since reading everything may widen the schema
        return huggingface_dataset(table, self.schema)

    def scan_polars(self) -> pl.LazyFrame:
        """Make a reusable LazyFrame. A query's columns, filters and limit reduce what is read."""
        from tfrio.reading.exports.dataframes import polars_scan

        return polars_scan(self._exported())

    def sidecar(self, columns: str | Sequence[str] | None = None) -> pa.Table:
        """Read the columns that `write(sidecar=)` kept aside: a row for each record, in order."""
        from tfrio.reading.exports.sidecars import read_sidecars

        names = None if columns is None else column_names("columns", columns)
        return read_sidecars(self._view, names)

    def to_dask(self) -> dd.DataFrame:
        """Make a lazy Dask DataFrame, with a partition for each file, or range of a large one."""
        from tfrio.reading.exports.dataframes import dask_frame

        return dask_frame(self._exported())

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Stream the records as Arrow batches, for any library that takes one."""
        import pyarrow as pa

        from tfrio.columns.to_arrow import arrow_schema
        from tfrio.reading.exports.dataframes import record_batches

        schema = arrow_schema(self.schema)
        reader = pa.RecordBatchReader.from_batches(schema, record_batches(self._exported()))
        return reader.__arrow_c_stream__(requested_schema)

    # Loaders

    def batches(self, batch_size: int, **options: Unpack[LoaderOptions]) -> Loader:
        """Make a loader of batches, each a dict of arrays that shares no value with another.

        Args:
            batch_size: Records in a batch. Epochs are joined before batching.
            shuffle: True mixes the records as they stream past, in bounded memory. "global" is a
                uniform permutation of them all, whose state loads into any world size.
            shuffle_buffer: The memory that one rank may hold for `shuffle=True`, such as "8GB".
            seed: Fixes the shuffle and the transforms' `rng`; None picks a random one. If it is not
                stated it is 0, and a new loader goes on from the last one's epoch.
            epochs: 1 by default; None repeats for ever.
            drop_remainder: Leave out a last batch that is not full.
            rank: With `world_size`, read only this consumer's part.
            world_size: The number of consumers, whose parts are disjoint and cover everything.
            even: True, the default, counts the records to give every rank as many steps.
            format: "arrow" gives each batch as a `pyarrow.RecordBatch`.
            transform: A function of a batch, or a mapping from features to transforms, functions,
                saved vocabularies or lists of these, or a list of both. It runs in the loader's
                threads. A parameter named `rng` gets a generator that a resumed run repeats.
            pad: Maps features to a length, or to "longest"; or is "longest" for all that vary.
                They come dense, with their lengths under `<name>_length`.
            pad_value: What to pad with, or a dict of that by feature. Zero by default.
            pad_multiple: Round the longest length up to a multiple of this.
            truncate: Cut rows that are longer than `pad` or "best_fit" allows, instead of raising.
            bucket_by: A list feature. Records in which it is about equally long share a batch.
            pack: Maps list features to a length. Their records are packed into rows of that
                length, with `<name>_segments` and `<name>_positions`. Others are left out.
            packing: "concatenate", the default, cuts a record where a row ends. "best_fit" keeps
                records whole, and pads.
            prefetch: Parts of a few megabytes that a background thread keeps ready; 0 for none.
        """
        return Loader(ViewSource(self._view, None, self._origin), batch_size, **options)

    def windows(
        self,
        length: int,
        shift: int = 1,
        stride: int = 1,
        batch_size: int = 1,
        by: str | Sequence[str] | None = None,
        *,
        horizon: int | None = None,
        targets: str | Sequence[str] | None = None,
        constants: str | Sequence[str] | None = None,
        along: str | Sequence[str] | None = None,
        across_files: bool = False,
        **options: Unpack[LoaderOptions],
    ) -> Loader:
        """Make a loader of sliding windows, as (batch, length, ...) arrays.

        A window never spans a gap that a view leaves, nor by default two files.

        Args:
            length: Records in a window.
            shift: Records from the start of one window to the start of the next.
            stride: Records from one member of a window to the next.
            batch_size: Windows in a batch, which may come from several files.
            by: Features whose change also ends a window.
            horizon: The members after each window that come as `<name>_target`.
            targets: The features that have a target; by default all that slide.
            constants: Features that come once for each window, and must not change within one.
            along: Slide over these list features inside each record, and not over the records.
                The other features come once for each window.
            across_files: Let windows go on into the next file, as in a series that was appended.
            **options: Those of `batches`.
        """
        sizes, names = (length, shift, stride, horizon), (by, targets, constants, along)
        shape = parse_shape(self.schema, *sizes, *names, across_files)
        if across_files and not self._reader.is_stored:
            raise ValueError(
                "the items of each exploded record are a series of their own, so across_files does "
                "not apply"
            )
        if along is None and self._reader.is_stored:  # the files' own gaps cannot be seen
            self._origin.check_windows(() if by is None else column_names("by", by), across_files)
        return Loader(ViewSource(self._view, shape, self._origin), batch_size, **options)

    def write_index(self, path: PathLike | None = None) -> list[str]:
        """Write the text index that DALI and the `tfrecord` package read, one for each file.

        Args:
            path: A folder for them, or, for a dataset of one file, the index's own name. By
                default `train.tfrecord` gets `train.tfindex` beside it.

        Returns:
            The indexes' paths, in the order of `files`.
        """
        from tfrio.reading.exports.text_index import export_indexes

        if not (self._view.is_whole and self._view.is_stored):
            raise ValueError("an index lists every record of a file, so a view cannot have one")
        reader = self._reader
        return export_indexes(reader.files, None if path is None else reader.locate(path))
