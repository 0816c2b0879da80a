"""The `transform` option of a loader.

A feature's steps always get its own values. They are *early* if they run on its decoded column, as
tfrio's own transforms do, and all steps of a feature that is then padded, packed or bucketed. The
others are *late*: they get the same values as the batch holds them, and what they return is kept.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Sequence

import numpy as np

from tfrio.columns.cast import cast
from tfrio.columns.column import Column
from tfrio.columns.to_numpy import attached
from tfrio.errors import RowError
from tfrio.schema import dtypes
from tfrio.schema.feature import Schema, unknown_names
from tfrio.schema.ragged import Array
from tfrio.storage.documents import StorageOptions
from tfrio.system import Portable
from tfrio.training.items import Columns, Items
from tfrio.transforms.protocol import ColumnTransform, Step, for_feature, run_steps, takes_rng
from tfrio.transforms.stages import Keyed, Transform, as_column, check_rows, stages_of


def _is_elementwise(step: Step) -> bool:
    return isinstance(step, ColumnTransform) and step._is_elementwise


class Transforms:
    """The steps, sorted by when they run.

    Args:
        as_lists: The features that another option changes, and needs to be lists.
        targets: The features of windows that also come as `<name>_target`.
    """

    def __init__(
        self,
        given: Transform,
        schema: Schema,
        as_lists: Container[str],
        targets: Sequence[str],
        options: StorageOptions,
    ) -> None:
        stages, keyed = stages_of(given, options), Keyed()
        for own in (each for each in stages if isinstance(each, dict)):
            own |= {name: for_feature(steps, schema.get(name)) for name, steps in own.items()}
        while stages and isinstance(mapping := stages[0], dict):
            if missing := [name for name in mapping if name not in schema]:
                raise unknown_names("transform", missing, schema)
            shared = {f"{name}_target": mapping[name] for name in targets if name in mapping}
            keyed |= {name: keyed.get(name, ()) + new for name, new in (shared | mapping).items()}
            del stages[0]
        early, late = Keyed(), Keyed()
        for name, steps in keyed.items():
            count = len(list(itertools.takewhile(lambda s: isinstance(s, ColumnTransform), steps)))
            count = len(steps) if name in as_lists else count
            early |= {name: steps[:count]} if count else {}
            late |= {name: steps[count:]} if steps[count:] else {}
        # `function` gets the finished batch: the first function of one, and all that follows it.
        self.early, self.late, self.function = early, late, stages
        every: list[Step] = [*itertools.chain(*keyed.values())]
        for stage in stages:
            every += itertools.chain(*stage.values()) if isinstance(stage, dict) else [stage]
        self.is_random, self.is_empty = any(map(takes_rng, every)), not every
        # These give the same result for many batches at once, and it takes little memory.
        self.elementwise = {name for name, own in early.items() if all(map(_is_elementwise, own))}
        self.is_light = all(map(_is_elementwise, every))
        self.has_functions = not all(isinstance(step, ColumnTransform) for step in every)
        self._dtypes: dict[object, str] = {}  # of the first result that each function gave

    def __getstate__(self) -> Portable[dict[str, object]]:
        return Portable(vars(self))  # since a step may be a lambda

    def __setstate__(self, state: Portable[dict[str, object]]) -> None:
        vars(self).update(state.value)

    def typed(self, key: object, column: Column) -> Column:
        """Give a function's result the dtype that its first one had. Raises RowError."""
        if column.dtype is None or not column.values.size:
            return cast(column, self._dtypes[key]) if key in self._dtypes else column
        dtype = self._dtypes.setdefault(key, column.dtype)
        try:
            return column if dtype == column.dtype else cast(attached(column), dtype)
        except RowError as error:
            raise RowError(
                f"the transform gave {dtype} at first and {column.dtype} here; make it return one "
                "dtype, as with np.asarray(values, dtype)",
                error.row,
            ) from None

    def has_dtype(self, key: object, dtype: np.dtype[np.generic]) -> bool:
        """Tell whether a result of this dtype needs no conversion. The first one never does."""
        name = dtypes.name_of(dtype)
        return name is None or self._dtypes.setdefault(key, name) == name

    def apply_early(
        self,
        name: str,
        column: Column,
        rng: np.random.Generator | None,
        place: Callable[[str, int], str],
        first_row: int = 0,
    ) -> Column:
        """Pass one column through its early steps. `place` names the record in a row."""
        if name not in self.early:
            return column
        try:
            result = run_steps(self.early[name], attached(column), rng)
            made = result if isinstance(result, Column) else self.typed(name, as_column(result))
            check_rows(len(made), len(column))
        except RowError as error:
            raise RowError(error.problem, 0, name).at(place(name, first_row + error.row)) from None
        return made

    def decode(self, records: Items, names: tuple[str, ...]) -> Columns:
        """Decode some features and run their early steps, for a stage to work on."""
        return {
            name: self.apply_early(name, column, None, records.place)
            for name, column in records.decode(names).items()
        }

    def lengths(self, records: Items, name: str) -> Array:
        """Count each record's values of one feature, after its early steps."""
        return np.diff(self.decode(records, (name,))[name].as_lists().splits[0])
