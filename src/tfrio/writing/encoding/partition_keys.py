"""Find each record's values of the `partition_by` features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrio._core import spans
from tfrio.codec.conform import ValueType
from tfrio.codec.encode import ListColumn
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
        try:
            stated = plan.schema.get(name, UNSTATED)
            types = features[name].types if name in features else []
            values, codes = _distinct(name, lists.get(name), types, stated, rows)
        except RowError as error:
            raise RowError(error.problem, error.row, name) from None
        pairs, codes = np.unique(keys.codes * len(values) + codes, return_inverse=True)
        both = (divmod(pair, len(values)) for pair in pairs.tolist())
        keys = Keys([(*keys.distinct[key], values[value]) for key, value in both], codes)
    return keys


def _distinct(
    name: str, stored: ListColumn | None, types: Sequence[ValueType], stated: Feature, rows: int
) -> tuple[list[int | bytes | None], Array]:
    """Return one feature's distinct values, with None first, and each row's index among them."""
    found: list[int | bytes | None] = [None]
    codes = np.zeros(rows, np.int64)
    if stored is not None:
        present = [value_type for value_type in types if value_type.present]
        for value_type in present:
            if value_type.shape != () or stated.encoding or stored.sequence:
                problem = "partition_by needs one plain value in each record, and this is not one"
                raise RowError(problem, value_type.row)
        if stored.kind == dtypes.FLOAT_LIST:
            problem = (
                "partition_by cannot name a folder after a float; if the values are whole "
                "numbers, state 'int64' in schema="
            )
            raise RowError(problem, present[0].row)
        column = stored.column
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
            unique, inverse = np.unique(values.astype(np.int64), return_inverse=True)
            codes[valid] = inverse + 1
            found += unique.tolist()
    if stated.default is not None and not codes.all():
        problem = "it is null, and so would be read as its default but lie in the folder of nulls"
        raise RowError(f"{problem}; fill it in, since partition_by names it", int(codes.argmin()))
    return found, codes


def _check_length(name: str, text: bytes, codes: Array, code: int) -> None:
    if 3 * (len(name.encode(errors="replace")) + len(text)) >= hive.MAX_NAME_BYTES:
        folder = hive.folder_name(name, text)
        if len(folder) > hive.MAX_NAME_BYTES:
            problem = (
                f"its folder, {folder[:40]}..., would have a name of {len(folder)} bytes, and the "
                f"limit is {hive.MAX_NAME_BYTES}; partition by shorter values"
            )
            raise RowError(problem, int(np.argmax(codes == code)))
