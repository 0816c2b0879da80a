"""From a text file's bytes to blocks of UTF-8 lines: xopen decompresses, chardet detects."""

from __future__ import annotations

import codecs
import io
import re
import zipfile
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import IO, TYPE_CHECKING

from xopen import xopen

from tfrio.columns.column import batch_bytes
from tfrio.errors import SchemaError
from tfrio.formats.text.notices import Notices
from tfrio.formats.text.options import option

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

Opener = Callable[[], IO[bytes]]
# The number of a block's first line, and its text.
Block = tuple[int, bytes]

BLOCK_BYTES = 1 << 20
_ENOUGH_LINES = 500
_SAMPLE_BYTES = 1 << 16
# With more candidates than these, chardet misreads small Windows-1252 files.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_FIRST_NOT_ASCII = re.compile(rb"[\0\x80-\xff][^\r\n]*.?", re.DOTALL)
# Nearly any bytes decode as Windows-1252. These would be stored as gibberish, and are refused:
# whole words of accented letters, the commonest UTF-8 sequences, and symbols inside a word.
_GIBBERISH = re.compile(
    rb"[\x80-\x9f\xa1-\xff]{4}|\xc3[\x80-\xbf]|\xe2\x80[\x80-\xbf]"
    rb"|[\xa3\xa5\xb3\xb9\xbe\xbf](?<=[a-z].)[a-z]"
)


def count_lines(data: bytes) -> int:
    """The number of line ends, whether LF, CRLF or CR."""
    count = data.count(b"\n")
    return count + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else count


def is_ascii_text(data: bytes) -> bool:
    """Whether the bytes need no decoding. UTF-16 can be all ASCII bytes, but has NULs."""
    return data.isascii() and b"\0" not in data


def read_blocks(
    open: Opener,
    name: str,
    encoding: str | None,
    separators: Sequence[bytes] = (),
    notices: Notices | None = None,
) -> Generator[Block, None, None]:
    """A file as blocks of whole lines in UTF-8.

    Each column of a block has a fixed cost, so blocks are larger where a line holds thousands of
    the `separators` that go between columns.
    """
    with closing(_decompressed(open, name)) as chunks:
        text = _decoded(chunks, name, encoding, notices or Notices())
        line = 1
        for block in _line_blocks(text, separators):
            if b"\0" in block:
                place = line + count_lines(block[: block.index(b"\0")])
                raise SchemaError(
                    f"{name}, line {place}: found a NUL byte, so this is not a text file, or "
                    f"its encoding must be given with {option('encoding')}"
                )
            yield line, block.removeprefix(codecs.BOM_UTF8) if line == 1 else block
            line += count_lines(block)


class _Storage(io.RawIOBase):
    """A file that remembers a failed read, since bz2 and gzip raise OSError for damage too."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.failed = file, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        target, self.failed = memoryview(buffer).cast("B"), True
        data = self.file.read(len(target))
        target[: len(data)], self.failed = data, False
        return len(data)


def _decompressed(open: Opener, name: str) -> Generator[bytes, None, None]:
    with ExitStack() as stack:
        file = stack.enter_context(open())
        storage = _Storage(file)
        stream: IO[bytes]
        stream = buffered = io.BufferedReader(storage)
        magic = buffered.peek(4)[:4]
        is_zip = magic in (b"PK\x03\x04", b"PK\x05\x06")
        try:
            if is_zip:
                whole = file if file.seekable() else io.BytesIO(buffered.read())
                stream = _only_member(stack.enter_context(zipfile.ZipFile(whole)), name)
            else:
                # pzstd starts with a skippable frame, which xopen does not recognize.
                format = "zst" if magic == b"\x50\x2a\x4d\x18" else None
                stream = xopen(buffered, "rb", threads=0, format=format)
            stack.enter_context(stream)
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")
        except (SchemaError, MemoryError):
            raise
        except Exception as error:  # each codec has a class of its own
            if storage.failed or (is_zip and isinstance(error, OSError)):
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


def _decoded(
    chunks: Iterator[bytes], name: str, encoding: str | None, notices: Notices
) -> Iterator[bytes]:
    """The chunks in UTF-8. Detection waits for the first line that is not ASCII, however late."""
    line, chunk = 1, next(chunks, b"")
    while encoding is None and is_ascii_text(chunk):
        if not chunk:
            return
        yield chunk
        line, chunk = line + count_lines(chunk), next(chunks, b"")
    is_guess = False
    if encoding is None or codecs.lookup(encoding).name == "utf-16":  # which has two byte orders
        wanted = len(chunk) + _SAMPLE_BYTES
        while len(chunk) < wanted and (more := next(chunks, b"")):
            chunk += more
        encoding = _detect(chunk, encoding)
        if is_guess := encoding == "cp1252":
            _warn_of_guess(chunk.decode(encoding, "ignore"), name, line, notices)
    decoder = codecs.getincrementaldecoder(encoding)()
    while True:
        state = decoder.getstate()
        try:
            if is_guess and (odd := _GIBBERISH.search(chunk)):
                raise UnicodeDecodeError(encoding, chunk, *odd.span(), "not Western text")
            data = decoder.decode(chunk, final=not chunk).encode()
        except UnicodeError as error:
            decoder.setstate(state)
            decoder.errors = "ignore"
            line += count_lines(decoder.decode(chunk[: getattr(error, "start", 0)]).encode())
            raise SchemaError(
                f"{name}, line {line}: the text is not valid {encoding}; the file is damaged, "
                f"or its encoding must be given with {option('encoding')}"
            ) from None
        yield data
        if not chunk:
            return
        line, chunk = line + count_lines(data), next(chunks, b"")


def _detect(data: bytes, given: str | None) -> str:
    import chardet

    # The first such line decides, so that a later line in another encoding is an error. The
    # spaces keep its last letter from passing for a UTF-8 sequence that the sample cut short.
    first = None if b"\0" in data[:64] else _FIRST_NOT_ASCII.search(data)
    sample = first[0] + b"   " if first else data[:_SAMPLE_BYTES]
    candidates = [name for name in _ENCODINGS if given is None or "16" in name]
    found = chardet.detect(
        sample, include_encodings=candidates, compat_names=False, no_match_encoding=None
    )
    encoding = found["encoding"] or given or ("cp1252" if first else "utf-8")
    return encoding.removesuffix("-sig")  # the mark is text, except at the file's start


def _warn_of_guess(text: str, name: str, line: int, notices: Notices) -> None:
    # Letters are where the Latin encodings differ, so a word shows more than a sign does.
    if found := re.search(r"[^\W\x00-\xbf]", text) or re.search(r"[^\x00-\x7f]", text):
        at = found.start()
        before = re.split(r"\W", text[max(0, at - 30) : at])[-1]
        word = before + text[at] + re.split(r"\W", text[at + 1 : at + 30])[0]
        notices.add(
            "encoding",
            name,
            f"{name} is not Unicode, and is read as Windows-1252: line "
            f"{line + count_lines(text[:at].encode())} then has {word!r}. Confirm that (cp1252) or "
            f"give the right encoding with {option('encoding')}",
        )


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
