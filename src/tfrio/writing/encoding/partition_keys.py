"""Find each record's values of the `partition_by` features."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfrio._core import spans
from tfrio.codec.encode import ListColumn
from tfrio.columns.column import Column
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array
from tfrio.storage.sets import hive
from tfrio.writing.encoding.encode_plan import FeatureTypes
from tfrio.writing.plan import UNSTATED, Plan

# A record's values of the `partition_by` features, as they are stored.
Key: TypeAlias = tuple[int | bytes | None, ...]


class Keys(NamedTuple):
    """The distinct keys of some records, and for each record the index of its key."""

    distinct: list[Key]
    codes: Array


def keys_of(
    plan: Plan, lists: Mapping[str, ListColumn], features: Mapping[str, FeatureTypes], rows: int
) -> Keys:
    """Return the records' keys. Raises RowError for a value that cannot name a folder."""
    keys = Keys([()], np.zeros(rows, np.int64))
    for name in plan.partition_by:
        stated, codes = plan.schema.get(name, UNSTATED), np.zeros(rows, np.int64)
        values: list[int | bytes | None] = [None]
        if name in lists:
            _check_types(name, features[name], stated)
            values += _distinct(name, lists[name].column, codes)
        if stated.default is not None and not codes.all():
            problem = (
                "it is null, and so would be read as its default but lie in the folder of nulls; "
                "fill it in, since partition_by names it"
            )
            raise RowError(problem, int(codes.argmin()), name)
        pairs, codes = np.unique(keys.codes * len(values) + codes, return_inverse=True)
        both = (divmod(pair, len(values)) for pair in pairs.tolist())
        keys = Keys([(*keys.distinct[key], values[value]) for key, value in both], codes)
    return keys


def _check_types(name: str, found: FeatureTypes, stated: Feature) -> None:
    present = [value_type for value_type in found.types if value_type.present]
    for value_type in present:
        if value_type.shape != () or stated.encoding or stated.sequence:
            problem = "partition_by needs one plain value in each record, and this is not one"
            raise RowError(problem, value_type.row, name)
    if found.kind == dtypes.FLOAT_LIST:
        problem = (
            "partition_by cannot name a folder after a float; if the values are whole "
            "numbers, state 'int64' in schema="
        )
        raise RowError(problem, present[0].row, name)


def _distinct(name: str, column: Column, codes: Array) -> list[Any]:
    """Return a feature's distinct values, and put each row's number, from 1, into `codes`."""
    valid = np.arange(len(codes)) if column.valid is None else np.flatnonzero(column.valid)
    values = column.values.reshape(-1)[column.splits[0][valid] if column.splits else valid]
    if not column.is_spans:
        unique, inverse = np.unique(values.astype(np.int64), return_inverse=True)
        codes[valid] = inverse + 1
        return list(unique.tolist())
    texts = spans.to_objects(values, False)
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts), 1)}
    codes[valid] = np.fromiter(map(numbers.__getitem__, texts), np.int64, len(texts))
    safe = hive.MAX_NAME_BYTES // 3 - len(name.encode(errors="replace"))  # if all is escaped
    for text, number in numbers.items():
        if len(text) >= safe and len(folder := hive.folder_name(name, text)) > hive.MAX_NAME_BYTES:
            problem = (
                f"its folder, {folder[:40]}..., would have a name of {len(folder)} bytes, and the "
                f"limit is {hive.MAX_NAME_BYTES}; partition by shorter values"
            )
            raise RowError(problem, int(np.argmax(codes == number)), name)
    return list(numbers)
