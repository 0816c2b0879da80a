"""The `transform` option of a loader.

A feature's steps are *early* if they run on its decoded column, before it is padded, packed or
bucketed: tfrio's own transforms, and any that has to turn a single value into a list first. The
others are *late*, and get the feature as the batch holds it.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tfrio.columns.column import Column
from tfrio.columns.to_numpy import attached
from tfrio.errors import RowError
from tfrio.reading.orders.runs import Columns, Decoder, Run
from tfrio.schema.feature import Schema, unknown_names
from tfrio.storage.documents import StorageOptions
from tfrio.system import Portable
from tfrio.transforms.protocol import ColumnTransform, Step, apply_steps, takes_rng
from tfrio.transforms.steps import steps_of

Transform: TypeAlias = Callable[..., Any] | Mapping[str, object] | None


def _is_elementwise(step: Step) -> bool:
    return isinstance(step, ColumnTransform) and step._is_elementwise


class Transforms:
    """The steps, sorted into early and late.

    Args:
        as_lists: The features that another option needs to be lists.
    """

    def __init__(
        self, given: Transform, schema: Schema, as_lists: Container[str], options: StorageOptions
    ) -> None:
        early: dict[str, Sequence[Step]] = {}
        late: dict[str, Sequence[Step]] = {}
        if isinstance(given, ColumnTransform) or not (
            isinstance(given, Mapping | None) or callable(given)
        ):
            raise TypeError(
                "transform must be a function of a batch, or map features to transforms, as in "
                f"transform={{'image': tfrio.Image()}}, not {given!r}"
            )
        for name, value in given.items() if isinstance(given, Mapping) else ():
            if name not in schema:
                raise unknown_names("transform", [name], schema)
            steps = steps_of(value, options)
            count = len(list(itertools.takewhile(lambda s: isinstance(s, ColumnTransform), steps)))
            if name in as_lists and schema[name].shape == () and not schema[name].sequence:
                count = len(steps)
            early |= {name: steps[:count]} if count else {}
            late |= {name: steps[count:]} if steps[count:] else {}
        function: Step | None = given if callable(given) else None
        self._parts = Portable((early, late, function))
        every = [*itertools.chain(*early.values(), *late.values()), *filter(None, [function])]
        self.is_random, self.is_empty = any(map(takes_rng, every)), not every
        # These give the same result for many batches at once, and it takes little memory.
        self.elementwise = {name for name, own in early.items() if all(map(_is_elementwise, own))}
        self.is_light = all(map(_is_elementwise, every))

    @property
    def early(self) -> dict[str, Sequence[Step]]:
        """By feature."""
        return self._parts.value[0]

    @property
    def late(self) -> dict[str, Sequence[Step]]:
        """By feature."""
        return self._parts.value[1]

    @property
    def function(self) -> Step | None:
        """Of the whole batch. It runs last."""
        return self._parts.value[2]

    def early_only(self) -> Transforms:
        """These transforms without the late ones."""
        early = copy.copy(self)
        early._parts = Portable((self.early, {}, None))
        return early

    def apply_early(
        self,
        name: str,
        column: Column,
        rng: np.random.Generator | None,
        place: Callable[[str, int], str],
        first_row: int = 0,
    ) -> Column:
        """One column through its early steps. `place` names the record in a row."""
        if name not in self.early:
            return column
        try:
            return apply_steps(self.early[name], attached(column), rng)
        except RowError as error:
            raise RowError(error.problem, 0, name).at(place(name, first_row + error.row)) from None

    def decode(self, names: tuple[str, ...], decoder: Decoder, runs: Sequence[Run]) -> Columns:
        """Some features of these records after their early steps, for a stage to work on."""
        return {
            name: self.apply_early(name, column, None, lambda n, row: decoder.place(runs, n, row))
            for name, column in decoder.decode(runs, names).items()
        }

    def refuse_random(self, option: str, names: Sequence[str]) -> None:
        """Raise if the lengths that a stage works on would differ in a resumed run."""
        for name in names:
            if any(map(takes_rng, self.early.get(name, ()))):
                raise ValueError(
                    f"{option} needs the lengths of {name!r} before there are batches to seed its "
                    "random transform, so a state could not resume exactly; give a function of the "
                    "whole batch as transform= instead"
                )
