"""Refuse float64 features that would be damaged by being stored as float32.

Rounding damages a feature if it changes a value from 2^24 to 2^53, as ids and epoch times are, or
if it exceeds 1% of the feature's range. Integers become floats where they have a gap, so in such a
feature the first rule reaches up to 2^64. The encoder measures each chunk. The measures combine by
minimum and maximum, so the verdict does not depend on how the input was chunked.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfrio.codec.encode import Rounding, merge_measures
from tfrio.errors import SchemaError
from tfrio.schema import dtypes
from tfrio.writing.plan import UNSTATED, Plan

_TOLERANCE = 0.01
# A range under this share of the values' size is float64's own noise round a constant.
_NOISE = 2.0**-38
_SHOWN = 5


class RoundingCheck:
    """Combines the encoder's measures of each float feature, over a whole write.

    Attributes:
        is_certain: Whether a feature is damaged whatever values follow.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.features: dict[str, Rounding] = {}
        self.is_certain = False

    def add(self, measures: Mapping[str, Rounding]) -> None:
        """Take in the measures of some records. Adding the same ones again changes nothing."""
        if measures == self.features:
            return
        for name, new in measures.items():
            old = self.features.setdefault(name, new)
            if old != new:
                self.features[name] = merge_measures(old, new)
            if new[3] and not self._is_accepted(name):
                self.is_certain = True

    def _stored_as(self, name: str) -> str:
        stored = self._plan.stored.get(name, UNSTATED)
        return str(stored.dtype) if stored.encoding else "float32"

    def _is_accepted(self, name: str) -> bool:
        return bool(self._plan.user_schema.get(name, UNSTATED).dtype == self._stored_as(name))

    def check(self) -> None:
        """Raise one error for all the features that rounding has damaged so far."""
        damaged = {
            name: damage
            for name, measure in self.features.items()
            if measure[2:5] != (0, 0, 0)  # as for all ordinary features
            if (damage := _describe_damage(measure, self._stored_as(name)))
            and not self._is_accepted(name)
        }
        if not damaged:
            return
        shown = [f"{name!r} ({damage})" for name, damage in damaged.items()][:_SHOWN]
        if len(damaged) > _SHOWN:
            shown.append(f"and {len(damaged) - _SHOWN} more")
        stored = {name: self._stored_as(name) for name in damaged}
        accept = f"schema={stored} accepts the rounding"
        if raw := [name for name in damaged if self._plan.stored.get(name, UNSTATED).encoding]:
            advice = (
                "First widen the set, with tfrio.write(tfrio.read(path), path, "
                f"schema={dict.fromkeys(raw, 'float64')}, mode='overwrite'); or {accept}"
            )
        elif any(name in self._plan.stored for name in damaged):
            advice = f"An append cannot change how the set stores a feature, but {accept}"
        else:
            advice = (
                f"schema={dict.fromkeys(damaged, 'raw')} keeps the values exactly, as 'int64' "
                f"does for whole numbers; {accept}"
            )
        types = " and ".join(sorted(set(stored.values())))
        raise SchemaError(
            f"floats are stored as {types}, which would damage {', '.join(shown)}. {advice}"
        )


def _describe_damage(measure: Rounding, dtype: str) -> str | None:
    """Say how rounding damages values with this measure, or return None if it does not."""
    low, high, error, changed, largest, has_gap = measure
    is_round = float(f"{largest:.9g}") == largest  # as 1e18 is, and an id is not
    if changed := changed or (has_gap and largest <= 2**64 and not is_round and largest):
        return f"{changed!r} would become {float(np.array(changed, dtypes.storage(dtype)))!r}"
    if error > _TOLERANCE * (high - low) and high - low > _NOISE * max(-low, high):
        return f"its values lie between {low!r} and {high!r}, and would move by up to {error:.2g}"
    return None
