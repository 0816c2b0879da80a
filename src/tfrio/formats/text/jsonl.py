"""Read JSON Lines with Arrow where that is exact, and otherwise with the standard library."""

from __future__ import annotations

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import IO, TypeAlias

import pyarrow as pa
from pyarrow import json as arrow_json

from tfrio.errors import SchemaError
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.cells import (
    NINES,
    NO_VALUE,
    as_word,
    is_among,
    offsets,
    strings,
    validity,
    without_missing,
)
from tfrio.formats.text.column_types import ColumnTypes, Evidence, KeyPath, TextColumn, label
from tfrio.formats.text.kinds import NESTED, SCALARS, Kind, conflict, family, joined
from tfrio.formats.text.options import CsvOptions, Settings
from tfrio.formats.text.streams import read_blocks

# Numbers are `_Number`, a kind of str.
_Json: TypeAlias = "dict[str, _Json] | list[_Json] | str | bool | None"
_Values: TypeAlias = Sequence[_Json]

_DEEPEST = 50
_BRACES = tuple(b"{}")
_LONG_INTEGER = re.compile(rb"9{16}(?<![9.]9{16})9*+(?![.eE])")
_WORDS = (*NO_VALUE, "nan")
_FLOAT = Kind.NUMBER | Kind.FRACTION


def read_jsonl(file: IO[bytes], name: str, settings: Settings, _: Audit) -> Iterator[JsonBlock]:
    """Yield a file's blocks. A key that it lacks is no error, since another file may have it."""
    given = settings.options
    # JSON has one decimal mark, whatever the CSV files beside it use.
    options = CsvOptions(decimal=".", date_order=given.date_order, missing=given.missing)
    for line, data in read_blocks(file, name, given.encoding, [b'":']):
        if not data.isspace() and data:
            yield JsonBlock(data, line, name, settings._replace(options=options))


class _Number(str):
    """Keep a number as it was written, in case its column turns out to be text."""

    __slots__ = ()


def _object(pairs: list[tuple[str, _Json]]) -> dict[str, _Json]:
    found = dict(pairs)
    if len(found) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {key!r} appears twice in one object")
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=_Number, parse_float=_Number, parse_constant=_Number
)


def _kinds(value: object, words: Container[str]) -> Kind:
    if type(value) is str and len(value) < 20 and as_word(value) in words:
        return Kind.PLACEHOLDER
    if not isinstance(value, _Number):
        return _TYPE_KINDS[type(value)]
    if not value.lstrip("-").isdigit():
        return Kind.TEXT if value[-1].isdigit() and math.isinf(float(value)) else _FLOAT
    if len(value) < 16:
        return Kind.NUMBER
    if len(value) > 20 or not -(2**63) <= int(value) < 2**63:
        return Kind.NUMBER | Kind.WIDE | Kind.LONG
    return Kind.NUMBER | Kind.WIDE if abs(int(value)) > 2**53 else Kind.NUMBER


_TYPE_KINDS: dict[type, Kind] = {
    type(None): Kind.NONE,
    bool: Kind.BOOL,
    str: Kind.TEXT,
    list: Kind.LIST,
    dict: Kind.OBJECT,
}


def _is_mixed(kinds: Kind) -> bool:
    return (kinds & NESTED).bit_count() + bool(kinds & (SCALARS | Kind.PLACEHOLDER)) > 1


def _items(values: _Values, lines: list[int]) -> tuple[list[_Json], list[int]]:
    """Flatten lists, and return their items with the line of each."""
    lists = [value if isinstance(value, list) else [] for value in values]
    items = [item for value in lists for item in value]
    return items, [line for value, line in zip(lists, lines) for _ in value]


def _members(values: _Values, key: str) -> list[_Json]:
    return [value.get(key) if isinstance(value, dict) else None for value in values]


def _descendants(path: KeyPath, array: pa.Array) -> Iterator[tuple[KeyPath, pa.Array]]:
    """Yield an array, and the members and items inside it, to one level past the deepest."""
    yield path, array
    if pa.types.is_struct(array.type) and len(path) <= _DEEPEST:
        for field, member in zip(array.type, array.flatten()):
            yield from _descendants((*path, field.name), member)
    elif pa.types.is_list(array.type) and len(path) <= _DEEPEST:
        yield from _descendants((*path, None), array.flatten())


class JsonBlock:
    """Hold consecutive lines of a file, unparsed."""

    def __init__(self, data: bytes, line: int, name: str, settings: Settings) -> None:
        self.data, self.line, self.name = data, line, name
        self.options, self.columns, self.stated = settings
        lines = [text for text in map(bytes.strip, data.splitlines()) if text]
        self.count = len(lines)
        self.words = _WORDS if self.options.missing is None else ("",)
        # Arrow takes objects however they are laid out, and recurses without a limit.
        self.plain = not self.options.missing and all(
            (text[0], text[-1]) == _BRACES
            and (len(text) < 1000 or text.count(b"[") + text.count(b"{") < 1000)
            for text in lines
        )

    def observe(self, known: ColumnTypes, audit: Audit) -> ColumnTypes:
        """Return the evidence with these lines' added."""
        table = None if _LONG_INTEGER.search(self.data.translate(NINES)) else self._by_arrow(None)
        if table is not None:
            arrays: dict[KeyPath, pa.Array] = {}
            for name, column in zip(table.column_names, table.columns):
                if self.columns is None or name in self.columns:
                    arrays.update(_descendants((name,), column.combine_chunks()))
            seen = {path: self._arrow_evidence(path, array) for path, array in arrays.items()}
            types = known.merge(ColumnTypes(seen))
            if all(self._is_simple(path, types.columns[path]) for path in seen):
                for path, (kinds, stated_as) in seen.items():
                    array = arrays[path]
                    if Kind.NUMBER in kinds:
                        audit.add_values(path, len(array) - array.null_count, _FLOAT in kinds)
                    elif pa.types.is_string(array.type) and stated_as is None:
                        self._audit(audit, path, array)
                return types
        columns = list(self._observe((), *self.parse(), known, audit))[1:]
        types = known.merge(ColumnTypes({path: evidence for path, evidence, _ in columns}))
        for cells in (cells for _, _, cells in columns if cells):
            types = types.with_example(cells)
            cells.values(types)
        return types

    def batch(self, types: ColumnTypes) -> pa.RecordBatch:
        """Parse the lines as the types that the evidence gives them."""
        # Arrow guesses at dates, and some versions lose the nulls in a list of nothing else.
        if not any(
            column.kinds & Kind.DATE or (path[-1] is None and not column.kinds)
            for path, column in types.columns.items()
        ):
            table = self._by_arrow(types.schema)
            if table is not None:
                return table.combine_chunks().to_batches()[0]
        return pa.RecordBatch.from_struct_array(self._build((), *self.parse(), types))

    def parse(self) -> tuple[list[dict[str, _Json]], list[int]]:
        """Return the objects and their line numbers, as the standard library parses them."""
        rows, lines = [], []
        for line, text in enumerate(self.data.splitlines(), self.line):
            if not text.strip():
                continue
            try:
                # Files that were joined have a byte-order mark where each began.
                row = _DECODER.decode(text.decode("utf-8-sig"))
                if b"\\ud" in text or b"\\uD" in text:
                    json.dumps(row, ensure_ascii=False).encode()
            except json.JSONDecodeError as error:
                problem = f"{error.msg.removesuffix(' at')} at character {error.colno}"
                problem = "not an array" if text.lstrip()[:1] == b"[" else problem
                problem = f"expected one whole JSON object on each line ({problem})"
            except UnicodeEncodeError:
                problem = "a string holds half of a surrogate pair, which is not text"
            except RecursionError:
                problem = f"values are nested more than {_DEEPEST} deep"
            except ValueError as error:
                problem = str(error)
            else:
                if isinstance(row, dict):
                    rows.append(row)
                    lines.append(line)
                    continue
                problem = f"expected one JSON object on each line, not {text[:40]!r}"
            raise SchemaError(f"{self.name}, line {line}: {problem}")
        return rows, lines

    def _by_arrow(self, schema: pa.Schema | None) -> pa.Table | None:
        if not self.plain:
            return None
        others = "infer" if schema is None else "ignore"
        try:
            table = arrow_json.read_json(
                pa.BufferReader(self.data),
                arrow_json.ReadOptions(use_threads=False, block_size=len(self.data) + 1),
                arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior=others),
            )
            table.validate(full=True)
        except pa.ArrowException:
            return None
        return table if table.num_rows == self.count else None

    def _family(self, path: KeyPath, kinds: Kind) -> str | None:
        return None if kinds & NESTED else family(self.stated.get(label(path)))

    def _arrow_evidence(self, path: KeyPath, array: pa.Array) -> Evidence:
        if pa.types.is_nested(array.type):
            return Evidence(Kind.OBJECT if pa.types.is_struct(array.type) else Kind.LIST)
        plain = {"null": Kind.NONE, "bool": Kind.BOOL, "int64": Kind.NUMBER, "double": _FLOAT}
        kinds = plain.get(str(array.type), Kind.TEXT)
        if pa.types.is_string(array.type) and _kinds(array[0].as_py(), self.words) != Kind.TEXT:
            is_missing = is_among(array, self.words).true_count + array.null_count == len(array)
            kinds = Kind.PLACEHOLDER if is_missing else kinds
        return Evidence(kinds, self._family(path, kinds))

    def _audit(self, audit: Audit, path: KeyPath, text: pa.Array) -> None:
        """Count a column's strings."""

        def describe(value: str) -> str:
            values: _Values
            values, lines = self.parse()
            for key in path:
                values, lines = (
                    _items(values, lines) if key is None else (_members(values, key), lines)
                )
            values = [None if isinstance(each, _Number) else each for each in values]
            return self._cells(path, values, lines, None).describe_value(value)

        if not audit.is_plainly_text(path):
            audit.add_nulls(path, text)
            audit.add_text(path, text, describe)

    @staticmethod
    def _is_simple(path: KeyPath, column: Evidence) -> bool:
        """Return whether Arrow's inferred type is enough, with no value to check or report."""
        kinds, stated = column
        if _is_mixed(kinds) or len(path) > _DEEPEST:
            return False
        if stated == "uint64" or (stated == "int64" and Kind.FRACTION in kinds):
            return False
        return stated is None or conflict(kinds, stated) is None

    def _observe(
        self, path: KeyPath, values: _Values, lines: list[int], known: ColumnTypes, audit: Audit
    ) -> Iterator[tuple[KeyPath, Evidence, TextColumn | None]]:
        """Yield the evidence of a column and of those in it, with any cells of a stated type."""
        values = self._without_missing(values)
        if len(path) > _DEEPEST and lines:
            problem = f"values are nested more than {_DEEPEST} deep"
            raise SchemaError(f"{self.name}, line {lines[0]}: {problem}")
        found = self._joined_kinds(path, values, lines, known.kinds(path))
        kind, cells = self._family(path, found | known.kinds(path)), None
        if kind not in (None, "string"):
            cells = self._cells(path, values, lines, kind)
            found = cells.observe(known.kinds(path))
        yield path, Evidence(found, kind), cells
        numbers = [value for value in values if isinstance(value, _Number)]
        audit.add_values(path, len(numbers), any("." in number for number in numbers))
        if kind != "string" and (text := [value for value in values if type(value) is str]):
            self._audit(audit, path, strings(text))
        if Kind.LIST in found:
            yield from self._observe((*path, None), *_items(values, lines), known, audit)
        members = defaultdict[str, tuple[list[_Json], list[int]]](lambda: ([], []))
        for value, line in zip(values, lines) if Kind.OBJECT in found else ():
            for key, member in value.items() if isinstance(value, dict) else ():
                members[key][0].append(member)
                members[key][1].append(line)
        for key, pair in members.items():
            if path or self.columns is None or key in self.columns:
                yield from self._observe((*path, key), *pair, known, audit)

    def _joined_kinds(self, path: KeyPath, values: _Values, lines: list[int], known: Kind) -> Kind:
        found = Kind.NONE
        each = [_kinds(value, self.words) for value in values]
        for kinds in dict.fromkeys(each):
            found = joined(found, kinds)
            if kinds and _is_mixed(found | known):
                line = lines[each.index(kinds)]
                what = {Kind.LIST: "a list", Kind.OBJECT: "an object"}.get(kinds, "a single value")
                raise SchemaError(
                    f"{self.name}, line {line}, column {label(path)!r}: found {what}, which is not "
                    "what other lines have there. Mend the lines, or leave the column out"
                )
        return found

    def _without_missing(self, values: _Values) -> _Values:
        """Replace the values that the user has listed as missing."""
        missing = self.options.missing
        return [None if value in missing else value for value in values] if missing else values

    def _cells(
        self, path: KeyPath, values: _Values, lines: list[int], kind: str | None
    ) -> TextColumn:
        text = strings([v if v is None or isinstance(v, str) else str(v).lower() for v in values])
        if kind not in (None, "string"):
            text = without_missing(text, self.options, kind)
        return TextColumn(text, path, kind, self.options, lambda n: f"{self.name}, line {lines[n]}")

    def _build(
        self, path: KeyPath, values: _Values, lines: list[int], types: ColumnTypes
    ) -> pa.Array:
        values = self._without_missing(values)
        type, buffers = types.type_of(path), [validity(values)]
        if pa.types.is_struct(type):
            keys = [field.name for field in type]
            children = [self._build((*path, k), _members(values, k), lines, types) for k in keys]
        elif pa.types.is_list(type):
            buffers.append(offsets([len(v) if isinstance(v, list) else 0 for v in values]))
            children = [self._build((*path, None), *_items(values, lines), types)]
        else:
            return self._cells(path, values, lines, types.columns[path].stated).values(types)
        return pa.Array.from_buffers(type, len(values), buffers, children=children)
