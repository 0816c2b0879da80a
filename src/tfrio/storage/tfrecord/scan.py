"""Read a file as blocks of whole records, and check both checksums of each record."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

import numpy as np

from tfrio._core import framing, spans
from tfrio._core.framing import Stop
from tfrio.errors import CorruptRecordError, NotRecordsError
from tfrio.schema.ragged import Array
from tfrio.storage.stores.base import ByteReader, Location, Stat
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.tfrecord import impostors, inflate
from tfrio.storage.tfrecord.inflate import NOTHING, InflatingStream, PlainStream, SalvagingStream
from tfrio.storage.tfrecord.shard import TAIL_BYTES, Shard, fingerprint_text

BLOCK_BYTES = 1 << 20
_SNIFFED = 512
_SMALL_FILE = 1 << 16  # is read in one go
_CURE = "tfrio.repair, or read(..., on_corrupt='skip'), rescues the records that are intact"
_AS_IT_IS = "; pass manifest=False to read the file as it is"
_PROBLEMS = {
    Stop.NEEDS_MORE: "the file ends inside a record",
    Stop.BAD_LENGTH: "a record's length does not match its checksum",
    Stop.BAD_PAYLOAD: "a record's data does not match its checksum",
    Stop.TOO_LONG: "a record claims to be longer than the limit of 2 GiB",
}


class Block(NamedTuple):
    """Records that lie in one buffer."""

    data: Array
    starts: Array  # of each record's header, in `data`
    ends: Array
    file: str
    offset: int  # of `data` in the uncompressed file
    first: int | None  # the number of the first record in its file, if that is known
    known_payloads: Array | None = None  # if the thread that read the block made them too

    def slice(self, start: int, stop: int | None = None) -> Block:
        """Take some of the records."""
        first = None if self.first is None else self.first + start
        starts, ends = self.starts[start:stop], self.ends[start:stop]
        known = None if self.known_payloads is None else self.known_payloads[start:stop]
        return Block(self.data, starts, ends, self.file, self.offset, first, known)

    def payloads(self) -> Array:
        """Return a span for each record."""
        if self.known_payloads is not None:
            return self.known_payloads
        return spans.spans_in(self.data, self.starts, self.ends, 12, 4)


def record_name(file: str, number: int | None, offset: int) -> str:
    """Name a record, for an error."""
    return f"{'the record' if number is None else f'record {number}'} of {file} (at byte {offset})"


class Damage(NamedTuple):
    """Bytes of the uncompressed file that hold no intact record."""

    offset: int
    size: int
    record: int  # the number of intact records before it
    problem: str
    advice: str = ""

    @property
    def message(self) -> str:
        """The problem, and what to do about it."""
        return self.problem + self.advice


@dataclasses.dataclass
class RecordFile(ByteReader):
    """A TFRecord file as it was when it was found, and what its manifest says of it.

    Any thread may read its stored bytes. Each such read opens it anew, unlike those of `open`.
    """

    location: Location | OpenFile
    stat: Stat
    expected: Shard | None = None

    @property
    def name(self) -> str:
        """The path without credentials, for messages."""
        return self.location.name if isinstance(self.location, OpenFile) else str(self.location)

    @property
    def is_remote(self) -> bool:
        """Whether each read is a request."""
        return isinstance(self.location, Location) and self.location.store.is_remote

    @property
    def has_expected_size(self) -> bool:
        """Whether the size is the manifest's, or there is no manifest."""
        return self.expected is None or self.expected.size == self.stat.size

    def open(self, read_ahead: bool = False) -> contextlib.closing[ByteReader]:
        """Open the stored bytes."""
        if isinstance(self.location, OpenFile):
            return contextlib.closing(self.location)
        store, path = self.location
        return contextlib.closing(store.open(path, self.stat, read_ahead))

    def read_into(self, buffer: Array, offset: int) -> None:
        with self.open() as source:
            source.read_into(buffer, offset)

    def compression(self, source: ByteReader | None = None) -> str | None:
        """Detect the compression, by the content alone."""
        head = inflate.read_at(source or self, 0, min(self.stat.size, _SNIFFED)).tobytes()
        if framing.find_header(head[:12]) == 0:
            return None
        # Refused at once: other codecs leave some records as they are, for a search to find.
        compression = inflate.sniff(head)
        if not compression and (codec := impostors.foreign_codec(self.name, head, self.stat.size)):
            raise self.impostor(head, codec)
        return compression

    def stream(self, source: ByteReader, salvaging: bool = False) -> PlainStream | InflatingStream:
        """Open the uncompressed bytes."""
        size, compression = self.stat.size, self.compression(source)
        if compression is None:
            return PlainStream(source, size)
        return (SalvagingStream if salvaging else InflatingStream)(source, size, compression)

    def looks_as_expected(self, source: ByteReader | None = None) -> bool:
        """Compare the size and the last bytes with the manifest."""
        if self.expected is None or self.expected.size != self.stat.size:
            return self.expected is None
        count = min(TAIL_BYTES, self.stat.size)
        tail = inflate.read_at(source or self, self.stat.size - count, count)
        return tail.tobytes().hex() == self.expected.tail

    def check(self) -> None:
        """Raise if the file is plainly not the manifest's, saying where it goes wrong."""
        if not self.looks_as_expected():
            with self.open(read_ahead=True) as source:
                scanner = Scanner(self, self.stream(source))
                for _ in scanner:
                    pass
            raise self.mismatch(scanner.count, scanner.offset)

    def blocks(
        self, block_bytes: int = BLOCK_BYTES, read_ahead: bool = True
    ) -> Generator[Block, None, None]:
        """Yield all the records. Raise at any damage, after the records before it."""
        with self.open(read_ahead) as source:
            if 0 < self.stat.size <= _SMALL_FILE and (block := self._whole(source, block_bytes)):
                yield block
                return
            # Looking at the end of a remote file costs a request, and the fingerprint follows.
            if not (self.has_expected_size and self.is_remote):
                self.check()
            scanner = Scanner(self, self.stream(source))
            scanner.block_bytes = block_bytes
            yield from scanner
        if not self.matches(scanner.count, scanner.digest):
            raise self.mismatch(scanner.count, scanner.offset)

    def _whole(self, source: ByteReader, most: int) -> Block | None:
        """Read a plain or gzip file of at most this size in one go. None if anything is unusual."""
        stored = inflate.read_at(source, 0, self.stat.size)
        data = inflate.gunzip(stored, most) if stored.data[:3] == inflate.GZIP_MAGIC else stored
        if data is None or not 0 < len(data) <= most:
            return None
        edges, digest, _, _ = framing.scan(data, 0)
        if edges[-1] != len(data) or not self.matches(len(edges) - 1, digest, stored):
            return None
        return Block(data, edges[:-1], edges[1:], self.name, 0, 0)

    def matches(self, count: int, digest: int, stored: Array | None = None) -> bool:
        """Compare the records' count and digest, and the stored bytes if given, with a manifest."""
        if (shard := self.expected) is None:
            return True
        tail = shard.tail if stored is None else stored[-TAIL_BYTES:].data.hex()
        found = self.stat.size, count, fingerprint_text(digest), tail
        return (shard.size, shard.records, shard.fingerprint, shard.tail) == found

    def mismatch(self, count: int, offset: int) -> CorruptRecordError:
        """Make the error for good records that are not the ones in the manifest."""
        assert self.expected is not None
        wanted = f"{self.expected.records} records in {self.expected.size} bytes"
        same = (count, self.stat.size) == (self.expected.records, self.expected.size)
        got = "other content" if same else f"{count} good records in {self.stat.size} bytes"
        problem = (
            f"does not match its manifest: expected {wanted}, found {got}, ending at byte {offset}"
        )
        error = CorruptRecordError(f"{self.name} {problem}{_AS_IT_IS}", self.name, count, offset)
        return error.stating(f"the file {problem}")

    def corrupt(self, problem: str, record: int | None, offset: int) -> CorruptRecordError:
        """Make the error for damage."""
        after = "" if record is None else f", after {record} good records"
        cure = _CURE
        if not self.has_expected_size:
            cure += " (its manifest gives another size; manifest=False ignores the manifest)"
        problem = f"{problem} at byte {offset}{after}"
        error = CorruptRecordError(f"{self.name}: {problem}; {cure}", self.name, record, offset)
        return error.stating(problem)

    def impostor(self, head: bytes, known: str | None = None) -> CorruptRecordError:
        """Make the error for a file that does not start with a record."""
        known = known or impostors.known_format(head) or impostors.text_format(self.name, head)
        why = f"it does not start with a record, but with {head[:16]!r}"
        cure = f"; if only its start is damaged, {_CURE}"
        if known:
            why, cure = f"it is {known}", ""
        message = f"Not a TFRecord file: {self.name}: {why}{cure}"
        return NotRecordsError(message, self.name, 0, 0).stating(why)


class Scanner:
    """Cuts a stream into blocks. Each has the records that end in the next `block_bytes`."""

    def __init__(
        self, file: RecordFile, stream: PlainStream | InflatingStream, offset: int = 0
    ) -> None:
        self.file, self.stream = file, stream
        self.offset, self.count, self.digest = offset, 0, 0
        self.block_bytes = BLOCK_BYTES
        self.rest = NOTHING  # read, but not yet a whole record
        self._from_start = offset == 0

    def __iter__(self) -> Iterator[Block]:
        needed = 0
        while True:
            wanted = max(self.block_bytes, needed - len(self.rest))
            data = self._read(wanted)
            ended = len(data) < len(self.rest) + wanted
            offsets, self.digest, stop, needed = framing.scan(data, self.digest)
            first = self.count if self._from_start else None
            block = Block(data, offsets[:-1], offsets[1:], self.file.name, self.offset, first)
            end = int(offsets[-1])
            self.count += len(offsets) - 1
            self.offset += end
            self.rest = data[end:] if end < len(data) else NOTHING
            if end:
                yield block
            del block, data
            if len(self.rest) >= 12 and needed - len(self.rest) > self.stream.remaining:
                ended = True  # without making room for a length that the file cannot hold
            if stop != Stop.NEEDS_MORE or (ended and (len(self.rest) or self.stream.problem)):
                raise self._error(stop)
            if ended:
                return

    def _read(self, size: int) -> Array:
        try:
            return self.stream.read(self.rest, size)
        except MemoryError:
            pass  # leaving the handler frees what was read
        problem = f"a record claims {len(self.rest) + size} bytes, more than there is memory for,"
        raise self.file.corrupt(problem, self.count if self._from_start else None, self.offset)

    def _error(self, stop: Stop) -> CorruptRecordError:
        head = self.rest[:32].tobytes()
        short_text = 4 < len(head) < 12 and head[4] != 0 and not self.stream.problem
        if self.offset == 0 and (stop == Stop.BAD_LENGTH or short_text):
            return self.file.impostor(head)
        problem = _PROBLEMS[stop]
        if stop == Stop.NEEDS_MORE and self.stream.problem:
            problem = self.stream.problem
        return self.file.corrupt(problem, self.count if self._from_start else None, self.offset)


def salvaged_blocks(
    file: RecordFile,
    stream: PlainStream | InflatingStream,
    report: Callable[[Damage], None],
    block_bytes: int = BLOCK_BYTES,
) -> Iterator[Block]:
    """Yield every intact record, and report each gap before the records that follow it."""
    rest, head, needed = NOTHING, b"", 0
    offset = good_until = count = digest = 0
    damaged = False
    while True:
        # Doubling keeps the time linear when one false length follows another.
        wanted = max(block_bytes, needed - len(rest), min(len(rest), 1 << 28))
        try:
            data = stream.read(rest, wanted)
        except MemoryError:
            raise file.corrupt("a record claims more than fits in memory", count, offset) from None
        ended = len(data) < len(rest) + wanted
        head = head or data[:32].tobytes()
        remaining = 0 if ended else stream.remaining
        found, done, needed = framing.salvage(data, remaining, offset == good_until)
        if len(found):
            starts, ends = found[:, 0], found[:, 1]
            before = np.concatenate([[good_until - offset], ends[:-1]])
            for index in np.flatnonzero(starts != before).tolist():
                start, size = offset + int(before[index]), int(starts[index] - before[index])
                report(Damage(start, size, count + index, "damaged bytes hold no intact record"))
                damaged = True
            digest = framing.crc32c(data[ends[:, None] - np.arange(4, 0, -1)].reshape(-1), digest)
            yield Block(data, starts, ends, file.name, offset, count)
            count, good_until = count + len(found), offset + int(ends[-1])
        rest, offset = data[done:], offset + done
        if ended:
            break
    size = offset + len(rest) - good_until
    if not count and size and framing.find_header(head[:12]) != 0 and head[4:8].strip(b"\0"):
        raise file.impostor(head)
    if size or stream.problem:
        problem = stream.problem or "the end of the file holds no intact record"
        report(Damage(good_until, size, count, problem))
    elif not damaged and not file.matches(count, digest):
        report(Damage(good_until, 0, count, file.mismatch(count, good_until).problem, _AS_IT_IS))
