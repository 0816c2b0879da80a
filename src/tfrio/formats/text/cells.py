"""Classifying and parsing whole columns of text cells, with Arrow's kernels."""

from __future__ import annotations

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrio.formats.text.arrays import strings
from tfrio.formats.text.dates import calendar_kinds, date_kinds, to_dates
from tfrio.formats.text.kinds import CellFormat, Kind, joined
from tfrio.formats.text.numbers import number_kinds, size_kinds, to_numbers
from tfrio.formats.text.options import CsvOptions

SPACES = " \t\u00a0\u3000"
# Missing in any column.
MARKERS = ("N/A", "n/a", "#N/A", "<NA>", "NULL", r"\N")
# Missing, in any letter case, in a column that is not text: NA is also a country.
_SIGNS = ("-", "--", "\u2013", "\u2014", ".", "?")
_WORDS = ("na", "n/a", "n.a.", "#n/a", "#na", "null", "none", "nil", "nat", "missing", *_SIGNS)
_NANS = ("nan", "-nan", "+nan")
_TRUE = ("true", "t", "yes", "y", "1", "1.0")
_FALSE = ("false", "f", "no", "n", "0", "0.0")

_NINES = bytes.maketrans(b"012345678", b"9" * 9)
_NULL = pa.nulls(1, pa.string())[0]
_LONGEST_VALUE = 400
_EXTREME = re.compile(r"\d{16}|[eE]\+?\d{3}")


def without_missing(cells: pa.Array, options: CsvOptions, stated: str | None) -> pa.Array:
    """The cells, with nulls for those that are missing whatever the column's type."""
    usual = () if stated == "string" else MARKERS
    return _without(cells, cells, ("", *(usual if options.missing is None else options.missing)))


@lru_cache(maxsize=8192)
def shape_kinds(shape: str, options: CsvOptions, dated: bool = False) -> Kind:
    """The kinds of every cell of a shape (see `_shapes`). `dated` rules out numbers."""
    lower = shape.lower()
    if not shape or (lower in _WORDS and options.missing is None):
        return Kind.WORD
    if lower in _NANS:
        return Kind.NAN
    if lower in ("true", "false"):
        return Kind.BOOL
    number = Kind.NONE if dated else number_kinds(shape, options)
    return number or date_kinds(shape, options) or Kind.TEXT


def kinds_of(cells: pa.Array, options: CsvOptions, stated: str | None) -> Kind:
    """The kinds of these cells."""
    if stated == "string":
        return Kind.TEXT
    if cells.null_count == len(cells):
        return Kind.NONE
    if stated == "bool":
        return Kind.BOOL | Kind.WORD  # which spellings will do is left to `convert`
    cells = _tidy(cells)
    kinds = Kind.NONE
    shapes = []
    for scalar in _shapes(cells):
        shape = scalar.as_py()
        if len(shape) > _LONGEST_VALUE:
            return Kind.TEXT
        found = shape_kinds(shape, options, stated in ("date", "timestamp"))
        kinds = joined(kinds, found)
        if kinds == Kind.TEXT:
            return kinds
        if found not in (Kind.WORD, Kind.NAN):
            shapes.append(shape)
    if Kind.DATE in kinds:
        return joined(kinds, calendar_kinds(_values(cells, kinds, False), shapes, kinds))
    if any(map(_EXTREME.search, shapes)):
        return joined(kinds, size_kinds(cells))
    return kinds


def convert(cells: pa.Array, kinds: Kind, format: CellFormat) -> pa.Array:
    """Parse cells of these kinds. Raises ValueError if one does not fit a stated type."""
    if pa.types.is_string(format.type):
        return cells
    if format.doubt or pa.types.is_null(format.type):
        return pa.nulls(len(cells), format.type)
    cells = _values(_tidy(cells), kinds, pa.types.is_floating(format.type))
    if pa.types.is_boolean(format.type):
        lower = pc.ascii_lower(cells)
        index = pc.index_in(lower, value_set=_value_set(_TRUE + _FALSE))
        words = _value_set(("true",) * len(_TRUE) + ("false",) * len(_FALSE))
        values = words.cast(format.type).take(index)
        if values.null_count > _without(cells, lower, _NANS).null_count:
            raise ValueError("not a boolean")
        return values
    if pa.types.is_temporal(format.type):
        return to_dates(cells, format)
    return to_numbers(cells, format)


def _tidy(cells: pa.Array) -> pa.Array:
    data = cells.buffers()[2]
    raw = b"" if data is None else data.to_pybytes()
    if not raw.isascii():
        return pc.replace_substring(pc.utf8_trim(cells, SPACES), "\u2212", "-")
    return pc.ascii_trim(cells, " \t") if b" " in raw or b"\t" in raw else cells


def _values(cells: pa.Array, kinds: Kind, keep_nan: bool) -> pa.Array:
    """The cells of a column that is not text, with nulls for words such as NA."""
    words: tuple[str, ...] = ("", *_WORDS) if Kind.WORD in kinds else ()
    words += _NANS if Kind.NAN in kinds and not keep_nan else ()
    return _without(cells, pc.ascii_lower(cells), words) if words else cells


def _without(cells: pa.Array, keys: pa.Array, words: tuple[str, ...]) -> pa.Array:
    found = pc.is_in(keys, value_set=_value_set(words))
    return pc.if_else(found, _NULL, cells) if found.true_count else cells


@lru_cache(maxsize=64)
def _value_set(words: tuple[str, ...]) -> pa.Array:
    return strings(words)


def _shapes(cells: pa.Array) -> pa.Array:
    """The distinct cells with every digit but a leading zero replaced by 9.

    `12.5`, `73.1` and `007` have the shapes `99.9` and `099`. A column has few, so Python can
    classify them one by one.
    """
    valid, offsets, data = cells.buffers()
    raw = np.frombuffer(data.to_pybytes() + b"  ", np.uint8)
    shaped = np.frombuffer(bytearray(raw).translate(_NINES), np.uint8)
    starts = np.frombuffer(offsets, np.int32, len(cells), cells.offset * 4)
    starts = starts + ((raw[starts] == ord("-")) | (raw[starts] == ord("+")))
    shaped[starts[raw[starts] == ord("0")]] = ord("0")
    buffers = [valid, offsets, pa.py_buffer(shaped)]
    shapes = pa.Array.from_buffers(pa.string(), len(cells), buffers, offset=cells.offset)
    return shapes.unique().drop_null()
