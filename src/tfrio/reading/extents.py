"""Read runs of consecutive records by their numbers, from starts that a table proves."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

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

if TYPE_CHECKING:
    from tfrio._core.disk import Source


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
    check = None if first else _FingerprintCheck(file.file)
    step = max(4 * ranges.RANGE_BYTES // cell_table.CELL_BYTES, 1)
    edges = [*cells[:-1:step].tolist(), cells[-1].tolist()]
    file.keep_count(edges[-1][0])
    parts = (
        (start, end, Unread([Extent(file, low, high, check)], high - low, end - start), low)
        for (low, start), (high, end) in itertools.pairwise(edges)
        if high > max(low, first)
    )
    for _, _, part, low in fetched(file.native, parts):
        yield part if low >= first else part.slice(first - low, len(part))


def records_of(file: DataFile, first: int, stop: int) -> Payloads:
    """Return the records numbered from `first` to `stop`. They are read on first use."""
    if first >= stop:
        return Payloads.of(())
    table, is_index = file.locator()
    if is_index:
        nbytes = table[stop - 1, 1] - table[first, 0]
    else:
        low, high = bisect.bisect(table[:, 0], first) - 1, bisect.bisect(table[:, 0], stop - 1)
        count, size = table[high] - table[low]
        nbytes = size / count * (stop - first)
    return Unread([Extent(file, first, stop)], stop - first, int(nbytes))


def read_extents(extents: Sequence[Extent]) -> Payloads:
    """Read runs of consecutive records from any store."""
    found = _read_checked(extents)
    if found is None:
        is_remote = any(extent.file.file.is_remote for extent in extents)
        return Payloads.join(list(map_reads(_read_slowly, extents, is_remote)))
    return found


def _read_checked(extents: Sequence[Extent], consumer: Consumer | None = None) -> Payloads | None:
    """Read in one native call, and pass on the digests that a fingerprint is made of."""
    files: dict[DataFile, int] = {}
    rows = [(files.setdefault(file, len(files)), first, stop) for file, first, stop, _ in extents]
    if (sources := _native_sources(list(files))) is None:
        return None
    table = np.array(rows, np.int64)
    if (found := read_records(sources, table, consumer)) is None:
        return None
    for number, (_, first, stop, check) in enumerate(extents):
        if check is not None:
            check.add(first, stop, found[2].item(number, 2))
    return _as_payloads(list(files), table, found)


def read_natively(files: Sequence[DataFile], extents: Array) -> Payloads | None:
    """Read rows of (place in `files`, first, stop) in one call without the GIL.

    Return None if a file is not plain and local, or is damaged.
    """
    sources = _native_sources(files)
    found = None if sources is None else read_records(sources, extents)
    return None if found is None else _as_payloads(files, extents, found)


def _native_sources(files: Sequence[DataFile]) -> list[tuple[Source, Array, bool]] | None:
    sources = [(file.native, *file.locator()) for file in files if file.native is not None]
    return sources if len(sources) == len(files) > 0 else None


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

    def load(self) -> Payloads:
        """Read the records, once."""
        # Tasks of a mixture share these. A second read would free the buffer of the first's spans.
        with self._lock:
            if self._loaded is None:
                self._loaded = read_extents(self._extents)
            return self._loaded

    def feed(self, batch: Batch) -> object | None:
        """Read, check and decode in one native call, while the records are in the cache."""
        if self._loaded is None and all(extent.file.native for extent in self._extents):
            return _read_checked(self._extents, batch)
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
