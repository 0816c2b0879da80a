"""From a file's bytes, compressed or not and in any encoding, to blocks of UTF-8 lines."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import IO, Any

import pyarrow as pa

from tfrio.columns.column import batch_bytes
from tfrio.errors import SchemaError
from tfrio.formats.text.notices import Notices
from tfrio.formats.text.options import option

Opener = Callable[[], IO[bytes]]

BLOCK_BYTES = 1 << 20
_ENOUGH_LINES = 500

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<zip>PK\x03\x04|PK\x05\x06)"
)
_WIDE_ENCODINGS = {
    "utf-32": re.compile(rb"\xff\xfe\0\0|\0\0\xfe\xff"),
    "utf-16": re.compile(rb"\xff\xfe|\xfe\xff"),
    "utf-16-le": re.compile(rb"(?:[^\0]\0){2}"),
    "utf-16-be": re.compile(rb"(?:\0[^\0]){2}"),
}
# Nearly any bytes decode as Windows-1252, so look for what Western text does not hold: whole
# words of accented letters, the commonest UTF-8 sequences, and symbols inside a word.
_NOT_WESTERN = re.compile(
    rb"[\x80-\x9f\xa1-\xff]{4}|\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]"
    rb"|[\xa3\xa5\xb3\xb9\xbe\xbf](?<=[a-z].)[a-z]"
)
_ACCENTED = re.compile(r"[^\W\x00-\xbf]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")


def count_lines(data: bytes) -> int:
    """The number of line ends, of any of the three kinds."""
    count = data.count(b"\n")
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def read_blocks(
    open: Opener,
    name: str,
    encoding: str | None,
    separators: Sequence[bytes] = (),
    notices: Notices | None = None,
) -> Generator[tuple[int, bytes], None, None]:
    """Blocks of whole lines in UTF-8, each with the number of its first line.

    Blocks are larger where lines hold thousands of the `separators` that go with columns.
    """
    with closing(_decompressed(open, name)) as source:
        first = next(source, b"")
        chunks: Iterator[bytes] = itertools.chain([first], source)
        if encoding is None or codecs.lookup(encoding).name == "utf-16":
            encoding = next((e for e, s in _WIDE_ENCODINGS.items() if s.match(first)), encoding)
        if encoding is None and first.startswith(codecs.BOM_UTF8):
            encoding = "utf-8"
        if encoding is not None:
            chunks = _transcoded(chunks, name, encoding)
        guess = _Guess(name, notices or Notices())
        line = 1
        for block in _widened(_whole_lines(chunks), separators):
            if b"\0" in block:
                place = line + count_lines(block[: block.index(b"\0")])
                raise SchemaError(
                    f"{name}, line {place}: found a NUL byte, so this is not a text file, or "
                    f"its encoding must be given with {option('encoding')}"
                )
            if encoding is None and not block.isascii():
                block = guess.to_utf8(block, line)
            yield line, block.removeprefix(codecs.BOM_UTF8) if line == 1 else block
            line += count_lines(block)


class _Guess:
    """UTF-8 or Windows-1252. They agree on ASCII, so the choice can wait for another byte."""

    def __init__(self, name: str, notices: Notices) -> None:
        self.name = name
        self.notices = notices
        self.western: bool | None = None

    def to_utf8(self, block: bytes, line: int) -> bytes:
        try:
            if not self.western:
                try:
                    block.decode()
                except UnicodeDecodeError as error:
                    if self.western is False or not block[: error.start].isascii():
                        raise
                else:
                    self.western = False
                    return block
            odd = _NOT_WESTERN.search(block)
            if odd is None:
                text = block.decode("cp1252")
                if not self.western:
                    self._point_out(text, line)
                self.western = True
                return text.encode()
            position = odd.start()
        except UnicodeDecodeError as error:
            position = error.start
        raise SchemaError(
            f"{self.name}, line {line + count_lines(block[:position])}: the file is neither all "
            f"UTF-8 nor all Windows-1252 (at {block[position : position + 8]!r}); "
            f"give its encoding with {option('encoding')}"
        )

    def _point_out(self, text: str, line: int) -> None:
        # Letters are where the Latin encodings differ, so a word shows more than a sign does.
        found = _ACCENTED.search(text) or _NOT_ASCII.search(text)
        assert found is not None
        at = found.start()
        before = re.split(r"\W", text[max(0, at - 30) : at])[-1]
        word = before + text[at] + re.split(r"\W", text[at + 1 : at + 30])[0]
        self.notices.add(
            "encoding",
            self.name,
            f"{self.name} is not Unicode, and is read as Windows-1252: line "
            f"{line + count_lines(text[:at].encode())} then has {word!r}. Confirm that (cp1252) or "
            f"give the right encoding with {option('encoding')}",
        )


def _transcoded(chunks: Iterator[bytes], name: str, encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    for chunk in itertools.chain(chunks, [b""]):
        state = decoder.getstate()
        try:
            data = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            decoder.setstate(state)
            decoder.errors = "ignore"
            line += decoder.decode(chunk[: getattr(error, "start", 0)]).count("\n")
            raise SchemaError(
                f"{name}, line {line}: the text is not valid {encoding}; the file is damaged, "
                f"or its encoding must be given with {option('encoding')}"
            ) from None
        line += data.count(b"\n")
        yield data


def _whole_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    for chunk in chunks:
        # A carriage return at the very end may be the first half of a CRLF.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end:
            yield b"".join([*held, chunk[:end]])
            held.clear()
        held.append(chunk[end:])
    if rest := b"".join(held):
        yield rest + b"\n"


def _widened(blocks: Iterator[bytes], separators: Sequence[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    lines = nbytes = 0
    for block in blocks:
        held.append(block)
        # Any line will do, and the last is never a title.
        start = max(block.rfind(end, 0, -2) for end in (b"\n", b"\r")) + 1
        columns = max((block.count(separator, start) for separator in separators), default=0)
        lines, nbytes = lines + len(block) // (len(block) - start), nbytes + len(block)
        if lines >= _ENOUGH_LINES or nbytes + BLOCK_BYTES >= batch_bytes(
            columns, BLOCK_BYTES, narrow=256
        ):
            yield b"".join(held)
            held, lines, nbytes = [], 0, 0
    if held:
        yield b"".join(held)


class _Rejoined(io.RawIOBase):
    """A file with its first bytes put back, which spares a seek."""

    def __init__(self, head: bytes, file: IO[bytes]) -> None:
        self.head = io.BytesIO(head)
        self.file = file
        self.failed = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.failed = True  # stays so if the storage, and not the content, is at fault
        data = self.head.read(len(buffer)) or self.file.read(len(buffer))
        self.failed = False
        memoryview(buffer).cast("B")[: len(data)] = data
        return len(data)


def _decompressed(open: Opener, name: str) -> Generator[bytes, None, None]:
    with ExitStack() as stack:
        file = stack.enter_context(open())
        head = b""
        while len(head) < 16 and (more := file.read(BLOCK_BYTES)):
            head += more
        magic = _MAGIC.match(head)
        if magic is None:
            yield head
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")
            return
        raw = _Rejoined(head, file)
        buffered = io.BufferedReader(raw)
        stream: Any
        try:
            match magic.lastgroup:
                case "gzip":
                    stream = gzip.GzipFile(fileobj=buffered)
                case "bz2":
                    stream = bz2.BZ2File(buffered)
                case "xz":
                    stream = lzma.LZMAFile(buffered)  # noqa: SIM115
                case "zstd":
                    stream = pa.CompressedInputStream(buffered, "zstd")
                case _:
                    # The list of members is at the end, so only a zip needs to seek.
                    whole = file if file.seekable() else io.BytesIO(buffered.read())
                    stream = _only_member(stack.enter_context(zipfile.ZipFile(whole)), name)
            stack.enter_context(stream)
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            if raw.failed or (magic.lastgroup == "zip" and isinstance(error, OSError)):
                raise
            raise SchemaError(
                f"{name}: the {magic.lastgroup} data is truncated or damaged ({error})"
            ) from None


def _only_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    members = [m for m in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", m)]
    if "[Content_Types].xml" in members or "mimetype" in members:
        raise SchemaError(f"{name} is a workbook or a document, not text; save it as CSV")
    if len(members) != 1:
        raise SchemaError(f"{name}: a zip must hold one file, not {len(members)}; unpack it first")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # encrypted, or an unknown method
        raise SchemaError(f"{name}: {error}; unpack it first") from None
