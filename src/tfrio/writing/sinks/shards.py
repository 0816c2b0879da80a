"""Write records into shards in their order, and leave a receipt for each shard."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tfrio._core import framing
from tfrio.codec.encode import Framed
from tfrio.errors import CorruptRecordError
from tfrio.parallel import Backlog, Threads
from tfrio.storage.sets.staging import Receipt, Staging, staged_table, stored_crcs
from tfrio.storage.stores.base import Location, Upload
from tfrio.storage.tfrecord import block_table
from tfrio.storage.tfrecord.cell_table import CellTableBuilder
from tfrio.storage.tfrecord.deflate import Deflater
from tfrio.storage.tfrecord.scan import RecordFile
from tfrio.storage.tfrecord.shard import TAIL_BYTES, Shard, fingerprint_text
from tfrio.writing.sinks.base import Rows, Sink

if TYPE_CHECKING:
    import pyarrow as pa

    from tfrio.writing.sidecar import SidecarFile

CLOSING_AT_ONCE, UPLOADS_AT_ONCE = 3, 8
_SMALL_WRITE = 1 << 16


class ShardRules(NamedTuple):
    """How records are arranged, cut into shards and stored."""

    compression: str | None
    level: int
    max_bytes: int | None = None
    max_records: int | None = None
    sidecar: tuple[str, ...] = ()
    has_checksum: bool = False  # whether receipts get one, to compare a repeated append by
    partitioned: bool = False
    seed: int | None = None  # that of the shuffle, or None for no shuffle
    shards: int | None = None  # the number to cut shuffled records into
    outputs: int = 1  # the number of splits, which share the memory


def _checksum(rows: Rows) -> int:
    """Sum a hash of each record and its sidecar row, so that their order does not matter."""
    hashes = rows.framed.crcs
    if rows.sidecar is not None and len(hashes):
        from tfrio.writing.sidecar import hash_rows

        hashes = hash_rows(rows.sidecar, hashes)
    mixed = hashes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return int((mixed ^ mixed >> np.uint64(32)).sum())


class _ShardFile:
    """Compresses and writes one shard, and works out its entry in the manifest."""

    def __init__(self, name: str, upload: Upload, rules: ShardRules, threads: Threads) -> None:
        self.upload, self._name, self._rules = upload, name, rules
        self.sidecar: SidecarFile | None = None
        self.records = self.checksum = 0
        self.nbytes = 0  # before compression
        self._size, self._digest, self._tail = 0, 0, b""
        self._small = bytearray()  # small writes, gathered
        self._cells = CellTableBuilder()
        compression = rules.compression
        self._deflater = compression and Deflater(self._emit, compression, rules.level, threads)

    def _emit(self, data: Any) -> None:
        self._size += len(data)
        self._tail = (self._tail + bytes(data[-TAIL_BYTES:]))[-TAIL_BYTES:]
        self.upload.write(data)

    def _flush(self, large: Any = b"") -> None:
        small, self._small = self._small, bytearray()
        for data in filter(len, (small, large)):
            self._deflater.write(data) if self._deflater else self._emit(data)

    def write(self, rows: Rows) -> None:
        data, offsets, crcs = rows.framed
        data = data[offsets[0] : offsets[-1]]
        self._cells.add(offsets)
        self.records += len(crcs)
        self.nbytes += len(data)
        self._digest = framing.crc32c(crcs.view("u1"), self._digest)
        if len(self._small) + len(data) < _SMALL_WRITE:
            self._small += data.data
        else:
            self._flush(data)
        if self._rules.has_checksum:
            self.checksum += _checksum(rows)
        if self.sidecar is not None and rows.sidecar is not None:
            self.sidecar.write(rows.sidecar)

    def finish(self) -> tuple[Shard, bytes | None]:
        """End the stream. Return the entry, and the table of gzip's blocks or of plain cells."""
        self._flush()
        if self._deflater:
            self._deflater.finish()
        fingerprint = fingerprint_text(self._digest)
        shard = Shard(self._name, self._size, self.records, fingerprint, self._tail.hex())
        if not self._deflater:
            return shard, self._cells.dumps(shard)
        table = shard, self.nbytes, self._deflater.blocks, self._cells.rows()
        return shard, block_table.dumps(*table) if self._rules.compression == "gzip" else None


class ShardSink(Sink):
    """Writes one set's shards, or one segment of them. A shard with a bookmark survives a failure.

    Args:
        staging: None if the only file is `upload`.
        upload: A single file that needs no staging.
        kept: Shards that an earlier attempt finished. Their rows are dropped if they come again.
    """

    def __init__(
        self,
        rules: ShardRules,
        staging: Staging | None,
        threads: Threads,
        upload: Upload | None = None,
        kept: Sequence[Receipt] = (),
        segment: int = 0,
    ) -> None:
        self._rules, self._threads, self._upload, self._segment = rules, threads, upload, segment
        self._staging: Any = staging
        self._receipts, self._kept = list(kept), len(kept)
        self._first_row = kept[-1].progress["row"] if kept else 0
        self._file: _ShardFile | None = None
        self._sidecar_schema: pa.Schema | None = None  # that of the shard before
        self._empty_schema: pa.Schema | None = None  # for a sidecar that gets no rows
        # Finishing an upload waits on the network, so the next shard starts meanwhile.
        self._closers = Threads(CLOSING_AT_ONCE)
        self._closing: Backlog[None] = Backlog(self._closers, CLOSING_AT_ONCE)

    def _open(self) -> _ShardFile:
        if self._file is None:
            name, upload = ("", self._upload) if self._upload else self._staging.create()
            self._file = _ShardFile(name, upload, self._rules, self._threads)
            if self._rules.sidecar:
                from tfrio.writing.sidecar import SidecarFile

                columns = self._rules.sidecar
                self._file.sidecar = SidecarFile(self._staging, columns, self._sidecar_schema)
        return self._file

    def write(self, rows: Rows) -> None:
        """Append records, ending a shard before the record that would not fit in it."""
        offsets, count = rows.framed.offsets, len(rows.numbers)
        max_bytes, max_records = self._rules.max_bytes, self._rules.max_records
        if rows.sidecar is not None and not count:
            self._empty_schema = rows.sidecar.schema
        start = bisect.bisect_left(rows.numbers, self._first_row)
        while start < count:
            file, stop = self._open(), count
            if max_records:
                stop = min(stop, start + max_records - file.records)
            if max_bytes:
                room = min(max_bytes - file.nbytes, int(offsets[-1]))
                fitting = int(np.searchsorted(offsets, offsets[start] + room, "right")) - 1
                stop = min(stop, max(fitting, start + (not file.records)))
            file.write(rows.slice(start, stop))
            if file.records == max_records:
                self._close(rows.bookmark_at(int(rows.numbers[stop - 1]) + 1))
            elif stop < count:
                self._close(rows.bookmark_at(int(rows.numbers[stop])))
            start = stop

    def end_shard(self, number: int, bookmark: object = None) -> None:
        """End this shard, even if it is empty, unless an earlier attempt already did."""
        if number == len(self._receipts):
            self._close(bookmark)

    def finish(self, bookmark: object = None) -> list[Receipt]:
        """End the last shard. With no records at all, there is one empty shard."""
        if self._file is not None or not self._receipts:
            self._close(bookmark)
        self._closing.drain()
        self._closers.close()
        return self._receipts

    def _close(self, bookmark: object) -> None:
        file = self._open()
        shard, table = file.finish()
        uploads, sidecar_size = [file.upload], 0
        if sidecar := file.sidecar:
            shard = shard._replace(sidecar=sidecar.name)
            sidecar_size = sidecar.finish(self._empty_schema)
            self._sidecar_schema = sidecar.schema
            uploads.append(sidecar.upload)
        number = len(self._receipts)
        receipt = Receipt(self._segment, number, shard, sidecar_size, bookmark, file.checksum)
        if not self._upload and self._staging.folder.store.is_remote:
            self._closing.submit(self._complete, uploads, receipt, table)
        else:
            self._complete(uploads, receipt, table)
        self._file = None
        self._receipts.append(receipt)

    def _complete(self, uploads: list[Upload], receipt: Receipt, table: bytes | None) -> None:
        try:
            for upload in uploads:
                upload.close()
                if upload is not self._upload:
                    upload.publish()
            if self._staging is not None and table is not None:
                (self._staging.folder / staged_table(receipt.shard.name)).write(table)
        except BaseException:
            for upload in uploads:
                upload.discard()
            raise
        if receipt.progress is not None:
            self._staging.leave(receipt)

    def abort(self, rewind: bool = False) -> None:
        """Drop the shard that is open. Those that are being closed are allowed to finish."""
        self._closing.settle()
        self._closers.close()
        if self._file and self._file.sidecar:
            self._file.sidecar.discard()
        if self._file and not self._upload:
            self._file.upload.discard()
        self._file = None
        if rewind:  # shards that were kept from an earlier attempt stay
            for receipt in self._receipts[self._kept :] if self._staging else ():
                self._staging.withdraw(receipt)
            self._receipts, self._sidecar_schema = self._receipts[: self._kept], None


def stored_file(folder: Location, shard: Shard) -> RecordFile:
    """Look up a shard that is to be copied or searched."""
    if (stat := (folder / shard.name).stat()) is None:
        raise missing_file(folder / shard.name)
    return RecordFile(folder / shard.name, stat, shard)


def missing_file(place: Location) -> CorruptRecordError:
    """Make the error for a shard or a sidecar that is needed, and gone."""
    return CorruptRecordError(
        f"{place} is missing from its set. If its partition was removed, first drop that with "
        "tfrio.delete, and a where= that names only the partition's features",
        str(place),
    )


def stored_rows(folder: Location, shard: Shard, sidecar: pa.Table | None) -> Iterator[Rows]:
    """Read a shard's records as they are. No rows come first, to show the sidecar's types."""
    yield no_rows(sidecar)
    for block in stored_file(folder, shard).blocks():
        count, row = len(block.ends), block.first or 0
        framed = Framed(block.data, np.append(block.starts[:1], block.ends), stored_crcs(block))
        rows = range(row, row + count)
        yield Rows(framed, rows, None if sidecar is None else sidecar.slice(row, count))


def no_rows(sidecar: pa.Table | None) -> Rows:
    """Make a batch with no records, and this table's types for its sidecar."""
    nothing = Framed(np.zeros(0, np.uint8), np.zeros(1, np.int64), np.zeros(0, np.uint32))
    return Rows(nothing, range(0), None if sidecar is None else sidecar.slice(0, 0))


def stored_sidecar(folder: Location, shard: Shard) -> pa.Table | None:
    """Read a shard's sidecar, if it has one."""
    if not shard.sidecar:
        return None
    from tfrio.writing import sidecar

    place = folder / shard.sidecar
    try:
        table = sidecar.read(place.read())
    except FileNotFoundError:
        raise missing_file(place) from None
    if table.num_rows != shard.records:
        problem = f"has {table.num_rows} rows, but its shard has {shard.records} records"
        raise CorruptRecordError(f"{place} {problem}", str(place))
    return table


def open_sink(rules: ShardRules, staging: Staging | None, threads: Threads, **options: Any) -> Sink:
    """Chain partitions, then a shuffle, then shards. `options` are those of `ShardSink`."""
    if not rules.partitioned and rules.seed is None:
        return ShardSink(rules, staging, threads, **options)
    from tfrio.writing.sinks.spill import PartitionSink, ShuffleSink, Workspace

    # Beside the output there is room for the data, while the system's folder may be in memory.
    folder = None if staging is None or staging.folder.store.is_remote else staging.folder.path
    workspace = Workspace(folder, threads.count, rules.outputs)

    def new_sink() -> Sink:
        sink = ShardSink(rules, staging, threads, **options)
        if rules.seed is None:
            return sink
        return ShuffleSink(sink, rules.seed, rules.shards or 0, workspace)

    at_once = threads.count if folder else UPLOADS_AT_ONCE
    return PartitionSink(new_sink, at_once, workspace) if rules.partitioned else new_sink()
