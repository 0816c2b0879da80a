"""Decide once, for all chunks of the same types, which columns need no Python to be encoded."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tfrio.codec.encode import RecordEncoder, ValueType
from tfrio.schema import dtypes
from tfrio.schema.feature import Schema, Shape, lineage
from tfrio.writing.plan import UNSTATED, Plan

ColumnType = tuple[str, tuple[int, ...]] | None  # as in `Buffers.types`


class FeatureTypes(NamedTuple):
    """The types of one feature's values in a piece, and how they were stored."""

    types: list[ValueType]
    kind: int | None  # None if every row is null
    typed: bool = True  # False if it has only empty lists, which were written with no kind
    first_empty: int | None = None  # the first row with an empty list that has no dtype


class EncodePlan:
    """How to encode chunks whose columns have these names and types.

    A column is *direct* if the options leave it as it is and the native encoder can read it where
    it lies. The others are selected and conformed in Python. One native call then encodes both.

    Args:
        known: The dtypes that features have had so far.
        read_as: The columns that bring a feature with them, as a dataset's do.

    Attributes:
        key: The arguments that another chunk has to match.
        indices: The position of each direct column among the names.
        features: The types of the direct columns, which are the same in every chunk.
        matrices: Those that hold arrays of float64, whose columns have to be measured.
        required: The direct columns in which a null is an error.
        others: The names of the other columns.
        others_plan: The write's plan, with a schema that leaves out the direct columns.
    """

    def __init__(
        self,
        plan: Plan,
        known: Mapping[str, str],
        names: list[str],
        types: list[ColumnType],
        read_as: list[str],
    ) -> None:
        self.key = names, types, read_as
        self.features: dict[str, FeatureTypes] = {}
        self.indices: dict[str, int] = {}
        self.matrices: dict[str, int] = {}
        self.others: list[str] = []
        self.required: set[str] = set()
        candidates = _untouched_columns(plan, names, read_as)
        for index, (name, column) in enumerate(zip(names, types)):
            stated = plan.schema.get(name, UNSTATED)
            found = None
            is_special = stated.encoding or stated.sequence or stated.image or plan.is_step(name)
            if column and name in candidates and not is_special:
                dtype = stated.dtype or plan.stored.get(name, UNSTATED).dtype
                found = _direct_types(*column, dtype, stated.shape, known.get(name))
            if found is None or (plan.tfds and stated.default is not None):
                self.others.append(name)
                continue
            self.features[name], self.indices[name] = found, index
            if column and column[0] == "float64" and column[1] and stated.dtype != "float32":
                self.matrices[name] = index
            if plan.strict and stated.default is None and not stated.nullable:
                self.required.add(name)
        self.encoder = RecordEncoder(self.indices)
        left = {name: plan.schema[name] for name in plan.schema if name not in self.features}
        self.others_plan = plan._replace(schema=Schema(left))
        self._order: tuple[list[str], dict[str, None]] = [], {}

    def fits(self, known: Mapping[str, str]) -> bool:
        """Return False if a direct column of integers belongs to a feature of floats."""
        integers = (n for n, found in self.features.items() if found.kind == dtypes.INT64_LIST)
        return not any(known.get(name) in dtypes.FLOATS for name in integers)

    def with_others(self, others: dict[str, FeatureTypes]) -> dict[str, FeatureTypes]:
        """Join the direct features to those that the other columns gave, in the input's order."""
        if not (others and self.features):
            return others or self.features
        names, order = self._order
        if names != list(others):
            places = {name: place for place, name in enumerate(self.key[0])}

            def place_of(name: str) -> int:
                origins = lineage(self.others_plan.before_rename(name))[::-1]
                return next((places[n] for n in origins if n in places), len(places))

            places |= {name: place_of(name) for name in others}
            order = dict.fromkeys(sorted([*self.features, *others], key=places.__getitem__))
            self._order = list(others), order
        return order | self.features | others  # type: ignore[return-value]


def _untouched_columns(plan: Plan, names: list[str], read_as: list[str]) -> set[str]:
    """Return the columns that go into the records as they are, and under their own names."""
    # After a rename to another column's or group's name, a name no longer tells a feature's place.
    taken = {each for name in names for each in lineage(name)} if plan.rename else set()
    if callable(plan.transform) or not taken.isdisjoint(plan.rename.values()):
        return set()
    changed = {*(plan.transform or ()), *plan.rename, *plan.rename.values(), *read_as}
    found = set(names)
    # A column named "a" may turn out to hold a struct, whose field would be "a/b" too.
    parents = found | changed
    found -= {name for name in names if "/" in name and parents.intersection(lineage(name)[:-1])}
    found -= changed.union(plan.partition_by)
    if plan.strict:
        found.intersection_update(plan.schema)
    if plan.columns is not None:
        chosen = set(plan.columns)
        return {name for name in found if chosen.intersection(lineage(name))}
    return set(filter(plan.keeps, found)) if plan.sidecar else found


@functools.lru_cache(256)
def _direct_types(
    dtype: str, shape: Shape, wanted: str | None, stated_shape: Shape | None, known: str | None
) -> FeatureTypes | None:
    """Return a column's types as they are read back, or None if its values need converting."""
    if stated_shape not in (None, shape):
        return None
    if dtype in dtypes.FLOATS:
        fits, dtype = wanted in (None, "float32", "float64"), "float32"
    elif dtype in dtypes.TEXT:
        fits, dtype = wanted in (None, dtype, "bytes"), wanted or dtype
    elif wanted is None:
        fits = known not in dtypes.FLOATS
    else:
        fits, dtype = wanted in dtypes.INTEGERS and np.can_cast(dtype, wanted), wanted
    return FeatureTypes([ValueType(0, dtype, shape, True)], dtypes.kind_of(dtype)) if fits else None
