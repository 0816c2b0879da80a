"""`DataFile`: one file of a dataset, its count, and where its records start."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np

from tfrio._core import framing
from tfrio._core.disk import READS_FILES
from tfrio.errors import CorruptRecordError, warn
from tfrio.parallel import Workers, thread_map
from tfrio.progress import long_work
from tfrio.schema.ragged import Array
from tfrio.storage.sets.listings import Folder, split
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.stores.base import ByteReader, Location, Stat, parse_size
from tfrio.storage.stores.cache import Cache, Entry
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.stores.paths import Locator, path_text, redacted
from tfrio.storage.tfrecord import block_table, cell_table, index, inflate, ranges
from tfrio.storage.tfrecord.deflate import compression_suffix
from tfrio.storage.tfrecord.scan import (
    BLOCK_BYTES,
    Block,
    Damage,
    RecordFile,
    Scanner,
    salvaged_blocks,
)
from tfrio.storage.tfrecord.seeking import Seeker
from tfrio.storage.tfrecord.shard import META
from tfrio.system import ProcessLock

if TYPE_CHECKING:
    from tfrio._core.disk import Source

Read = TypeVar("Read")
Result = TypeVar("Result")
Advance: TypeAlias = Callable[[int, int], None]  # takes the records and bytes that were just read

_NEARBY_BYTES = 1 << 14  # records closer than this are fetched in one read
TINY_BYTES = 64 << 10
_SAMPLE_BYTES = 256 << 10
_LONG_SCAN_BYTES = 16 << 20
_SLOW_SECONDS = 200e-6  # for a small read from memory, in Python


def each_file(
    function: Callable[[DataFile], Result], files: Sequence[DataFile], workers: int
) -> list[Result]:
    """Call a function for every file, on more threads if they mostly wait for a server."""
    threads = REQUESTS_AT_ONCE if any(file.file.is_remote for file in files) else workers
    return list(thread_map(function, files, min(threads, len(files))))


@contextlib.contextmanager
def scanning(verb: str, files: Sequence[DataFile]) -> Iterator[Advance]:
    """Log a pass over these files and show its progress, once it proves to read much of them."""
    lock, before = ProcessLock(), [0, 0]
    announced: list[Advance] = []

    def advance(records: int, nbytes: int) -> None:
        with lock:
            before[:] = before[0] + records, before[1] + nbytes
            if not announced and before[1] >= _LONG_SCAN_BYTES:
                what = files[0].name if len(files) == 1 else f"{len(files):,} files"
                total = None if files[0].is_compressed else sum(file.size for file in files)
                announced.append(stack.enter_context(long_work(f"{verb} {what}", total)))
                records, nbytes = before
            for report in announced:
                report(records, nbytes)

    with contextlib.ExitStack() as stack:
        yield advance


def index_files(files: Sequence[DataFile], workers: int) -> None:
    """Open the indexes of these files, and build those that are missing."""
    if unopened := [file for file in files if not file.has_index]:
        with scanning("Indexing", unopened) as advance:
            each_file(lambda file: file.index(advance), unopened, workers)


def map_reads(
    read: Callable[[Read], Result], reads: Sequence[Read], is_remote: bool
) -> Iterator[Result]:
    """Make reads in this thread while they are quick, and many at once if they have to wait.

    This keeps a server busy, or a disk on a system where the core cannot read files.
    """
    done, waits = 0, is_remote
    while done < len(reads) and not waits:
        started = time.perf_counter()
        result = read(reads[done])
        done, waits = done + 1, not READS_FILES and time.perf_counter() > started + _SLOW_SECONDS
        yield result
    yield from thread_map(read, reads[done:], min(REQUESTS_AT_ONCE, len(reads) - done))


def open_cache(cache_dir: object, cache_limit: object) -> Cache | None:
    """Check the options `cache_dir` and `cache_limit`."""
    limit = None if cache_limit is None else parse_size("cache_limit", cache_limit)
    if cache_dir is None:
        if limit is not None:
            raise ValueError("cache_limit needs cache_dir, the folder that it limits")
        return None
    if "://" in (text := path_text(cache_dir)) and not text.startswith("file://"):
        raise ValueError(f"cache_dir must be a local folder, not {redacted(text)!r}")
    folder = Locator()(text)
    folder.store.make_folder(folder.path)
    return Cache(folder.path, limit)


def fit_in_cache(files: Sequence[DataFile]) -> bool:
    """Tell whether a cache can hold all of these files that are remote."""
    entries = [file.cached for file in files if file.size and file.file.is_remote]
    cached = {entry.data_path: entry for entry in entries if entry is not None}.values()
    total = sum(entry.whole_bytes for entry in cached)
    return None not in entries and all(total <= entry.cache.limit for entry in cached)


class DataFile:
    """Remembers what it learns of the file. The index does not survive pickling."""

    def __init__(
        self,
        file: RecordFile,
        skip_damage: bool,
        index_dir: Location | None,
        cache: Cache | None = None,
    ) -> None:
        self.file, self.skip_damage, self._index_dir = file, skip_damage, index_dir
        self.name, self.size = file.name, file.stat.size
        self.known_count: int | None = None
        self._stated_count: tuple[int, str] | None = None
        self._is_compressed: bool | None = None
        self._bounds: Array | None = None
        self._looked = False  # for a saved index
        self._seeker: Seeker | None = None
        self._reported: set[int] = set()
        self.lock = ProcessLock()
        self.cached: Entry | None = None
        if cache is not None and isinstance(place := file.location, Location):
            fingerprint = file.expected.fingerprint if file.expected else ""
            self.cached = place.store.use_cache(cache, place.path, file.stat, fingerprint)

    def __getstate__(self) -> dict[str, object]:
        fresh = {"_bounds": None, "_looked": False, "_seeker": None}
        derived = ("native", "saved_cells", "_known_cells")
        return {key: value for key, value in vars(self).items() if key not in derived} | fresh

    @functools.cached_property
    def native(self) -> Source | None:
        """The file as the core reads it without the GIL, if it is plain and on a local disk."""
        source = ranges.native_source(self.file)
        return None if source is None or self.is_compressed else source

    def download(self) -> None:
        """Complete a plain file's copy in the cache, so that its records are read as local ones.

        If the copy is later evicted or damaged, reading goes back to the cache's pages.
        """
        if self.cached is not None and self.size and not self.is_compressed:
            modified = self.cached.download()
            copy = Location(LOCAL, self.cached.data_path), Stat(self.size, str(modified))
            self.native = None if modified is None else ranges.native_source(RecordFile(*copy))

    @property
    def is_compressed(self) -> bool:
        """Judged by the content."""
        if self._is_compressed is None:
            self._is_compressed = self.file.compression() is not None
        return self._is_compressed

    @property
    def listed_count(self) -> int | None:
        """The number of records, if it can be had without reading them."""
        if self.known_count is None and self.file.expected is not None and not self.skip_damage:
            if not self.file.is_remote or self.file.expected.size != self.size:
                self.file.check()
            self.known_count = self.file.expected.records
        return self.known_count

    def expect(self, count: int, source: str, is_trusted: bool) -> None:
        """Take the count that another program's metadata gives. Reading then checks it."""
        self._stated_count = count, source
        if is_trusted and self.file.expected is None:
            self.known_count = count

    def keep_count(self, count: int) -> None:
        """Note the number of records. Raise if another program's metadata gives another."""
        if self._stated_count is not None and self._stated_count[0] != count:
            stated, source = self._stated_count
            message = f"{self.name} has {count} records, but {source} says {stated}"
            raise CorruptRecordError(message, self.name, count)
        self.known_count = count

    def first_record_bytes(self) -> float:
        """Measure the average size of the first few records."""
        with contextlib.closing(self.blocks(_SAMPLE_BYTES, read_ahead=False)) as blocks:
            block = next(blocks, None)
        return 0.0 if block is None else float((block.ends - block.starts).mean())

    def count(self, advance: Advance | None = None) -> int:
        """Count the records, by reading them if need be."""
        if self.listed_count is None and self.saved_index() is None:
            for _ in self._scan("Counting the records of", advance):
                pass
        assert self.known_count is not None
        return self.known_count

    def _scan(self, verb: str, advance: Advance | None) -> Iterator[Block]:
        """Yield all the records, and report them to the caller's progress or to a new one."""
        with contextlib.nullcontext(advance) if advance else scanning(verb, [self]) as report:
            for block in self.blocks():
                report(len(block.starts), block.ends.item(-1) - block.starts.item(0))
                yield block

    def blocks(
        self,
        block_bytes: int = BLOCK_BYTES,
        read_ahead: bool = True,
        salvage_bytes: int = BLOCK_BYTES,
    ) -> Generator[Block, None, None]:
        """Yield all the records, on one thread. `salvage_bytes` applies if damage is skipped."""
        if self.skip_damage:
            return self._counted(self._salvaged(salvage_bytes))
        # Many files are open at once when blocks are small, so none may fetch far ahead.
        return self._counted(self._scanned(block_bytes, read_ahead and block_bytes >= BLOCK_BYTES))

    def _whole_block(self) -> Block | None:
        may_be_plain = not (self._is_compressed or compression_suffix(self.name))
        block = ranges.whole_file(self.file) if may_be_plain else None
        if block is not None:
            self._is_compressed = False
        return block

    def _scanned(self, block_bytes: int, read_ahead: bool) -> Iterator[Block]:
        if self.size <= block_bytes and (block := self._whole_block()) is not None:
            yield block
        else:
            yield from self.file.blocks(block_bytes, read_ahead)

    def blocks_from(
        self, number: int, offset: int, stop: int, block_bytes: int, last: int | None = None
    ) -> Generator[Block, None, None]:
        """Yield the records between two rows of `cell_starts`: (number, offset) and (last, stop).

        Each block has the records that end in the next `block_bytes`, or else one.
        """
        last = self.record_at(stop) if last is None else last
        if self.skip_damage:
            yield from self._salvaged_from(number, last, block_bytes)
            return
        damage = CorruptRecordError  # globals are gone if this is closed as the program ends
        try:
            if not offset:
                self.file.check()
            with self._open_uncompressed() as source:
                scanner = Scanner(self.file, inflate.PlainStream(source, stop, offset), offset)
                scanner.block_bytes = block_bytes
                for block in scanner:
                    yield block._replace(first=number + scanner.count - len(block.starts))
            if number + scanner.count != last:
                problem = "its records are not where its table says; manifest=False ignores that"
                raise CorruptRecordError(f"{self.name}: {problem}", self.name, None, offset)
        except damage:
            for _ in self.blocks():  # which names the damage, or the mismatch with the manifest
                pass
            raise

    def _salvaged_from(self, number: int, last: int, block_bytes: int) -> Iterator[Block]:
        edges = self.index().reshape(-1)
        while number < last:
            complete = int(edges.searchsorted(edges[2 * number] + block_bytes, "right")) // 2
            rows = np.arange(number, min(max(complete, number + 1), last))
            yield from self.fetch(rows)
            number += len(rows)

    @property
    def may_be_parallel(self) -> bool:
        """Whether `parallel_blocks` is worth trying."""
        return self.size > ranges.RANGE_BYTES and not (self.skip_damage or self.file.is_remote)

    def parallel_blocks(self, workers: Workers) -> Generator[Block, None, None] | None:
        """Read all the records on every worker. None if the file must be read from its start."""
        origin = (self.native or block_table.load(self.file)) if self.may_be_parallel else None
        if origin is None:
            return None
        return self._counted(ranges.parallel_blocks(self.file, origin, workers))

    @functools.cached_property
    def saved_cells(self) -> Array | None:
        """The rows of `cell_starts`, if this is a plain shard with a cell table."""
        shard, place = self.file.expected, self.file.location
        if self.skip_damage or shard is None or not isinstance(place, Location):
            return None
        if shard.size != self.size or self.size < cell_table.SMALLEST_SHARD:
            return None
        # The table is with the manifest, above any Hive folders.
        *_, (root, _) = itertools.islice(split(place)[0].roots(), shard.name.count("/") + 1)
        saved = Folder(root.location / META, root.query) / block_table.name_for(shard.name)
        table = cell_table.load(shard, saved, self.cached.cache if self.cached else None)
        if table is not None and not self.file.is_remote:
            self.file.check()
        return table

    @functools.cached_property
    def _known_cells(self) -> Array | None:
        """The rows of `cell_starts`, from a cell table or a gzip shard's block table."""
        shard = self.file.expected
        if self.saved_cells is not None or shard is None or self.skip_damage:
            return self.saved_cells
        if not self.is_compressed or (table := block_table.load(self.file)) is None:
            return None
        return cell_table.parse_rows(table.cell_rows, shard.records, table.size)

    @property
    def has_cell_table(self) -> bool:
        """Whether the file should have a cell table, judged by its name and manifest alone."""
        shard = self.file.expected
        is_large = shard is not None and shard.size >= cell_table.SMALLEST_SHARD
        return is_large and not (self.skip_damage or compression_suffix(self.name))

    @property
    def has_cells(self) -> bool:
        """Whether `cell_starts` needs no pass over the file."""
        return self._known_cells is not None or self.saved_index() is not None

    def cell_starts(self) -> Array:
        """Find the first record from each 256 KiB of the uncompressed file on.

        Returns:
            Rows of (number, offset), and a last one of (count, size). They come from the cell
            table, or else from the index, and never from a search.
        """
        if self._known_cells is not None:
            return self._known_cells
        edges = self.index().reshape(-1)
        if not len(edges):
            return np.zeros((1, 2), np.int64)
        offsets = np.append(np.arange(0, edges[-1], cell_table.CELL_BYTES), edges[-1])
        numbers = (edges.searchsorted(offsets) + 1) // 2
        return np.stack([numbers, edges[np.minimum(2 * numbers, len(edges) - 1)]], axis=1)

    def record_at(self, offset: int) -> int:
        """Find the number of the first record that starts at this byte or later."""
        if (table := self._known_cells) is not None:
            cell = min(-(-offset // cell_table.CELL_BYTES), len(table) - 1)
            if not offset % cell_table.CELL_BYTES or offset >= table[-1, 1]:
                return int(table[cell, 0])
            if table[cell - 1, 1] >= offset:
                return int(table[cell - 1, 0])
        # Starts and ends alternate and never fall. Searching one column alone would copy it.
        return int(self.index().reshape(-1).searchsorted(offset) + 1) // 2

    def locator(self) -> tuple[Array, bool]:
        """Choose the table that finds records by number, and say whether it is the index."""
        if self._bounds is None and self._known_cells is not None:
            return self._known_cells, False
        return self.index(), True

    def _counted(self, blocks: Iterable[Block]) -> Generator[Block, None, None]:
        count = 0
        for block in blocks:
            count += len(block.starts)
            yield block
        self.keep_count(count)

    def _salvaged(self, block_bytes: int) -> Iterator[Block]:
        def report(damage: Damage) -> None:
            if damage.offset not in self._reported and len(self._reported) <= 10:
                self._reported.add(damage.offset)
                more = ". Any more are not shown: see tfrio.verify" * (len(self._reported) > 10)
                end = damage.offset + damage.size
                warn(
                    f"{self.file.name}: skipped bytes {damage.offset} to {end}, "
                    f"after {damage.record} good records: {damage.message}{more}"
                )

        with self.file.open(read_ahead=True) as source:
            stream = self.file.stream(source, salvaging=True)
            yield from salvaged_blocks(self.file, stream, report, block_bytes)

    def saved_index(self) -> Array | None:
        """Return the index, if it has already been built."""
        with self.lock:
            if self._bounds is None and not self._looked:
                self._keep_index(index.load(self.file, self._index_dir, self.skip_damage))
                self._looked = True
            return self._bounds

    @property
    def has_index(self) -> bool:
        """Whether the index is open."""
        return self._bounds is not None

    def index(self, advance: Advance | None = None) -> Array:
        """Return where each record starts and ends, and build that index if need be."""
        if self._bounds is None:
            with self.lock:
                # Reading a tiny file costs less than looking for its index.
                is_tiny = self.size <= TINY_BYTES and not self._index_dir
                if self._bounds is None and is_tiny and (block := self._whole_block()):
                    self._keep_index(next(index.build([block])))
                elif self._bounds is None:
                    blocks = functools.partial(self._scan, "Indexing", advance)
                    self._keep_index(
                        index.obtain(self.file, self._index_dir, self.skip_damage, blocks)
                    )
        assert self._bounds is not None
        return self._bounds

    def derived(self, label: str, build: Callable[[], Array]) -> Array:
        """Return a flat int64 array about this file, which is saved and shared as its index is."""
        return index.derived(self.file, self._index_dir, self.skip_damage, label, build)

    def _keep_index(self, bounds: Array | None) -> None:
        if bounds is not None:
            self.keep_count(len(bounds))
            self._bounds = bounds

    def fetch(self, rows: Array) -> Iterator[Block]:
        """Read the records with these numbers, which must be sorted and distinct."""
        bounds = self.index()
        starts, ends = bounds[rows, 0], bounds[rows, 1]
        breaks = np.flatnonzero(starts[1:] - ends[:-1] > _NEARBY_BYTES) + 1
        runs = list(zip([0, *breaks.tolist()], [*breaks.tolist(), len(rows)]))

        def read(run: tuple[int, int]) -> Block:
            first, last = run
            offset = int(starts[first])
            data = self.read(offset, int(ends[last - 1]) - offset)
            within = (starts[first:last] - offset, ends[first:last] - offset)
            consecutive = rows[last - 1] - rows[first] == last - 1 - first
            block = Block(
                data, *within, self.file.name, offset, int(rows[first]) if consecutive else None
            )
            bad = framing.first_damaged(data, block.starts, block.ends)
            if bad >= 0:
                problem = "a record does not match its checksums"
                raise self.file.corrupt(
                    problem, int(rows[first + bad]), offset + int(block.starts[bad])
                )
            return block

        return map(read, runs) if self.is_compressed else map_reads(read, runs, self.file.is_remote)

    def read(self, offset: int, size: int) -> Array:
        """Read bytes of the uncompressed file."""
        with self._open_uncompressed() as source:
            return inflate.read_at(source, offset, size)

    def _open_uncompressed(self) -> contextlib.closing[ByteReader]:
        if not self.is_compressed:
            return self.file.open()
        with self.lock:
            if self._seeker is None:
                self._seeker = Seeker(self.file, self.skip_damage)
        return contextlib.closing(self._seeker)
