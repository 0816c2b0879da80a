"""Check the first pass over text files for stray cells among values, and count the nulls."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from tfrio.errors import SchemaError, warn
from tfrio.formats.text.cells import CODE, NO_VALUE, is_among, is_real_date, kinds_of, strings
from tfrio.formats.text.column_types import ColumnTypes, KeyPath, TextColumn, label
from tfrio.formats.text.kinds import Kind
from tfrio.formats.text.options import CsvOptions, option

_NUMBER = r"^ *[-+]?(?:0|0?[.,][0-9]+|[1-9][0-9.,]*)(?:[eE][-+]?[0-9]+)? *$"
_DAY = (
    r"\d{4}[-/]\d\d?[-/]\d\d?|(?:\d\d?[-/.]\d\d?[-/.]|\d\d?[- ]\pL{3,9}[- ]|\pL{3,9} \d\d?, )\d{4}"
)
_DATE = rf"^ *(?:{_DAY})(?:[T ]\d\d?:.*)? *$"
# A number with a currency, a unit or some other sign, in other digits, or in JSON's quotes.
_FIGURE = r"\p{Nd}(?:[\p{Nd}., \x{ff0c}\x{ff0e}]*\p{Nd})?"
_SIGNS = r"[\p{S}\p{P}\p{Z}]*"
_DECORATED = (
    rf"^(?:{_SIGNS}|[A-Z]{{3}} |[a-z]+\.? |[A-Z]{{1,2}}\$ ?){_FIGURE}{_SIGNS}$"
    rf"|^{_SIGNS}{_FIGURE}(?:[ \x{{b0}}]+\pL{{1,3}}|[kmc]?[gm]|k|ms|[kKMG]B)$"
    rf"|^{_SIGNS}[0-9]+\.[0-9]+\pL{{1,3}}$"
)
_MEASURED = Kind.FRACTION | Kind.ONE_POINT | Kind.ONE_COMMA | Kind.DATE
# The kinds that turn a column of nothing but numbers into text.
_OBSTACLES = {
    Kind.POINT | Kind.COMMA: "has another decimal mark than the numbers above it. Mend the cells",
    Kind.SPACED: "could be a number or a code. Read such cells with " + option("thousands", "' '"),
}
_MOSTLY = 0.9
_PLAINLY_TEXT = 10_000  # this many more strays than values, and counting stops
_MOST_SHOWN = 5


@dataclasses.dataclass
class Tally:
    """Count one column's cells. A value is a number or a date; a stray is any other text."""

    null_words: tuple[str, ...]
    values: int = 0
    strays: int = 0
    nulls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    is_measured: bool = False  # it has decimals or dates
    all_decorated: bool = True
    has_codes: bool = False
    describe_stray: Callable[[], str] = str
    obstacle: str | None = None

    @property
    def is_plainly_text(self) -> bool:
        """Whether the column has so much text that it needs no more counting."""
        return self.strays > self.values + _PLAINLY_TEXT

    def add_values(self, count: int, is_measured: bool) -> None:
        """Count numbers or dates."""
        self.values += count
        self.is_measured |= is_measured

    def add_nulls(self, cells: pa.Array) -> None:
        """Count the words for a missing value among some cells."""
        for entry in cells.filter(is_among(cells, self.null_words)).value_counts().to_pylist():
            if word := entry["values"].strip():
                self.nulls[word] += entry["counts"]

    def add_text(self, cells: pa.Array, describe: Callable[[str], str]) -> None:
        """Count cells that are not values. `describe` gives one and its place."""
        strays = cells.filter(pc.invert(is_among(cells, (*self.null_words, "nan")))).drop_null()
        if len(strays) and not self.strays:
            first = strays[0].as_py()
            self.describe_stray = lambda: describe(first)  # which is slow, and seldom needed
        self.strays += len(strays)
        if len(strays) and not self.is_plainly_text:
            decorated = _matching(strays, _DECORATED)
            self.all_decorated &= not decorated.false_count
            codes = pc.and_not(_matching(strays, f"^(?:{CODE})$"), decorated)
            codes = pc.or_(codes, _matching(strays, r"^ *0[0-9]"))
            self.has_codes |= bool(pc.and_not(codes, _matching(strays, _DATE)).true_count)

    def add_csv(self, cells: TextColumn, written: pa.Array, before: Kind, kinds: Kind) -> None:
        """Count a block of CSV cells, given the column's kinds before and after that block."""
        text, options = cells.text, cells.options
        if Kind.TEXT in kinds:
            if not self.is_plainly_text:
                is_date = _matching(text, _DATE)
                real = list(filter(is_real_date, text.filter(is_date).unique().to_pylist()))
                is_number = pc.and_not(_matching(text, _NUMBER), is_date)
                is_value = pc.or_(is_number, pc.is_in(text, value_set=strings(real)))
                is_measured = bool(real or _matching(text.filter(is_number), "[.,]").true_count)
                self.add_values(is_value.true_count, is_measured)
                self.add_text(text.filter(pc.invert(is_value)), cells.describe_value)
            return
        found = next(
            (flags for flags in _OBSTACLES if flags in kinds and flags not in before), None
        )
        if found and not cells.stated:
            row = cells.first(lambda some: found in before | kinds_of(some, options, None))
            self.obstacle = f"{cells.describe(row)} {_OBSTACLES[found]}"
        if kinds & (Kind.NUMBER | Kind.DATE) and Kind.CODE not in kinds:
            self.add_values(len(text) - text.null_count, bool(kinds & _MEASURED))
        has_markers = text.null_count and _size(text) < _size(written)
        if options.missing is None and (has_markers or kinds & (Kind.WORD | Kind.PLACEHOLDER)):
            self.add_nulls(written)

    def check_text(self, name: str, kinds: Kind) -> None:
        """Raise if a column that is to be text is so only because of a few cells."""
        as_text = f"schema={{{name!r}: 'string'}}"
        if self.obstacle and Kind.NUMBER in kinds:
            raise SchemaError(f"{self.obstacle}, or keep them as text with {as_text}")
        total = self.values + self.strays
        share = self.values / max(total, 1)
        # Whole numbers mix with words as categories do, but measurements do not.
        is_measured = self.all_decorated or (self.is_measured and share > 0.5)
        if self.strays and share >= (0.5 if is_measured else _MOSTLY) and not self.has_codes:
            raise SchemaError(
                f"{self.describe_stray()} is not a plain number or date, as {self.values:,} of the "
                f"column's {total:,} cells are. State its type ({as_text} keeps it as text), or "
                f"list all the cells that mean no value with {option('missing')}"
            )


def _matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, pattern)


def _size(cells: pa.Array) -> int:
    return int(pc.sum(pc.binary_length(cells), min_count=0).as_py())


class Audit:
    """Collect counts over all the files of a call, so that `finish` raises or warns only once."""

    def __init__(self, options: CsvOptions) -> None:
        words = NO_VALUE if options.missing is None else ("",)
        self.tallies = collections.defaultdict[KeyPath, Tally](lambda: Tally(words))
        self.empty_rows: list[str] = []  # each file's first that is left out above data

    def finish(self, types: ColumnTypes) -> None:
        """Raise if a column is ambiguous, or has strays among its values. Then give warnings."""
        types.check()
        total, nulls = 0, []
        for path, tally in self.tallies.items():
            if pa.types.is_string(types.formats[path].type):
                tally.check_text(label(path), types.kinds(path))
            else:
                total += tally.nulls.total()
                nulls += [
                    f"{n:,} of {w!r} in {label(path)!r}" for w, n in tally.nulls.most_common()
                ]
        if nulls:
            shown = ", ".join(nulls[:_MOST_SHOWN]) + ", and others" * (len(nulls) > _MOST_SHOWN)
            warn(f"cells that are read as null, {total:,} in all: {shown}")
        if self.empty_rows:
            others = len(self.empty_rows) - 1
            warn(
                f"{self.empty_rows[0]}: rows of empty cells are left out"
                + f", as in {others:,} more of the files" * bool(others)
                + f"; {option('keep_empty_rows')} reads them as missing values"
            )
