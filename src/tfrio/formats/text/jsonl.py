"""Read JSON Lines with Arrow where that is exact, and otherwise with the standard library."""

from __future__ import annotations

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from typing import IO, NamedTuple, TypeAlias

import pyarrow as pa
from pyarrow import json as arrow_json

from tfrio.errors import SchemaError
from tfrio.formats.text import cells
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.column_types import ColumnTypes, Evidence, KeyPath, TextColumn, label
from tfrio.formats.text.footers import is_lone_total
from tfrio.formats.text.kinds import NESTED, SCALARS, Kind, conflict, family, joined
from tfrio.formats.text.options import CsvOptions, Settings, allow_dropping
from tfrio.formats.text.streams import count_lines, read_blocks

# Numbers are `_Number`, a kind of str.
_Json: TypeAlias = "dict[str, _Json] | list[_Json] | str | bool | None"

_DEEPEST = 50
_BRACES = tuple(b"{}")
_LONG_INTEGER = re.compile(rb"9{16}(?<![9.]9{16})9*+(?![.eE])")
_WORDS = (*cells.NO_VALUE, "nan")
_FLOAT = Kind.NUMBER | Kind.FRACTION
_TYPE_KINDS = {bool: Kind.BOOL, str: Kind.TEXT, list: Kind.LIST, dict: Kind.OBJECT}
_ARROW_KINDS = {"null": Kind.NONE, "bool": Kind.BOOL, "int64": Kind.NUMBER, "double": _FLOAT}
_TOO_DEEP = f"values are nested more than {_DEEPEST} deep"


def read_jsonl(file: IO[bytes], name: str, settings: Settings, audit: Audit) -> Iterator[JsonBlock]:
    """Yield a file's blocks. A key that it lacks is no error, since another file may have it."""
    given = settings.options
    # JSON has one decimal mark, whatever the CSV files beside it use.
    options = CsvOptions(decimal=".", date_order=given.date_order, missing=given.missing)
    blocks = read_blocks(file, name, given.encoding, [b'":'])
    filled = itertools.chain((block for block in blocks if block[1].strip()), [(0, b"")])
    for number, ((line, data), (_, following)) in enumerate(itertools.pairwise(filled)):
        for end, is_there in (0, number == 0), (-1, not following):
            if is_there and not given.keep_totals and data.strip():
                data = _without_total(data, end, line, name, given)
        if data.strip():
            yield JsonBlock(data, line, name, settings._replace(options=options))


def _without_total(data: bytes, end: int, line: int, name: str, options: CsvOptions) -> bytes:
    """Blank the first line (`end` 0) or the last (-1) if it holds totals, and the options agree."""
    rest = data.strip()
    text = (rest.rpartition if end else rest.partition)(b"\n")[end].splitlines()[end]
    row: list[str] = []
    with suppress(SchemaError):  # which is raised in its turn
        row = [each for each in _parse_line(text, name, line).values() if isinstance(each, str)]
    if not is_lone_total(row, data):
        return data
    line += count_lines(data[: data.index(text)])
    allow_dropping(options, "totals", f"{name}, line {line} looks like a row of totals")
    return data.replace(text, b" ")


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


def _parse_line(text: bytes, name: str, line: int) -> dict[str, _Json]:
    try:
        # Files that were joined have a byte-order mark where each began.
        row = _DECODER.decode(text.decode("utf-8-sig"))
        if b"\\ud" in text or b"\\uD" in text:
            json.dumps(row, ensure_ascii=False).encode()
        if isinstance(row, dict):
            return row
        problem = f"expected one JSON object on each line, not {text[:40]!r}"
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.colno}"
        problem = "not an array" if text.lstrip()[:1] == b"[" else problem
        problem = f"expected one whole JSON object on each line ({problem})"
    except UnicodeEncodeError:
        problem = "a string holds half of a surrogate pair, which is not text"
    except (RecursionError, ValueError) as error:
        problem = _TOO_DEEP if isinstance(error, RecursionError) else str(error)
    raise SchemaError(f"{name}, line {line}: {problem}")


def _spelled(value: _Json) -> str | None:
    return value if value is None or isinstance(value, str) else str(value).lower()


def _kinds(value: object, words: Container[str]) -> Kind:
    if type(value) is str and len(value) < 20 and cells.as_word(value) in words:
        return Kind.PLACEHOLDER
    if not isinstance(value, _Number):
        return _TYPE_KINDS.get(type(value), Kind.NONE)
    if not value.lstrip("-").isdigit():
        return Kind.TEXT if value[-1].isdigit() and math.isinf(float(value)) else _FLOAT
    if len(value) < 16:
        return Kind.NUMBER
    if len(value) > 20 or not -(2**63) <= int(value) < 2**63:
        return Kind.NUMBER | Kind.WIDE | Kind.LONG
    return Kind.NUMBER | Kind.WIDE if abs(int(value)) > 2**53 else Kind.NUMBER


def _is_mixed(kinds: Kind) -> bool:
    return (kinds & NESTED).bit_count() + bool(kinds & (SCALARS | Kind.PLACEHOLDER)) > 1


def _is_simple(path: KeyPath, kinds: Kind, stated: str | None) -> bool:
    if _is_mixed(kinds) or len(path) > _DEEPEST:
        return False
    if stated == "uint64" or (stated == "int64" and Kind.FRACTION in kinds):
        return False
    return stated is None or conflict(kinds, stated) is None


class _Node(NamedTuple):
    """Hold the parsed values at one path, and the line of each."""

    path: KeyPath
    values: Sequence[_Json]
    lines: Sequence[int]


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
        if types := self._observe_by_arrow(known, audit):
            return types
        columns = list(self._observe(self._parse(), known, audit))[1:]
        types = known.merge(ColumnTypes({path: evidence for path, evidence, _ in columns}))
        for text in (text for _, _, text in columns if text):
            types = types.with_example(text)
            text.values(types)  # only the values show whether they fit a stated type
        return types

    def batch(self, types: ColumnTypes) -> pa.RecordBatch:
        """Parse the lines as the types that the evidence gives them."""
        # Arrow guesses at dates, and some versions lose the nulls in a list of nothing else.
        is_exact = not any(
            column.kinds & Kind.DATE or (path[-1] is None and not column.kinds)
            for path, column in types.columns.items()
        )
        if is_exact and (table := self._by_arrow(types.schema)) is not None:
            return table.combine_chunks().to_batches()[0]
        return pa.RecordBatch.from_struct_array(self._build(self._parse(), types))

    # With Arrow

    def _by_arrow(self, schema: pa.Schema | None = None) -> pa.Table | None:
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

    def _observe_by_arrow(self, known: ColumnTypes, audit: Audit) -> ColumnTypes | None:
        """Return None unless Arrow's inferred types are enough, with no value to check or name."""
        table = None if _LONG_INTEGER.search(self.data.translate(cells.NINES)) else self._by_arrow()
        if table is None:
            return None
        arrays: dict[KeyPath, pa.Array] = {}
        for name, column in zip(table.column_names, table.columns):
            if self.columns is None or name in self.columns:
                arrays.update(_descendants((name,), column.combine_chunks()))
        seen = {path: self._arrow_evidence(path, array) for path, array in arrays.items()}
        types = known.merge(ColumnTypes(seen))
        if not all(_is_simple(path, *types.columns[path]) for path in seen):
            return None
        for path, array in arrays.items():
            kinds, stated = seen[path]
            if Kind.NUMBER in kinds:
                audit.tallies[path].add_values(len(array) - array.null_count, _FLOAT in kinds)
            elif pa.types.is_string(array.type) and stated is None:
                self._count_strings(audit, path, array)
        return types

    def _arrow_evidence(self, path: KeyPath, array: pa.Array) -> Evidence:
        if pa.types.is_nested(array.type):
            return Evidence(Kind.OBJECT if pa.types.is_struct(array.type) else Kind.LIST)
        kinds = _ARROW_KINDS.get(str(array.type), Kind.TEXT)
        if pa.types.is_string(array.type) and _kinds(array[0].as_py(), self.words) != Kind.TEXT:
            missing = cells.is_among(array, self.words).true_count + array.null_count
            kinds = Kind.PLACEHOLDER if missing == len(array) else kinds
        return Evidence(kinds, family(self.stated.get(label(path))))

    # With the standard library

    def _parse(self) -> _Node:
        rows, lines = [], []
        for line, text in enumerate(self.data.splitlines(), self.line):
            if text.strip():
                rows.append(_parse_line(text, self.name, line))
                lines.append(line)
        return _Node((), rows, lines)

    def _under(self, node: _Node, key: str | None) -> _Node:
        """Return the members of objects that have this key or, for None, the items of lists."""
        path, values, lines = node
        if key is None:
            lists = [value if isinstance(value, list) else [] for value in values]
            values = [item for items in lists for item in items]
            lines = [line for items, line in zip(lists, lines) for _ in items]
        else:
            values = [value.get(key) if isinstance(value, dict) else None for value in values]
        if missing := self.options.missing:
            values = [None if value in missing else value for value in values]
        return _Node((*path, key), values, lines)

    def _observe(
        self, node: _Node, known: ColumnTypes, audit: Audit
    ) -> Iterator[tuple[KeyPath, Evidence, TextColumn | None]]:
        """Yield the evidence of a column and of those in it, with any cells of a stated type."""
        path, values, _ = node
        before = known.kinds(path)
        found, text = self._joined_kinds(node, before), None
        stated = None if (found | before) & NESTED else family(self.stated.get(label(path)))
        if stated not in (None, "string"):
            text = self._text(node, stated)
            found = text.observe(before)
        yield path, Evidence(found, stated), text
        if numbers := [value for value in values if isinstance(value, _Number)]:
            audit.tallies[path].add_values(len(numbers), any("." in each for each in numbers))
        if stated != "string" and (strings := [value for value in values if type(value) is str]):
            self._count_strings(audit, path, cells.strings(strings))
        objects = (value for value in values if isinstance(value, dict))
        keys = dict.fromkeys(key for members in objects for key in members)
        for key in [None] if Kind.LIST in found else keys:
            if path or self.columns is None or key in self.columns:
                yield from self._observe(self._under(node, key), known, audit)

    def _joined_kinds(self, node: _Node, known: Kind) -> Kind:
        found, each = Kind.NONE, [_kinds(value, self.words) for value in node.values]
        for kinds in filter(None, dict.fromkeys(each)):
            found = joined(found, kinds)
            place = f"{self.name}, line {node.lines[each.index(kinds)]}"
            if kinds & NESTED and len(node.path) >= _DEEPEST:
                raise SchemaError(f"{place}: {_TOO_DEEP}")
            if _is_mixed(found | known):
                what = {Kind.LIST: "a list", Kind.OBJECT: "an object"}.get(kinds, "a single value")
                raise SchemaError(
                    f"{place}, column {label(node.path)!r}: found {what}, which is not what other "
                    "lines have there. Mend the lines, or leave the column out"
                )
        return found

    def _count_strings(self, audit: Audit, path: KeyPath, strings: pa.Array) -> None:
        def describe(value: str) -> str:
            node = reduce(self._under, path, self._parse())
            values = [None if isinstance(each, _Number) else each for each in node.values]
            return self._text(node._replace(values=values), None).describe_value(value)

        if not (tally := audit.tallies[path]).is_plainly_text:
            tally.add_nulls(strings)
            tally.add_text(strings, describe)

    def _text(self, node: _Node, stated: str | None) -> TextColumn:
        path, values, lines = node
        text = cells.strings(list(map(_spelled, values)))
        if stated not in (None, "string"):
            text = cells.without_missing(text, self.options, stated)
        return TextColumn(
            text, path, stated, self.options, lambda n: f"{self.name}, line {lines[n]}"
        )

    def _build(self, node: _Node, types: ColumnTypes) -> pa.Array:
        path, values, _ = node
        kind, buffers = types.type_of(path), [cells.validity(values)]
        if not pa.types.is_nested(kind):
            return self._text(node, types.columns[path].stated).values(types)
        if pa.types.is_list(kind):
            buffers.append(cells.offsets([len(v) if isinstance(v, list) else 0 for v in values]))
        keys = [None] if pa.types.is_list(kind) else [field.name for field in kind]
        children = [self._build(self._under(node, key), types) for key in keys]
        return pa.Array.from_buffers(kind, len(values), buffers, children=children)
