"""Classifying and parsing whole columns of text cells, with Arrow's kernels."""

from __future__ import annotations

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrio.formats.text.arrays import strings
from tfrio.formats.text.dates import calendar_kinds, date_kinds, to_dates
from tfrio.formats.text.kinds import SCALARS, CellFormat, Kind, joined
from tfrio.formats.text.numbers import number_kinds, size_kinds, to_numbers
from tfrio.formats.text.options import CsvOptions

SPACES = " \t\u00a0\u3000"
# Missing in any column.
MARKERS = ("N/A", "n/a", "#N/A", "<NA>", "NULL", r"\N")
# Missing, in any letter case, in a column that is not text: NA is also a country.
_SIGNS = ("-", "--", "\u2013", "\u2014", ".", "?")
_WORDS = ("na", "n/a", "n.a.", "#n/a", "#na", "null", "none", "nil", "nat", "missing", *_SIGNS)
# Missing, in any letter case, among numbers, dates or booleans. The errors are a spreadsheet's.
_ERRORS = "div/0! value! ref! name? num! null! spill! calc! error! wert! nv"
_PLACEHOLDERS = (
    *(f"#{error}" for error in _ERRORS.split()),
    *("unknown", "undefined", "not available", "no data", "n.d.", "n.a", "tbd", "(null)"),
    *("<na>", r"\n", "---", "..", "..."),
)
_NANS = ("nan", "-nan", "+nan")
NO_VALUE = ("", *_WORDS, *_PLACEHOLDERS)
_TRUE = ("true", "t", "yes", "y", "1", "1.0")
_FALSE = ("false", "f", "no", "n", "0", "0.0")
# Text that belongs with numbers in a column of codes: 7B, V45.81, 12-3, X.
CODE = r"[A-Za-z]|(?:[A-Za-z]+[-_.]?\d|\d+[A-Za-z]|\d+[-/_:]\d|\d+\.\d+\.\d)[\w./:-]*"

_NINES = bytes.maketrans(b"012345678", b"9" * 9)
_TEXT_NINES = str.maketrans("12345678", "9" * 8)
_ANY_DATE = CsvOptions(date_order="dmy")
_NULL = pa.nulls(1, pa.string())[0]
_LONGEST_VALUE = 400
_EXTREME = re.compile(r"\d{16}|[eE]\+?\d{3}")


def without_missing(cells: pa.Array, options: CsvOptions, stated: str | None) -> pa.Array:
    """The cells, with nulls for those that are missing whatever the column's type."""
    usual = () if stated == "string" else MARKERS
    if stated in ("int64", "uint64", "float64"):
        cells = _plain_numbers(cells, options)
    return _without(cells, cells, ("", *(usual if options.missing is None else options.missing)))


@lru_cache(maxsize=8192)
def shape_kinds(shape: str, options: CsvOptions, dated: bool = False) -> Kind:
    """The kinds of every cell of a shape (see `_shapes`). `dated` rules out numbers."""
    lower = shape.lower()
    if not shape or (lower in _WORDS and options.missing is None):
        return Kind.WORD
    if lower.replace("/9!", "/0!") in _PLACEHOLDERS and options.missing is None:
        return Kind.PLACEHOLDER
    if lower in _NANS:
        return Kind.NAN
    if lower in ("true", "false"):
        return Kind.BOOL
    number = Kind.NONE if dated else number_kinds(shape, options)
    return number or date_kinds(shape, options) or Kind.TEXT


def scalar_kind(cell: str) -> Kind:
    """Classify one cell as text, a number, a date or a boolean, or as none if it is missing."""
    if cell in MARKERS:
        return Kind.NONE
    return shape_kinds(cell[:100].strip(SPACES).translate(_TEXT_NINES), _ANY_DATE) & SCALARS


def is_name(cell: str) -> bool:
    """Return whether a cell is text, as a column's name is."""
    return scalar_kind(cell) == Kind.TEXT


def is_value(cell: str) -> bool:
    """Return whether a cell is a number, a date or a boolean."""
    return scalar_kind(cell) not in (Kind.NONE, Kind.TEXT)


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
        if found not in (Kind.WORD, Kind.PLACEHOLDER, Kind.NAN):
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


def is_among(cells: pa.Array, words: tuple[str, ...]) -> pa.Array:
    """Test which cells are one of these lower-case words, in any case and with any padding."""
    return pc.is_in(pc.ascii_lower(_tidy(cells)), value_set=_value_set(words))


def _raw(cells: pa.Array) -> bytes:
    data = cells.buffers()[2]
    return b"" if data is None else bytes(data.to_pybytes())


def _plain_numbers(cells: pa.Array, options: CsvOptions) -> pa.Array:
    """Remove currency signs and narrow full-width digits, in a column stated to hold numbers."""
    raw = _raw(cells)
    if raw.isascii() and b"$" not in raw:
        return cells
    cells = _without(cells, cells, tuple(options.missing or ()))
    for narrow in "0123456789.,+-" if b"\xef\xbc" in raw else "":
        cells = pc.replace_substring(cells, chr(ord(narrow) + 0xFEE0), narrow)
    return pc.replace_substring_regex(cells, r"^([-+]?)\p{Sc} ?|[ \x{a0}]?\p{Sc}$", r"\1")


def _tidy(cells: pa.Array) -> pa.Array:
    raw = _raw(cells)
    if not raw.isascii():
        return pc.replace_substring(pc.utf8_trim(cells, SPACES), "\u2212", "-")
    return pc.ascii_trim(cells, " \t") if b" " in raw or b"\t" in raw else cells


def _values(cells: pa.Array, kinds: Kind, keep_nan: bool) -> pa.Array:
    """The cells of a column that is not text, with nulls for words such as NA."""
    words: tuple[str, ...] = NO_VALUE if kinds & (Kind.WORD | Kind.PLACEHOLDER) else ()
    words += _NANS if kinds & (Kind.NAN | Kind.PLACEHOLDER) and not keep_nan else ()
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
