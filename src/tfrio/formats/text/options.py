"""Define the options for text files. Importing this module loads no other library."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from tfrio.errors import SchemaError, one_of, whole_number

_SWITCHES = ("keep_empty_rows", "keep_totals", "keep_extra_headers")


@dataclass(frozen=True, kw_only=True, repr=False)
class CsvOptions:
    """State what cannot be told from the content of CSV files.

    Attributes:
        delimiter: The character between cells. Comma, semicolon, tab and `|` are detected.
        quote: The character round quoted cells, or `""` if quotes are ordinary text.
        encoding: Any Python codec. UTF-8, UTF-16 and UTF-32 are detected.
        decimal: The decimal mark, `"."` or `","`.
        thousands: The mark between groups of digits: `","`, `"."`, `" "` or `"'"`.
        date_order: `"dmy"` or `"mdy"`, for dates such as 03/04/2024.
        skip_rows: The number of lines above the header.
        names: The column names of a file that has no header.
        missing: The cells that mean "no value" in every column, in place of the usual
            spellings. An empty cell always does.
        keep_empty_rows: True reads a row of empty cells as missing values; False leaves it out.
            Unless it is stated, `convert` leaves such a row out and `write_groups` raises.
        keep_totals: True reads a first or last row such as `Total,60`, or a footnote, as data;
            False leaves it out. Unless it is stated, such a row is an error.
        keep_extra_headers: The same for a row of units under the header, and for a repeat of the
            header, as in files that were joined.
    """

    delimiter: str | None = None
    quote: str = '"'
    encoding: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    date_order: str | None = None
    skip_rows: int | None = None
    names: Sequence[str] | None = None
    missing: Sequence[str] | None = None
    keep_empty_rows: bool | None = None
    keep_totals: bool | None = None
    keep_extra_headers: bool | None = None

    def __repr__(self) -> str:
        shown = {n: v for n, v in asdict(self).items() if v is not None or n not in _SWITCHES}
        return f"CsvOptions({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def __post_init__(self) -> None:
        for field in _SWITCHES:
            if (keep := getattr(self, field)) not in (True, False, None):
                raise TypeError(f"{field} must be True or False, not {keep!r}")
            object.__setattr__(self, field, keep if keep is None else bool(keep))
        if self.delimiter == r"\t":  # as it is typed at a shell
            object.__setattr__(self, "delimiter", "\t")
        one_of("quote", self.quote, '"', "'", "")
        if self.delimiter is not None and not (
            isinstance(self.delimiter, str)
            and len(self.delimiter) == 1
            and self.delimiter.isascii()
            and self.delimiter not in "\0\r\n" + self.quote
        ):
            raise ValueError(
                "delimiter must be one ASCII character other than a quote or a line break, "
                f"not {self.delimiter!r}"
            )
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except LookupError:
                raise ValueError(
                    f"encoding must name a text codec, such as 'cp1252', not {self.encoding!r}"
                ) from None
        if self.decimal is not None:
            one_of("decimal", self.decimal, ".", ",")
        if self.thousands is not None:
            one_of("thousands", self.thousands, *(m for m in ",. '" if m != self.decimal))
        if self.date_order is not None:
            one_of("date_order", self.date_order, "dmy", "mdy")
        if self.skip_rows is not None:
            object.__setattr__(self, "skip_rows", whole_number("skip_rows", self.skip_rows, 0))
        for field in ("names", "missing"):
            given = getattr(self, field)
            if given is not None:
                words = tuple(given.to_pylist() if hasattr(given, "to_pylist") else given)
                if isinstance(given, str) or not all(isinstance(word, str) for word in words):
                    raise TypeError(f"{field} must be a list of strings, not {given!r}")
                object.__setattr__(self, field, tuple(map(str, words)))
        if self.names is not None and not 0 < len(set(self.names) - {""}) == len(self.names):
            raise ValueError(f"names must be distinct and not empty, not {list(self.names)}")


class Settings(NamedTuple):
    """Say how to read every file of one call.

    Attributes:
        columns: The columns to read, in this order. By default, all.
        stated: A dtype name, or "number", for each column whose type is not to be inferred. A
            nested value is named as `parent/child`, and a list's dtype is that of its items.
    """

    options: CsvOptions = CsvOptions()
    columns: Sequence[str] | None = None
    stated: Mapping[str, str] = {}


def identity(options: CsvOptions) -> dict[str, object]:
    """Return the options as a resumable write records them, without switches that do nothing."""
    fields = asdict(replace(options, keep_empty_rows=options.keep_empty_rows or None))
    return {n: value for n, value in fields.items() if value is not None or n not in _SWITCHES}


def option(name: str, value: str = "") -> str:
    """Name an option in a message, for the command's users and Python callers alike."""
    flag = "--" + name.replace("_", "-")
    return f"{flag} {value} (CsvOptions.{name})" if value else f"{flag} (CsvOptions.{name})"


def doubtful_row(problem: str, rows: str) -> SchemaError:
    """Make the error for a row that may or may not be data, which `keep_<rows>` settles."""
    flag = rows.replace("_", "-")
    return SchemaError(
        f"{problem}. Leave such rows out with --drop-{flag} (csv=CsvOptions(keep_{rows}=False)), "
        f"or read them as data with --keep-{flag} (keep_{rows}=True)"
    )


def allow_dropping(options: CsvOptions, rows: str, problem: str) -> None:
    """Raise unless the user has said what to do with such rows."""
    if getattr(options, f"keep_{rows}") is None:
        raise doubtful_row(problem, rows)
