"""Numbers as people write them."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from tfrio.formats.text.arrays import strings
from tfrio.formats.text.kinds import CellFormat, Kind
from tfrio.formats.text.options import CsvOptions

_SPACES = " \u00a0\u202f\u2009"
_APOSTROPHES = "'\u2019"


@cache
def _pattern(decimal: str, thousands: str | None) -> re.Pattern[str]:
    other = "." if decimal == "," else ","
    marks = {None: other + _SPACES + _APOSTROPHES, " ": _SPACES, "'": _APOSTROPHES}
    return re.compile(
        rf"[+-]?(?=[{decimal}]?\d)"
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<mark>[{marks.get(thousands, thousands)}])"
        r"\d{3}(?:(?P=mark)\d{3}){0,3}"
        r"|[1-9]\d?(?:,\d\d){1,5},\d{3}(?=\.|$)|\d*)"  # lakhs and crores
        rf"(?P<fraction>[{decimal}]\d*)?(?P<exponent>[eE][+-]?\d+)?",
        re.ASCII,
    )


def number_kinds(shape: str, options: CsvOptions) -> Kind:
    """The kinds of a cell of this shape if it is a number, and otherwise none."""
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
        kinds |= Kind.DOUBTFUL
    else:
        telephone = shape[0] == "+" and len(whole) > 6 and whole.isdigit()
        address = whole.count(".") == 3 and given is None
        kinds |= Kind.CODE if telephone or address else Kind.NONE
    return kinds | Kind.CODE if whole[:1] == "0" and len(whole) > 1 else kinds


def size_kinds(cells: pa.Array) -> Kind:
    """The kinds that depend on the digits: too large for int64 or float64."""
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


def to_numbers(cells: pa.Array, format: CellFormat) -> pa.Array:
    """Parse cells that are known to be numbers. Raises ValueError if one does not fit."""
    if not format.comma:
        try:
            return cells.cast(format.type)
        except pa.ArrowInvalid:
            pass
    grouping = ("." if format.comma else ",") + _SPACES + _APOSTROPHES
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
