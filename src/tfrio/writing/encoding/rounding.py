"""Refuse float64 features that would be damaged by being stored as float32.

Rounding damages a feature if it changes a value from 2^24 to 2^53, as ids and epoch times are, or
if it exceeds 1% of the range of the feature, or of one column of its arrays. Integers become floats
where they have a gap, so in such a feature the first rule reaches up to 2^64. Each chunk is
measured. The measures combine by minimum and maximum, so the chunks do not affect the verdict.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfrio._core.buffers import Buffers
from tfrio.codec.encode import Rounding
from tfrio.columns.column import Part
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array
from tfrio.writing.plan import UNSTATED, Plan

Spreads: TypeAlias = "Array | None"  # as from `Buffers.spreads`

_TOLERANCE = 0.01
# A range under this share of the values' size is float64's own noise round a constant.
_NOISE = 2.0**-38
_SMALLEST = 2.0**-126  # a column under this may underflow, as improbable classes do
_MOST = sys.float_info.max
# The integers up to these are exact in each float dtype.
_EXACT_UP_TO = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}
_MOVED = "lie between {!r} and {!r}, and would move by up to {:.2g}"
_SHOWN = 5


def measure_encoded(parts: Sequence[Part], stored: Feature) -> Rounding | None:
    """Measure what an encoded feature's dtype does to floats, as the encoder does for float32."""
    dtype = str(stored.dtype)
    columns = [part.column for part in parts if part.column.dtype in dtypes.FLOATS]
    if not (columns and stored.encoding and dtype in _EXACT_UP_TO):
        return None
    given = np.concatenate([c.without_nulls().values.astype(np.float64).ravel() for c in columns])
    finite = given[np.isfinite(given)]
    with np.errstate(all="ignore"):  # a value that becomes infinite is refused when it is cast
        errors = abs(finite.astype(dtypes.storage(dtype)).astype(np.float64) - finite)
    large = finite[(errors > 0) & (abs(finite) >= _EXACT_UP_TO[dtype])]
    return (
        float(finite.min(initial=_MOST)),
        float(finite.max(initial=-_MOST)),
        float(errors.max(initial=0)),
        float(next(iter(large[abs(large) <= 2**53]), 0)),
        float(abs(large).max(initial=0)),
        bool(np.isnan(given).any()),
    )


def measure_parts(name: str, parts: Sequence[Part]) -> Iterator[tuple[str, Spreads]]:
    """Measure the columns of a feature's float64 arrays."""
    for _, column in parts:
        if column.dtype == "float64" and column.shape and column.values.size:
            # Only rows of a fixed shape hold filler where they are null.
            values = column.values if column.splits else column.without_nulls().values
            if len(values):
                yield name, Buffers([name], len(values), [np.ascontiguousarray(values)]).spreads(0)


class RoundingCheck:
    """Combines the measures of each float feature, over a whole write.

    Attributes:
        is_certain: Whether a feature is damaged whatever values follow.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self.is_certain = plan, False
        self._features: dict[str, Rounding] = {}
        self._columns: dict[str, Spreads] = {}

    def add(self, measures: Mapping[str, Rounding], columns: Sequence[tuple[str, Any]]) -> None:
        """Take in the measures of some records. Adding the same ones again changes nothing."""
        for name, spreads in columns:
            earlier: Any = self._columns.get(name, spreads)
            is_alike = spreads is not None and np.shape(spreads) == np.shape(earlier)
            self._columns[name] = np.maximum(earlier, spreads) if is_alike else None
        for name, new in measures.items() if measures != self._features else ():
            if (old := self._features.setdefault(name, new)) != new:
                spread = min(old[0], new[0]), max(old[1], new[1]), max(old[2], new[2])
                large = old[3] or new[3], max(old[4], new[4]), old[5] or new[5]
                self._features[name] = *spread, *large
            if new[3] and not _is_accepted(self._plan, name):
                self.is_certain = True

    def state(self) -> dict[str, Any]:
        """Return JSON for `absorb`."""
        columns = [[name, np.asarray(each).tolist()] for name, each in self._columns.items()]
        measures = {name: list(measure) for name, measure in self._features.items()}
        return {"rounding": measures, "rounding_columns": columns}

    def absorb(self, state: Mapping[str, Any]) -> None:
        """Take in the measures in a saved state, which may lack them."""
        measures = {name: tuple(each) for name, each in state.get("rounding", {}).items()}
        self.add(measures, state.get("rounding_columns", ()))

    def check(self) -> None:
        """Raise one error for all the features that rounding has damaged so far."""
        check_rounding(self._plan, self._features, self._columns)


def _stored_as(plan: Plan, name: str) -> str:
    stored = plan.stored.get(name, UNSTATED)
    return str(stored.dtype) if stored.encoding else "float32"


def _is_accepted(plan: Plan, name: str) -> bool:
    return bool(plan.user_schema.get(name, UNSTATED).dtype == _stored_as(plan, name))


def check_rounding(
    plan: Plan, measures: Mapping[str, Rounding], columns: Mapping[str, Spreads]
) -> None:
    """Raise one error for all the features that rounding damages, unless the user accepts that."""
    damaged = {}
    for name, (low, high, error, changed, largest, has_gap) in measures.items():
        # 1e18 is a round number, and an id is not.
        if has_gap and largest <= 2**64 and float(f"{largest:.9g}") != largest:
            changed = changed or largest
        if changed:
            rounded = np.array(changed, dtypes.storage(_stored_as(plan, name)))
            damaged[name] = f"{changed!r} would become {float(rounded)!r}"
        elif high > low and error and _collapses(low, high, error):
            damaged[name] = f"its values {_MOVED.format(low, high, error)}"
        elif (spreads := columns.get(name)) is not None:
            for index, (below, high, error) in enumerate(spreads.tolist()):
                if max(below, high) >= _SMALLEST and _collapses(-below, high, error):
                    damaged[name] = f"those in column {index} {_MOVED.format(-below, high, error)}"
                    break
    if damaged := damaged and {n: why for n, why in damaged.items() if not _is_accepted(plan, n)}:
        raise _refusal(plan, damaged)


def _collapses(low: float, high: float, error: float) -> bool:
    return error > _TOLERANCE * (high - low) and high - low > _NOISE * max(-low, high, 0)


def _refusal(plan: Plan, damaged: Mapping[str, str]) -> SchemaError:
    shown = [f"{name!r} ({damage})" for name, damage in damaged.items()][:_SHOWN]
    if len(damaged) > _SHOWN:
        shown.append(f"and {len(damaged) - _SHOWN} more")
    stored = {name: _stored_as(plan, name) for name in damaged}
    accept = f"schema={stored} accepts the rounding"
    if raw := [name for name in damaged if plan.stored.get(name, UNSTATED).encoding]:
        advice = (
            "First widen the set, with tfrio.write(tfrio.read(path), path, "
            f"schema={dict.fromkeys(raw, 'float64')}, mode='overwrite'); or {accept}"
        )
    elif any(name in plan.stored for name in damaged):
        advice = f"An append cannot change how the set stores a feature, but {accept}"
    else:
        advice = (
            f"schema={dict.fromkeys(damaged, 'raw')} keeps the values exactly, as 'int64' "
            f"does for whole numbers; {accept}"
        )
    types = " and ".join(sorted(set(stored.values())))
    return SchemaError(
        f"floats are stored as {types}, which would damage {', '.join(shown)}. {advice}"
    )
