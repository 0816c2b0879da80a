"""Decide which of several outputs each record goes to.

The hash is frozen. Changing it would move people between the training and test sets of
everyone who rewrites their data.
"""

from __future__ import annotations

import copy
import dataclasses
import decimal
import math
import numbers
from collections.abc import Mapping, Sequence

import numpy as np

from tfrio._core import spans
from tfrio.columns.column import Column, Part, text_column
from tfrio.errors import RowError, whole_number
from tfrio.schema import dtypes
from tfrio.schema.feature import column_names
from tfrio.schema.provenance import Provenance, SplitPart
from tfrio.schema.ragged import Array
from tfrio.storage.sets.naming import is_plain_name

_NULL, _INTEGER, _FLOAT, _TEXT = (np.uint64(tag) for tag in range(4))
_NANOSECONDS = {"D": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@dataclasses.dataclass(frozen=True, init=False)
class Split:
    """Sends each record to one of several outputs, named by `{split}` in the path.

    Attributes:
        fractions: Each split's name and share. They sum to 1, and their order matters.
        by: Columns whose equal values stay together, in every run and every release. Without
            them, a record's position decides.
        seed: Chooses among the possible splits.
    """

    __module__ = "tfrio"

    fractions: Mapping[str, float]
    by: tuple[str, ...] | None
    seed: int

    def __init__(
        self,
        fractions: Mapping[str, float],
        *,
        by: str | Sequence[str] | None = None,
        seed: int = 0,
    ) -> None:
        if not isinstance(fractions, Mapping) or not all(
            isinstance(share, numbers.Real) for share in fractions.values()
        ):
            raise TypeError(f"a split maps names to fractions, but got {fractions!r}")
        for name in fractions:
            if not is_plain_name(name):
                raise ValueError(f"a split's name must be usable in a path, and {name!r} is not")
        total = math.fsum(fractions.values())
        if not abs(total - 1) <= 1e-6 or min(fractions.values()) < 0:
            raise ValueError(
                f"the fractions must be positive and sum to 1; {dict(fractions)} sum to {total:g}"
            )
        vars(self).update(
            fractions={name: float(share) for name, share in fractions.items()},
            by=None if by is None else column_names("by", by),
            seed=whole_number("seed", seed, 0),
        )


class GivenSplit(Split):
    """The outputs of an input that comes already divided. It says where each record goes."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__(dict.fromkeys(names, 1 / len(names)))


def split_for(split: Split, provenance: Provenance) -> Split:
    """Return the split as it applies to these records. Raises if they cannot be split by it."""
    provenance.check_split(split.by or (), split.seed)
    if folders := [pair for pair in provenance.file_columns if pair[0] in (split.by or ())]:
        # Of a `file_column`, only the path below its folder is hashed.
        split = copy.copy(split)
        vars(split).update(folders=folders)
    return split


def part_of(split: Split, name: str) -> SplitPart:
    """Return one output of a split, as a set remembers it."""
    return SplitPart(split.by or (), split.seed, tuple(split.fractions.items()), frozenset([name]))


def _below(column: Column, folders: Sequence[str]) -> Column:
    """Remove the longest of these folders from the start of each path."""
    paths = spans.to_objects(np.ascontiguousarray(column.values), False)
    prefixes = [folder.encode(errors="backslashreplace") for folder in folders]
    short = {path: min(map(path.removeprefix, prefixes), key=len) for path in set(paths)}
    return text_column("bytes", [short[path].replace(b"\\", b"/") for path in paths])


def mix(state: Array) -> Array:
    """Apply SplitMix64's output function."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(state ^ state >> np.uint64(31))


def _tagged(column: Column) -> tuple[np.uint64 | Array, Array]:
    """Reduce each value to a tag and 64 bits, so that equal values of any type hash alike."""
    values, dtype = column.values, str(column.dtype)
    if dtype == dtypes.DECIMAL:  # 1.50 and 1.5 are one key
        texts = spans.to_objects(np.ascontiguousarray(values), True)
        texts = [str(decimal.Decimal(text or 0).normalize()).encode() for text in texts]
        column = text_column("string", texts)
    if column.is_spans:
        return _TEXT, spans.fnv1a(np.ascontiguousarray(column.values))
    if dtypes.is_time(dtype):
        unit = np.uint64(_NANOSECONDS[dtypes.time_parts(dtype)[1]])
        return _INTEGER, values.view(np.uint64) * unit
    if dtype not in dtypes.FLOATS:
        return _INTEGER, values.astype(np.uint64)
    # Integers turn into floats, and their nulls into NaN, wherever pandas meets a gap.
    wide = values.astype(np.float64)
    whole = (wide == np.floor(wide)) & (abs(wide) < 2.0**63)
    bits = np.where(whole, np.where(whole, wide, 0).astype(np.int64), wide.view(np.int64))
    tags = np.where(whole, _INTEGER, np.where(np.isnan(wide), _NULL, _FLOAT))
    return tags, np.where(np.isnan(wide), 0, bits).view(np.uint64)


def _labels(split: Split, rows: int, keys: Sequence[tuple[np.uint64 | Array, Array]]) -> Array:
    state = mix(np.full(rows, split.seed % 2**64, np.uint64))
    for tags, bits in keys:
        state = mix(mix(state ^ tags) ^ bits)
    shares = np.cumsum(list(split.fractions.values()))
    draws = (state >> np.uint64(11)) * 2.0**-53
    return np.searchsorted(shares[:-1] / shares[-1], draws, "right")


def labels_by_key(split: Split, rows: int, keys: Mapping[str, Sequence[Part]]) -> Array:
    """Return each row's split, as an index into the fractions."""
    hashed = []
    for name, parts in keys.items():
        tags, bits = np.zeros(rows, np.uint64), np.zeros(rows, np.uint64)
        folders = [folder for key, folder in getattr(split, "folders", ()) if key == name]
        for part in parts:
            column = part.column
            if column.shape or column.dtype in dtypes.COMPLEX:
                raise RowError("a split's key must be one number, text or time", part.row(0), name)
            present = True if column.valid is None else column.valid
            if folders and column.is_spans:
                column = _below(column, folders)
            where = slice(None) if part.rows is None else part.rows
            tags[where], bits[where] = (np.where(present, x, _NULL) for x in _tagged(column))
        hashed.append((tags, bits))
    return _labels(split, rows, hashed)


def labels_by_position(split: Split, segment: int, first: int, rows: int) -> Array:
    """Return the splits of some consecutive rows of one segment of the input."""
    positions = np.arange(first, first + rows, dtype=np.uint64)
    return _labels(split, rows, [(np.uint64(segment), positions)])
