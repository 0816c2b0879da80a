"""Which format a conversion's inputs and output have."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tfrio.errors import TfrioError, warn
from tfrio.formats import stored
from tfrio.formats.partitions import partitioned_files
from tfrio.formats.stored import StoredFile
from tfrio.storage.sets import hive
from tfrio.storage.sets.find import classify
from tfrio.storage.sets.find.search import as_list, discover, stat_or_refusal
from tfrio.storage.stores.base import Location, Stat
from tfrio.storage.stores.local import OpenFile
from tfrio.storage.stores.paths import Locator, has_pattern, is_open_file, path_text, redacted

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
    files, blanks = [], []
    for number, path in enumerate(paths):
        if is_open_file(path, "read"):
            opened = OpenFile(path)
            file = StoredFile(opened, opened.measure())
            found = [(stated or stored.format_of(file), file)]
            paths[number] = file.open()  # a pipe cannot be read twice, but its copy can
        else:
            found = _found_at(locate(path), stated, alone=len(paths) == 1)
            if not found and len(paths) > 1:
                discover(path, True, options)  # raises, unless it is the name of a sharded set
        for kind, file in found:
            if _is_blank(file):
                blanks.append(kind)
            else:
                formats.setdefault(kind, file.name)
            files.append(file)
        if not found:  # perhaps the name of a sharded set; the reader says if it is nothing
            formats.setdefault("tfrecord", str(locate(path)))
    if len(formats) > 1:
        examples = " and ".join(f"{name} is {kind}" for kind, name in formats.items())
        raise TfrioError(f"the inputs must have one format, but {examples}; convert them apart")
    return Inputs(next(iter(formats or blanks)), files, paths)


def _is_blank(file: StoredFile) -> bool:
    """Whether a file could be an empty part of any format."""
    return not (file.stat.size or file.stat.is_folder or _format_by_name(file))


def _name(file: StoredFile) -> str:
    return file.location.name


def _format_by_name(file: StoredFile) -> str | None:
    found = stored.format_by_name(file.name)
    is_ours = ".tfrec" in _name(file).lower() and classify.has_records_extension(_name(file))
    return found or ("tfrecord" if is_ours else None)  # in any codec: the reader names it


def _format_of(file: StoredFile) -> str:
    return _format_by_name(file) or stored.format_of(file)


def _found_at(place: Location, stated: str | None, alone: bool) -> list[tuple[str, StoredFile]]:
    stat = stat_or_refusal(place)
    if not isinstance(stat, Stat | None):
        if stated or stored.format_by_name(place.name) not in (None, "tfrecord"):
            raise stat
        return []
    if stat is not None and stat.is_folder:
        return _found_in(StoredFile(place, stat), place, stated)
    if stated == "folder":
        raise NotADirectoryError(f"{place} is not a folder")
    if stat is not None:
        if stat.size < 0:
            raise OSError(f"{place}: the server does not say how large the file is")
        file = StoredFile(place, stat)
        misnamed = alone and not stated and stored.binary_format(file)
        return [(stated or misnamed or _format_of(file), file)]
    files = stored.matching_files(place) if has_pattern(place.path) else []
    if not files and (stated or stored.format_by_name(place.name) not in (None, "tfrecord")):
        what = "no files match" if has_pattern(place.path) else "no such file:"
        raise FileNotFoundError(f"{what} {place}")
    return _with_formats(files, stated)


def _with_formats(files: list[StoredFile], stated: str | None) -> list[tuple[str, StoredFile]]:
    """The files of a folder or a glob that are data, each with its format."""
    if not stated and (records := _some_records(files)):
        # The reader chooses among the rest. A table that the glob matches may be meant, though.
        tables = [f for f in files if _format_by_name(f) and classify.is_data_name(_name(f))]
        return [("tfrecord", records), *((_format_of(file), file) for file in tables)]
    return [(stated or _format_of(file), file) for file in _without_companions(files)]


def _some_records(files: list[StoredFile]) -> StoredFile | None:
    """A TFRecord file among these: by its name, or else the first that could be one."""
    named = next((file for file in files if _format_by_name(file) == "tfrecord"), None)
    unknown = (f for f in files if f.stat.size and not classify.is_companion_name(_name(f)))
    first = None if named else next((f for f in unknown if not _format_by_name(f)), None)
    return first if first and stored.binary_format(first) == "tfrecord" else named


def _without_companions(files: list[StoredFile]) -> list[StoredFile]:
    """Tables, without the documents and metadata that lie beside them."""
    plain = [f for f in files if not (_name(f).startswith("_") or classify.is_document(_name(f)))]
    main = plain or [f for f in files if _format_by_name(f)] or files
    extensions = {classify.extension(_name(file)) for file in main}
    is_binary = any(_format_by_name(file) in ("parquet", "numpy") for file in main)
    kept = []
    for file in files:
        name, kind = _name(file), _format_by_name(file)
        is_like_others = classify.extension(name) in extensions
        if classify.is_document(name):
            if main is files:
                kept.append(file)
        elif name.startswith("_") and not is_like_others:
            if kind and classify.is_data_name(name):
                warn(f"{file.name} is left out: it starts with _ and is unlike the other files")
        elif kind or not (is_binary and classify.is_companion_name(name)):
            kept.append(file)
    return kept


def _found_in(
    folder: StoredFile, place: Location, stated: str | None
) -> list[tuple[str, StoredFile]]:
    entries = list(stored.visible_entries(place))
    files = [entry for entry in entries if not entry.stat.is_folder]
    inner = [e.location for e in entries if e.stat.is_folder and isinstance(e.location, Location)]
    if any(_format_by_name(file) for file in files):  # `_backup` does not make tables classes
        inner = [location for location in inner if not location.name.startswith("_")]
    if stated == "folder" or not (entries or stated):
        return [("folder", folder)]
    if not stated and any(_format_by_name(file) == "tfrecord" for file in files):
        return [("tfrecord", folder)]
    is_lake = any(hive.is_partition(location.name) for location in inner) and all(
        _name(file).startswith("_") or classify.is_document(_name(file)) for file in files
    )
    if is_lake and (parts := _found_below(folder, place, stated, inner)):
        return parts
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
    if not stated and _some_records(files):
        return [("tfrecord", folder)]
    if not stated and not any(stored.format_by_name(f.name) for f in files):
        files = _without_companions(files)
        return [(kind, f) for f in files] if (kind := _shared(files)) else [("folder", folder)]
    return _with_formats(files, stated)


def _found_below(
    folder: StoredFile, place: Location, stated: str | None, inner: list[Location]
) -> list[tuple[str, StoredFile]]:
    """The Parquet files or records below a folder. Text files there might be classes."""
    if not all(hive.is_partition(each.name) or each.name.startswith("_") for each in inner):
        return []
    files = partitioned_files(place)
    if not stated and _some_records(files):
        return [("tfrecord", folder)]
    files = _without_companions(files)
    if stated or any(_format_by_name(file) == "parquet" for file in files):
        return _with_formats(files, stated)
    return [(kind, file) for file in files] if (kind := _shared(files)) else []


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
