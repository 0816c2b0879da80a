"""Apply `transform`, `rename` and then `columns` to a chunk."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfrio.columns import from_any, from_python
from tfrio.columns.chunks import Chunk
from tfrio.columns.column import Column, Parts
from tfrio.columns.tables import Table, is_in_memory
from tfrio.columns.to_numpy import to_numpy
from tfrio.errors import RowError, SchemaError
from tfrio.schema.feature import Feature, Schema, covers, lineage
from tfrio.writing.plan import Plan

if TYPE_CHECKING:
    from tfrio.transforms.protocol import Step


class _Untouched(NamedTuple):
    """Stands for a chunk's column, which is not read unless it is chosen."""

    name: str


def select(
    plan: Plan, chunk: Chunk, place: Sequence[int], names: Sequence[str]
) -> tuple[Parts, dict[str, tuple[Feature, bool]], list[str]]:
    """Apply the three options to some of a chunk's columns. `place` seeds random transforms.

    Returns:
        Each feature's values, under its final name; the input's feature that each is or replaces,
        and whether its values are unchanged; and the names in `rename` that the chunk has.
    """
    columns = _transformed(plan, chunk, place, names)
    for name in chunk.optional.intersection(columns) if plan.strict else ():
        if plan.renamed(name) not in plan.schema:
            del columns[name]
    chosen = set(plan.columns or ())
    parents = {parent for name in chosen for parent in lineage(name)}
    holders = {parent for name in plan.rename for parent in lineage(name)[:-1]}

    def is_wanted(name: str) -> bool:
        new = plan.renamed(name)
        if plan.columns is None:
            return new != name or not (plan.sidecar and plan.is_for_sidecar(name))
        return new in parents or not chosen.isdisjoint(lineage(new))

    takes_all = plan.columns is None and not plan.sidecar
    wanted = {
        name: chunk.column(column.name) if isinstance(column, _Untouched) else column
        for name, column in columns.items()
        if takes_all or name in holders or is_wanted(name)
    }
    for name in plan.pixel_inputs:
        if isinstance(values := wanted.get(name), list):
            wanted[name] = list(map(from_python.as_pixels, values))
    leaves = from_any.joined(wanted)
    selected: Parts = {}
    origins = {}
    for leaf, parts in leaves.items():
        new = plan.renamed(leaf)
        # Empty lists under a struct's name stand for empty lists of all its fields.
        is_other_value = new in parents and new not in chosen and any(p.column.dtype for p in parts)
        if not takes_all and (is_other_value or not is_wanted(leaf)):
            continue
        if new in selected:
            raise RowError("rename gives two columns this name; rename or leave out one", 0, new)
        selected[new], source = parts, columns.get(leaf)
        origin, is_same = (source.name, True) if isinstance(source, _Untouched) else (leaf, False)
        if chunk.features and (known := chunk.features.get(origin)):
            origins[new] = known, is_same
    present = {each for name in (*columns, *leaves) if plan.rename for each in lineage(name)}
    return selected, origins, list(present.intersection(plan.rename))


def _transformed(
    plan: Plan, chunk: Chunk, place: Sequence[int], names: Sequence[str]
) -> dict[str, object]:
    transform = plan.transform
    columns: dict[str, object] = {name: _Untouched(name) for name in names}
    if transform is None:
        return columns
    from tfrio.transforms.protocol import BatchRng, for_feature

    rng = BatchRng(np.random.default_rng([plan.seed, *place]))
    if not isinstance(transform, Mapping):
        if not chunk.rows:
            return {}
        what = "the transform"
        return _checked(_call(transform, chunk.native(), rng, chunk, what), chunk, what)
    for name, steps in transform.items():
        if name in columns and steps:
            del columns[name]
            known = (chunk.features or Schema()).get(name)
            columns |= _transformed_column(name, for_feature(steps, known), chunk, rng)
    order = {name: index for index, name in enumerate(names)}
    return dict(sorted(columns.items(), key=lambda pair: order.get(pair[0], len(order))))


def _transformed_column(
    name: str, steps: Sequence[Step], chunk: Chunk, rng: np.random.Generator
) -> dict[str, object]:
    from tfrio.transforms.protocol import ColumnTransform

    if not chunk.rows and not all(hasattr(step, "_digest") for step in steps):
        return {name: []}  # users' functions need not cope with no rows
    what = f"the transform of {name!r}"
    takes_column = isinstance(steps[0], ColumnTransform)
    data = chunk.column(name) if takes_column else chunk.native_column(name)
    for step in steps:
        try:
            if isinstance(step, ColumnTransform):
                data = step.transform_column(from_any.to_column(data), rng)
            else:
                data = to_numpy(data) if isinstance(data, Column) else data
                data = _call(step, data, rng, chunk, what)
        except Exception as error:
            if hasattr(step, "_digest") and isinstance(error, RowError | SchemaError | TypeError):
                problem = getattr(error, "problem", None) or str(error)
                raise RowError(problem, getattr(error, "row", None) or 0, name) from None
            error.add_note(f"It was raised by the transform of {name!r}.")
            raise
    if not isinstance(data, Column):
        return _checked({name: data}, chunk, what)
    _check_rows(len(data), chunk, what)
    return {name: data}


def needs_rng(function: Callable[..., object]) -> bool:
    """Return whether a function has a parameter `rng` with no default."""
    try:
        rng = inspect.signature(function).parameters.get("rng")
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    return rng is not None and rng.default is rng.empty


def _call(
    function: Callable[..., object], data: object, rng: np.random.Generator, chunk: Chunk, what: str
) -> object:
    """Call a user's function, with the generator if it needs one."""
    trial = function
    if needs_rng(function):
        # Trials have a generator of their own, so that they leave the records as they are.
        trial = functools.partial(function, rng=np.random.default_rng(0))
        function = functools.partial(function, rng=rng)
    if chunk.row_check is None:
        return function(data)
    return chunk.row_check.call(function, data, chunk.rows, what, trial)


def _checked(result: object, chunk: Chunk, what: str) -> dict[str, object]:
    if not is_in_memory(result):
        raise SchemaError(f"{what} must return columns or a table, not {type(result).__name__}")
    try:
        table = Table(result, Schema())
    except SchemaError as error:
        raise SchemaError(f"{what} must return a value for each row: {error}") from None
    _check_rows(table.length, chunk, what)
    return {
        name: column[: chunk.rows] if (same := chunk.origin(column)) is None else _Untouched(same)
        for name, column in table.columns.items()
    }


def _check_rows(rows: int, chunk: Chunk, what: str) -> None:
    if rows != chunk.rows:
        raise SchemaError(f"{what} must keep the number of rows, but made {rows} of {chunk.rows}")


def split_keys(names: Sequence[str], chunk: Chunk) -> Parts:
    """Return the values of a split's `by` columns, from before any transform."""
    keys = {}
    for name in names:
        holders = {column: chunk.column(column) for column in chunk.names if covers(column, name)}
        parts = from_any.joined(holders)
        if name not in parts and any(covers(name, leaf) for leaf in (*parts, *chunk.names)):
            problem = "a split's key cannot be a struct; name its fields, as parent/child"
            raise RowError(problem, 0, name)
        keys[name] = parts.get(name, [])
    return keys
