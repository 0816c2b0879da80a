"""Hive folders, such as `date=2026-01-02/country=FR/`, whose names hold the values of columns."""

from __future__ import annotations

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
    """Name the folder for a stored value: `("path", b"a/b")` gives `path=a%2Fb`."""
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


def stored_value(text: str, dtype: str) -> int:
    """Parse the text of a folder's value, as `folder_name` spells all but strings."""
    if dtype.startswith("date"):
        return int(np.array(text.replace(" ", "T"), dtypes.storage(dtype)).view(np.int64))
    return int({"false": "0", "true": "1"}.get(text, text))


def is_partition(folder: str) -> bool:
    """Return whether a folder's name has the form `column=value`."""
    return folder.find("=") > 0 and not folder.startswith(".")


def path_parts(path: str) -> list[str]:
    """Split a path into its names, at either kind of slash."""
    return re.split(r"[/\\]", path)


def values_of(folders: str) -> Partition:
    """Parse a path of folders: `y=1/m=a%2Fb` gives `{"y": "1", "m": "a/b"}`."""
    pairs = (folder.split("=", 1) for folder in folders.split("/") if is_partition(folder))
    return {
        unquote(name): None if text == NULL else unquote(text, errors="surrogateescape")
        for name, text in pairs
    }


def roots(folder: Location) -> Iterator[tuple[Location, str]]:
    """Yield a folder and each parent that a partitioned set may start at, with the path between.

    `lake/y=1` gives `(lake/y=1, "")` and `(lake, "y=1/")`.
    """
    below = ""
    yield folder, below
    while is_partition(folder.name):
        folder, below = folder.parent, f"{folder.name}/{below}"
        yield folder, below
