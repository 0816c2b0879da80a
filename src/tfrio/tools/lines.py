"""Write Arrow batches as lines of JSON or CSV, a column at a time."""

from __future__ import annotations

import base64
import contextlib
import json
import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from tfrio.errors import warn
from tfrio.parallel import thread_map

_TEXT = pa.large_string()
_BARE = re.compile(r"[\w/]+")  # a name that needs no quotes
# What a spreadsheet takes for a formula. East Asian versions take the wide forms too.
_FORMULA = "^(?:[\t\r\n]|[ \t\r\n]*[-=+@\uff0d\uff1d\uff0b\uff20])"


def _text(value: str) -> pa.Scalar:
    return pa.scalar(value, _TEXT)


def _joined(*pieces: pa.Array | str) -> pa.Array:
    """Concatenate text row by row. The result is null where any piece is."""
    arguments = [_text(piece) if isinstance(piece, str) else piece for piece in pieces]
    return pc.binary_join_element_wise(*arguments, _text(""))


def _plain(array: pa.Array, as_base64: bool) -> pa.Array:
    """Format single values as text, with no quotes."""
    kind = array.type
    if types.is_binary(kind) and as_base64:
        values = array.to_pylist()
        return pa.array([v if v is None else base64.b64encode(v).decode() for v in values], _TEXT)
    if types.is_floating(kind):
        text = (array.cast(pa.float32()) if types.is_float16(kind) else array).cast(_TEXT)
        # A whole float keeps its point, so that it is read back as a float.
        text = pc.if_else(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-")), _joined(text, ".0"), text)
        if pc.all(pc.is_finite(array.cast(pa.float64()))).as_py():
            return text
        text = pc.replace_substring_regex(text, "^-?nan$", "NaN")
        return pc.replace_substring(text, "inf", "Infinity")
    if types.is_duration(kind):
        array = array.cast(pa.int64())
    elif types.is_timestamp(kind):
        text = array.cast(pa.timestamp(kind.unit)).cast(_TEXT)
        return _joined(pc.replace_substring(text, " ", "T"), "Z" if kind.tz else "")
    return array.cast(_TEXT)


def _is_number(kind: pa.DataType) -> bool:
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_duration)
    return any(test(kind) for test in tests)


def _json(array: pa.Array, as_base64: bool) -> pa.Array:
    """Format each value as JSON. Nulls stay nulls."""
    kind = array.type
    if types.is_struct(kind):
        members = [_json(member, as_base64) for member in array.flatten()]
        text = _objects([field.name for field in kind], members)
        return pc.if_else(array.is_valid(), text, pa.scalar(None, _TEXT))
    if types.is_nested(kind):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))
        lists = pa.LargeListArray.from_arrays(offsets, _json(array.flatten(), as_base64))
        text = _joined("[", pc.binary_join(lists, _text(",")), "]")
        return pc.if_else(array.is_valid(), text, pa.scalar(None, _TEXT))
    text = _plain(array, as_base64)
    if _is_number(kind):
        return text
    text = pc.replace_substring(pc.replace_substring(text, "\\", "\\\\"), '"', '\\"')
    if pc.any(pc.match_substring_regex(text, r"[\x00-\x1f]")).as_py():
        for control in map(chr, range(32)):
            text = pc.replace_substring(text, control, json.dumps(control)[1:-1])
    return _joined('"', text, '"')


def _objects(names: Sequence[str], members: Sequence[pa.Array]) -> pa.Array:
    pieces: list[pa.Array | str] = []
    for name, member in zip(names, members):
        key = json.dumps(name, ensure_ascii=False)
        pieces += [f"{',' if pieces else '{'}{key}:", member.fill_null(_text("null"))]
    return _joined(*pieces, "}")


def _csv_lines(
    batch: pa.RecordBatch, binary: Container[str], delimiter: str, exact: bool
) -> tuple[pa.Array, int]:
    """Return a line for each row, and how many cells were guarded against formulas.

    Text is always quoted, which tells an empty string from a null. Lists are JSON.
    """
    pieces: list[pa.Array | str] = []
    guarded = 0
    for name, column in zip(batch.schema.names, batch.columns):
        is_nested = types.is_nested(column.type)
        is_text = types.is_string(column.type) or types.is_binary(column.type)
        text = (_json if is_nested else _plain)(column, name in binary)
        if is_text and not exact:
            risky = pc.match_substring_regex(text, _FORMULA)
            if count := pc.sum(risky).as_py():
                text, guarded = pc.if_else(risky, _joined("'", text), text), guarded + count
        if is_text or is_nested:
            text = _joined('"', pc.replace_substring(text, '"', '""'), '"')
        # Readers pass over blank lines, so the null of a lone column has to be spelled.
        null = "" if batch.num_columns > 1 else "NULL" if is_text else '""'
        pieces += [text.fill_null(_text(null)), delimiter]
    return _joined(*pieces[:-1], "\n"), guarded


def write_lines(
    write: Callable[[Any], object],
    names: Sequence[str],
    batches: Iterator[pa.RecordBatch],
    kind: str,
    binary: Sequence[str],
    exact: bool,
    workers: int,
) -> None:
    """Write "jsonl", "csv" or "tsv". The columns in `binary` are written in base64."""
    delimiter, guarded = "\t" if kind == "tsv" else ",", 0
    if kind != "jsonl":
        heads = [name if exact or not re.match(_FORMULA, name) else "'" + name for name in names]
        cells = (n if _BARE.fullmatch(n) else '"' + n.replace('"', '""') + '"' for n in heads)
        write(f"{delimiter.join(cells)}\n".encode())
        guarded = sum(a != b for a, b in zip(names, heads))

    def render(batch: pa.RecordBatch) -> tuple[pa.Array, int]:
        if kind != "jsonl":
            return _csv_lines(batch, binary, delimiter, exact)
        members = [_json(column, name in binary) for name, column in zip(names, batch.columns)]
        return _joined(_objects(names, members), "\n"), 0

    with contextlib.closing(thread_map(render, batches, workers)) as rendered:
        for lines, count in rendered:
            offsets = np.frombuffer(lines.buffers()[1], np.int64, len(lines) + 1, 8 * lines.offset)
            write(memoryview(lines.buffers()[2])[offsets[0] : offsets[-1]].cast("B"))
            guarded += count
    if binary:
        warn(f"{', '.join(map(repr, binary))} is not text, and is written in base64")
    if guarded:
        warn(
            f"guarded {guarded:,} cell{'s' * (guarded > 1)} with a leading ', since a spreadsheet "
            "would run such text as a formula; pass exact=True to write it unchanged"
        )
