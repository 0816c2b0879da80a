"""Open the files that a conversion reads, and tell their format."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np

from tfrio.errors import SchemaError, TfrioError
from tfrio.formats.source import Source, digest
from tfrio.storage.sets.find import checks, classify, expand
from tfrio.storage.sets.find.classify import format_by_content, format_by_name
from tfrio.storage.sets.find.search import discover
from tfrio.storage.sets.listings import stat_or_denial
from tfrio.storage.stores.base import ByteReader, Location, Stat
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import has_pattern, natural_key
from tfrio.storage.tfrecord.scan import RecordFile

INPUT_FORMATS = ("csv", "jsonl", "parquet", "numpy", "folder", "tfrecord")
OUTPUT_FORMATS = ("tfrecord", "parquet", "jsonl", "csv", "tsv")


class _Reader(io.RawIOBase):
    def __init__(self, source: ByteReader, size: int, name: str) -> None:
        self._source, self._size, self._position, self.name = source, size, 0, name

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
        """The path without credentials, for messages."""
        return self.location.name if isinstance(self.location, OpenFile) else str(self.location)

    @property
    def local_path(self) -> str | None:
        """The path, if the file is on the local disk."""
        place = self.location
        return place.path if isinstance(place, Location) and not place.store.is_remote else None

    def open(self, read_ahead: bool = True) -> IO[bytes]:
        """Open the stored bytes as a file that can seek."""
        source: Location | ByteReader = self.location
        if isinstance(source, Location):
            source = source.store.open(source.path, self.stat, read_ahead)
        return io.BufferedReader(_Reader(source, self.stat.size, self.name), 8192)


class Passed(NamedTuple):
    """A placeholder for rows that a resumed write does not read."""

    length: int

    def chunks(self, start: int, stop: int) -> NoReturn:
        raise AssertionError("rows that were passed over cannot be read")


class Input(Source):
    """The rows of some files of one format. Rows that a resume skips may come as `Passed`.

    Attributes:
        settings: JSON for whatever else, beside the files, decides the rows.
    """

    replayable = identified = True
    settings: object = None

    def __init__(self, files: Sequence[StoredFile]) -> None:
        self.files = files

    def identity(self) -> dict[str, object]:
        files = [[file.name, *file.stat[:2]] for file in self.files]
        return {
            "the fingerprint of the input files' names, sizes and times": digest(files),
            "the fingerprint of how they are read": digest(self.settings),
        }


def _format_of(file: StoredFile) -> str:
    """Tell a file's format by its name, or by its content where the name says nothing."""
    if found := format_by_name(file.name) or format_by_content(RecordFile(*file)):
        return found
    from tfrio.formats.text.streams import read_blocks

    failure = None
    for encoding in (None, "latin-1"):  # the second takes any text, whatever it really is
        try:
            with file.open() as opened:
                start = next(read_blocks(opened, file.name, encoding), (0, b""))[1]
            return "jsonl" if re.match(rb'[\s\[]*\{\s*["}]', start) else "csv"
        except SchemaError as error:
            failure = error
    raise SchemaError(
        f"{file.name} is not CSV, JSON Lines, Parquet, NumPy or TFRecord data ({failure})"
    )


def input_format(inputs: Sequence[Location | StoredFile]) -> str:
    """Tell the format of some paths and open files. Raise unless they all have the same."""
    examples: dict[str, str] = {}
    for place in inputs:
        for found, name in _formats_at(place, is_alone=len(inputs) == 1):
            examples.setdefault(found, name)
    if len(examples) > 1:
        listed = " and ".join(f"{name} is {found}" for found, name in examples.items())
        raise TfrioError(
            f"the inputs must have one format, but {listed}; choose with a glob, or convert "
            "them apart"
        )
    return next(iter(examples), "csv")


def _formats_at(place: Location | StoredFile, is_alone: bool) -> Iterator[tuple[str, str]]:
    """Yield each format that one input has, with the name of a file in that format."""
    if isinstance(place, StoredFile):
        yield _format_of(place), place.name
        return
    stat = stat_or_denial(place)
    if isinstance(stat, Stat) and stat.is_folder:
        yield from _formats_in(place).items()
    elif isinstance(stat, Stat):
        if stat.size < 0:
            raise OSError(f"{place}: the server does not say how large the file is")
        if stat.size or format_by_name(place.name):  # an empty part could have any format
            misnamed = is_alone and format_by_content(RecordFile(place, stat))
            yield misnamed or _format_of(StoredFile(place, stat)), str(place)
    elif has_pattern(place.path) and (files := _visible(expand.glob(place))):
        yield from _formats_among(files, is_glob=True).items()
    else:
        found = format_by_name(place.name) or "tfrecord"
        if not is_alone:
            discover(place, True, None, tables=found != "tfrecord")  # raises, unless it names a set
        yield found, str(place)


def _visible(listing: expand.Listing) -> list[StoredFile]:
    files = [
        StoredFile(folder / name, stat)
        for folder, stats in listing.files.items()
        for name, stat in stats.items()
        if classify.is_visible(name)
    ]
    return sorted(files, key=lambda file: natural_key(file.name))


def _formats_among(files: list[StoredFile], is_glob: bool) -> dict[str, str]:
    """Return the formats of the data in a folder or a glob, each with the name of a file."""
    named: dict[str, str] = {}
    for file in files:
        if (found := format_by_name(file.name)) and not file.name.lower().endswith(".json"):
            named.setdefault(found, file.name)
    unknown = (f for f in files if f.stat.size and not classify.is_companion(f.location.name))
    first = None if "tfrecord" in named else next(unknown, None)
    if first and format_by_content(RecordFile(*first)) == "tfrecord":
        named["tfrecord"] = first.name
    if "tfrecord" in named:  # tables may describe the records in a folder, but a glob means them
        return named if is_glob else {"tfrecord": named["tfrecord"]}
    chosen = classify.choose_tables([file.location.name for file in files])
    tables = [file for file in files if file.location.name in chosen]
    samples = {classify.extension(file.name): file for file in tables[::-1] if file.stat.size}
    if named and "txt" in samples:  # which may be notes, or one more table
        return named | {"plain text": samples["txt"].name}
    if is_glob or any(format_by_name(file.name) for file in tables):
        return {_format_of(file): file.name for file in samples.values() or tables[:1]}
    # A folder of text with no extensions may hold anything, so only binary formats count.
    return {kind: f.name for f in samples.values() if (kind := format_by_content(RecordFile(*f)))}


def _formats_in(folder: Location) -> dict[str, str]:
    """Return the formats of the data in a folder, or "folder" if its subfolders are classes."""
    listing = expand.folder(folder)
    formats = _formats_among(_visible(listing), is_glob=False)
    if formats.keys() & {"tfrecord", "parquet"}:
        return formats
    inner = sorted(listing.subfolders, key=lambda each: natural_key(each.name))
    names = inner[0].store.names(inner[0].path, 16) if inner else ()
    if len(listing.files) > 1 or {"tfrecord", "parquet"} & set(map(format_by_name, names)):
        raise TfrioError(
            f"{folder} seems to hold parts of a dataset, not classes; name the files with a glob "
            f"such as {str(folder / '*' / '*')!r}, or pass input_format='folder' to store each "
            "file's bytes"
        )
    # A table may lie beside class folders, but not beside one folder, or beside more tables.
    has_tables = formats and checks.data_below(
        inner, lambda file: format_by_name(file.name) in formats
    )
    return formats if formats and (len(inner) < 2 or has_tables) else {"folder": str(folder)}
