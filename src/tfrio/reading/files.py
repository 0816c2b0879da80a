"""One file of a dataset: its records in order, or by number."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tfrio._core import framing
from tfrio.errors import CorruptRecordError, warn
from tfrio.parallel import Workers, thread_map
from tfrio.schema.ragged import Array
from tfrio.storage.sets.catalog import Folder, split
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.stores.base import Location, Stat, parse_size
from tfrio.storage.stores.cache import Cache, Entry
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.stores.paths import Locator, path_text, redacted
from tfrio.storage.tfrecord import block_table, cell_table, index, inflate, ranges
from tfrio.storage.tfrecord.scan import BLOCK_BYTES, Block, Damage, RecordFile, salvaged_blocks
from tfrio.storage.tfrecord.seeking import Seeker
from tfrio.storage.tfrecord.shard import META
from tfrio.system import ProcessLock

if TYPE_CHECKING:
    from tfrio._core.ranges import Source

Result = TypeVar("Result")

_NEARBY_BYTES = 1 << 14  # records closer than this are fetched in one read
_SAMPLE_BYTES = 256 << 10


def each_file(
    function: Callable[[DataFile], Result], files: Sequence[DataFile], workers: int
) -> list[Result]:
    """Call a function for every file, on more threads if they mostly wait for a server."""
    threads = REQUESTS_AT_ONCE if any(file.file.is_remote for file in files) else workers
    return list(thread_map(function, files, min(threads, len(files))))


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
    """Whether a cache can hold all of these files that are remote."""
    entries = [file.cached for file in files if file.size and file.file.is_remote]
    cached = {entry.data_path: entry for entry in entries if entry is not None}.values()
    total = sum(entry.whole_bytes for entry in cached)
    return None not in entries and all(total <= entry.cache.limit for entry in cached)


@dataclasses.dataclass
class Searches:
    """What has been learnt from entering a file by searching for a record: see `orders.cells`."""

    are_unsafe: bool | None = None  # None until a sample has been looked at
    found: set[int] = dataclasses.field(default_factory=set)  # where records seemed to start
    nested_record: str | None = None  # one that showed, too late, that searching is unsafe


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
        self.searches = Searches()
        self._is_compressed: bool | None = None
        self._bounds: Array | None = None
        self._cells: Array | None = None
        self._looked = False  # for a saved index
        self._seeker: Seeker | None = None
        self._reported: set[int] = set()
        self.lock = ProcessLock()
        self.cached: Entry | None = None
        if cache is not None and isinstance(place := file.location, Location):
            fingerprint = file.expected.fingerprint if file.expected else ""
            self.cached = place.store.use_cache(cache, place.path, file.stat, fingerprint)

    def __getstate__(self) -> dict[str, object]:
        searches = dataclasses.replace(self.searches, found=set())
        fresh = {"_bounds": None, "_looked": False, "_seeker": None, "searches": searches}
        return vars(self) | fresh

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

    def _keep_count(self, count: int) -> None:
        if self._stated_count is not None and self._stated_count[0] != count:
            stated, source = self._stated_count
            message = f"{self.name} has {count} records, but {source} says {stated}"
            raise CorruptRecordError(message, self.name, count)
        self.known_count = count

    def first_record_bytes(self) -> float:
        """The average size of the first few records."""
        with contextlib.closing(self.blocks(_SAMPLE_BYTES, read_ahead=False)) as blocks:
            block = next(blocks, None)
        return 0.0 if block is None else float((block.ends - block.starts).mean())

    def count(self) -> int:
        """The number of records, by reading them if need be."""
        if self.listed_count is None and self.saved_index() is None:
            for _ in self.blocks():
                pass
        assert self.known_count is not None
        return self.known_count

    def blocks(
        self, block_bytes: int = BLOCK_BYTES, read_ahead: bool = True
    ) -> Generator[Block, None, None]:
        """All the records, on one thread."""
        # Many files are open at once when blocks are small, so none may fetch far ahead.
        strict = self.file.blocks(block_bytes, read_ahead and block_bytes >= BLOCK_BYTES)
        return self._counted(self._salvaged() if self.skip_damage else strict)

    @property
    def may_be_parallel(self) -> bool:
        """Whether `parallel_blocks` is worth trying."""
        return self.size > ranges.RANGE_BYTES and not (self.skip_damage or self.file.is_remote)

    def parallel_blocks(
        self, workers: Workers, large_keys: tuple[bytes, ...] = ()
    ) -> Generator[Block, None, None] | None:
        """All the records, read by every worker; None if the file must be read from its start."""
        origin = (self.native or block_table.load(self.file)) if self.may_be_parallel else None
        if origin is None:
            return None
        return self._counted(ranges.parallel_blocks(self.file, origin, workers, large_keys))

    @property
    def cells(self) -> Array | None:
        """For a remote plain file, rows as in `cell_table.load`, with -1 for what is not known."""
        if self._cells is None and self.file.is_remote:
            with self.lock:
                if self._cells is None:
                    self._cells = self._saved_cells()
                if self._cells is None:
                    self._cells = np.full((-(-self.size // cell_table.CELL_BYTES) + 1, 2), -1)
        return self._cells

    def _saved_cells(self) -> Array | None:
        shard, place = self.file.expected, self.file.location
        if shard is None or shard.size != self.size or not isinstance(place, Location):
            return None
        # The table is with the manifest, above any Hive folders.
        *_, (root, _) = itertools.islice(split(place)[0].roots(), shard.name.count("/") + 1)
        saved = Folder(root.location / META, root.query) / block_table.name_for(shard.name)
        return cell_table.load(shard, saved, self.cached.cache if self.cached else None)

    def _counted(self, blocks: Iterable[Block]) -> Generator[Block, None, None]:
        count = 0
        for block in blocks:
            count += len(block.starts)
            yield block
        self._keep_count(count)

    def _salvaged(self) -> Iterator[Block]:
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
            yield from salvaged_blocks(self.file, self.file.stream(source, salvaging=True), report)

    def saved_index(self) -> Array | None:
        """The index, if it has already been built."""
        with self.lock:
            if self._bounds is None and not self._looked:
                self._keep_index(index.load(self.file, self._index_dir, self.skip_damage))
                self._looked = True
            return self._bounds

    def index(self, blocks: Iterable[Block] | None = None) -> Array:
        """Where each record starts and ends. It is built, from `blocks` if given, if need be."""
        if self._bounds is None:
            with self.lock:
                if self._bounds is None:
                    source = self.blocks if blocks is None else lambda: blocks
                    found = index.obtain(self.file, self._index_dir, self.skip_damage, source)
                    self._keep_index(found)
        assert self._bounds is not None
        return self._bounds

    def _keep_index(self, bounds: Array | None) -> None:
        if bounds is not None:
            self._keep_count(len(bounds))
            self._bounds = bounds

    def fetch(self, rows: Array) -> Iterator[Block]:
        """The records with these numbers, which must be sorted and distinct."""
        bounds = self.index()
        starts, ends = bounds[rows, 0], bounds[rows, 1]
        breaks = np.flatnonzero(starts[1:] - ends[:-1] > _NEARBY_BYTES) + 1
        runs = list(zip([0, *breaks.tolist()], [*breaks.tolist(), len(rows)]))

        def read(run: tuple[int, int]) -> Block:
            first, last = run
            offset = int(starts[first])
            data = self._read(offset, int(ends[last - 1]) - offset)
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

        at_once = self.file.is_remote and len(runs) > 1 and not self.is_compressed
        return thread_map(read, runs, REQUESTS_AT_ONCE if at_once else 1)

    def _read(self, offset: int, size: int) -> Array:
        if not self.is_compressed:
            with self.file.open() as source:
                return inflate.read_at(source, offset, size)
        with self.lock:
            if self._seeker is None:
                self._seeker = Seeker(self.file, self.skip_damage)
        return self._seeker.read(offset, size)
