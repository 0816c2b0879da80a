"""Which format a conversion's inputs and output have."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfrio.errors import TfrioError
from tfrio.sources import stored
from tfrio.sources.stored import StoredFile
from tfrio.storage import naming
from tfrio.storage.discovery import as_list
from tfrio.storage.local import OpenFile
from tfrio.storage.paths import Locator, has_pattern, is_open_file, path_text, redacted
from tfrio.storage.store import Location

INPUT_FORMATS = ("csv", "jsonl", "parquet", "numpy", "folder", "tfrecord")
OUTPUT_FORMATS = ("tfrecord", "parquet", "jsonl", "csv", "tsv")
_NOT_WRITTEN = re.compile(r"\.(np[yz]|xlsx?|h5|hdf5|feather|arrow|avro|orc|pkl|psv)$", re.I)


class Inputs(NamedTuple):
    """What some paths turned out to hold."""

    format: str
    files: list[StoredFile]  # or folders; for TFRecord, the reader finds them again
    paths: list[Any]  # for the reader


def find_inputs(paths: Any, stated: str | None, options: Mapping[str, Any] | None) -> Inputs:
    """The files of some paths, globs and folders, which must all have one format."""
    paths, locate = as_list(paths), Locator(options)
    if stated == "tfrecord":
        return Inputs(stated, [], paths)
    formats: dict[str, str] = {}
    files = []
    for number, path in enumerate(paths):
        if is_open_file(path, "read"):
            opened = OpenFile(path)
            file = StoredFile(opened, opened.measure())
            found = [(stated or stored.format_of(file), file)]
            paths[number] = file.open()  # a pipe cannot be read twice, but its copy can
        else:
            found = _found_at(locate(path), stated, alone=len(paths) == 1)
        for kind, file in found:
            formats.setdefault(kind, file.name)
            files.append(file)
        if not found:  # perhaps the name of a sharded set; the reader says if it is nothing
            formats.setdefault("tfrecord", str(locate(path)))
    if len(formats) > 1:
        examples = " and ".join(f"{name} is {kind}" for kind, name in formats.items())
        raise TfrioError(f"the inputs must have one format, but {examples}; convert them apart")
    return Inputs(next(iter(formats)), files, paths)


def _found_at(place: Location, stated: str | None, alone: bool) -> list[tuple[str, StoredFile]]:
    stat = place.stat()
    if stat is not None and stat.is_folder:
        return _found_in(StoredFile(place, stat), place, stated)
    if stated == "folder":
        raise NotADirectoryError(f"{place} is not a folder")
    if stat is not None:
        if stat.size < 0:
            raise OSError(f"{place}: the server does not say how large the file is")
        file = StoredFile(place, stat)
        misnamed = alone and not stated and stored.binary_format(file)
        return [(stated or misnamed or stored.format_of(file), file)]
    files = stored.matching_files(place) if has_pattern(place.path) else []
    if not files:
        if stated or stored.format_by_name(place.name) not in (None, "tfrecord"):
            what = "no files match" if has_pattern(place.path) else "no such file:"
            raise FileNotFoundError(f"{what} {place}")
        if not alone and not place.parent.list(naming.ShardNames(place.name).prefix):
            raise FileNotFoundError(f"no such file, folder or sharded set: {place}")
    return _with_formats(files, stated)


def _with_formats(files: list[StoredFile], stated: str | None) -> list[tuple[str, StoredFile]]:
    found = [(stated or stored.format_of(file), file) for file in files]
    if any(kind == "tfrecord" for kind, _ in found):  # the reader passes over JSON beside those
        return [(kind, file) for kind, file in found if not file.name.lower().endswith(".json")]
    return found


def _found_in(
    folder: StoredFile, place: Location, stated: str | None
) -> list[tuple[str, StoredFile]]:
    entries = list(stored.visible_entries(place))
    files = [entry for entry in entries if not entry.stat.is_folder]
    inner = [e.location for e in entries if e.stat.is_folder and isinstance(e.location, Location)]
    if stated == "folder" or not (entries or stated):
        return [("folder", folder)]
    if not stated and any(stored.format_by_name(file.name) == "tfrecord" for file in files):
        return [("tfrecord", folder)]
    if inner and not stated:
        # Partitions of a table, and splits of a dataset, are not classes.
        first = next(stored.visible_entries(inner[0]), None)
        kinds = {stored.format_by_name(file.name) for file in [*files, *filter(None, [first])]}
        if kinds & {"parquet", "tfrecord"} or (first and all("=" in f.name for f in inner)):
            raise TfrioError(
                f"{place} seems to hold parts of a dataset, not classes; name the files with a "
                f"glob such as {str(place / '*' / '*')!r}, or pass input_format='folder' to store "
                "each file's bytes"
            )
        return [("folder", folder)]
    if not files:
        raise FileNotFoundError(f"{place} holds no files; name those in its subfolders with a glob")
    if not stated and not any(stored.format_by_name(f.name) for f in files):
        return [(kind, f) for f in files] if (kind := _shared(files)) else [("folder", folder)]
    return _with_formats(files, stated)


def _shared(files: list[StoredFile]) -> str | None:
    """The format of files whose names say nothing, judged by the first that is not empty."""
    return next((stored.binary_format(file) for file in files if file.stat.size), None)


def output_format(path: Any) -> str:
    """By the extension. Any name that does not stand for another format is TFRecord."""
    name = str(getattr(path, "name", "")) if is_open_file(path, "write") else path_text(path)
    name = redacted(name)
    if _NOT_WRITTEN.search(name):
        raise ValueError(
            f"cannot write {name}: the output, which comes last, must be TFRecord, Parquet, "
            "JSON Lines or CSV"
        )
    if re.search(r"\.(tsv|tab)(\.\w+)?$", name, re.I) and stored.format_by_name(name) == "csv":
        return "tsv"
    found = stored.format_by_name(name)
    return found if found in OUTPUT_FORMATS else "tfrecord"
