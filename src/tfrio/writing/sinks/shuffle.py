"""Reorder any number of records: shuffle them uniformly, or group them by partition.

In a shuffle, records are written in the order of a key, which hashes the seed and the row number.
The order then depends on nothing else: not on workers, chunks or the memory that is used.
The sort goes a byte of the key at a time: records are spilled by the first byte, and each range of
it is sorted in memory, or if it is too large for that, spilled again by the next.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Callable, Generator

import numpy as np

from tfrio.parallel import thread_map
from tfrio.schema.ragged import Array, splits_from
from tfrio.storage.sets.staging import Receipt
from tfrio.transforms.split import mix
from tfrio.writing.encoding.partition_keys import Key
from tfrio.writing.sinks.base import Bookmark, Rows, Sink, no_bookmark, range_end
from tfrio.writing.sinks.spill import Spill, Workspace

SORT_BYTES = 16 << 20  # the most that is sorted in memory at once
_BATCH_BYTES = 2 << 20  # and the least, where there is a choice
_NOT_A_SPLIT = 0x73687566666C65  # keeps the keys unrelated to those of a split with the same seed


class ShuffleSink(Sink):
    """Holds every record back, and at the end passes them on in a random order.

    Args:
        shards: Cut the shuffled records into this many equal ranges.
    """

    def __init__(self, inner: Sink, seed: int, shards: int | None, workspace: Workspace) -> None:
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

    def finish(self, bookmark: Callable[[], Bookmark | None] = no_bookmark) -> list[Receipt]:
        self._spill.seal()
        count, total = self._shards or 0, int(self._spill.counts.sum())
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

        def in_memory(labels: range) -> Rows:
            (rows,) = spill.read(labels.start, labels.stop)
            return rows.take(np.argsort(self._keys(rows)))

        for too_large, ranges in itertools.groupby(_ranges(spill.sizes), is_too_large):
            if not too_large:
                yield from thread_map(in_memory, ranges, self._workspace.workers, weigh)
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

    def finish(self, bookmark: Callable[[], Bookmark | None] = no_bookmark) -> list[Receipt]:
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
