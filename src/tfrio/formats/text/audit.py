"""Check the first pass over text files for stray cells among values, and count the nulls."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from tfrio.errors import SchemaError, warn
from tfrio.formats.text.cells import CODE, NO_VALUE, is_among
from tfrio.formats.text.column_types import ColumnTypes, KeyPath, label
from tfrio.formats.text.kinds import Kind
from tfrio.formats.text.options import CsvOptions, option

# A number with a currency, a unit or some other sign, in other digits, or in JSON's quotes.
_FIGURE = r"\p{Nd}(?:[\p{Nd}., \x{ff0c}\x{ff0e}]*\p{Nd})?"
_SIGNS = r"[\p{S}\p{P}\p{Z}]*"
_DECORATED = (
    rf"^(?:{_SIGNS}|[A-Z]{{3}} |[a-z]+\.? |[A-Z]{{1,2}}\$ ?){_FIGURE}{_SIGNS}$"
    rf"|^{_SIGNS}{_FIGURE}(?:[ \x{{b0}}]+\pL{{1,3}}|[kmc]?[gm]|k|ms|[kKMG]B)$"
    rf"|^{_SIGNS}[0-9]+\.[0-9]+\pL{{1,3}}$"
)
_MOSTLY = 0.9
_PLAINLY_TEXT = 10_000  # this many more strays than values, and counting stops
_MOST_SHOWN = 5


@dataclasses.dataclass
class _Tally:
    """Count one column's cells. A value is a number or a date; a stray is any other text."""

    values: int = 0
    strays: int = 0
    is_measured: bool = False  # it has decimals or dates
    all_decorated: bool = True
    has_codes: bool = False
    describe_first: Callable[[], str] = str


class Audit:
    """Collect counts over all the files of a call, so that `finish` raises or warns only once."""

    def __init__(self, options: CsvOptions) -> None:
        self._words = NO_VALUE if options.missing is None else ("",)
        self._tallies = collections.defaultdict[KeyPath, _Tally](_Tally)
        self._nulls = collections.defaultdict[KeyPath, collections.Counter[str]](
            collections.Counter
        )
        self.mixed_marks: dict[KeyPath, str] = {}  # the cell that brings a second decimal mark
        self.empty_rows: list[str] = []  # each file's first that is left out above data

    def is_plainly_text(self, path: KeyPath) -> bool:
        """Return whether a column has so much text that it needs no more counting."""
        tally = self._tallies[path]
        return tally.strays > tally.values + _PLAINLY_TEXT

    def add_values(self, path: KeyPath, count: int, is_measured: bool) -> None:
        """Count a column's numbers or dates."""
        self._tallies[path].values += count
        self._tallies[path].is_measured |= is_measured

    def add_nulls(self, path: KeyPath, cells: pa.Array) -> None:
        """Count the words for a missing value among some cells."""
        for entry in cells.filter(is_among(cells, self._words)).value_counts().to_pylist():
            if word := entry["values"].strip():
                self._nulls[path][word] += entry["counts"]

    def add_text(self, path: KeyPath, cells: pa.Array, describe: Callable[[str], str]) -> None:
        """Count a column's cells that are not values. `describe` gives one and its place."""
        strays = cells.filter(pc.invert(is_among(cells, (*self._words, "nan")))).drop_null()
        if not len(strays):
            return
        tally = self._tallies[path]
        if not tally.strays:
            first = strays[0].as_py()
            tally.describe_first = lambda: describe(first)  # which is slow, and seldom needed
        tally.strays += len(strays)
        if not self.is_plainly_text(path):
            decorated = pc.match_substring_regex(strays, _DECORATED)
            tally.all_decorated &= not decorated.false_count
            codes = pc.and_not(pc.match_substring_regex(strays, f"^(?:{CODE})$"), decorated)
            padded = pc.match_substring_regex(strays, r"^ *0[0-9]")
            tally.has_codes |= bool(codes.true_count or padded.true_count)

    def finish(self, types: ColumnTypes) -> None:
        """Raise if a column of numbers is text because of a few cells. Then give the warnings."""
        types.check()
        for path, cell in self.mixed_marks.items():
            if Kind.NUMBER in types.kinds(path):
                raise SchemaError(
                    f"{cell} has another decimal mark than the numbers above it. Mend the cells, "
                    f"or keep them as text with schema={{{label(path)!r}: 'string'}}"
                )
        for path, tally in self._tallies.items():
            share = tally.values / max(tally.values + tally.strays, 1)
            # Whole numbers mix with words as categories do, but measurements do not.
            is_measured = tally.all_decorated or (tally.is_measured and share > 0.5)
            is_numeric = share >= (0.5 if is_measured else _MOSTLY) and not tally.has_codes
            if tally.strays and is_numeric and pa.types.is_string(types.formats[path].type):
                name = label(path)
                raise SchemaError(
                    f"{tally.describe_first()} is not a plain number or date, as {tally.values:,} "
                    f"of the column's {tally.values + tally.strays:,} cells are. State its type "
                    f"(schema={{{name!r}: 'string'}} keeps it as text), or list all the cells that "
                    f"mean no value with {option('missing')}"
                )
        counts = [
            (count, f"{count:,} of {word!r} in {label(path)!r}")
            for path, words in self._nulls.items()
            if not pa.types.is_string(types.formats[path].type)
            for word, count in words.most_common()
        ]
        if counts:
            total, shown = sum(c for c, _ in counts), [text for _, text in counts[:_MOST_SHOWN]]
            more = ", and others" * (len(counts) > _MOST_SHOWN)
            warn(f"cells that are read as null, {total:,} in all: {', '.join(shown)}{more}")
        if self.empty_rows:
            others = len(self.empty_rows) - 1
            warn(
                f"{self.empty_rows[0]}: rows of empty cells are left out"
                + f", as in {others:,} more of the files" * bool(others)
                + f"; {option('keep_empty_rows')} reads them as missing values"
            )
