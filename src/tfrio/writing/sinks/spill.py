"""Sort records by a small label in bounded memory, for shuffling and partitioning.

Records gather in memory until they fill a run. Each run is sorted by label and appended to one
temporary file, and an index says where each label starts in it. So a label's records can be read
back, in the order in which they came, with one descriptor however many labels there are.
"""

from __future__ import annotations

import contextlib
import io
import math
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np

from tfrio._core import memory, spans
from tfrio.codec.encode import Framed
from tfrio.errors import TfrioError
from tfrio.parallel import thread_map
from tfrio.schema.ragged import Array, splits_from
from tfrio.writing.sinks.base import Rows

if TYPE_CHECKING:
    import pyarrow as pa

RUN_BYTES = 32 << 20
_COPY_BYTES = 1 << 20  # small enough to be written while it is still in the processor's cache
# What holding a record, and a batch of them, costs beyond their bytes.
_RECORD_OVERHEAD, _BATCH_OVERHEAD = 64, 2048
_ENTRY = np.dtype([("number", np.int64), ("size", np.uint32), ("crc", np.uint32)])


class Workspace(NamedTuple):
    """The resources that a spill may use.

    Attributes:
        folder: For the temporary file, or None for the system's.
        share: The number of spills that fill at the same time, and so divide the memory.
    """

    folder: str | None
    workers: int
    share: int


class _Run(NamedTuple):
    """A sorted run: its records, an `_ENTRY` for each, and each label's sidecar rows."""

    labels: Array  # those that it has, in order
    starts: Array  # for each label and the end: where it starts in those three sections
    offset: int


class Spill:
    """An external sort. Call `add`, `seal`, then `read` from any thread, and always `close`.

    Attributes:
        counts: Once sealed, the number of records with each label.
        sizes: And the memory that they take.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._held: list[tuple[Rows, Array]] = []
        self._held_bytes = 0
        self._runs: list[_Run] = []
        self._file: IO[bytes] | None = None
        self._lock = threading.Lock()
        self.counts = self.sizes = np.zeros(0, np.int64)

    def add(self, rows: Rows, labels: Array) -> None:
        """Take some records, with a label for each: an integer from 0 up."""
        self._held.append((rows, labels))
        self._held_bytes += len(rows.framed.data) + _RECORD_OVERHEAD * len(labels) + _BATCH_OVERHEAD
        self._held_bytes += 0 if rows.sidecar is None else rows.sidecar.nbytes
        if self._held_bytes * self._workspace.share >= RUN_BYTES:
            # The file has no name, so it goes away even if the process is killed.
            self._file = self._file or tempfile.TemporaryFile(dir=self._workspace.folder)  # noqa: SIM115
            self._write_run(self._file)

    def seal(self) -> None:
        """End the input. Records that never filled a run stay in memory."""
        self._file = self._file or io.BytesIO()
        if self._held:
            self._write_run(self._file)
        labels = max((int(run.labels[-1]) + 1 for run in self._runs), default=0)
        totals = np.zeros((labels, 3), np.int64)
        for run in self._runs:
            totals[run.labels] += run.starts[1:].astype(np.int64) - run.starts[:-1].astype(np.int64)
        self.counts = totals[:, 1] // _ENTRY.itemsize
        self.sizes = totals[:, 0] + totals[:, 2] + _RECORD_OVERHEAD * self.counts

    def _write_run(self, file: IO[bytes]) -> None:
        batches = [rows for rows, _ in self._held]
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
        return Rows(framed, entries["number"].copy(), self._sidecar(found))

    def _sidecar(self, found: Sequence[Array]) -> pa.Table | None:
        if found[0][0, 2] == found[0][-1, 2]:
            return None
        from tfrio.writing import sidecar

        ranges = [pair for starts in found for pair in zip(starts[:-1, 2], starts[1:, 2])]
        return sidecar.joined([sidecar.loads(self._bytes([pair])) for pair in ranges])

    def _bytes(self, ranges: Sequence[tuple[int, int]]) -> Array:
        """Read these ranges of the file into one array."""
        assert self._file is not None
        places = splits_from([stop - start for start, stop in ranges]).tolist()
        data = memory.allocate(places[-1])
        for (start, stop), place in zip(ranges, places):
            with self._lock:
                self._file.seek(start)
                got = self._file.readinto(data[place : place + stop - start])  # type: ignore[attr-defined]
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
