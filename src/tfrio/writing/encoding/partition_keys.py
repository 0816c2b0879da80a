"""Each record's values of the `partition_by` features."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from tfrio._core import spans
from tfrio.schema.ragged import Array

if TYPE_CHECKING:
    pass
from collections.abc import Mapping, Sequence

from tfrio.codec.encode import Sighting, Wire
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.storage.sets import hive
from tfrio.writing.plan import UNSTATED, Plan

# A record's values of the `partition_by` features, as they are stored.
Key: TypeAlias = tuple[int | bytes | None, ...]


class Keys(NamedTuple):
    """The distinct keys of some records, and for each record the index of its key."""

    distinct: list[Key]
    codes: Array


def keys_of(
    plan: Plan, wires: Mapping[str, Wire], seen: Mapping[str, Sequence[Sighting]], rows: int
) -> Keys:
    """Each record's values of the `partition_by` features. Raises RowError for one unfit for it."""
    keys = Keys([()], np.zeros(rows, np.int64))
    for name in plan.partition_by:
        try:
            stated = plan.schema.get(name, UNSTATED)
            values, codes = _distinct(name, wires.get(name), seen.get(name, ()), stated, rows)
        except RowError as error:
            raise RowError(error.problem, error.row, name) from None
        pairs, codes = np.unique(keys.codes * len(values) + codes, return_inverse=True)
        both = (divmod(pair, len(values)) for pair in pairs.tolist())
        keys = Keys([(*keys.distinct[key], values[value]) for key, value in both], codes)
    return keys


def _distinct(
    name: str, wire: Wire | None, sightings: Sequence[Sighting], stated: Feature, rows: int
) -> tuple[list[int | bytes | None], Array]:
    """One feature's distinct values, with None first, and for each row the index of its value."""
    found: list[int | bytes | None] = [None]
    codes = np.zeros(rows, np.int64)
    if wire is not None:
        present = [sighting for sighting in sightings if sighting.present]
        for sighting in present:
            if sighting.shape != () or stated.encoding or wire.sequence:
                problem = "partition_by needs one plain value in each record, and this is not one"
                raise RowError(problem, sighting.row)
        if wire.kind == dtypes.FLOAT_LIST:
            problem = (
                "partition_by cannot name a folder after a float; if the values are whole "
                "numbers, state 'int64' in schema="
            )
            raise RowError(problem, present[0].row)
        column = wire.column
        valid = np.arange(rows) if column.valid is None else np.flatnonzero(column.valid)
        values = column.values.reshape(-1)[column.splits[0][valid] if column.splits else valid]
        if column.is_spans:
            texts = spans.to_objects(values, False)
            numbers = {text: number for number, text in enumerate(dict.fromkeys(texts), 1)}
            codes[valid] = np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts))
            found += numbers
            for text, number in numbers.items():
                _check_length(name, text, codes, number)
        else:
            unique, inverse = np.unique(_as_integers(values), return_inverse=True)
            codes[valid] = inverse + 1
            found += unique.tolist()
    if stated.default is not None and not codes.all():
        problem = "it is null, and so would be read as its default but lie in the folder of nulls"
        raise RowError(f"{problem}; fill it in, since partition_by names it", int(codes.argmin()))
    return found, codes


def _as_integers(values: Array) -> Array:
    return values.view(np.int64) if values.dtype.kind in "mM" else values.astype(np.int64)


def _check_length(name: str, text: bytes, codes: Array, code: int) -> None:
    if 3 * (len(name.encode(errors="replace")) + len(text)) >= hive.MAX_NAME_BYTES:
        folder = hive.folder_name(name, text)
        if len(folder) > hive.MAX_NAME_BYTES:
            problem = (
                f"its folder, {folder[:40]}..., would have a name of {len(folder)} bytes, and the "
                f"limit is {hive.MAX_NAME_BYTES}; partition by shorter values"
            )
            raise RowError(problem, int(np.argmax(codes == code)))
