"""Describe a column's cells by flags, and derive its type and format from those."""

from __future__ import annotations

import enum
import re
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa

from tfrio.formats.text.options import option


class Kind(enum.IntFlag):
    """Flag facts about cells. A column has the union of its cells' flags, in any order.

    Resumable writes store the names.
    """

    NONE = 0
    TEXT = enum.auto()
    BOOL = enum.auto()
    NUMBER = enum.auto()
    DATE = enum.auto()
    LIST = enum.auto()
    OBJECT = enum.auto()

    WORD = enum.auto()  # NA, None: missing, unless the column is text
    PLACEHOLDER = enum.auto()  # #DIV/0!, unknown: missing among values, but text by itself
    NAN = enum.auto()  # a float among numbers, missing among dates and booleans

    FRACTION = enum.auto()  # written as a float
    CODE = enum.auto()  # 007: an identifier, unless the user says otherwise
    DOUBTFUL = enum.auto()  # 12E3: a number only in the company of floats
    SPACED = enum.auto()  # 1 234: doubtful too, since it may be a telephone number
    WIDE = enum.auto()  # an integer beyond 2**53, where float64 has gaps
    LONG = enum.auto()  # an integer beyond int64
    POINT = enum.auto()  # 1.5 or 1,234,567: the decimal mark is a point
    COMMA = enum.auto()  # 1,5 or 1.234.567
    ONE_POINT = enum.auto()  # 1.234
    ONE_COMMA = enum.auto()  # 1,234
    SEMICOLONS = enum.auto()  # 1.234 in a kind of file where points often group thousands

    DAY_FIRST = enum.auto()
    MONTH_FIRST = enum.auto()
    EITHER_FIRST = enum.auto()
    TIME = enum.auto()
    ZONED = enum.auto()
    NAIVE = enum.auto()
    NANOS = enum.auto()
    FAR = enum.auto()  # a year that nanoseconds cannot reach


SCALARS = Kind.TEXT | Kind.BOOL | Kind.NUMBER | Kind.DATE
NESTED = Kind.LIST | Kind.OBJECT
AMBIGUOUS = Kind.ONE_POINT | Kind.ONE_COMMA | Kind.EITHER_FIRST

_FAMILIES = {
    "number": "number",
    "uint64": "uint64",
    r"u?int\d*": "int64",
    r"b?float\d*": "float64",
    "bool": "bool",
    "str|string|bytes": "string",
    r"datetime64\[D\]": "date",
    r"datetime64(\[.+\])?": "timestamp",
}
_CONFLICTS = {
    Kind.POINT | Kind.COMMA: "the column mixes decimal points and decimal commas",
    Kind.DAY_FIRST | Kind.MONTH_FIRST: "the column mixes day-first and month-first dates",
    Kind.ZONED | Kind.NAIVE: "the column mixes times with and without a zone",
    Kind.NANOS | Kind.FAR: "nanoseconds reach only from 1678 to 2261",
}


class CellFormat(NamedTuple):
    """Say how to parse a column. `doubt` gives the reason, while the column is ambiguous."""

    type: pa.DataType
    comma: bool = False
    day_first: bool = False
    doubt: str | None = None


@lru_cache(maxsize=256)
def family(stated: str | None) -> str | None:
    """Return the type that a stated dtype is parsed as, such as int64 for int8."""
    if stated is None:
        return None
    for pattern, found in _FAMILIES.items():
        if re.fullmatch(pattern, stated):
            return found
    raise ValueError(f"text cannot be read as {stated!r}; state a number, bool, string or date")


def joined(one: Kind, other: Kind) -> Kind:
    """Unite two sets of kinds. A mixture of scalars is text, which needs no other flags."""
    kinds = one | other
    if Kind.TEXT in kinds or (kinds & SCALARS).bit_count() > 1:
        return Kind.TEXT | kinds & NESTED
    return kinds


@lru_cache(maxsize=4096)
def conflict(kinds: Kind, stated: str | None) -> str | None:
    """Return None if the cells fit the stated family or, without one, any type but text.

    Otherwise the reason, which is empty if a cell is plainly of another type.
    """
    if stated == "string":
        return None
    wanted = {None: SCALARS & ~Kind.TEXT, "bool": Kind.BOOL, "date": Kind.DATE}
    if kinds & SCALARS & ~wanted.get("date" if stated == "timestamp" else stated, Kind.NUMBER):
        return ""
    for pair, problem in _CONFLICTS.items():
        if pair in kinds:
            return problem
    if stated in (None, "number"):
        if Kind.LONG in kinds:
            return "an integer is too long for int64"
        if Kind.WIDE in kinds and _is_float(kinds, Kind.COMMA in kinds):
            return "the column mixes decimals with integers that float64 would change"
    return None


@lru_cache(maxsize=4096)
def cell_format(kinds: Kind, stated: str | None, marks: Kind = Kind.NONE) -> CellFormat:
    """Choose how to parse a column. `marks` are the decimal marks seen in other columns."""
    if stated == "string" or (stated is None and _is_text(kinds)):
        return CellFormat(pa.string())
    if stated == "bool" or Kind.BOOL in kinds:
        return CellFormat(pa.bool_())
    if stated in ("date", "timestamp") or Kind.DATE in kinds:
        return _date_format(kinds, stated)
    if stated in (None, "number") and not kinds & (Kind.NUMBER | Kind.NAN):
        return CellFormat(pa.null())
    comma = _decimal_comma(kinds, marks)
    if stated in (None, "number"):
        stated = "float64" if _is_float(kinds, bool(comma)) else "int64"
        if Kind.WIDE in kinds and stated == "float64":
            comma = None  # only other columns say that 1,234 is a decimal, and this one objects
    if comma is None:
        doubt = f"could have a decimal mark or a thousands mark; say which with {option('decimal')}"
        return CellFormat(pa.type_for_alias(stated), doubt=doubt)
    return CellFormat(pa.type_for_alias(stated), comma=comma)


def _is_text(kinds: Kind) -> bool:
    doubtful = Kind.DOUBTFUL in kinds and not kinds & (Kind.FRACTION | Kind.ONE_POINT)
    if Kind.PLACEHOLDER in kinds and not kinds & SCALARS:
        return True
    return doubtful or Kind.CODE in kinds or conflict(kinds, None) is not None


def _is_float(kinds: Kind, comma: bool) -> bool:
    decimals = Kind.ONE_COMMA if comma else Kind.ONE_POINT
    return bool(kinds & (Kind.FRACTION | Kind.NAN | Kind.DOUBTFUL | decimals))


def _decimal_comma(kinds: Kind, marks: Kind) -> bool | None:
    if kinds & (Kind.POINT | Kind.COMMA) or not kinds & AMBIGUOUS:
        return Kind.COMMA in kinds
    if not kinds & (Kind.ONE_COMMA | Kind.SEMICOLONS):
        return None if marks == Kind.COMMA else False
    return {Kind.POINT: False, Kind.COMMA: True}.get(marks)


def _date_format(kinds: Kind, stated: str | None) -> CellFormat:
    if stated == "date" or (stated is None and Kind.TIME not in kinds):
        found = pa.date32()
    else:
        unit = "ns" if Kind.NANOS in kinds else "us"
        found = pa.timestamp(unit, "UTC" if Kind.ZONED in kinds else None)
    if Kind.EITHER_FIRST in kinds and not kinds & (Kind.DAY_FIRST | Kind.MONTH_FIRST):
        doubt = f"could be day first or month first; say dmy or mdy with {option('date_order')}"
        return CellFormat(found, doubt=doubt)
    return CellFormat(found, day_first=Kind.DAY_FIRST in kinds)
