"""Tests on records, each of which needs only a few features decoded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from tfrio.columns.column import Column, Part
from tfrio.columns.to_numpy import to_arrays
from tfrio.errors import SchemaError
from tfrio.reading.decoding.fields import Fields, located
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Schema, covers, unknown_names
from tfrio.schema.ragged import Array, Record
from tfrio.system import Portable, function_name
from tfrio.transforms.split import Split, labels_by_key

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc


class Filter(Protocol):
    """A test on each record.

    Attributes:
        names: The features that it needs, or None for all.
        description: What a saved state must agree on.
    """

    names: tuple[str, ...] | None
    description: str

    def mask(self, columns: dict[str, Column], schema: Schema, rows: int) -> Array:
        """True for each row that passes. Any thread may call it."""


def passing(filters: Sequence[Filter], fields: Fields, payloads: Payloads) -> Array:
    """The rows that pass every filter. Each filter sees only those that passed the ones before."""
    rows = np.arange(len(payloads))
    for each in filters:
        if len(rows):
            needed = fields.only(each.names)
            with located(payloads):
                passed = each.mask(needed.decode(payloads), needed.schema, len(rows)).nonzero()[0]
            rows, payloads = rows[passed], payloads.take(passed)
    return rows


def known_names(option: str, names: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """The features that these names stand for. A struct's name stands for all its fields."""
    found = {name: [leaf for leaf in schema if covers(name, leaf)] for name in names}
    if missing := [name for name, leaves in found.items() if not leaves]:
        raise unknown_names(option, missing, schema)
    return tuple(dict.fromkeys(leaf for leaves in found.values() for leaf in leaves))


class FunctionFilter:
    """A user's function of a batch."""

    def __init__(self, function: Callable[[Record], object], names: tuple[str, ...] | None) -> None:
        self._function, self.names = Portable(function), names
        self.description = f"{function_name(function)}{names}"

    def mask(self, columns: dict[str, Column], schema: Schema, rows: int) -> Array:
        """See `Filter`."""
        result = self._function.value(to_arrays(columns, schema))
        mask = np.asarray(np.ma.filled(np.asanyarray(result), False))
        if mask.dtype != bool or mask.shape != (rows,):
            raise TypeError(
                f"a filter must return one True or False for each record, but for {rows} records "
                f"it gave {mask.dtype} values of the shape {mask.shape}"
            )
        return mask


def evaluate(expression: pc.Expression, batch: pa.RecordBatch) -> pa.ChunkedArray:
    """The expression's value for each row, computed in this thread."""
    import pyarrow as pa
    from pyarrow import acero

    source = acero.TableSourceNodeOptions(pa.Table.from_batches([batch]))
    steps = ("table_source", source), ("project", acero.ProjectNodeOptions([expression]))
    plan = acero.Declaration.from_sequence([acero.Declaration(*step) for step in steps])
    return plan.to_table(use_threads=False).column(0)


class ExpressionFilter:
    """A pyarrow expression."""

    def __init__(self, expression: pc.Expression, fields: Fields) -> None:
        import pyarrow as pa

        from tfrio.columns.to_arrow import record_batch

        self.expression, self.description = expression, str(expression)
        empty = record_batch(fields.no_rows(), fields.schema, 0)

        def works(names: list[str]) -> bool:
            try:
                evaluate(expression, empty.select(names))
            except pa.ArrowInvalid:
                return False
            return True

        try:
            kind = evaluate(expression, empty).type
        except pa.ArrowException as error:
            features = ", ".join(map(repr, list(fields.schema)[:30]))
            problem = str(error).partition("\n")[0].partition(" in ")[0]
            raise SchemaError(
                f"the filter {expression} does not fit the data: {problem}; it has {features}"
            ) from None
        if not pa.types.is_boolean(kind):
            raise TypeError(f"a filter must be true or false, but {expression} is {kind}")
        # pyarrow cannot list the fields in an expression, but shows which it cannot do without.
        names = [name for name in fields.schema if name in self.description]
        self.names: tuple[str, ...] | None = None
        if "FieldPath(" not in self.description and works(names):
            self.names = tuple(n for n in names if not works([m for m in names if m != n]))

    def mask(self, columns: dict[str, Column], schema: Schema, rows: int) -> Array:
        """See `Filter`."""
        from tfrio.columns.to_arrow import record_batch

        result = evaluate(self.expression, record_batch(columns, schema, rows)).combine_chunks()
        bits = [np.frombuffer(each, np.uint8) for each in result.buffers() if each is not None]
        # From the buffers of validity and values, since `to_numpy` would import pandas.
        end = result.offset + rows
        both = [np.unpackbits(each, count=end, bitorder="little")[result.offset :] for each in bits]
        return np.asarray(np.logical_and.reduce(both))


class SplitFilter:
    """The records whose keys fall in one split."""

    def __init__(self, split: Split, label: int, schema: Schema) -> None:
        self.names: tuple[str, ...] | None = split.by
        self._split, self._label = split, label
        self.description = f"{split}[{label}]"
        for name in split.by or ():
            if name not in schema:
                raise unknown_names("the split's by", [name], schema)
            if schema[name].shape != () or schema[name].sequence:
                raise SchemaError(f"a split's key must be one number, text or time, not {name!r}")

    def mask(self, columns: dict[str, Column], schema: Schema, rows: int) -> Array:
        """See `Filter`."""
        keys = {name: [Part(None, columns[name])] for name in self._split.by or ()}
        return np.asarray(labels_by_key(self._split, rows, keys) == self._label)
