"""`partition_by`: each record goes to the shards of the folder that its values name."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from tfrio.parallel import thread_map
from tfrio.storage.sets.staging import Receipt
from tfrio.writing.encoding.partition_keys import (
    Key,
)
from tfrio.writing.sinks.base import Bookmark, Rows, Sink, no_bookmark
from tfrio.writing.sinks.spill import Spill, Workspace

_BATCH_BYTES = 4 << 20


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
