"""The files that a conversion reads: finding them, opening them, and telling their format."""

from __future__ import annotations

import contextlib
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np

from tfrio._core import framing
from tfrio.errors import SchemaError
from tfrio.formats.rows import RowInput, digest
from tfrio.storage.sets.find.search import is_data_name
from tfrio.storage.stores.base import Location, Source, Stat
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import natural_key
from tfrio.storage.tfrecord import inflate
from tfrio.storage.tfrecord.shard import META

_EXTENSIONS = {
    "csv": "csv tsv tab psv",
    "jsonl": "jsonl ndjson json",
    "parquet": "parquet parq pq",
    "numpy": "npy npz",
    "tfrecord": "tfrecord tfrecords tfrec tfr",
}
_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|zip|zz|zlib|z)$")
_HEAD_BYTES = 1 << 12


class _Reader(io.RawIOBase):
    def __init__(self, source: Source, size: int) -> None:
        self._source, self._size, self._position = source, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = np.frombuffer(buffer, np.uint8)[: max(0, self._size - self._position)]
        if len(target):
            self._source.read_into(target, self._position)
        self._position += len(target)
        return len(target)

    def close(self) -> None:
        self._source.close()
        super().close()


class StoredFile(NamedTuple):
    """A file as it was when it was found. Reading raises if it has changed since."""

    location: Location | OpenFile
    stat: Stat

    @property
    def name(self) -> str:
        """For messages."""
        return self.location.name if isinstance(self.location, OpenFile) else str(self.location)

    @property
    def local_path(self) -> str | None:
        """The path, if the file is on the local disk."""
        place = self.location
        return place.path if isinstance(place, Location) and not place.store.is_remote else None

    def open(self, read_ahead: bool = True) -> IO[bytes]:
        """The stored bytes, as a file that can seek."""
        if isinstance(self.location, OpenFile):
            return io.BufferedReader(_Reader(self.location, self.stat.size))
        store, path = self.location
        return io.BufferedReader(_Reader(store.open(path, self.stat, read_ahead), self.stat.size))


class Passed(NamedTuple):
    """Stands for rows that a resumed write has no need to read."""

    length: int

    def chunks(self, start: int, stop: int) -> NoReturn:
        raise AssertionError("rows that were passed over cannot be read")


class Input(RowInput):
    """The rows of some files of one format. Rows that a resume skips may come as `Passed`.

    Attributes:
        settings: JSON for whatever else, beside the files, decides the rows.
    """

    replayable = True
    settings: object = None

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self.files = files

    def identity(self) -> dict[str, object]:
        files = [[file.name, *file.stat[:2]] for file in self.files]
        return {
            "the fingerprint of the input files' names, sizes and times": digest(files),
            "the fingerprint of how they are read": digest(self.settings),
        }


def format_by_name(name: str) -> str | None:
    """The format that an extension stands for, in any letter case, compressed or not."""
    plain = _COMPRESSED.sub("", name.lower())
    match = re.search(r"\.([a-z]+)(-[0-9]+(-of-[0-9]+)?)?$", plain)
    found = (kind for kind, words in _EXTENSIONS.items() if match and match[1] in words.split())
    return next(found, None)


def binary_format(file: StoredFile) -> str | None:
    """The format that a file's first bytes prove it to have, if any."""
    with file.open(read_ahead=False) as opened:
        head = opened.read(_HEAD_BYTES)
    if compression := inflate.sniff(head):
        with contextlib.suppress(zlib.error):
            inflater = zlib.decompressobj(31 if compression == "gzip" else 15)
            return "tfrecord" if framing.find_header(inflater.decompress(head, 12)) == 0 else None
    if framing.find_header(head[:12]) == 0:
        return "tfrecord"
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    is_archive = head.startswith(b"PK\x03\x04")
    member = head[30 : 30 + int.from_bytes(head[26:28], "little")] if is_archive else b""
    return "numpy" if head.startswith(b"\x93NUMPY") or member.endswith(b".npy") else None


def format_of(file: StoredFile) -> str:
    """By the name, or by the content where the name says nothing."""
    if found := format_by_name(file.name) or binary_format(file):
        return found
    from tfrio.formats.text.streams import read_blocks

    failure = None
    for encoding in (None, "latin-1"):  # the second takes any text, whatever it really is
        try:
            with contextlib.closing(read_blocks(file.open, file.name, encoding)) as blocks:
                start = next(blocks, (0, b""))[1]
            return "jsonl" if re.match(rb'[\s\[]*\{\s*["}]', start) else "csv"
        except SchemaError as error:
            failure = error
    raise SchemaError(
        f"{file.name} is not CSV, JSON Lines, Parquet, NumPy or TFRecord data ({failure})"
    )


def is_visible(name: str) -> bool:
    """False for hidden, marker and index files. JSON is data here."""
    return is_data_name(re.sub(r"(?i)\.json$", "", name))


def visible_entries(folder: Location) -> Iterator[StoredFile]:
    """The files and folders in a folder, in natural order."""
    listing = folder.list()
    for name in sorted(filter(is_visible, listing), key=natural_key):
        yield StoredFile(folder / name, listing[name])


def matching_files(pattern: Location) -> list[StoredFile]:
    """The files that a glob matches, in natural order."""
    matches = pattern.store.glob(pattern.path)
    return [
        StoredFile(location, matches[path])
        for path in sorted(matches, key=natural_key)
        if not matches[path].is_folder
        and is_visible((location := Location(pattern.store, path)).name)
        and META not in re.split(r"[/\\]", path)
    ]
