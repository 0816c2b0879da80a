"""The shard sink: takes records in order, rolls shards, and returns receipts."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfrio.parallel import Backlog, Threads
from tfrio.storage.sets.staging import Receipt, ShardFile, Staging, staged_table
from tfrio.storage.stores.base import Upload
from tfrio.writing.sinks.base import Bookmark, Rows

if TYPE_CHECKING:
    import pyarrow as pa

    from tfrio.writing.sinks.sidecar import SidecarFile

CLOSING_AT_ONCE = 3


class ShardRules(NamedTuple):
    """How shards are cut and stored."""

    compression: str | None
    level: int
    max_bytes: int | None
    max_records: int | None
    sidecar: tuple[str, ...]
    has_checksum: bool = False  # whether receipts get one, to compare a repeated append by


def _checksum(rows: Rows) -> int:
    """Sum a hash of each record and its sidecar row, so that their order does not matter."""
    hashes = rows.framed.crcs
    if rows.sidecar is not None and len(hashes):
        from tfrio.writing.sinks.sidecar import hash_rows

        hashes = hash_rows(rows.sidecar, hashes)
    mixed = hashes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return int((mixed ^ mixed >> np.uint64(32)).sum())


class ShardSink:
    """Writes one set's shards, or one segment of them.

    Args:
        staging: None if the only file is `upload`.
        upload: A single file that needs no staging.
        kept: Shards that an earlier attempt finished. Their rows are dropped if they come again.
        leave_receipts: Record each finished shard, so that it survives a failure.
    """

    def __init__(
        self,
        rules: ShardRules,
        staging: Staging | None,
        threads: Threads,
        *,
        upload: Upload | None = None,
        kept: list[Receipt] | None = None,
        leave_receipts: bool = False,
        segment: int = 0,
    ) -> None:
        self._rules, self._staging, self._threads = rules, staging, threads
        self._upload, self._leave_receipts, self._segment = upload, leave_receipts, segment
        self.receipts = list(kept or ())
        self._kept = len(self.receipts)
        self._first_row = self.receipts[-1].progress["row"] if self.receipts else 0
        self._file: ShardFile | None = None
        self._sidecar: SidecarFile | None = None
        self._sidecar_schema: pa.Schema | None = None
        self._empty_schema: pa.Schema | None = None
        self._names: tuple[str, str | None] = ("", None)
        self._checksum = 0
        # Finishing an upload waits on the network, so the next shard starts meanwhile.
        self._closers = Threads(CLOSING_AT_ONCE)
        self._closing: Backlog[None] = Backlog(self._closers, CLOSING_AT_ONCE)

    def _open(self) -> ShardFile:
        if self._file is None:
            name, upload = ("", self._upload) if self._upload else self._create()
            self._names, self._checksum = (name, None), 0
            self._file = ShardFile(upload, *self._rules[:2], self._threads)
            if self._rules.sidecar:
                from tfrio.writing.sinks.sidecar import SidecarFile

                sidecar_name, upload = self._create()
                self._names = (name, sidecar_name)
                self._sidecar = SidecarFile(upload, self._rules.sidecar, self._sidecar_schema)
        return self._file

    def _create(self) -> tuple[str, Upload]:
        assert self._staging is not None
        return self._staging.create()

    def expect_sidecar(self, schema: pa.Schema) -> None:
        """Set the types for a sidecar that may get no rows to show them."""
        self._empty_schema = schema

    def write(self, rows: Rows) -> None:
        """Append records, ending a shard before the record that would not fit in it."""
        data, offsets, crcs = rows.framed
        max_bytes, max_records = self._rules.max_bytes, self._rules.max_records
        if rows.sidecar is not None and not len(crcs):
            self.expect_sidecar(rows.sidecar.schema)
        start = 0
        if len(crcs) and rows.numbers[0] < self._first_row:
            start = int(np.searchsorted(rows.numbers, self._first_row))
        while start < len(crcs):
            file = self._open()
            stop = len(crcs)
            if max_records:
                stop = min(stop, start + max_records - file.records)
            if max_bytes:
                room = min(max_bytes - file.nbytes, int(offsets[-1]))
                fitting = int(np.searchsorted(offsets, offsets[start] + room, "right")) - 1
                stop = min(stop, max(fitting, start + (not file.records)))
            file.write(data, offsets[start : stop + 1], crcs[start:stop])
            if self._rules.has_checksum:
                self._checksum += _checksum(rows.slice(start, stop))
            if self._sidecar is not None and rows.sidecar is not None:
                self._sidecar.write(rows.sidecar.slice(start, stop - start))
            if file.records == max_records:
                self._close(rows.bookmark_at(int(rows.numbers[stop - 1]) + 1))
            elif stop < len(crcs):
                self._close(rows.bookmark_at(int(rows.numbers[stop])))
            start = stop

    def end_shard(self, number: int, bookmark: Callable[[], Bookmark | None]) -> None:
        """End this shard, even if it is empty, unless an earlier attempt already did."""
        if number == len(self.receipts):
            self._close(bookmark())

    def finish(self, bookmark: Callable[[], Bookmark | None]) -> list[Receipt]:
        """End the last shard. With no records at all, there is one empty shard."""
        if self._file is not None or not self.receipts:
            self._close(bookmark())
        self._closing.drain()
        self._closers.close()
        return self.receipts

    def _close(self, bookmark: Bookmark | None) -> None:
        file = self._open()
        shard = file.finish(self._names[0])._replace(sidecar=self._names[1])
        table = file.block_table(shard)
        uploads, sidecar_size = [file.upload], 0
        if self._sidecar is not None:
            sidecar_size = self._sidecar.finish(self._empty_schema)
            self._sidecar_schema = self._sidecar.schema
            uploads.append(self._sidecar.upload)
        receipt = Receipt(
            self._segment, len(self.receipts), shard, sidecar_size, bookmark, self._checksum
        )
        if self._staging is not None and self._staging.folder.store.is_remote and not self._upload:
            self._closing.submit(self._complete, uploads, receipt, table)
        else:
            self._complete(uploads, receipt, table)
        self._file = self._sidecar = None
        self.receipts.append(receipt)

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
        if self._leave_receipts and self._staging is not None:
            self._staging.leave(receipt)

    def abort(self) -> None:
        """Drop the shard that is open. Those that are being closed are allowed to finish."""
        self._closing.settle()
        self._closers.close()
        if self._sidecar is not None:
            with contextlib.suppress(Exception):
                self._sidecar.abandon()
            self._sidecar.upload.discard()
        if self._file is not None and self._file.upload is not self._upload:
            self._file.upload.discard()
        self._file = self._sidecar = None

    def rewind(self) -> None:
        """Remove what this sink has written. Shards kept from an earlier attempt stay."""
        self.abort()
        if self._staging is not None:
            for receipt in self.receipts[self._kept :]:
                self._staging.withdraw(receipt)
        self.receipts, self._sidecar_schema = self.receipts[: self._kept], None
