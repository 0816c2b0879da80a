"""Refuse float64 features that would be damaged by being stored as float32.

Rounding damages a feature if it changes a value from 2^24 to 2^53, as ids and epoch times are, or
if it exceeds 1% of the feature's range. The encoder measures each chunk. The measures combine by
minimum and maximum, so the verdict does not depend on how the input was chunked.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tfrio.codec.encode import Rounding
from tfrio.errors import SchemaError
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
            if old is not new:
                low, high, error = min(old[0], new[0]), max(old[1], new[1]), max(old[2], new[2])
                self.features[name] = low, high, error, old[3] or new[3]
            if new[3] and not self._is_accepted(name):
                self.is_certain = True

    def _is_accepted(self, name: str) -> bool:
        return bool(self._plan.user_schema.get(name, UNSTATED).dtype == "float32")

    def check(self) -> None:
        """Raise one error for all the features that rounding has damaged so far."""
        damaged = {
            name: damage
            for name, measure in self.features.items()
            if (damage := describe_damage(measure)) and not self._is_accepted(name)
        }
        if not damaged:
            return
        shown = [f"{name!r} ({damage})" for name, damage in damaged.items()][:_SHOWN]
        if len(damaged) > _SHOWN:
            shown.append(f"and {len(damaged) - _SHOWN} more")
        accept = f"schema={dict.fromkeys(damaged, 'float32')} accepts the rounding"
        if any(name in self._plan.stored for name in damaged):
            advice = f"An append cannot change how the set stores a feature, but {accept}"
        else:
            advice = (
                f"schema={dict.fromkeys(damaged, 'raw')} keeps the values exactly, as 'int64' "
                f"does for whole numbers; {accept}"
            )
        raise SchemaError(
            f"floats are stored as float32, which would damage {', '.join(shown)}. {advice}"
        )


def describe_damage(measure: Rounding) -> str | None:
    """Say how rounding damages values with this measure, or return None if it does not."""
    low, high, error, changed = measure
    if changed:
        return f"{changed!r} would become {float(np.float32(changed))!r}"
    if error > _TOLERANCE * (high - low) and high - low > _NOISE * max(-low, high):
        return f"its values lie between {low!r} and {high!r}, and would move by up to {error:.2g}"
    return None
