"""What a window is: the arguments of `Dataset.windows`, checked against the schema.

With length 3, stride 2 and horizon 1, the window that starts at row 10 has rows 10, 12 and 14, and
its target is row 16.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from tfrio.errors import SchemaError, whole_number
from tfrio.reading.steps.shape import check_lists
from tfrio.schema.feature import Schema, column_names, covers, is_loose, unknown_names
from tfrio.schema.ragged import Array

_Names: TypeAlias = str | Sequence[str] | None


@dataclasses.dataclass(frozen=True)
class WindowShape:
    """The arguments of `Dataset.windows` that say what a window is."""

    length: int
    shift: int
    stride: int
    by: tuple[str, ...] = ()
    horizon: int = 0
    targets: tuple[str, ...] = ()
    constants: tuple[str, ...] = ()
    along: tuple[str, ...] = ()
    across_files: bool = False

    @property
    def span(self) -> int:
        """The rows from a window's first to its last target, inclusive."""
        return (self.length + self.horizon - 1) * self.stride + 1

    @property
    def members(self) -> Array:
        """The rows of a window and of its targets, counted from its first."""
        return np.arange(0, self.span, self.stride)

    def counts(self, rows: Array) -> Array:
        """Count the windows in series of these lengths."""
        return np.asarray((rows - self.span) // self.shift + 1).clip(0)

    def outputs(self, names: Iterable[str]) -> dict[str, tuple[str, Array | None]]:
        """Map each key of a batch to its feature, and its rows in a window (None for just one)."""
        rows = self.members
        found: dict[str, tuple[str, Array | None]] = {}
        for name in names:
            slides = name in self.along if self.along else name not in self.constants
            found[name] = name, rows[: self.length] if slides else None
        return found | {f"{name}_target": (name, rows[self.length :]) for name in self.targets}


def _features(option: str, given: _Names, schema: Schema) -> tuple[str, ...]:
    names = () if given is None else column_names(option, given, allow_empty=option != "by")
    # A struct's name stands for all its fields, such as the steps of a robot's episode.
    found = {n: [n] if n in schema else [f for f in schema if covers(n, f)] for n in names}
    if missing := [name for name, features in found.items() if not features]:
        raise unknown_names(option, missing, schema)
    return tuple(dict.fromkeys(name for features in found.values() for name in features))


def parse_shape(
    schema: Schema,
    length: int,
    shift: int,
    stride: int,
    horizon: int | None,
    by: _Names,
    targets: _Names,
    constants: _Names,
    along: _Names,
    across_files: bool = False,
) -> WindowShape:
    """Check the arguments. Raises for a size or a feature that makes no sense."""
    shape = WindowShape(
        length=whole_number("length", length),
        shift=whole_number("shift", shift),
        stride=whole_number("stride", stride),
        by=_features("by", by, schema),
        horizon=whole_number("horizon", 0 if horizon is None else horizon, 0),
        targets=_features("targets", targets, schema),
        constants=_features("constants", constants, schema),
        along=_features("along", along, schema),
        across_files=bool(across_files),
    )
    if shape.along and (shape.by or across_files):
        other = "by" if shape.by else "across_files"
        raise ValueError(
            f"with along, each record is a series of its own, so {other} does not apply"
        )
    if shape.targets and not shape.horizon:
        raise ValueError("targets needs a horizon, which says how far they reach")
    check_lists("along", shape.along, schema)
    for name in shape.along:
        if name in shape.constants:
            raise ValueError(f"{name!r} cannot be in both along and constants")
    for option, names in (("by", shape.by), ("constants", () if shape.along else shape.constants)):
        for name in names:
            feature = schema[name]
            if feature.sequence or is_loose(feature) or None in (feature.shape or ()):
                raise SchemaError(
                    f"{option} names {name!r}, whose length varies; it needs a fixed shape"
                )
    sliding = tuple(shape.along or (name for name in schema if name not in shape.constants))
    if shape.horizon and not shape.targets:
        shape = dataclasses.replace(shape, targets=sliding)
    for name in shape.targets:
        if name not in sliding:
            raise ValueError(f"targets names {name!r}, which comes only once for each window")
        if f"{name}_target" in schema:
            raise SchemaError(f"the target of {name!r} would replace the feature '{name}_target'")
    return shape
