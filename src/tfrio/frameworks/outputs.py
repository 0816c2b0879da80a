"""What the keys of a loader's batches hold, for the framework adapters and the writer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfrio.columns.from_any import to_column
from tfrio.columns.to_numpy import to_numpy
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array, Ragged
from tfrio.system import is_instance


class Output(NamedTuple):
    """One key of a batch.

    Attributes:
        feature: That of one record.
        length: The records in a window, if the key has that dimension.
        is_padded: Whether its first varying dimension is made dense.
        width: What it is padded to; None for the longest in the batch.
        has_own_rows: Whether a function made it, so that it may have any number of rows.
    """

    feature: Feature
    length: int | None = None
    is_padded: bool = False
    width: int | None = None
    has_own_rows: bool = False


class TextBuffer(NamedTuple):
    """A batch of strings with no Python object for each: their bytes end to end, and offsets."""

    data: bytes
    offsets: Array


def length_name(name: str) -> str:
    """Name the key under which a padded feature's lengths come."""
    return f"{name}_length"


def map_leaves(function: Callable[[str, object], object], batch: object, name: str = "") -> object:
    """Replace each value with `function(name, value)`. `batch[0]["x"]` is named "0/x"."""
    prefix = name and f"{name}/"
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, v, f"{prefix}{key}") for key, v in batch.items()}
    if isinstance(batch, tuple):
        return tuple(map_leaves(function, v, f"{prefix}{n}") for n, v in enumerate(batch))
    return function(name, batch)


def leaves(batch: object) -> dict[str, Array | Ragged]:
    """Flatten a function's result, with the names of `map_leaves`."""
    found: dict[str, Array | Ragged] = {}

    def add(name: str, value: object) -> None:
        if name in found:
            raise ValueError(f"the transform gave two values that are both named {name!r}")
        found[name] = as_rows(value)

    map_leaves(add, batch)
    return found


def as_rows(value: object) -> Array | Ragged:
    """Convert a function's value. Lists of lists are `Ragged`, even if they are equally long."""
    if isinstance(value, np.ndarray | Ragged):
        return value
    if is_instance(value, "pyarrow", "Array", "ChunkedArray") or (
        isinstance(value, list) and value
    ):
        column = to_column(value)
        is_nested = isinstance(value, list) and any(isinstance(row, list) for row in value)
        rows: Array | Ragged = to_numpy(column.as_lists() if is_nested else column)
        return rows
    return np.asarray(value)


def has_values(rows: Array | Ragged) -> bool:
    """Tell whether any row holds anything."""
    return has_values(rows.values) if isinstance(rows, Ragged) else rows.size > 0
