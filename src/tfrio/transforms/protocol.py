"""What `transform=` accepts for one column, and how it is run. The writer and the loader share it.

A column's transform is a sequence of steps. A step is either a `ColumnTransform`, which works on
the internal column layout, or a user's function of an array.
"""

from __future__ import annotations

import abc
import inspect
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tfrio.columns import from_any
from tfrio.columns.column import Column
from tfrio.columns.to_numpy import to_numpy
from tfrio.errors import RowError

if TYPE_CHECKING:
    from tfrio.transforms.files import StorageOptions


class ColumnTransform(abc.ABC):
    """One of tfrio's own transforms. Several threads may use it at once."""

    @abc.abstractmethod
    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """One row of result for each row. A null stays null, and a bad value raises RowError."""

    @abc.abstractmethod
    def _digest(self) -> str:
        """A hash of whatever decides the result, which is the same in every process."""

    @property
    def _is_random(self) -> bool:
        """Whether `transform_column` draws from its generator."""
        return False


Step: TypeAlias = ColumnTransform | Callable[..., object]


def steps_of(value: object, storage_options: StorageOptions = None) -> tuple[Step, ...]:
    """The steps that one value of a `transform=` mapping stands for.

    It may be a transform, a Keras layer, a function, the path or URL of a saved vocabulary or
    Keras config, or a list of those.
    """
    from tfrio.transforms import keras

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


def takes_rng(step: Step) -> bool:
    """Whether a step is random: a function is if it has a parameter named `rng`."""
    if isinstance(step, ColumnTransform):
        return step._is_random
    try:
        return "rng" in inspect.signature(step).parameters
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False


def run_steps(steps: Sequence[Step], data: object, rng: np.random.Generator | None) -> object:
    """Pass a `Column`, or a column in the user's own type, through the steps.

    Returns:
        A `Column` if the last step is a `ColumnTransform`; otherwise what the function returned.

    Raises:
        RowError: A `ColumnTransform` met a bad value. Functions' errors pass through unchanged.
    """
    for step in steps:
        if isinstance(step, ColumnTransform):
            data = step.transform_column(from_any.to_column(data), rng)
        else:
            data = to_numpy(data) if isinstance(data, Column) else data
            data = step(data, rng=np.random.default_rng(rng)) if takes_rng(step) else step(data)
    return data


def apply_steps(steps: Sequence[Step], column: Column, rng: np.random.Generator | None) -> Column:
    """As `run_steps`, but the result must be one column with as many rows as came in."""
    result = from_any.to_column(run_steps(steps, column, rng))
    if len(result) != len(column):
        raise RowError(
            f"the transform must keep the number of rows, but made {len(result)} of {len(column)}"
        )
    return result
