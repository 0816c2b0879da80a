"""Folders with a subfolder for each class: a record for each file, with its bytes untouched."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core.framing import MAX_RECORD_BYTES
from tfrio.columns.tables import CHUNK_BYTES, Table
from tfrio.errors import SchemaError, warn
from tfrio.formats.stored import Input, Passed, StoredFile
from tfrio.parallel import thread_map
from tfrio.storage.sets.staging import REQUESTS_AT_ONCE
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.paths import natural_key

_LITTER = ("Thumbs.db", "desktop.ini", "__MACOSX", "_tfrio", "_SUCCESS")
_MEDIA = {
    "image": "jpg jpeg jpe jfif png gif bmp webp tif tiff avif heic heif jp2 jxl ppm pgm pbm pnm",
    "audio": "wav flac mp3 ogg oga opus m4a aac aif aiff au wma",
    "video": "mp4 m4v avi mov mkv webm mpg mpeg wmv flv",
}
_KINDS = {f".{suffix}": kind for kind, suffixes in _MEDIA.items() for suffix in suffixes.split()}
_MOST_NAMES = 10


class _Member(NamedTuple):
    file: StoredFile
    path: str  # from the top folder, with forward slashes

    @property
    def class_name(self) -> str:
        return self.path.partition("/")[0]


def _entries(folder: Location) -> list[tuple[str, Stat]]:
    # Names such as "_DSC0001.jpg" and "scan.json" are data here.
    listing = folder.list()
    names = [name for name in listing if not name.startswith(".") and name not in _LITTER]
    return [(name, listing[name]) for name in sorted(names, key=natural_key)]


def _walk(folder: Location, path: str, above: tuple[str, ...] = ()) -> Iterator[_Member]:
    real = folder.path if folder.store.is_remote else os.path.realpath(folder.path)
    if real in above:
        raise SchemaError(f"{folder} is a link to a folder that holds it; remove the link")
    for name, stat in _entries(folder):
        if stat.is_folder:
            yield from _walk(folder / name, f"{path}/{name}", (*above, real))
        else:
            yield _Member(StoredFile(folder / name, stat), f"{path}/{name}")


class FolderInput(Input):
    """The features are `data`, `label`, `class_name` and `path`.

    Labels number the subfolders in sorted order, as Keras and torchvision do, and an empty
    subfolder keeps its number, so that training and test folders agree.
    """

    def __init__(self, folders: Sequence[Location], seed: int | None, workers: int) -> None:
        members: list[_Member] = []
        classes, left_out = set(), []
        for folder in folders:
            for name, stat in _entries(folder):
                if stat.is_folder:
                    classes.add(name)
                    members += _walk(folder / name, name)
                else:
                    left_out.append((str(folder / name), "it is not in a class's subfolder"))
        if not members:
            raise FileNotFoundError(
                f"{folders[0]} holds no data to convert: expected files of one table format, or a "
                "subfolder of files for each class"
            )
        for member in members:
            _check(member)
        _warn_of_odd_files(members)
        if seed is not None:
            # By a hash, and not a generator, so that the order is the same in every release.
            members.sort(key=lambda m: hashlib.blake2b(f"{seed}/{m.path}".encode()).digest())
        super().__init__([member.file for member in members])
        self._members, self.left_out = members, left_out
        self._labels = {name: label for label, name in enumerate(sorted(classes))}
        self._readers = REQUESTS_AT_ONCE if folders[0].store.is_remote else workers
        self.length, self.settings = len(members), [seed, sorted(classes)]

    def parts(self, start: int) -> Generator[Any, None, None]:
        """See `Input`."""
        if start:
            yield Passed(start)
        members = self._members[start:]
        contents = thread_map(_read, members, self._readers, lambda member: member.file.stat.size)
        held: list[bytes] = []
        nbytes = 0
        try:
            for stop, data in enumerate(contents, 1):
                held.append(data)
                nbytes += len(data) + 256
                if nbytes >= CHUNK_BYTES or stop == len(members):
                    yield self._table(members[stop - len(held) : stop], held)
                    held, nbytes = [], 0
        finally:
            contents.close()

    def _table(self, members: Sequence[_Member], contents: list[bytes]) -> Table:
        names = [member.class_name for member in members]
        labels = np.array([self._labels[name] for name in names], np.int64)
        paths = [member.path for member in members]
        return Table({"data": contents, "label": labels, "class_name": names, "path": paths})


def _check(member: _Member) -> None:
    if member.file.stat.size > MAX_RECORD_BYTES:
        raise SchemaError(f"{member.file.name} is larger than a record can be, which is 2 GiB")
    try:
        member.path.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"the name {member.file.name!r} is not UTF-8 text; rename it") from None


def _kind(member: _Member) -> str:
    """The medium that a file's extension stands for, or else the extension, if it has one."""
    suffix = os.path.splitext(member.path)[1].lower()
    return _KINDS.get(suffix, suffix if suffix[1:2].isalpha() else "")


def _warn_of_odd_files(members: Sequence[_Member]) -> None:
    """Point out files of another kind than most, and empty ones among images, audio or video."""
    kinds = list(map(_kind, members))
    counts = Counter(kinds)
    # Images win a tie with their annotations.
    usual = max(counts, key=lambda kind: (counts[kind], kind in _MEDIA))
    odd = [
        member.path
        for member, kind in zip(members, kinds)
        if kind != usual or (usual in _MEDIA and not member.file.stat.size)
    ]
    if odd:
        more = f" and {len(odd) - _MOST_NAMES:,} more" if len(odd) > _MOST_NAMES else ""
        most = f"are {usual} files" if usual else "have no extension"
        warn(
            f"most files in the class folders {most}, but these are of another kind or empty: "
            f"{', '.join(odd[:_MOST_NAMES])}{more}. They are stored as examples too; if they are "
            "not, move them out, or start their names with a dot"
        )


def _read(member: _Member) -> bytes:
    with member.file.open(read_ahead=False) as file:
        return file.read(member.file.stat.size)
