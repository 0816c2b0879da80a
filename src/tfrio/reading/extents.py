"""Read runs of consecutive records by their numbers, from starts that a table proves."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfrio._core import framing
from tfrio._core.files import Consumer, read_records
from tfrio._core.typed import Batch
from tfrio.errors import CorruptRecordError
from tfrio.parallel import Workers
from tfrio.reading.files import DataFile, map_reads
from tfrio.reading.payloads import HEADER_BYTES, Buffer, Origins, Payloads, addresses
from tfrio.schema.ragged import Array
from tfrio.storage.stores.read_ahead import fetched
from tfrio.storage.tfrecord import cell_table, ranges
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.system import ProcessLock


def file_parts(
    file: DataFile, workers: Workers | None = None, first: int = 0
) -> Generator[Payloads, None, None]:
    """Yield a file's records from number `first` on, a few megabytes at a time, with no index.

    Those of a local file with a cell table are left for whoever decodes them to read.
    """
    if file.file.is_remote or (cells := file.saved_cells) is None or file.native is None:
        parallel = None if workers is None else file.parallel_blocks(workers)
        with contextlib.closing(parallel or file.blocks()) as blocks:
            for block in ranges.after(first, blocks):
                yield Payloads.of([block])
        return
    file.keep_count(count := cells.item(-1, 0))
    check = None if first else _FingerprintCheck(file.file)
    yield from cell_parts(file, first, count, 4 * ranges.RANGE_BYTES, check)


def cell_parts(
    file: DataFile, first: int, stop: int, part_bytes: int, check: _FingerprintCheck | None = None
) -> Generator[Payloads, None, None]:
    """Cut a range of a plain file's records into parts, which are read on first use."""
    cells, step = file.cell_starts(), max(part_bytes // cell_table.CELL_BYTES, 1)
    edges = itertools.pairwise([*cells[:-1:step].tolist(), cells[-1].tolist()])
    wanted = (
        (start, end, Extent(file, max(low, first), min(high, stop), check), high - low)
        for (low, start), (high, end) in edges
        if max(low, first) < min(high, stop)
    )
    for start, end, extent, whole in fetched(file.native, wanted):
        count = extent.stop - extent.first
        yield Unread([extent], count, (end - start) * count // whole)


def records_of(file: DataFile, first: int, stop: int) -> Payloads:
    """Read the records numbered from `first` to `stop`."""
    return read_extents([file], np.array([[0, first, stop]])) if first < stop else Payloads.of(())


def read_extents(
    files: Sequence[DataFile], table: Array, checks: Sequence[_FingerprintCheck | None] = ()
) -> Payloads:
    """Read runs of consecutive records from any store. The arguments are `read_natively`'s."""
    if (found := read_natively(files, table, checks)) is not None:
        return found
    extents = [Extent(files[place], first, stop) for place, first, stop in table.tolist()]
    is_remote = any(file.file.is_remote for file in files)
    return Payloads.join(list(map_reads(_read_slowly, extents, is_remote)))


def read_natively(
    files: Sequence[DataFile],
    table: Array,
    checks: Sequence[_FingerprintCheck | None] = (),
    consumer: Consumer | None = None,
) -> Payloads | None:
    """Read rows of (place in `files`, first, stop) in one call without the GIL.

    Return None if a file is not plain and local, or is damaged.

    Args:
        checks: For each row, what its digest goes towards.
    """
    sources = [(file.native, *file.locator()) for file in files if file.native is not None]
    found = read_records(sources, table, consumer) if len(sources) == len(files) > 0 else None
    if found is None:
        return None
    for row, check in enumerate(checks):
        if check is not None:
            check.add(table.item(row, 1), table.item(row, 2), found[2].item(row, 2))
    return _as_payloads(files, table, found)


def _read_slowly(extent: Extent) -> Payloads:
    """Read consecutive records from any store, and name any damage."""
    file, first, stop, _ = extent
    table, is_index = file.locator()
    if not is_index:
        if not first:
            file.file.check()
        source = (lambda offset, size: [file.read(offset, size)]), int(table[-1, 1]), 0
        rows = np.array([[0, first, stop]])
        if found := read_records([(source, table, False)], rows):
            return _as_payloads([file], rows, found)
        file.index()  # which reads the file from its start, and compares it with the manifest
    return Payloads.of(list(file.fetch(np.arange(first, stop))))


def _as_payloads(files: Sequence[DataFile], extents: Array, found: tuple[Array, ...]) -> Payloads:
    data, payloads, places = found

    def origins(rows: Array) -> Origins:
        runs = places[:, 0].searchsorted(rows, "right") - 1
        offsets = addresses(payloads)[rows] + places[runs, 1] - HEADER_BYTES
        numbers = extents[runs, 1] + rows - places[runs, 0]
        return Origins([file.name for file in files], extents[runs, 0], offsets, numbers)

    return Payloads.inside(data, payloads, origins)


class _FingerprintCheck:
    """Compares a file with its manifest, once threads have read all of it, in any order."""

    def __init__(self, file: RecordFile) -> None:
        self._file, self._count, self._digest = file, 0, 0
        self._ahead: dict[int, tuple[int, int]] = {}  # by first record: the stop and the digest
        self._lock = ProcessLock()

    def add(self, first: int, stop: int, digest: int) -> None:
        assert self._file.expected is not None
        with self._lock:
            self._ahead[first] = stop, digest
            while self._count in self._ahead:
                stop, digest = self._ahead.pop(self._count)
                self._digest = framing.joined_crc(self._digest, digest, 4 * (stop - self._count))
                self._count = stop
            is_whole = self._count == self._file.expected.records
        if is_whole and not self._file.matches(self._count, self._digest):
            raise self._file.mismatch(self._count, self._file.stat.size)


class Extent(NamedTuple):
    """The records of a file that are numbered from `first` to `stop`. There is at least one."""

    file: DataFile
    first: int
    stop: int
    check: _FingerprintCheck | None = None


class Unread(Payloads):
    """Records that are known only by number, until their bytes are first needed.

    So one thread can cut them into tasks, and each task then reads and decodes its own.
    """

    def __init__(self, extents: list[Extent], count: int, nbytes: int) -> None:
        self._extents, self._count, self._nbytes = extents, count, nbytes
        self._loaded: Payloads | None = None
        self._lock = ProcessLock()

    @classmethod
    def concat(cls, parts: Sequence[Payloads]) -> Payloads:
        """Join the extents, if none has been read. Neighbours become one."""
        extents: list[Extent] = []
        count = nbytes = 0
        for part in parts:
            if not isinstance(part, Unread) or part._loaded is not None:
                return Payloads.concat(parts)
            count, nbytes = count + part._count, nbytes + part._nbytes
            for file, first, stop, check in part._extents:
                last = extents[-1] if extents else None
                if last and (last.file, last.stop, last.check) == (file, first, check):
                    first = extents.pop().first
                extents.append(Extent(file, first, stop, check))
        return Unread(extents, count, nbytes)

    def __len__(self) -> int:
        return self._count

    @property
    def nbytes(self) -> int:
        """An estimate of the records' size."""
        return self._nbytes

    @property
    def spans(self) -> Array:  # type: ignore[override]
        """The address and size of each record."""
        return self.load().spans

    @property
    def owners(self) -> Sequence[Buffer]:  # type: ignore[override]
        """The buffers that the spans point into."""
        return self.load().owners

    def slice(self, start: int, stop: int) -> Payloads:
        """Choose some of the records, without reading them."""
        if self._loaded is not None:
            return self._loaded.slice(start, stop)
        stop = min(stop, self._count)
        count, extents = max(stop - start, 0), []
        for file, first, last, check in self._extents:
            low, high = first + max(start, 0), min(first + stop, last)
            if low < high:
                extents.append(Extent(file, low, high, check))
            start, stop = start - (last - first), stop - (last - first)
        return Unread(extents, count, self._nbytes * count // max(self._count, 1))

    def _table(self) -> tuple[list[DataFile], Array, list[_FingerprintCheck | None]]:
        files: dict[DataFile, int] = {}
        rows = [(files.setdefault(f, len(files)), low, high) for f, low, high, _ in self._extents]
        return list(files), np.array(rows, np.int64), [each.check for each in self._extents]

    def load(self) -> Payloads:
        """Read the records, once."""
        # Tasks of a mixture share these. A second read would free the buffer of the first's spans.
        with self._lock:
            if self._loaded is None:
                self._loaded = read_extents(*self._table())
            return self._loaded

    def feed(self, batch: Batch) -> object | None:
        """Read, check and decode in one native call, while the records are in the cache."""
        if self._loaded is None and all(extent.file.native for extent in self._extents):
            return read_natively(*self._table(), batch)
        return super().feed(batch)

    def _before_damage(self) -> Iterator[Payloads]:
        for file, first, stop, _ in self._extents:
            with contextlib.closing(file.blocks()) as blocks:
                for block in ranges.after(first, blocks):
                    yield Payloads.of([block.slice(0, stop - first)])
                    if (first := first + len(block.starts)) >= stop:
                        break


def loaded(parts: Iterable[Payloads], workers: Workers) -> Generator[Payloads, None, None]:
    """Read parts on the workers. Damage is raised only after the good records before it."""

    def load(part: Payloads) -> tuple[Payloads, CorruptRecordError | None]:
        try:
            return part.load(), None
        except CorruptRecordError as error:
            return part, error

    with contextlib.closing(workers.map(load, parts, depth=workers.count + 2)) as results:
        for part, error in results:
            if error is not None:
                yield from part._before_damage() if isinstance(part, Unread) else ()
                raise error
            yield part
