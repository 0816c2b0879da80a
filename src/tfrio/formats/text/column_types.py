"""Infer one type for each column of CSV or JSON Lines, over any number of files.

Each block of cells adds flags (`Kind`) to its column's evidence, and the type follows from the
union. `1,234` alone is ambiguous; once any file shows `2,5` in that column, it is 1.234.
"""

from __future__ import annotations

import reprlib
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_
from typing import NamedTuple

import pyarrow as pa

from tfrio.errors import SchemaError
from tfrio.formats.text.cells import convert, kinds_of
from tfrio.formats.text.kinds import (
    AMBIGUOUS,
    NESTED,
    CellFormat,
    Kind,
    cell_format,
    conflict,
    joined,
)
from tfrio.formats.text.options import CsvOptions

# A column's name, then for nested JSON a key for each object and None for each list.
KeyPath = tuple[str | None, ...]
# A column's path, the names of its kinds, its stated family, and its ambiguous cell.
SavedColumn = tuple[list[str | None], list[str], str | None, str | None]

_SHORT = reprlib.Repr()
_SHORT.maxstring = 80


def label(path: KeyPath) -> str:
    """Spell a path as a feature's name: `parent/child`."""
    return "/".join(key for key in path if key is not None)


class Evidence(NamedTuple):
    """Hold the kinds of a column's cells, and the type family that the user stated for it."""

    kinds: Kind = Kind.NONE
    stated: str | None = None


class ColumnTypes:
    """Hold the evidence for every column so far, and derive its type. Immutable and picklable."""

    def __init__(
        self, columns: Mapping[KeyPath, Evidence] = {}, examples: Mapping[KeyPath, str] = {}
    ) -> None:
        self.columns = dict(columns)
        self._examples = dict(examples)  # an ambiguous cell and its place, for `check`
        self._key = frozenset(self.columns.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ColumnTypes) and (self is other or self._key == other._key)

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[object, ...]:
        return ColumnTypes, (self.columns, self._examples)

    def to_json(self) -> list[SavedColumn]:
        """Return the form that a resumable write saves."""
        return [
            (list(path), [str(kind.name) for kind in kinds], stated, self._examples.get(path))
            for path, (kinds, stated) in self.columns.items()
        ]

    @classmethod
    def from_json(cls, entries: list[SavedColumn]) -> ColumnTypes:
        """Load what `to_json` returned."""
        columns = {
            tuple(path): Evidence(reduce(or_, (Kind[name] for name in kinds), Kind.NONE), stated)
            for path, kinds, stated, _ in entries
        }
        return cls(columns, {tuple(entry[0]): entry[3] for entry in entries if entry[3]})

    def merge(self, other: ColumnTypes) -> ColumnTypes:
        """Combine the evidence of both. Only the order of the columns depends on which is first."""
        if self is other or (other._key <= self._key and not other._examples):
            return self
        columns = dict(self.columns)
        for path, (kinds, stated) in other.columns.items():
            kinds = joined(self.kinds(path), kinds)
            # A type stated for a list or an object is for the values inside it.
            columns[path] = Evidence(kinds, None if kinds & NESTED else stated)
        examples = dict(self._examples)
        for path, example in other._examples.items():
            examples[path] = min(example, examples.get(path, example))
        return ColumnTypes(columns, examples)

    def changes(self, other: ColumnTypes) -> list[str]:
        """List the columns that would be read differently if `other` were known too.

        A column that held only nulls and now has a type is not among them.
        """
        merged = self.merge(other)
        if merged == self:
            return []
        changed = []
        for path, (kinds, _) in self.columns.items():
            old, new = self.formats[path], merged.formats[path]
            if kinds in (Kind.NONE, Kind.WORD):
                differs = bool(kinds) and pa.types.is_string(new.type)
            else:
                differs = old != new if kinds & AMBIGUOUS else old.type != new.type
            if differs:
                changed.append(label(path[:1]))
        return list(dict.fromkeys(changed))

    def check(self) -> None:
        """Raise if all the evidence leaves a column ambiguous, or at odds with its stated type."""
        for path, (kinds, stated) in self.columns.items():
            subject = f"column {label(path)!r}"
            if stated and (problem := conflict(kinds, stated)) is not None:
                raise SchemaError(f"{subject} cannot be {stated} in all of the files: {problem}")
            if doubt := self.formats[path].doubt:
                raise SchemaError(f"{self._examples.get(path, subject)} {doubt}")

    def kinds(self, path: KeyPath) -> Kind:
        """Return the kinds seen in a column, if any."""
        return self.columns.get(path, Evidence()).kinds

    @cached_property
    def formats(self) -> dict[KeyPath, CellFormat]:
        """How to read each column."""
        marks = Kind.NONE
        for column in self.columns.values():
            if not pa.types.is_string(cell_format(*column).type):
                marks |= column.kinds & (Kind.POINT | Kind.COMMA)
        return {path: cell_format(*column, marks) for path, column in self.columns.items()}

    @cached_property
    def schema(self) -> pa.Schema:
        """The Arrow type of every column, in order of first appearance."""
        return pa.schema(list(self.type_of(())))

    def type_of(self, path: KeyPath) -> pa.DataType:
        """Return the Arrow type of a column, or of a value nested in one."""
        if not path or Kind.OBJECT in self.kinds(path):
            return pa.struct([(key, self.type_of((*path, key))) for key in self._keys[path]])
        if Kind.LIST in self.kinds(path):
            return pa.list_(self.type_of((*path, None)))
        return self.formats[path].type

    @cached_property
    def _keys(self) -> dict[KeyPath, list[str]]:
        keys: dict[KeyPath, list[str]] = {path: [] for path in [(), *self.columns]}
        for path in self.columns:
            if path[-1] is not None:
                keys[path[:-1]].append(path[-1])
        return keys

    def with_example(self, cells: TextColumn) -> ColumnTypes:
        """Remember the first ambiguous cell among these, so that `check` can point at it."""
        if cells.path in self._examples or not self.kinds(cells.path) & AMBIGUOUS:
            return self
        # Even 1.234 that is taken as a decimal now may be put in doubt by another column.
        column = self.columns[cells.path]
        if not (cell_format(*column).doubt or cell_format(*column, Kind.COMMA).doubt):
            return self
        options, stated = cells.options, cells.stated
        row = cells.first(lambda some: bool(kinds_of(some, options, stated) & AMBIGUOUS))
        if row == len(cells.text):
            return self
        return ColumnTypes(self.columns, {**self._examples, cells.path: cells.describe(row)})


@dataclass
class TextColumn:
    """Hold some unparsed cells of one column. `place` returns a row's file and line."""

    text: pa.Array
    path: KeyPath
    stated: str | None
    options: CsvOptions
    place: Callable[[int], str]

    def observe(self, known: Kind, semicolons: bool = False) -> Kind:
        """Add these cells' kinds to `known`. Raises if a cell does not fit the stated type."""
        if known == Kind.TEXT:
            return known

        def kinds(cells: pa.Array) -> Kind:
            found = kinds_of(cells, self.options, self.stated)
            if semicolons and Kind.ONE_POINT in found:
                found |= Kind.SEMICOLONS
            return joined(known, found)

        found = kinds(self.text)
        if self.stated and conflict(found, self.stated) is not None:
            row = self.first(lambda some: conflict(kinds(some), self.stated) is not None)
            raise self._misfit(row, conflict(kinds(self.text[: row + 1]), self.stated))
        return found

    def values(self, types: ColumnTypes) -> pa.Array:
        """Parse the cells as the type that the evidence gives them."""

        def attempt(cells: pa.Array) -> pa.Array | None:
            try:
                return convert(cells, types.kinds(self.path), types.formats[self.path])
            except ValueError:
                return None

        if self.path not in types.columns:
            raise SchemaError(f"{self.place(0)}: the header has changed since it was first read")
        values = attempt(self.text)
        if values is None:
            raise self._misfit(self.first(lambda some: attempt(some) is None), None)
        return values

    def first(self, test: Callable[[pa.Array], bool]) -> int:
        """Find by bisection the first row such that the cells up to it pass the test."""
        return bisect_left(range(len(self.text)), True, key=lambda n: test(self.text[: n + 1]))

    def describe(self, row: int) -> str:
        """Quote a cell with its file, line and column."""
        value = _SHORT.repr(self.text[row].as_py())
        return f"{self.place(row)}, column {label(self.path)!r}: {value}"

    def describe_value(self, value: str) -> str:
        """Describe the first cell that has this value."""
        return self.describe(self.text.to_pylist().index(value))

    def _misfit(self, row: int, why: str | None) -> SchemaError:
        if self.stated is None:
            return SchemaError(f"{self.describe(row)} was not there when the file was first read")
        wanted = {"int64": "an integer", "uint64": "an unsigned integer", "float64": "a number"}
        return SchemaError(
            f"{self.describe(row)} cannot be read as {wanted.get(self.stated, f'a {self.stated}')}"
            + (f": {why}" if why else "")
        )
