"""Decompress and decode a text file into blocks of UTF-8 lines."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from tfrio.columns.column import batch_bytes
from tfrio.errors import SchemaError
from tfrio.formats.text.options import option

# The number of a block's first line, and its text.
Block = tuple[int, bytes]

BLOCK_BYTES = 1 << 20
_ENOUGH_LINES = 500
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)|(?P<zip>PK\x03\x04|PK\x05\x06)"
)


def count_lines(data: bytes) -> int:
    """Count the line ends, whether LF, CRLF or CR."""
    is_large = len(data) > 1 << 14  # where NumPy is several times faster
    count = (
        int(np.count_nonzero(np.frombuffer(data, "u1") == 10)) if is_large else data.count(b"\n")
    )
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def read_blocks(
    file: IO[bytes], name: str, encoding: str | None, separators: Sequence[bytes] = ()
) -> Iterator[Block]:
    """Yield a file as blocks of whole lines in UTF-8.

    Each column of a block has a fixed cost, so blocks are larger where a line holds thousands of
    the `separators` that go between columns.
    """
    line = 1
    for block in _line_blocks(_decoded(_decompressed(file, name), name, encoding), separators):
        if b"\0" in block:
            place = line + count_lines(block[: block.index(b"\0")])
            raise SchemaError(
                f"{name}, line {place}: found a NUL byte, so this is not a text file, or its "
                f"encoding must be given with {option('encoding')}"
            )
        yield line, block.removeprefix(codecs.BOM_UTF8) if line == 1 else block
        line += count_lines(block)


class _Storage(io.RawIOBase):
    """Remember whether a read failed, since bz2 and gzip raise OSError for damage too."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.failed = file, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        target, self.failed = memoryview(buffer).cast("B"), True
        data = self.file.read(len(target))
        target[: len(data)], self.failed = data, False
        return len(data)


def _decompressed(file: IO[bytes], name: str) -> Iterator[bytes]:
    storage = _Storage(file)
    stream: Any = io.BufferedReader(storage, 8192)
    magic = _MAGIC.match(stream.peek(10))
    codec = magic and magic.lastgroup
    try:
        if codec == "zip":
            stream = _only_member(zipfile.ZipFile(file), name)
        elif codec == "zstd":  # fsspec would need another package for it
            import pyarrow as pa

            stream = pa.CompressedInputStream(stream, codec)
        elif codec:
            from fsspec.compression import compr

            stream = compr[codec](stream, mode="rb")
        with stream:
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
    except (SchemaError, MemoryError):
        raise
    except Exception as error:  # each codec has a class of its own
        if storage.failed or (codec == "zip" and isinstance(error, OSError)):
            raise
        problem = f"the compressed data is truncated or damaged ({error})"
        raise SchemaError(f"{name}: {problem}") from None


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


def _decoded(chunks: Iterator[bytes], name: str, encoding: str | None) -> Iterator[bytes]:
    """Yield the chunks in UTF-8. Only Unicode is detected: one code page looks like another."""
    line, first = 1, next(chunks, b"")
    codec = encoding or json.detect_encoding(first).removesuffix("-sig")
    try:
        for data in map(str.encode, codecs.iterdecode(itertools.chain([first], chunks), codec)):
            yield data
            line += count_lines(data)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += count_lines(
                error.object[: error.start].decode(error.encoding, "ignore").encode()
            )
        raise SchemaError(
            f"{name}, line {line}: the text is not valid {codec}; unless the file is damaged, name "
            f"its encoding. The usual one is {option('encoding', 'cp1252')}, from Windows in "
            "Western Europe and the Americas; others are cp1250, cp1251, cp932"
        ) from None


def _line_blocks(chunks: Iterator[bytes], separators: Sequence[bytes]) -> Iterator[bytes]:
    held: list[bytes] = []
    for chunk in chunks:
        # A carriage return at the very end may be the first half of a CRLF.
        end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r", 0, -1)) + 1
        if end:
            block = b"".join([*held, chunk[:end]])
            held, chunk = [], chunk[end:]
            if _is_large_enough(block, separators):
                yield block
            else:
                held.append(block)
        held.append(chunk)
    if rest := b"".join(held):
        yield rest if rest.endswith(b"\n") else rest + b"\n"


def _is_large_enough(block: bytes, separators: Sequence[bytes]) -> bool:
    # Judged by the last line, which is never a title.
    start = max(block.rfind(end, 0, -2) for end in (b"\n", b"\r")) + 1
    columns = max((block.count(separator, start) for separator in separators), default=0)
    most = batch_bytes(columns, BLOCK_BYTES, narrow=256)
    return len(block) // (len(block) - start) >= _ENOUGH_LINES or len(block) + BLOCK_BYTES >= most
