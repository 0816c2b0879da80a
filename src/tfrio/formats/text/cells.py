"""Classify and parse whole columns of text cells: numbers and dates as people write them."""

from __future__ import annotations

import datetime
import math
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import cache, lru_cache
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrio.formats.text.kinds import SCALARS, CellFormat, Kind, joined
from tfrio.formats.text.options import CsvOptions

SPACES = " \t\u00a0\u3000"
# Missing in any column.
MARKERS = ("N/A", "n/a", "#N/A", "<NA>", "NULL", r"\N")
# Missing, in any letter case, in a column that is not text: NA is also a country.
_SIGNS = ("-", "--", "\u2013", "\u2014", ".", "?")
_WORDS = ("na", "n/a", "n.a.", "#n/a", "#na", "null", "none", "nil", "nat", "missing", *_SIGNS)
# Missing, in any letter case, among numbers, dates or booleans.
_PLACEHOLDERS = (
    *("#error!", "unknown", "undefined", "not available", "not applicable", "no data", "tbd"),
    *("n.d.", "n/d", "n.a", "(null)", "<na>", r"\n", "---", "..", "..."),
)
# A spreadsheet's errors, in any language: #DIV/0!, #NOM?, #NV, Err:502. All count as "#error!".
_ERROR = r"^(?:#[^ #]{2,12}[!?]|#nv|#{4,}|err:[0-9]{3})$"
_NANS = ("nan", "-nan", "+nan")
NO_VALUE = ("", *_WORDS, *_PLACEHOLDERS)
_TRUE = ("true", "t", "yes", "y", "1", "1.0")
_FALSE = ("false", "f", "no", "n", "0", "0.0")
# Text that belongs with numbers in a column of codes: 7B, V45.81, 12-3, X.
CODE = r"[A-Za-z]|(?:[A-Za-z]+[-_.]?\d|\d+[A-Za-z]|\d+[-/_:]\d|\d+\.\d+\.\d)[\w./:-]*"

NINES = bytes.maketrans(b"012345678", b"9" * 9)
_TEXT_NINES = str.maketrans("12345678", "9" * 8)
_ANY_DATE = CsvOptions(date_order="dmy")
_NULL = pa.nulls(1, pa.string())[0]
_LONGEST_VALUE = 400
_EXTREME = re.compile(r"\d{16}|[eE]\+?\d{3}")

_GROUPING_SPACES = " \u00a0\u202f\u2009"
_APOSTROPHES = "'\u2019"

_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, month in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (month, month[:3], month[:4])
}
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<part>\d{1,9}))?)?"
    r"(?:[ \u202f]?(?P<half>[ap])m)? ?(?P<zone>Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?)?"
)
_FORMS = [
    re.compile(date + _TIME, re.ASCII | re.IGNORECASE)
    for date in (
        r"(?P<year>\d{4})(?P<gap>[-/.])(?P<month>\d\d?)(?P=gap)(?P<day>\d\d?)",
        r"(?P<one>\d\d?)(?P<gap>[-/.])(?P<other>\d\d?)(?P=gap)(?P<year>\d{4}|\d\d)",
        r"(?P<day>\d\d?)\.?[- /]?(?P<month>[a-z]{3,9})\.?[- /]?(?P<year>\d{4}|\d\d)",
        r"(?P<month>[a-z]{3,9})\.? (?P<day>\d\d?),? (?P<year>\d{4})",
        r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)",  # a number, unless stated to be a date
    )
]
_ISO = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d(:?\d\d)?)?)?")


def without_missing(cells: pa.Array, options: CsvOptions, stated: str | None) -> pa.Array:
    """Replace by null the cells that are missing whatever the column's type."""
    usual = () if stated == "string" else MARKERS
    if stated in ("int64", "uint64", "float64"):
        cells = _plain_numbers(cells, options)
    return _without(cells, cells, ("", *(usual if options.missing is None else options.missing)))


@lru_cache(maxsize=8192)
def _shape_kinds(shape: str, options: CsvOptions, dated: bool = False) -> Kind:
    """Classify every cell of one shape, such as `99.9`. `dated` rules out numbers."""
    lower = shape.lower()
    if not shape or (lower in _WORDS and options.missing is None):
        return Kind.WORD
    if as_word(shape) in _PLACEHOLDERS and options.missing is None:
        return Kind.PLACEHOLDER
    if lower in _NANS:
        return Kind.NAN
    if lower in ("true", "false"):
        return Kind.BOOL
    number = Kind.NONE if dated else _number_kinds(shape, options)
    return number or _date_kinds(shape, options) or Kind.TEXT


def scalar_kind(cell: str) -> Kind:
    """Classify one cell as text, a number, a date or a boolean, or as none if it is missing."""
    if cell in MARKERS:
        return Kind.NONE
    return _shape_kinds(cell[:100].strip(SPACES).translate(_TEXT_NINES), _ANY_DATE) & SCALARS


def is_name(cell: str) -> bool:
    """Return whether a cell is text, as a column's name is."""
    return scalar_kind(cell) == Kind.TEXT


def is_real_date(cell: str) -> bool:
    """Return whether a cell is a date that exists, in either order of day and month."""
    return _day_kinds(cell.strip(SPACES), Kind.NONE) != Kind.TEXT


def is_value(cell: str) -> bool:
    """Return whether a cell is a number, a date or a boolean."""
    return scalar_kind(cell) not in (Kind.NONE, Kind.TEXT)


def kinds_of(cells: pa.Array, options: CsvOptions, stated: str | None) -> Kind:
    """Return the union of these cells' kinds."""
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
        found = _shape_kinds(shape, options, stated in ("date", "timestamp"))
        kinds = joined(kinds, found)
        if kinds == Kind.TEXT:
            return kinds
        if found not in (Kind.WORD, Kind.PLACEHOLDER, Kind.NAN):
            shapes.append(shape)
    if Kind.DATE in kinds:
        return joined(kinds, _calendar_kinds(_values(cells, kinds, False), shapes, kinds))
    if any(map(_EXTREME.search, shapes)):
        return joined(kinds, _size_kinds(cells))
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
        return _to_dates(cells, format)
    return _to_numbers(cells, format)


def as_word(cell: str) -> str:
    """Spell a cell as the lists of words do: in lower case, unpadded, and with one error."""
    word = cell.strip(SPACES).lower()
    return re.sub(_ERROR, "#error!", word) if word.startswith(("#", "err:")) else word


def _as_words(cells: pa.Array) -> pa.Array:
    """Apply `as_word` to cells that are already unpadded."""
    raw = _raw(words := pc.ascii_lower(cells))
    has_errors = b"#" in raw or b"err:" in raw
    return pc.replace_substring_regex(words, _ERROR, "#error!") if has_errors else words


def is_among(cells: pa.Array, words: tuple[str, ...]) -> pa.Array:
    """Test which cells are one of these words, as `as_word` spells them."""
    return pc.is_in(_as_words(_tidy(cells)), value_set=_value_set(words))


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
    """Replace words such as NA by null, in a column that is not text."""
    words: tuple[str, ...] = NO_VALUE if kinds & (Kind.WORD | Kind.PLACEHOLDER) else ()
    words += _NANS if kinds & (Kind.NAN | Kind.PLACEHOLDER) and not keep_nan else ()
    return _without(cells, _as_words(cells), words) if words else cells


def _without(cells: pa.Array, keys: pa.Array, words: tuple[str, ...]) -> pa.Array:
    found = pc.is_in(keys, value_set=_value_set(words))
    return pc.if_else(found, _NULL, cells) if found.true_count else cells


def _shapes(cells: pa.Array) -> pa.Array:
    """Return the distinct cells, with every digit but a leading zero replaced by 9.

    `12.5`, `73.1` and `007` have the shapes `99.9` and `099`. A column has few, so Python can
    classify them one by one.
    """
    valid, offsets, data = cells.buffers()
    raw = np.frombuffer(data.to_pybytes() + b"  ", np.uint8)
    shaped = np.frombuffer(bytearray(raw).translate(NINES), np.uint8)
    starts = np.frombuffer(offsets, np.int32, len(cells), cells.offset * 4)
    starts = starts + ((raw[starts] == ord("-")) | (raw[starts] == ord("+")))
    shaped[starts[raw[starts] == ord("0")]] = ord("0")
    buffers = [valid, offsets, pa.py_buffer(shaped)]
    shapes = pa.Array.from_buffers(pa.string(), len(cells), buffers, offset=cells.offset)
    return shapes.unique().drop_null()


@cache
def _pattern(decimal: str, thousands: str | None) -> re.Pattern[str]:
    other = "." if decimal == "," else ","
    marks = {
        None: other + _GROUPING_SPACES + _APOSTROPHES,
        " ": _GROUPING_SPACES,
        "'": _APOSTROPHES,
    }
    return re.compile(
        rf"[+-]?(?=[{decimal}]?\d)"
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<mark>[{marks.get(thousands, thousands)}])"
        r"\d{3}(?:(?P=mark)\d{3}){0,3}"
        r"|[1-9]\d?(?:,\d\d){1,5},\d{3}(?=\.|$)|\d*)"  # lakhs and crores
        rf"(?P<fraction>[{decimal}]\d*)?(?P<exponent>[eE][+-]?\d+)?",
        re.ASCII,
    )


def _number_kinds(shape: str, options: CsvOptions) -> Kind:
    """Classify a shape as a number, or return `NONE` if it is not one."""
    if re.fullmatch(r"[+-]?inf(inity)?", shape, re.IGNORECASE | re.ASCII):
        return Kind.NUMBER | Kind.FRACTION
    given = options.decimal or {",": ".", ".": ","}.get(options.thousands or "")
    point, comma = (
        _pattern(mark, options.thousands).fullmatch(shape) if given in (None, mark) else None
        for mark in ".,"
    )
    if comma and "," in comma["whole"]:
        comma = None
    found = point or comma
    if found is None:
        return Kind.NONE
    kinds = Kind.NUMBER
    whole, fraction, exponent = found.group("whole", "fraction", "exponent")
    if "." in shape or "," in shape:
        if point and comma:
            kinds |= Kind.ONE_POINT if "." in shape else Kind.ONE_COMMA
            return kinds | Kind.FRACTION if exponent else kinds
        kinds |= Kind.POINT if point else Kind.COMMA
    if fraction or (exponent and exponent[1] in "+-"):
        kinds |= Kind.FRACTION
    elif exponent or (found["mark"] == " " and options.thousands is None):
        kinds |= Kind.DOUBTFUL if exponent else Kind.DOUBTFUL | Kind.SPACED
    else:
        telephone = shape[0] == "+" and len(whole) > 6 and whole.isdigit()
        address = whole.count(".") == 3 and given is None
        kinds |= Kind.CODE if telephone or address else Kind.NONE
    return kinds | Kind.CODE if whole[:1] == "0" and len(whole) > 1 else kinds


def _size_kinds(cells: pa.Array) -> Kind:
    """Flag the numbers that are too large for int64 or float64."""
    kinds = Kind.NONE
    large = cells.filter(pc.match_substring_regex(cells, r"^[+-]?\d{16,}$"))
    if len(large):
        try:
            ends = pc.min_max(pc.ascii_ltrim(large, "+").cast(pa.int64())).as_py()
        except pa.ArrowInvalid:
            kinds = Kind.LONG | Kind.WIDE
        else:
            kinds = Kind.WIDE if max(ends["max"], -ends["min"]) > 2**53 else kinds
    huge = cells.filter(pc.match_substring_regex(cells, r"[eE]\+?\d{3}|^[+-]?\d{200}"))
    for cell in huge.to_pylist():
        # Whichever of its marks is the decimal one, it is the last.
        if math.isinf(float(re.sub(r"[^\w.,+-]|[.,](?=.*[.,])", "", cell).replace(",", "."))):
            return Kind.TEXT
    return kinds


def _to_numbers(cells: pa.Array, format: CellFormat) -> pa.Array:
    """Parse cells that are known to be numbers. Raises ValueError if one does not fit."""
    if not format.comma:
        try:
            return cells.cast(format.type)
        except pa.ArrowInvalid:
            pass
    grouping = ("." if format.comma else ",") + _GROUPING_SPACES + _APOSTROPHES
    cells = pc.replace_substring_regex(cells, rf"^\+|[{grouping}]", "")
    cells = pc.replace_substring(cells, ",", ".")
    if pa.types.is_floating(format.type):
        return cells.cast(format.type)
    try:
        return pc.replace_substring_regex(cells, r"\.0*$", "").cast(format.type)
    except pa.ArrowInvalid:
        return strings([cell and _whole(cell) for cell in cells.to_pylist()]).cast(format.type)


def _whole(cell: str) -> str:
    try:
        value = Decimal(cell)
        if value.is_finite() and value == int(value):
            return str(int(value))
    except ArithmeticError:  # an exponent of twenty digits
        pass
    raise ValueError(cell)


def _date_parts(cell: str) -> dict[str, str] | None:
    for form in _FORMS:
        if found := form.fullmatch(cell):
            parts = found.groupdict("")
            month = parts.get("month", "1")
            return parts if month.isdigit() or month.lower() in _MONTHS else None
    return None


def _date_kinds(shape: str, options: CsvOptions) -> Kind:
    """Classify a shape as a date, or return `NONE` if it is not one."""
    parts = _date_parts(shape)
    # 01/02/03 has three readings and no century, and 1.2.10 may be a version.
    if parts is None or (len(parts["year"]) == 2 and options.date_order is None):
        return Kind.NONE
    kinds = Kind.DATE | (Kind.ZONED if parts["zone"] else Kind.NAIVE)
    if "one" in parts and options.date_order is not None:
        kinds |= Kind.DAY_FIRST if options.date_order == "dmy" else Kind.MONTH_FIRST
    if len(parts["part"]) > 6:
        kinds |= Kind.NANOS
    return kinds | Kind.TIME if parts["hour"] else kinds


def _calendar_kinds(cells: pa.Array, shapes: list[str], seen: Kind) -> Kind:
    """Check from the digits whether the dates exist, and whether the day comes first."""
    if all(map(_ISO.fullmatch, shapes)):
        try:
            cells.cast(pa.timestamp("us", "UTC" if Kind.ZONED in seen else None))
        except pa.ArrowInvalid:
            pass
        else:
            # ISO dates sort as text, so the two ends speak for the rest.
            cells = strings(list(pc.min_max(cells).as_py().values()))
    given = seen & (Kind.DAY_FIRST | Kind.MONTH_FIRST)
    kinds = Kind.NONE
    for found in {_day_kinds(cell, given) for cell in cells.unique().drop_null().to_pylist()}:
        kinds = joined(kinds, found)
    return kinds


@lru_cache(maxsize=4096)
def _day_kinds(cell: str, given: Kind) -> Kind:
    parts = _date_parts(cell)
    if parts is None:
        return Kind.TEXT
    kinds = given
    if "one" in parts and not given:
        one, other = int(parts["one"]), int(parts["other"])
        if max(one, other) > 12:
            kinds = Kind.DAY_FIRST if one > 12 else Kind.MONTH_FIRST
        elif one != other:
            kinds = Kind.EITHER_FIRST
    try:
        iso = _to_iso(parts, Kind.DAY_FIRST in kinds)
    except ValueError:
        return Kind.TEXT
    return kinds if "1678" <= iso < "2262" else kinds | Kind.FAR


def _to_iso(parts: dict[str, str] | None, day_first: bool) -> str:
    if parts is None:
        raise ValueError("not a date")
    if "one" in parts:
        day, month = (parts["one"], parts["other"])[:: 1 if day_first else -1]
    else:
        day, month = parts["day"], parts["month"]
    year = int(parts["year"])
    if len(parts["year"]) == 2:
        year += 2000 if year < 69 else 1900
    hour, minute, second = (int(parts[unit] or 0) for unit in ("hour", "minute", "second"))
    if parts["half"]:
        if not 1 <= hour <= 12:
            raise ValueError("not an hour")
        hour = hour % 12 + (12 if parts["half"] in "pP" else 0)
    zone = "Z" if parts["zone"].isalpha() else parts["zone"].replace(":", "")
    if zone[1:3] > "23" or zone[3:] > "59":
        raise ValueError("not an offset")
    number = _MONTHS.get(month.lower()) or int(month)
    moment = datetime.datetime(year, number, int(day), hour, minute, second)
    return f"{moment}{'.' if parts['part'] else ''}{parts['part']}{zone}"


def _to_dates(cells: pa.Array, format: CellFormat) -> pa.Array:
    """Parse cells that are known to be dates. Raises ValueError if one does not fit."""
    try:
        return cells.cast(format.type)
    except pa.ArrowInvalid:
        coded = cells.dictionary_encode()
    spelled = [
        _to_iso(_date_parts(cell), format.day_first) for cell in coded.dictionary.to_pylist()
    ]
    if pa.types.is_date(format.type):
        # Any time but midnight stays, and fails the cast.
        spelled = [re.sub(r" 00:00:00(\.0+)?(Z|\+0+)?$", "", iso) for iso in spelled]
    return strings(spelled).cast(format.type).take(coded.indices)


def validity(values: Sequence[object]) -> pa.Buffer:
    """Build Arrow's bitmap of the values that are not None."""
    present = np.array([value is not None for value in values], bool)
    return pa.py_buffer(np.packbits(present, bitorder="little"))


def offsets(lengths: Sequence[int]) -> pa.Buffer:
    """Build Arrow's offsets for strings or lists of these lengths."""
    return pa.py_buffer(np.array([0, *accumulate(lengths)], np.int32))


def strings(values: Sequence[str | None]) -> pa.Array:
    """Build a string array from buffers, since `pa.array` would import pandas."""
    parts = [value.encode() if value else b"" for value in values]
    buffers = [validity(values), offsets(list(map(len, parts))), pa.py_buffer(b"".join(parts))]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)


_value_set = lru_cache(maxsize=64)(strings)  # of a tuple of words
