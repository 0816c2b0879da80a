"""Choose among the rows of CSV, JSON Lines, Parquet or NumPy files, or of class folders."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import pyarrow as pa

from tfrio.columns import from_any, from_python
from tfrio.columns.tables import Table
from tfrio.columns.to_arrow import to_arrow
from tfrio.conditions.expressions import check_names, to_expression
from tfrio.conditions.matching import evaluate
from tfrio.conditions.parser import Condition, names_in
from tfrio.errors import RowError
from tfrio.formats.source import Block
from tfrio.formats.stored import Input, Passed
from tfrio.reading.random_access import as_array, take
from tfrio.reading.views import Sample
from tfrio.schema.feature import covers
from tfrio.schema.ragged import Array
from tfrio.tools.choice import Choice


def _leaves(name: str, array: pa.Array) -> Iterator[tuple[str, pa.Array]]:
    """Yield a column under its name, or a struct's fields as parent/child."""
    if not pa.types.is_struct(array.type):
        yield name, array
        return
    for field, member in zip(array.type, array.flatten()):
        yield from _leaves(f"{name}/{field.name}", member)


def names_of(rows: Input, drop: Sequence[str]) -> list[str]:
    """List the input's columns. A struct that loses a field to `drop` comes as its fields."""
    with contextlib.closing(rows.parts(0)) as tables:
        table = next(tables)
    assert isinstance(table, Table)
    names: list[str] = []
    for name, column in table.columns.items():
        if from_any.is_arrow_array(column) and any(each.startswith(f"{name}/") for each in drop):
            names += dict(_leaves(name, pa.nulls(0, column.type)))
        else:
            names.append(name)
    return names


def _arrow_columns(table: Table, condition: Condition) -> dict[str, pa.Array]:
    names = names_in(condition)
    found: dict[str, pa.Array] = {}
    for name, column in table.columns.items():
        if not any(covers(name, wanted) for wanted in names):
            continue
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if isinstance(column, pa.Array):
            found.update(_leaves(name, column))
        else:
            for leaf, parts in from_any.to_parts(name, column).items():
                found[leaf] = to_arrow(from_python.unified(parts, table.length))
    check_names(condition, {**table.columns, **found})
    return found


def _taken(column: pa.Array | Array | list[object], rows: Array) -> object:
    if isinstance(column, list):
        return [column[row] for row in rows.tolist()]
    return column[rows] if isinstance(column, np.ndarray) else column.take(rows)


class ChosenRows(Input):
    """Keep the chosen rows. A condition takes its own pass, so that their number is known."""

    def __init__(self, rows: Input, choice: Choice) -> None:
        super().__init__(rows.files)
        assert rows.length is not None
        self._rows, self.left_out = rows, rows.left_out
        self.settings = [rows.settings, repr(choice)]
        chosen = range(rows.length) if choice.where is None else self._passing(choice)
        if choice.fraction is not None:
            count = len(chosen)
            chosen = take(chosen, Sample(choice.fraction, choice.seed).positions(lambda _: count))
        self._chosen = as_array(chosen[: choice.limit])
        self.length = len(self._chosen)

    def _passing(self, choice: Choice) -> Array:
        found, first, count = [np.zeros(0, np.int64)], 0, 0
        with contextlib.closing(self._rows.parts(0)) as tables:
            for table in tables:
                assert isinstance(table, Table) and choice.where is not None
                try:
                    columns = _arrow_columns(table, choice.where)
                except RowError as error:
                    raise error.at(f"row {first + error.row}") from None
                expression = to_expression(
                    choice.where, {n: c.type for n, c in columns.items()}, {}
                )
                mask = evaluate(expression, pa.record_batch(columns)).fill_null(False)
                found.append(first + np.flatnonzero(mask.to_numpy()))
                first, count = first + table.length, count + len(found[-1])
                if choice.fraction is None and choice.limit is not None and count >= choice.limit:
                    break
        return np.concatenate(found)

    def parts(self, start: int) -> Generator[Block, None, None]:
        """Yield the chosen rows of each of the input's blocks."""
        chosen, first, done = self._chosen, 0, 0
        with contextlib.closing(self._rows.parts(int(chosen[start - 1]) if start else 0)) as blocks:
            for block in blocks:
                stop = int(chosen.searchsorted(first + block.length))
                if not isinstance(block, Table):
                    yield from [Passed(stop - done)] * (stop > done)
                elif stop > done or not first:  # an empty table still shows the types
                    rows = chosen[done:stop] - first
                    taken = {n: _taken(column, rows) for n, column in block.columns.items()}
                    yield Table(taken, block.features)
                first, done = first + block.length, stop
                if done == len(chosen):
                    break
