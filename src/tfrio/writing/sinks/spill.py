"""Reorder any number of records through a temporary file: shuffle them, or partition them."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import math
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core import memory, spans
from tfrio.codec.encode import Framed
from tfrio.errors import TfrioError
from tfrio.parallel import Workers, thread_map
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.sets.staging import Receipt
from tfrio.transforms.split import mix
from tfrio.writing.encoding.partition_keys import Key
from tfrio.writing.sinks.base import Rows, Sink, range_end

RUN_BYTES = 32 << 20
SORT_BYTES = 16 << 20  # the most that a shuffle sorts in memory at once
_BATCH_BYTES = 2 << 20  # and the least, where there is a choice
_NOT_A_SPLIT = 0x73687566666C65  # keeps the keys unrelated to those of a split with the same seed
_COPY_BYTES = 1 << 20  # small enough to be written while it is still in the processor's cache
# What holding a record, and a batch of them, costs beyond their bytes.
_RECORD_OVERHEAD, _BATCH_OVERHEAD = 64, 2048
_ENTRY = np.dtype([("number", np.int64), ("size", np.uint32), ("crc", np.uint32)])


class Workspace(NamedTuple):
    """The resources that a spill may use."""

    folder: str | None  # for the temporary file, or None for the system's
    workers: int
    share: int  # the number of spills that fill at the same time, and so divide the memory


class _Run(NamedTuple):
    """A sorted run: its records, an `_ENTRY` for each, and each label's sidecar rows."""

    labels: Array  # those that it has, in order
    starts: Array  # for each label and the end: where it starts in those three sections
    offset: int


class Spill:
    """Sorts records by a small label. Call `add`, `seal`, `read` from any thread, and `close`.

    Records gather in memory until they fill a run. Each run is sorted by label and appended to one
    temporary file, and an index says where each label starts in it. So a label's records can be
    read back, in the order in which they came, with one descriptor however many labels there are.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._held: list[tuple[Rows, Array]] = []
        self._held_bytes = 0
        self._runs: list[_Run] = []
        self._file: Any = None
        self._lock = threading.Lock()
        # Once sealed: the number of records with each label, and the memory that they take.
        self.counts = self.sizes = np.zeros(0, np.int64)

    def add(self, rows: Rows, labels: Array) -> None:
        """Take some records, with a label for each: an integer from 0 up."""
        self._held.append((rows, labels))
        self._held_bytes += len(rows.framed.data) + _RECORD_OVERHEAD * len(labels) + _BATCH_OVERHEAD
        self._held_bytes += 0 if rows.sidecar is None else rows.sidecar.nbytes
        if self._held_bytes * self._workspace.share >= RUN_BYTES:
            # The file has no name, so it goes away even if the process is killed.
            self._file = self._file or tempfile.TemporaryFile(dir=self._workspace.folder)  # noqa: SIM115
            self._write_run()

    def seal(self) -> None:
        """End the input. Records that never filled a run stay in memory."""
        self._file = self._file or io.BytesIO()
        if self._held:
            self._write_run()
        labels = max((int(run.labels[-1]) + 1 for run in self._runs), default=0)
        totals = np.zeros((labels, 3), np.int64)
        for run in self._runs:
            totals[run.labels] += run.starts[1:].astype(np.int64) - run.starts[:-1].astype(np.int64)
        self.counts = totals[:, 1] // _ENTRY.itemsize
        self.sizes = totals[:, 0] + totals[:, 2] + _RECORD_OVERHEAD * self.counts

    def _write_run(self) -> None:
        file, batches = self._file, [rows for rows, _ in self._held]
        labels = np.concatenate([labels for _, labels in self._held])
        self._held, self._held_bytes = [], 0
        labels = labels.astype(np.min_scalar_type(labels.max()))  # NumPy sorts these by radix
        order = np.argsort(labels, kind="stable")
        entries = np.empty(len(order), _ENTRY)
        entries["number"] = np.concatenate([rows.number_array() for rows in batches])[order]
        entries["size"] = np.concatenate([np.diff(rows.framed.offsets) for rows in batches])[order]
        entries["crc"] = np.concatenate([rows.framed.crcs for rows in batches])[order]
        records = np.concatenate([rows.records() for rows in batches]).take(order)
        ends = splits_from(entries["size"])

        def copied(cut: tuple[int, int]) -> Array:
            return spans.join(records[cut[0] : cut[1]])[0]

        offset = file.tell()
        cuts = np.unique(np.searchsorted(ends, np.arange(0, ends[-1], _COPY_BYTES))).tolist()
        for data in thread_map(copied, zip(cuts, [*cuts[1:], len(order)]), self._workspace.workers):
            file.write(data.data)
        file.write(entries.data)
        counts = np.bincount(labels)
        present = np.flatnonzero(counts)
        firsts = splits_from(counts[present])
        sidecar_sizes = [0] * len(present)
        if batches[0].sidecar is not None:
            from tfrio.writing import sidecar

            table = sidecar.take(sidecar.joined([rows.sidecar for rows in batches]), order)
            for index, (first, count) in enumerate(zip(firsts, counts[present])):
                sidecar_sizes[index] = file.write(sidecar.dumps(table.slice(first, count)))
        after = ends[-1], ends[-1] + entries.nbytes
        sections = ends[firsts], after[0] + firsts * _ENTRY.itemsize
        starts = np.stack([*sections, after[1] + splits_from(sidecar_sizes)], axis=1)
        starts = starts.astype(np.min_scalar_type(starts[-1, -1]))
        self._runs.append(_Run(present.astype(labels.dtype), starts, offset))

    def read(self, low: int, high: int, limit: float = math.inf) -> Iterator[Rows]:
        """Yield the records whose label is in a range, in batches of about `limit` bytes."""
        found: list[Array] = []
        nbytes = 0
        for run in self._runs:
            first, last = np.searchsorted(run.labels, [low, high])
            if first < last:
                found.append(run.starts[first : last + 1].astype(np.int64) + run.offset)
                nbytes += int((found[-1][-1] - found[-1][0]).sum())
                if nbytes >= limit:
                    yield self._load(found)
                    found, nbytes = [], 0
        if found:
            yield self._load(found)

    def _load(self, found: Sequence[Array]) -> Rows:
        data, stored = (
            self._bytes([(starts[0, section], starts[-1, section]) for starts in found])
            for section in (0, 1)
        )
        entries = stored.view(_ENTRY)
        framed = Framed(data, splits_from(entries["size"]), entries["crc"].copy())
        table = None
        if found[0][0, 2] < found[0][-1, 2]:
            from tfrio.writing import sidecar

            ranges = [pair for starts in found for pair in itertools.pairwise(starts[:, 2])]
            table = sidecar.joined([sidecar.loads(self._bytes([pair])) for pair in ranges])
        return Rows(framed, entries["number"].copy(), table)

    def _bytes(self, ranges: Sequence[tuple[int, int]]) -> Array:
        """Read these ranges of the file into one array."""
        places = splits_from([stop - start for start, stop in ranges]).tolist()
        data = memory.allocate(places[-1])
        for (start, stop), place in zip(ranges, places):
            with self._lock:
                self._file.seek(start)
                got = self._file.readinto(data[place : place + stop - start])
            if got != stop - start:
                raise TfrioError("a temporary file is shorter than what was written to it")
        return data

    def close(self) -> None:
        """Drop the records, and the file."""
        file, self._file = self._file, None
        self._held, self._held_bytes, self._runs = [], 0, []
        if file is not None:
            with contextlib.suppress(OSError):  # on a full disk, the last bytes cannot be flushed
                file.close()


class ShuffleSink(Sink):
    """Holds every record back, and at the end passes them on in a random order.

    That is the order of a key, which hashes the seed and the row number, so it does not depend on
    workers, chunks or memory. Records are spilled by the key's first byte, and each range of it is
    sorted in memory, or if it is too large for that, spilled again by the next. If `shards` is not
    0, the result is cut into that many equal ranges.
    """

    def __init__(self, inner: Sink, seed: int, shards: int, workspace: Workspace) -> None:
        self._inner, self._shards, self._workspace = inner, shards, workspace
        self._salt = mix(np.array([(seed ^ _NOT_A_SPLIT) % 2**64], np.uint64))
        self._spill = Spill(workspace)

    def _keys(self, rows: Rows) -> Array:
        """Hash each row's number. The hash is reversible, so no two rows have one key."""
        return mix(mix(rows.number_array().view(np.uint64)) ^ self._salt)

    def _byte(self, rows: Rows, depth: int) -> Array:
        return (self._keys(rows) >> np.uint64(56 - 8 * depth)).astype(np.uint8)

    def write(self, rows: Rows) -> None:
        if len(rows.numbers):
            self._spill.add(rows, self._byte(rows, 0))
        else:
            self._inner.write(rows)  # it shows the sidecar's types

    def finish(self, bookmark: object = None) -> list[Receipt]:
        self._spill.seal()
        count, total = self._shards, int(self._spill.counts.sum())
        stops = [range_end(number, count, total) for number in range(count)]
        done = 0
        with contextlib.closing(self._sorted(self._spill, 0)) as batches:
            for rows in batches:
                start, size = 0, len(rows.numbers)
                for shard in range(*(bisect.bisect_right(stops, n) for n in (done, done + size))):
                    self._inner.write(rows.slice(start, start := stops[shard] - done))
                    self._inner.end_shard(shard)
                self._inner.write(rows.slice(start, size))
                done += size
        for shard in range(count):  # those that are left are empty
            self._inner.end_shard(shard)
        self._spill.close()
        return self._inner.finish()

    def _sorted(self, spill: Spill, depth: int) -> Generator[Rows, None, None]:
        """Yield a spill's records sorted by key. Its labels are byte `depth` of the keys."""

        def weigh(labels: range) -> int:
            return int(spill.sizes[labels.start : labels.stop].sum())

        def is_too_large(labels: range) -> bool:
            return len(labels) == 1 and weigh(labels) > SORT_BYTES and spill.counts[labels[0]] > 1

        def in_memory(labels: range) -> Iterator[Rows]:
            (rows,) = spill.read(labels.start, labels.stop)
            order, count = np.argsort(self._keys(rows)), len(rows.framed.data) // _BATCH_BYTES
            if count < 3:
                return iter([rows.take(order)])
            # A large range is copied as it is written, in parts that stay in the cache.
            return map(rows.take, np.array_split(order, 2 * count))

        for too_large, ranges in itertools.groupby(_ranges(spill.sizes), is_too_large):
            if not too_large:
                with Workers(self._workspace.workers) as workers:
                    yield from itertools.chain.from_iterable(workers.map(in_memory, ranges, weigh))
                continue
            for labels in ranges:
                with contextlib.closing(Spill(self._workspace)) as finer:
                    for rows in spill.read(labels.start, labels.stop, _BATCH_BYTES):
                        finer.add(rows, self._byte(rows, depth + 1))
                    finer.seal()
                    yield from self._sorted(finer, depth + 1)

    def abort(self, rewind: bool = False) -> None:
        self._spill.close()
        self._inner.abort(rewind)


class PartitionSink(Sink):
    """Holds every record back, and at the end writes each key's records through a new sink.

    So only a few files are open at once, however many keys there are. A receipt's `progress` is
    its key.
    """

    def __init__(self, new_sink: Callable[[], Sink], at_once: int, workspace: Workspace) -> None:
        self._new_sink, self._at_once = new_sink, at_once
        self._spill = Spill(workspace)
        self._labels: dict[Key, int] = {}
        self._no_rows: Rows | None = None  # shows the sidecar's types

    def write(self, rows: Rows) -> None:
        if rows.keys is None or not len(rows.numbers):
            self._no_rows = rows
            return
        known = self._labels
        labels = np.array([known.setdefault(key, len(known)) for key in rows.keys.distinct])
        self._spill.add(rows, labels[rows.keys.codes])

    def finish(self, bookmark: object = None) -> list[Receipt]:
        spill, keys = self._spill, list(self._labels)
        spill.seal()

        def write_one(label: int) -> list[Receipt]:
            receipts = self._new_sink().write_all(spill.read(label, label + 1, 2 * _BATCH_BYTES))
            return [receipt._replace(progress=keys[label]) for receipt in receipts]

        labels = np.flatnonzero(spill.counts).tolist()
        written = thread_map(write_one, labels, self._at_once, lambda n: 4 * int(spill.sizes[n]))
        receipts = [receipt for some in written for receipt in some]
        spill.close()
        return receipts or self._new_sink().write_all(filter(None, [self._no_rows]))

    def abort(self, rewind: bool = False) -> None:
        self._spill.close()


def _ranges(sizes: Array) -> list[range]:
    """Group consecutive labels into batches. A large one stands alone."""
    ranges, start = [], 0
    ends, limit = splits_from(sizes), min(_BATCH_BYTES, SORT_BYTES)
    while start < len(sizes):
        stop = max(start + 1, int(np.searchsorted(ends, ends[start] + limit, "right")) - 1)
        if ends[stop] > ends[start]:
            ranges.append(range(start, stop))
        start = stop
    return ranges
