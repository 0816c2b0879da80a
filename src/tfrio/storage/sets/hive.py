"""Hive folders, such as `date=2026-01-02/country=FR/`, whose names hold the values of columns."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

import numpy as np

from tfrio.schema import dtypes
from tfrio.storage.stores.base import Location

NULL = "__HIVE_DEFAULT_PARTITION__"
MAX_NAME_BYTES = 255

# The text of each column that a file's folders give it. None is null.
Partition = Mapping[str, str | None]


def folder_name(column: str, stored: int | bytes | None, dtype: str | None = None) -> str:
    """The folder for a value as records store it: `("path", b"a/b")` gives `path=a%2Fb`."""
    text = NULL
    if stored is not None:
        text = quote(stored if isinstance(stored, bytes) else _spelled(stored, dtype), safe="")
        text = "%5F" + text[1:] if text == NULL else text
    name = f"{quote(column, safe='', errors='surrogatepass')}={text}"
    # Most programs skip names that start with these, and Windows drops a dot at the end.
    return re.sub(r"^[._]|\.$", lambda match: f"%{ord(match[0]):02X}", name)


def _spelled(stored: int, dtype: str | None) -> str:
    if dtype == "bool":
        return "true" if stored else "false"
    if dtype is not None and dtype.startswith("date"):
        time = np.int64(stored).view(dtypes.storage(dtype))
        text = str(time.astype("M8[D]") if dtype.startswith("date64") else time).replace("T", " ")
        # No trailing zeros, so that a time has one folder whatever its unit.
        return text.rstrip("0").rstrip(".") if "." in text else text
    return str(stored)


def is_partition(folder: str) -> bool:
    """Whether a folder's name has the form `column=value`."""
    return folder.find("=") > 0 and not folder.startswith(".")


def path_parts(path: str) -> list[str]:
    """The names in a path, on any system."""
    return re.split(r"[/\\]", path)


def values_of(folders: str) -> Partition:
    """The values in a relative path of folders: `y=1/m=a%2Fb` gives `{"y": "1", "m": "a/b"}`."""
    pairs = (folder.split("=", 1) for folder in folders.split("/") if is_partition(folder))
    return {
        unquote(name): None if text == NULL else unquote(text, errors="surrogateescape")
        for name, text in pairs
    }


def matched_values(pattern: str, folder: str) -> Partition:
    """The values of the folders that a glob's wildcards matched, and not of those it spells out.

    With the pattern `lake/y=1/*/*`, the folder `lake/y=1/m=2` gives `{"m": "2"}`.
    """
    spelled = set(path_parts(pattern)[:-1])
    return values_of("/".join(part for part in path_parts(folder) if part not in spelled))


def glob_matches(pattern: str, path: str) -> bool:
    """Whether a glob would find a file at this path."""

    def match(wanted: list[str], parts: list[str]) -> bool:
        if not (wanted and parts):
            return wanted == parts
        if wanted[0] == "**":
            return any(match(wanted[1:], parts[skip:]) for skip in range(len(parts) + 1))
        same = parts[0] == wanted[0] or fnmatch.fnmatchcase(parts[0], wanted[0])
        return same and match(wanted[1:], parts[1:])

    return match(path_parts(pattern), path_parts(path))


def roots(folder: Location) -> Iterator[tuple[Location, str]]:
    """A folder, and each above it whose sets may have shards in it, with the path down to it.

    `lake/y=1` gives `(lake/y=1, "")` and `(lake, "y=1/")`.
    """
    below = ""
    yield folder, below
    while is_partition(folder.name):
        folder, below = folder.parent, f"{folder.name}/{below}"
        yield folder, below
