"""Test records, and decode only the features that each test needs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from tfrio.columns.column import Column, Part
from tfrio.columns.to_numpy import to_arrays
from tfrio.errors import SchemaError
from tfrio.reading.decoder import Content, Decoder
from tfrio.reading.decoding.plan import located
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Schema, covers, unknown_names
from tfrio.schema.ragged import Array, Record
from tfrio.system import Portable, function_name
from tfrio.transforms.split import Split, labels_by_key

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.compute as pc


class Filter(Protocol):
    """A test on each record."""

    names: tuple[str, ...] | None  # the features that it needs, or None for all
    description: str  # the test in words, as the states of 0.2.0 identify it

    def mask(self, columns: dict[str, Column], schema: Schema, rows: int) -> Array:
        """Return True for each row that passes. Any thread may call it."""

    def identity(self) -> object:
        """Return JSON that differs between tests, and is the same in every process."""


class BoundFilter(NamedTuple):
    """A filter, and what the records held where it was applied: None if they were as stored."""

    test: Filter
    content: Content | None


def passing(filters: Sequence[BoundFilter], stored: Decoder, payloads: Payloads) -> Array:
    """Return the rows that pass every filter. Each sees only those that passed the ones before."""
    rows, payloads = np.arange(len(payloads)), payloads.load()  # or they would be read twice
    for each, content in filters:
        if len(rows):
            needed = (stored if content is None else content.decoder).only(each.names)
            with located(payloads):
                passed = each.mask(needed.decode(payloads), needed.schema, len(rows)).nonzero()[0]
            rows, payloads = rows[passed], payloads.take(passed)
    return rows


def known_names(option: str, names: Sequence[str], schema: Schema) -> tuple[str, ...]:
    """Expand names into the features that they stand for: a struct's stands for its fields."""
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
        """Call the function on a NumPy batch, and count a masked answer as false."""
        result = self._function.value(to_arrays(columns, schema))
        mask = np.asarray(np.ma.filled(np.asanyarray(result), False))
        if mask.dtype != bool or mask.shape != (rows,):
            raise TypeError(
                f"a filter must return one True or False for each record, but for {rows} records "
                f"it gave {mask.dtype} values of the shape {mask.shape}"
            )
        return mask

    def identity(self) -> object:
        """Identify the function by its name, so that editing it keeps a saved state usable."""
        return [function_name(self._function.value), self.names]


class ExpressionFilter:
    """A pyarrow expression."""

    def __init__(self, expression: pc.Expression, decoder: Decoder) -> None:
        from tfrio.columns.to_arrow import record_batch
        from tfrio.conditions.matching import needed_names

        self.expression, self.description = expression, str(expression)
        self.names = needed_names(expression, record_batch(decoder.no_rows(), decoder.schema, 0))

    def mask(self, columns: dict[str, Column], schema: Schema, rows: int) -> Array:
        """Evaluate the expression, and count a null as false."""
        from tfrio.columns.to_arrow import record_batch
        from tfrio.conditions.matching import matches

        return matches(self.expression, record_batch(columns, schema, rows))

    def identity(self) -> object:
        """Digest the expression's tree and every value in it, which `str()` would abbreviate."""
        import pyarrow as pa

        try:
            _, (serialized,) = self.expression.__reduce__()
        except pa.ArrowNotImplementedError:
            raise ValueError(
                f"a loader's state cannot identify the filter {self.expression}; refer to its "
                "fields by name, as in pc.field('label')"
            ) from None
        # Arrow serializes the tree as the metadata of a table, whose columns are the values.
        table = pa.ipc.open_file(serialized).read_all()
        tree = table.schema.to_string(truncate_metadata=False).partition("-- schema metadata")[2]
        values = [_canonical(column[0]) for column in table.columns]
        return hashlib.sha256(json.dumps([tree, values]).encode()).hexdigest()[:16]


def _canonical(value: pa.Scalar) -> object:
    """Describe a literal, or a function's options, whatever the order of a set of values."""
    import pyarrow as pa

    if not value.is_valid:  # which is how a cast names its type
        return str(value.type)
    if pa.types.is_struct(value.type):
        return {
            name: sorted({str(_canonical(member)) for member in option.values})
            if name == "value_set"
            else _canonical(option)
            for name, option in value.items()
        }
    if pa.types.is_temporal(value.type):  # nanoseconds have no Python type without pandas
        return [str(value.type), str(value.value)]
    return repr(value.as_py())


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
        """Hash each row's key."""
        keys = {name: [Part(None, columns[name])] for name in self._split.by or ()}
        return np.asarray(labels_by_key(self._split, rows, keys) == self._label)

    def identity(self) -> object:
        """Identify the split by all that decides its members."""
        return split_identity(self._split, self._label)


def split_identity(split: Split, label: int) -> object:
    """Return JSON that identifies one part of a split."""
    return ["split", list(split.fractions.values()), split.by, split.seed, label]
