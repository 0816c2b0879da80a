"""Define and run the transform of one column, for writers and loaders alike.

A column's transform is a sequence of steps. A step is either a `ColumnTransform`, which works on
the internal column layout, or a user's function of an array.
"""

from __future__ import annotations

import abc
import hashlib
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfrio.columns import from_any
from tfrio.columns.column import Column
from tfrio.columns.to_numpy import to_numpy
from tfrio.errors import RowError, SchemaError
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array, Ragged


class BatchRng(np.random.Generator):
    """The generator of one batch. `shared` holds the draws that its features have in common."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng.bit_generator)
        self.shared: dict[object, Any] = {}


class ColumnTransform(abc.ABC):
    """One of tfrio's own transforms. Several threads may use it at once."""

    _is_elementwise = False  # each value becomes one id, whatever the others are

    def __call__(self, column: Iterable[object]) -> Array | Ragged:
        """Return the id of each value in a column, whose rows may also be lists or arrays.

        Returns:
            An int64 array of the column's shape, which is a masked array if any row is null;
            a `Ragged` if the rows are lists.
        """
        return self._call(column)

    @abc.abstractmethod
    def transform_column(self, column: Column, rng: np.random.Generator | None) -> Column:
        """Return one row for each row. A null stays null, and a bad value raises RowError."""

    @abc.abstractmethod
    def _digest(self) -> str:
        """Hash whatever decides the result, alike in every process."""

    def _id_digest(self) -> str | None:
        """Hash only what decides the meaning of an id. Return None if the result is not ids."""
        return None

    def _for_feature(self, feature: Feature) -> ColumnTransform:
        """Return the transform for a column of which this much is known."""
        return self

    def _to_column(self, data: object) -> Column:
        """Convert a user's column for `transform_column`. Raises RowError."""
        return from_any.to_column(data)

    def _call(self, data: object, rng: np.random.Generator | None = None) -> Array | Ragged:
        """Transform a user's column to an array or a `Ragged`."""
        try:
            result: Array | Ragged = to_numpy(self.transform_column(self._to_column(data), rng))
        except RowError as error:
            raise row_error(error) from None
        return result

    @property
    def _varying_axes(self) -> tuple[int, ...]:
        """The axes of the result, counted from its end, whose sizes differ from batch to batch."""
        return ()

    @property
    def _is_random(self) -> bool:
        """Whether `transform_column` draws from its generator."""
        return False


def row_error(error: RowError, within: str = "") -> SchemaError:
    """Make the error that the user sees, with `row` and `problem` as attributes."""
    public = error.at(f"{within}row {error.row}")
    vars(public.stating(error.problem)).update(row=error.row)
    return public


Step: TypeAlias = ColumnTransform | Callable[..., object]


def for_feature(steps: Sequence[Step], feature: Feature | None) -> tuple[Step, ...]:
    """Tell the steps what is known of their column, such as the dtype of its images."""
    return tuple(
        step._for_feature(feature) if feature and isinstance(step, ColumnTransform) else step
        for step in steps
    )


def vocabulary_of(steps: Sequence[Step]) -> str | None:
    """Return the digest for `Feature.vocabulary`, if any of these steps makes ids. It is stored."""
    found = [step._id_digest() for step in steps if isinstance(step, ColumnTransform)]
    text = " ".join(filter(None, found))
    return hashlib.sha256(text.encode()).hexdigest()[:16] if text else None


def takes_rng(step: Step) -> bool:
    """Return whether a step is random. A function is if it has a parameter named `rng`."""
    if isinstance(step, ColumnTransform):
        return step._is_random
    if inspect.isfunction(step) and not vars(step):  # asked for each batch, and `signature` is slow
        code = step.__code__
        return "rng" in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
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
            # Inner lists of one length become dimensions, as they do in any column that is written.
            column = data if isinstance(data, Column) else step._to_column(data).tightened(keep=1)
            data = step.transform_column(column, rng)
        else:
            data = to_numpy(data) if isinstance(data, Column) else data
            data = step(data, rng=np.random.default_rng(rng)) if takes_rng(step) else step(data)
    return data
