"""Dates and times as people write them. Arrow parses ISO 8601; the rest is respelled as that."""

from __future__ import annotations

import datetime
import re
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from tfrio.formats.text.arrays import strings
from tfrio.formats.text.kinds import CellFormat, Kind, joined
from tfrio.formats.text.options import CsvOptions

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


def _parts(cell: str) -> dict[str, str] | None:
    for form in _FORMS:
        if found := form.fullmatch(cell):
            parts = found.groupdict("")
            month = parts.get("month", "1")
            return parts if month.isdigit() or month.lower() in _MONTHS else None
    return None


def date_kinds(shape: str, options: CsvOptions) -> Kind:
    """The kinds of a cell of this shape if it is a date, and otherwise none."""
    parts = _parts(shape)
    # 01/02/03 has three readings and no century, and 1.2.10 may be a version.
    if parts is None or (len(parts["year"]) == 2 and options.date_order is None):
        return Kind.NONE
    kinds = Kind.DATE | (Kind.ZONED if parts["zone"] else Kind.NAIVE)
    if "one" in parts and options.date_order is not None:
        kinds |= Kind.DAY_FIRST if options.date_order == "dmy" else Kind.MONTH_FIRST
    if len(parts["part"]) > 6:
        kinds |= Kind.NANOS
    return kinds | Kind.TIME if parts["hour"] else kinds


def calendar_kinds(cells: pa.Array, shapes: list[str], seen: Kind) -> Kind:
    """The kinds that depend on the digits: whether the dates exist, and if the day is first."""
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
    for found in {_calendar_kinds(cell, given) for cell in cells.unique().drop_null().to_pylist()}:
        kinds = joined(kinds, found)
    return kinds


@lru_cache(maxsize=4096)
def _calendar_kinds(cell: str, given: Kind) -> Kind:
    parts = _parts(cell)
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


def to_dates(cells: pa.Array, format: CellFormat) -> pa.Array:
    """Parse cells that are known to be dates. Raises ValueError if one does not fit."""
    try:
        return cells.cast(format.type)
    except pa.ArrowInvalid:
        coded = cells.dictionary_encode()
    spelled = [_to_iso(_parts(cell), format.day_first) for cell in coded.dictionary.to_pylist()]
    if pa.types.is_date(format.type):
        # Any time but midnight stays, and fails the cast.
        spelled = [re.sub(r" 00:00:00(\.0+)?(Z|\+0+)?$", "", iso) for iso in spelled]
    return strings(spelled).cast(format.type).take(coded.indices)
