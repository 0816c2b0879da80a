"""The step index of a file, and the checked reading of parts of records that it allows.

It has the length of each record's lists, and the place and CRC32C of each feature and of each run
of items of a kilobyte or more. `_core/steps.pyx` draws the layout. It is kept like the offset
index, under a label that has its version and the features.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tfrio._core import spans
from tfrio._core import steps as native
from tfrio.columns.column import BytesObjects, Column, span_sizes, text_column
from tfrio.errors import SchemaError
from tfrio.parallel import Workers
from tfrio.reading.decoding.plan import DecodePlan, located
from tfrio.reading.extents import file_parts
from tfrio.reading.files import Advance, DataFile, each_file, scanning
from tfrio.reading.payloads import HEADER_BYTES, Origins, Payloads, grouped
from tfrio.reading.reader import Reader
from tfrio.reading.steps.gather import list_lengths
from tfrio.reading.steps.shape import StepShape
from tfrio.schema import dtypes
from tfrio.schema.ragged import Array, splits_from

if TYPE_CHECKING:
    from tfrio._core.disk import Source

VERSION = 1
UNKNOWN = -1  # in place of the length of lists that do not decode, or are not equally long
_LENGTH, _OFFSET, _SIZE, _DIRECTORY = range(4)  # the words of a record's row


def _unit(plan: DecodePlan, name: str) -> int:
    """Say how a list is cut between items, as `native.index` takes it. 0 if it cannot be."""
    stored, wanted = plan.fields[name][:2]
    size = 1 if wanted.sequence else math.prod(dim or 0 for dim in (wanted.shape or ())[1:])
    if (layout := plan.layouts.get(name)) is not None:
        if layout.outer != (None,) or len(layout.keys) > 1 or wanted.shape != layout.feature.shape:
            return 0
        return size if layout.encoding == "none" else 1
    if wanted.sequence:
        return 1
    is_fixed, others = None not in (wanted.shape or ()), plan.by_set.get(name, ())
    if is_fixed and (wanted.default is not None or others):  # a default has the whole shape
        return 0
    if any(own.stored and own.stored.encoding for own in others) or stored.encoding == "tensor":
        return 0
    return -size * dtypes.storage(str(stored.dtype)).itemsize if stored.encoding == "raw" else size


def _is_plain_bytes(plan: DecodePlan, name: str) -> bool:
    """Tell whether each item of a list is one bytes value, which is read just as it is stored."""
    stored, wanted = plan.fields[name][:2]
    is_special = name in plan.layouts or name in plan.by_set or stored.encoding or wanted.sequence
    is_flat = len(wanted.shape or ()) == 1
    return is_flat and stored.dtype == wanted.dtype == "bytes" and not is_special


def _spans(keys: Sequence[str]) -> Column:
    return text_column("bytes", [key.encode(errors="surrogatepass") for key in keys])


def whole_runs(numbers: Array) -> Array:
    """Make the runs that have all the items of these records."""
    runs = np.zeros((len(numbers), 4), np.int64)
    runs[:, 1], runs[:, 3] = numbers, 1 << 32
    return runs


class StepIndex:
    """The step indexes of a reader's files. Each is opened, or built, when it is first needed.

    Attributes:
        plan: Decodes whole records, and `excerpt_plan` their excerpts.
        cuts_all: Whether every list can be read an item at a time.
    """

    def __init__(self, reader: Reader, plan: DecodePlan, shape: StepShape) -> None:
        self.reader, self.plan, self._shape = reader, plan, shape
        units = {name: _unit(plan, name) for name in shape.names}
        self.cuts_all = all(units.values())
        fields = dict(plan.fields)
        for name in filter(units.get, units):
            if not (wanted := fields[name].wanted).sequence:
                loose = dataclasses.replace(wanted, shape=(None, *(wanted.shape or ())[1:]))
                fields[name] = fields[name]._replace(wanted=loose)
        self.excerpt_plan = dataclasses.replace(plan, fields=fields)
        self._units = {
            key: units.get(name, 0) for name in sorted(fields) for key in self._keys(name)
        }
        self._numbers = {key: number for number, key in enumerate(self._units)}
        self._plain_bytes = {name for name in units if units[name] and _is_plain_bytes(plan, name)}
        lists = [(name, plan.fields[name][:3], plan.layouts.get(name)) for name in sorted(units)]
        self._label = f"steps {VERSION}: {self._units} {lists}"
        self._tables: dict[int, Array] = {}
        self._sources: dict[int, tuple[Source, Array]] = {}
        self._wanted: dict[tuple[str, ...], tuple[Column, Array, dict[str, int]]] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_tables": {}, "_sources": {}, "_wanted": {}}

    def _keys(self, name: str) -> tuple[str, ...]:
        """List the keys under which a feature is stored."""
        layout = self.plan.layouts.get(name)
        return layout.keys if layout else (name,) * (name in self.plan.fields)

    # Building

    def open(self, places: Sequence[int]) -> None:
        """Open the indexes of the files at these places, and build those that are missing."""
        if missing := {self.reader.files[n]: n for n in places if n not in self._tables}:
            threads = max(self.reader.workers // len(missing), 1)

            def table(file: DataFile) -> Array:
                found = file.derived(self._label, lambda: self._build(file, threads, report))
                file.keep_count(int(found[0]))
                return found

            with scanning("Indexing the steps of", list(missing)) as report:
                found = each_file(table, list(missing), self.reader.workers)
            self._tables.update(zip(missing.values(), found))

    def _build(self, file: DataFile, threads: int, report: Advance) -> Array:
        rows, directories, cells = [np.zeros((0, 4), np.int64)], [], 0
        with Workers(threads) as workers:
            parts = workers.map(self._indexed, file_parts(file, workers), lambda some: some.nbytes)
            for own, directory in parts:
                own[own[:, _DIRECTORY] >= 0, _DIRECTORY] += cells
                rows.append(own)
                report(len(own), int(own[:, _SIZE].sum()))
                directories.append(directory.copy())  # without the room that it had to grow in
                cells += len(directory) // 2
        table = np.concatenate(rows)
        return np.concatenate([[len(table)], table.reshape(-1), *directories])

    def _indexed(self, payloads: Payloads) -> tuple[Array, Array]:
        payloads = payloads.load()
        keys = _spans(list(self._units))
        units = np.array(list(self._units.values()), np.int64).clip(-(2**31) + 1)
        starts, directories = native.index(payloads.spans, keys.values, units)
        offsets, sizes = payloads.origins().offsets + HEADER_BYTES, span_sizes(payloads.spans)
        return np.stack([self._lengths(payloads), offsets, sizes, starts], axis=1), directories

    def _lengths(self, payloads: Payloads) -> Array:
        """Measure the lists. A bad record is no error yet, since a view may leave it out."""
        try:
            with located(payloads):
                return list_lengths(self.plan.only(self._shape.names).decode(payloads), self._shape)
        except SchemaError:
            if (count := len(payloads)) <= 16:
                return np.full(count, UNKNOWN)
            halves = payloads.slice(0, count // 2), payloads.slice(count // 2, count)
            return np.concatenate([self._lengths(half) for half in halves])

    # Reading

    def _words(self, numbers: Array, word: int) -> Array:
        places, rows = self.reader.numbering.locate(numbers)
        found, used = np.empty(len(numbers), np.int64), np.unique(places).tolist()
        self.open(used)
        for place, own in zip(used, grouped(places)):
            found[own] = self._tables[place][1 + 4 * rows[own] + word]
        return found

    def lengths(self, numbers: Array) -> Array:
        """Look up the length of these records' lists, or UNKNOWN."""
        return self._words(numbers, _LENGTH)

    def sizes(self, numbers: Array) -> Array:
        """Look up the size of these records."""
        return self._words(numbers, _SIZE)

    def origins(self, numbers: Array) -> Origins:
        """Find where these records are stored."""
        places, rows = self.reader.numbering.locate(numbers)
        used, files = np.unique(places, return_inverse=True)
        names = [self.reader.files[place].name for place in used.tolist()]
        return Origins(names, files, self._words(numbers, _OFFSET) - HEADER_BYTES, rows)

    def excerpts(
        self, names: tuple[str, ...], runs: Array
    ) -> tuple[Payloads, dict[str, Array]] | None:
        """Read an Example for each run of items, with these features and at least those items.

        Args:
            runs: Rows of (spare, record, first item, item after the last).

        Returns:
            The excerpts, and for each feature the number of its first item in each. None if a
            record is damaged.
        """
        if names not in self._wanted:
            keys = [key for name in names for key in self._keys(name)]
            columns = {name: keys.index(key) for name in names for key in self._keys(name)[:1]}
            numbers = np.array([self._numbers[key] for key in keys], np.int64)
            self._wanted[names] = _spans(keys), numbers, columns
        encoded, key_numbers, columns = self._wanted[names]
        numbers, wanted = runs[:, 1], self._in_files(runs)
        # A file that has been touched, or evicted from the cache, is left to Python.
        for source_of in (self._native_source, self._python_source):
            if found := native.read_excerpts(source_of, encoded.values, key_numbers, wanted):
                data, edges, firsts = found
                records = spans.spans_in(data, edges[:-1], edges[1:], 0, 4)
                by_name = {name: firsts[:, column] for name, column in columns.items()}
                return Payloads.inside(data, records, lambda r: self.origins(numbers[r])), by_name
        return None

    def values(self, name: str, runs: Array) -> Column | None:
        """Read a list for each run of items, if those are large bytes values such as frames.

        This spares the copy that decoding an excerpt would make of each.
        """
        if name not in self._plain_bytes:
            return None
        found = native.read_values(self._native_source, self._numbers[name], self._in_files(runs))
        if found is None:
            return None
        splits = splits_from(runs[:, 3] - runs[:, 2])
        return Column("bytes", found[0], (splits,), None, BytesObjects(*found))

    def _in_files(self, runs: Array) -> Array:
        """Name each run's record by its file, and its number there."""
        located = runs.copy()
        located[:, 0], located[:, 1] = self.reader.numbering.locate(runs[:, 1])
        return located

    def _python_source(self, place: int) -> tuple[Source, Array]:
        self.open([place])
        file = self.reader.files[place]
        return (lambda offset, size: [file.read(offset, size)], file.size, 0), self._tables[place]

    def _native_source(self, place: int) -> tuple[Source, Array]:
        if place not in self._sources:
            (source, table), file = self._python_source(place), self.reader.files[place]
            file.download()
            if file.native is not None and isinstance(path := file.native[0], bytes):
                source = path, *file.native[1:]
            self._sources[place] = source, table
        return self._sources[place]
