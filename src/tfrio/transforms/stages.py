"""Check the forms that `transform=` takes, and convert what its functions return."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfrio.columns import from_any
from tfrio.columns.column import Column
from tfrio.errors import RowError
from tfrio.schema.ragged import Ragged
from tfrio.storage.documents import StorageOptions
from tfrio.transforms import keras
from tfrio.transforms.protocol import ColumnTransform, Step

_Stage: TypeAlias = Callable[..., Any] | Mapping[str, object]
Transform: TypeAlias = _Stage | Sequence[_Stage] | None
Keyed: TypeAlias = dict[str, tuple[Step, ...]]


def steps_of(value: object, storage_options: StorageOptions = None) -> tuple[Step, ...]:
    """Return the steps that one value of a `transform=` mapping stands for.

    It may be a transform, a Keras layer, a function, the path or URL of a saved vocabulary or
    Keras config, or a list of those.
    """
    if isinstance(value, list | tuple):
        return tuple(step for item in value for step in steps_of(item, storage_options))
    if isinstance(value, str | os.PathLike):
        return (keras.from_file(value, storage_options),)
    if keras.is_keras_layer(value):
        return (keras.from_keras(value),)
    if isinstance(value, ColumnTransform) or callable(value):
        return (value,)
    raise TypeError(
        "transform must map column names to functions, transforms, paths of saved vocabularies or "
        f"Keras configs, or lists of these, not {value!r}"
    )


def stages_of(given: Transform, options: StorageOptions) -> list[Keyed | Step]:
    """Check a transform, and list its mappings and its functions of a batch."""
    stages: list[Keyed | Step] = []
    for stage in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if isinstance(stage, Mapping):
            stages.append({name: steps_of(value, options) for name, value in stage.items()})
        elif callable(stage) and not isinstance(stage, ColumnTransform):
            stages.append(stage)
        else:
            raise TypeError(
                "transform must be a function of a batch, or map features to transforms, as in "
                f"transform={{'image': tfrio.Image()}}, or be a list of those, not {stage!r}"
            )
    return stages


def check_rows(made: int, rows: int) -> None:
    """Raise RowError if a transform changed the number of rows."""
    if made != rows:
        raise RowError(f"the transform must keep the number of rows, but made {made} of {rows}")


def as_column(result: object) -> Column:
    """Convert a function's result. Rows that come one by one stay lists, even if equally long."""
    column = from_any.to_column(result)
    if isinstance(result, list):
        first = next((row for row in result if row is not None), None)
        varies = isinstance(first, list | tuple) or (
            isinstance(first, np.ndarray) and first.ndim == 1
        )
    else:
        varies = isinstance(result, Ragged)
    return column.as_lists() if varies else column
