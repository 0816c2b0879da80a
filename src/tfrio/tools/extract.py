"""Write each value of a bytes feature as a file, for `tfrio extract`."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tfrio.dataset.dataset import Dataset
from tfrio.display.values import image_format
from tfrio.errors import SchemaError
from tfrio.progress import Progress
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, unknown_names

_LONGEST_NAME = 200  # bytes, which leaves room for a number within the usual limit of 255
_LONGEST_PATH = 800
_UNSAFE = re.compile(r'[<>:"|?*]|^[-. ~]|[. ]$')
_DEVICE = re.compile(r"(?i)(con|prn|aux|nul|com[0-9¹²³]|lpt[0-9¹²³]|conin\$|conout\$) *(\.|$)")
_OTHER_FORMATS = re.compile(
    rb"(?P<wav>RIFF.{4}WAVE)|(?P<flac>fLaC)|(?P<ogg>OggS)|(?P<mp3>ID3[\2-\4])|(?P<mp4>\0.{3}ftyp)"
    rb"|(?P<tif>II\*\0|MM\0\*)|(?P<pdf>%PDF-)|(?P<npy>\x93NUMPY)",
    re.DOTALL,
)


def _percent(text: str) -> str:
    return "".join(f"%{byte:02X}" for byte in text.encode(errors="surrogateescape"))


def _safe_name(name: str) -> str:
    """Make a name that is neither hidden, nor an option, nor special on any system."""
    name = "".join(c if c.isprintable() else _percent(c) for c in name)
    if len(name.encode()) > _LONGEST_NAME:
        suffix = os.path.splitext(name)[1][:12]
        name = name.encode()[: _LONGEST_NAME - 50].decode(errors="ignore") + suffix
    name = _UNSAFE.sub(lambda match: _percent(match[0]), name)
    name = name.encode()[: _LONGEST_NAME + 20].decode(errors="ignore").rstrip(". ")
    return _percent(name[0]) + name[1:] if _DEVICE.match(name) else name


def _safe_parts(path: str) -> list[str]:
    """Split a path into safe names, which stay under any folder that they are joined to."""
    parts = [_safe_name(part) for part in re.split(r"[/\\]", path) if part not in ("", ".", "..")]
    while len("/".join(parts).encode()) > _LONGEST_PATH:
        del parts[0]
    return parts


def _suffix(value: bytes | str) -> str:
    if isinstance(value, str):
        return ".txt"
    match = _OTHER_FORMATS.match(value)
    kind = image_format(value) or (match and match.lastgroup) or "bin"
    return "." + kind.replace("jpeg", "jpg")


def _as_name(value: object, feature: Feature) -> str:
    classes = feature.class_names or ()
    if isinstance(value, np.integer) and 0 <= value < len(classes):
        return classes[value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return "" if value is None else str(value)


def _data_feature(schema: Schema, name: str | None, others: list[str]) -> str:
    if missing := [each for each in (name, *others) if each is not None and each not in schema]:
        raise unknown_names("extract", missing, schema)
    for other in others:
        if schema[other].shape != () or schema[other].sequence:
            raise SchemaError(f"{other!r} holds several values, so it cannot name a file")
    found = [n for n, feature in schema.items() if feature.dtype == "bytes" and n not in others]
    if name is None and len(found) != 1:
        choices = ", ".join(repr(n) for n, f in schema.items() if f.dtype in dtypes.TEXT)
        raise ValueError(f"say with --data which feature holds the files: {choices or 'none can'}")
    name = found[0] if name is None else name
    if schema[name].dtype not in dtypes.TEXT:
        raise SchemaError(f"{name!r} is {schema[name].dtype}; only bytes and text can be extracted")
    return name


def _items(value: object) -> Iterator[bytes | str]:
    if isinstance(value, bytes | str):
        yield value
    elif isinstance(value, np.ndarray) and not value.ndim:
        yield value.item()
    elif value is not None:
        for item in value:  # type: ignore[attr-defined]
            yield from _items(item)


def _create(folder: Path, parts: list[str], number: int, data: bytes) -> None:
    """Write a new file. A name that is taken gets the record's number."""
    for part in parts[:-1]:
        while (folder / part).is_file():
            part += "_"
        folder /= part
    folder.mkdir(parents=True, exist_ok=True)
    stem, suffix = os.path.splitext(parts[-1])
    marks = itertools.chain(["", f"-{number}"], (f"-{number}-{n}" for n in itertools.count(2)))
    path = next(p for mark in marks if not (p := folder / f"{stem}{mark}{suffix}").exists())
    file = path.open("xb")
    try:
        with file:
            file.write(data)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def extract(
    dataset: Dataset,
    output: str,
    data: str | None,
    name: str | None,
    by: str | None,
    show_progress: bool | None,
) -> tuple[int, int, int]:
    """Write each value of `data` into a local folder that is new or empty, so nothing is replaced.

    Args:
        data: By default the only bytes feature.
        name: The feature that holds each file's path. By default, files are numbered.
        by: The feature that names each file's subfolder.

    Returns:
        The number of files, their size, and the number of records that had no value.
    """
    if output == "-" or (len(urllib.parse.urlsplit(output).scheme) > 1 and "://" in output):
        raise ValueError("the files can be extracted only to a folder on this machine")
    folder, schema = Path(output).expanduser(), dataset.infer_schema()
    naming = [each for each in (by, name) if each is not None]
    data = _data_feature(schema, data, naming)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in the way; name a folder that is new or empty")
    folder.mkdir(parents=True, exist_ok=True)
    records = dataset.map({}, columns=list(dict.fromkeys([data, *naming])))
    files = nbytes = nulls = 0
    with contextlib.closing(Progress(show_progress, "Extracting", None)) as progress:
        for number, record in enumerate(records):
            above = (_safe_parts(_as_name(record[by], schema[by])) or ["null"]) if by else []
            parts = _safe_parts(_as_name(record[name], schema[name])) if name else []
            *inside, last = parts or [f"{number:06d}"]
            stem, suffix = os.path.splitext(last)
            if not re.fullmatch(r"\.[A-Za-z0-9]{0,7}[A-Za-z][A-Za-z0-9]{0,7}", suffix):
                stem, suffix = last, ""
            nulls += record[data] is None
            for index, value in enumerate(_items(record[data])):
                content = value.encode() if isinstance(value, str) else value
                mark = "" if value is record[data] else f"-{index}"
                file_name = stem + mark + (suffix or _suffix(value))
                _create(folder, [*above, *inside, file_name], number, content)
                files, nbytes = files + 1, nbytes + len(content)
                progress.advance(1, 1, len(content))
    return files, nbytes, nulls
