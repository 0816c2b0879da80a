"""Read folders with a subfolder for each class: a record for each file, with its bytes as is."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrio._core.framing import MAX_RECORD_BYTES
from tfrio.columns.column import gathered
from tfrio.columns.tables import CHUNK_BYTES, Table
from tfrio.errors import SchemaError, warn
from tfrio.formats.stored import Input, Passed, StoredFile
from tfrio.parallel import thread_map
from tfrio.storage.sets.find.classify import is_companion, split_words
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

    @property
    def kind(self) -> str:
        """The medium that the extension stands for, or else the extension itself."""
        suffix = os.path.splitext(self.path)[1].lower()
        return _KINDS.get(suffix, suffix if suffix[1:2].isalpha() else "")

    def read(self) -> tuple[bytes, str, str]:
        with self.file.open(read_ahead=False) as file:
            return file.read(self.file.stat.size), self.class_name, self.path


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


def subfolders(folder: Location) -> list[str]:
    """List the names of a folder's subfolders, in the order in which Keras numbers classes."""
    return sorted(name for name, stat in _entries(folder) if stat.is_folder)


def holds_splits(folder: Location) -> bool:
    """Return whether the subfolders are splits, such as `train` and `test`, and not classes."""
    names = subfolders(folder)
    splits = [name for name in names if split_words(name)]
    # `train/` with pictures in it, beside `car/`, is a class.
    if len(splits) == 1 and len(names) <= 2:
        return bool(subfolders(folder / splits[0]))
    return len(set(map(split_words, splits))) > 1


def _with_siblings(folder: Location) -> list[Location]:
    """Return a folder, and if it is a split such as `pets_test`, the other splits beside it."""

    def without_split(name: str) -> str | None:
        words = split_words(name)
        return re.sub(words[0], "", name, flags=re.I) if words else None

    if (rest := without_split(folder.name)) is not None:
        with contextlib.suppress(PermissionError):
            names = [name for name in subfolders(folder.parent) if without_split(name) == rest]
            return [folder, *(folder.parent / name for name in names)]
    return [folder]


def class_names(folders: Sequence[Location], known: Sequence[str]) -> tuple[str, ...]:
    """Number the classes: the `known` ones first, then those of training data, then any others.

    Each group is sorted, as by Keras and torchvision. The splits beside a folder count too, so
    that a class has one number in all of them, whichever is converted first.
    """
    training: set[str] = set()
    others: set[str] = set()
    for folder in {sibling for each in folders for sibling in _with_siblings(each)}:
        is_training = any(word.startswith("train") for word in split_words(folder.name))
        (training if is_training else others).update(subfolders(folder))
    return tuple(dict.fromkeys([*known, *sorted(training), *sorted(others)]))


class FolderInput(Input):
    """A record for each file, with the features `data`, `label`, `class_name` and `path`."""

    def __init__(
        self, folders: Sequence[Location], classes: Sequence[str], seed: int | None, workers: int
    ) -> None:
        self._labels = {name: label for label, name in enumerate(classes)}
        members: list[_Member] = []
        left_out = []
        for folder in folders:
            for name, stat in _entries(folder):
                if stat.is_folder:
                    members += _walk(folder / name, name)
                else:
                    left_out.append((str(folder / name), "it is not in a class's subfolder"))
        if not members:
            raise FileNotFoundError(
                f"{folders[0]} holds no data to convert: expected files of one table format, or a "
                "subfolder of files for each class"
            )
        if odd := _odd_files(members):
            paths = ", ".join(member.path for member in list(odd)[:_MOST_NAMES])
            more = f" and {len(odd) - _MOST_NAMES:,} more" * (len(odd) > _MOST_NAMES)
            warn(
                "these files in the class folders are empty or of another kind than the rest, and "
                f"are left out: {paths}{more}"
            )
            left_out += [(member.file.name, "it is empty or of another kind") for member in odd]
            members = [member for member in members if member not in odd]
        for member in members:
            _check(member, self._labels)
        if seed is not None:
            # By a hash, and not a generator, so that the order is the same in every release.
            members.sort(key=lambda m: hashlib.blake2b(f"{seed}/{m.path}".encode()).digest())
        super().__init__([member.file for member in members])
        self._members, self.left_out = members, left_out
        self._readers = REQUESTS_AT_ONCE if folders[0].store.is_remote else workers
        self.length, self.settings = len(members), [seed, list(classes)]

    def parts(self, start: int) -> Generator[Any, None, None]:
        """Read the files from number `start` on, and yield them as tables."""
        if start:
            yield Passed(start)
        members = self._members[start:]
        reads = thread_map(_Member.read, members, self._readers, lambda m: m.file.stat.size)
        with contextlib.closing(reads):
            for group in gathered(reads, lambda read: len(read[0]) + 256, CHUNK_BYTES):
                contents, names, paths = map(list, zip(*group))
                labels = np.array([self._labels[name] for name in names], np.int64)
                yield Table({"data": contents, "label": labels, "class_name": names, "path": paths})


def _check(member: _Member, classes: Collection[str]) -> None:
    if member.class_name not in classes:
        raise SchemaError(
            f"{member.file.name} is of the class {member.class_name!r}, which the class_names in "
            "schema= lack; add it at their end"
        )
    if member.file.stat.size > MAX_RECORD_BYTES:
        raise SchemaError(f"{member.file.name} is larger than a record can be, which is 2 GiB")
    try:
        member.path.encode()
    except UnicodeEncodeError:
        raise SchemaError(f"the name {member.file.name!r} is not UTF-8 text; rename it") from None


def _odd_files(members: Sequence[_Member]) -> dict[_Member, None]:
    """Find the files that are not examples: notes among images, say, and empty images."""
    kinds = [member.kind for member in members]
    counts = Counter(kinds)
    classes = defaultdict[str, set[str]](set)  # for each kind, the classes that have it
    for member, kind in zip(members, kinds):
        classes[kind].add(member.class_name)
    sizes = Counter(member.class_name for member in members)
    # A medium that every class has wins over its annotations, however many those are.
    usual = max(
        counts,
        key=lambda k: (k in _MEDIA and len(classes[k]) == len(sizes), counts[k], k in _MEDIA),
    )

    def is_odd(member: _Member, kind: str) -> bool:
        if kind == usual:
            return usual in _MEDIA and not member.file.stat.size
        # An unknown extension may be one more format, and a class may have a format of its own.
        is_known = kind in _MEDIA or is_companion(member.file.location.name)
        return is_known and (member.class_name in classes[usual] or sizes[member.class_name] == 1)

    return dict.fromkeys(member for member, kind in zip(members, kinds) if is_odd(member, kind))
