"""Chain the sinks that an output's options ask for, and divide records among partitions."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tfrio.parallel import Threads, thread_map
from tfrio.storage.sets.staging import Receipt, Staging
from tfrio.writing.encoding.partition_keys import Key
from tfrio.writing.sinks.base import Bookmark, Rows, Sink, no_bookmark
from tfrio.writing.sinks.shards import ShardRules, ShardSink
from tfrio.writing.sinks.spill import Spill, Workspace

UPLOADS_AT_ONCE = 8
_BATCH_BYTES = 4 << 20


class Reordering(NamedTuple):
    """How records are rearranged on their way into shards.

    Attributes:
        seed: That of the shuffle, or None for no shuffle.
        shards: The number of shards to cut shuffled records into.
        outputs: The number of splits, which share the memory.
    """

    partitioned: bool
    seed: int | None
    shards: int | None
    outputs: int


def reordering_sink(
    order: Reordering, rules: ShardRules, staging: Staging | None, threads: Threads, last: Sink
) -> Sink:
    """Chain partitions, then a shuffle, then shards. With no partitions, end in `last`."""
    if not order.partitioned and order.seed is None:
        return last
    from tfrio.writing.sinks.shuffle import ShuffleSink

    # Beside the output there is room for the data, while the system's folder may be in memory.
    folder = None if staging is None or staging.folder.store.is_remote else staging.folder.path
    workspace = Workspace(folder, threads.count, order.outputs)

    def shuffled(sink: Sink) -> Sink:
        return (
            sink if order.seed is None else ShuffleSink(sink, order.seed, order.shards, workspace)
        )

    if not order.partitioned:
        return shuffled(last)
    at_once = threads.count if folder else UPLOADS_AT_ONCE
    return PartitionSink(lambda: shuffled(ShardSink(rules, staging, threads)), at_once, workspace)


class PartitionSink:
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

    def end_shard(self, number: int, bookmark: Callable[[], Bookmark | None]) -> None:
        raise NotImplementedError("partitioned input is not cut into shards")

    def finish(self, bookmark: Callable[[], Bookmark | None]) -> list[Receipt]:
        spill, keys = self._spill, list(self._labels)
        spill.seal()

        def write_one(label: int) -> list[Receipt]:
            receipts = self._written(spill.read(label, label + 1, _BATCH_BYTES))
            return [receipt._replace(progress=keys[label]) for receipt in receipts]

        labels = np.flatnonzero(spill.counts).tolist()
        written = thread_map(write_one, labels, self._at_once, lambda n: 4 * int(spill.sizes[n]))
        receipts = [receipt for some in written for receipt in some]
        spill.close()
        return receipts or self._written([] if self._no_rows is None else [self._no_rows])

    def _written(self, batches: Iterable[Rows]) -> list[Receipt]:
        sink = self._new_sink()
        try:
            for rows in batches:
                sink.write(rows)
            return sink.finish(no_bookmark)
        except BaseException:
            sink.rewind()
            raise

    def abort(self) -> None:
        self._spill.close()

    rewind = abort
