"""Find the rows of totals and the notes that a spreadsheet or a report adds to its table."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tfrio.formats.text import cells
from tfrio.formats.text.cells import is_name, is_value
from tfrio.formats.text.kinds import Kind, cell_format
from tfrio.formats.text.options import CsvOptions

_TOTAL = re.compile(
    r"(?:(?:grand |sub-? ?)?totals?|sum|summe|gesamt|totaal|totale|\u0438\u0442\u043e\u0433\u043e"
    r"|\u5408[\u8ba1\u8a08]|[\u03a3\u2211])(?: ?\(.*\))? ?:?",
    re.IGNORECASE,
)
_OTHER_SUMMARY = re.compile(
    r"\b(?:average|avg|mean|median|count|min|max|all|overall)\b:?", re.IGNORECASE
)
SUBTOTAL = re.compile(r"sub-? ?totals?:?", re.IGNORECASE)
_SUBTOTAL_LINE = re.compile(rb'\n[ \t",;|]*+(?i:sub-? ?total)')
_FIGURES = b'0123456789.,;:|+-"\t\r\n '
_FOOTER_ROWS = 30
_GLANCED_ROWS = 4


def may_have_subtotal(text: bytes) -> bool:
    """Cheaply test whether any of these lines could have the label `SUBTOTAL`."""
    return (b"b" in text or b"B" in text) and bool(_SUBTOTAL_LINE.search(b"\n" + text))


def total_label(row: Sequence[str], labels: re.Pattern[str] = _TOTAL) -> str | None:
    """Return a row's label, if the row is a label such as `Total` and some figures."""
    label, *figures = [cell for cell in row if cell] or [""]
    return label if labels.fullmatch(label) and any(map(is_value, figures)) else None


def is_lone_total(row: Sequence[str], text: bytes) -> bool:
    """Return whether a row is a total, and not a category that comes again in the table's text."""
    return (label := total_label(row)) is not None and text.count(label.encode()) == 1


def may_have_footer(text: bytes, delimiter: str) -> bool:
    """Cheaply test whether `footer_start` could find anything in these lines."""
    lines = text.rsplit(b"\n", _GLANCED_ROWS)[-_GLANCED_ROWS:]
    mark = delimiter.encode()
    labels = [line.partition(mark)[0].strip(b' "\r') for line in lines]
    is_bare = not lines[-1].partition(mark)[2].strip(mark + b' "\r')
    if not all(labels) or (is_bare and is_name(labels[-1].decode())):
        return True  # a row has no label, or the last is a note
    if not (footer := b"\n".join(lines)).translate(None, _FIGURES):
        return False
    is_mixed = len({is_value(label.decode()) for label in labels}) > 1
    return is_mixed or _names_a_summary(footer.decode())


def footer_start(
    columns: Sequence[pa.Array], before: Sequence[pa.Array] | None, options: CsvOptions
) -> int | None:
    """Return the first of a file's last rows that are not data, if there is one.

    Args:
        columns: The file's last block.
        before: The block before that, if there is one.
    """
    last = list(zip(*(column[-_FOOTER_ROWS:].to_pylist() for column in columns)))
    start = None
    for index, row in zip(range(len(columns[0]) - 1, -1, -1), reversed(last)):
        label, *figures = [cell for cell in row if cell] or [""]
        place, has_figures = row.index(label), any(map(is_value, figures))
        # Under names, "Average" may be one more. Under dates or numbers it cannot be.
        is_foreign = is_name(label) and is_value(last[0][place])
        is_summary = _TOTAL.fullmatch(label) or (is_foreign and _OTHER_SUMMARY.fullmatch(label))
        may_be_sum = (last[0][0] and not row[0]) or is_foreign or _names_a_summary(label)
        if is_summary and has_figures:
            # A label that comes again and again, as in men, women and total, is a category.
            if cells.is_among(columns[place], (label.lower(),)).true_count < 2:
                start = index
        elif is_foreign and row[0] and not figures and not re.fullmatch(cells.CODE, label):
            start = index  # such as "Source: the shop"
        elif may_be_sum and any(
            _is_sum(column[: index + 1], before and before[number], options)
            for number, column in enumerate(columns)
            if is_value(row[number])
        ):
            start = index
        elif figures and not _OTHER_SUMMARY.fullmatch(label):
            break
    return start


def _names_a_summary(text: str) -> bool:
    return bool(_TOTAL.search(text) or _OTHER_SUMMARY.search(text))


def _is_sum(column: pa.Array, before: pa.Array | None, options: CsvOptions) -> bool:
    """Return whether a column's last cell could be the sum of all the cells above it."""
    whole = column if before is None else pa.concat_arrays([before, column])
    text = cells.without_missing(whole, options, "float64")
    kinds = cells.kinds_of(text, options, "float64")
    if Kind.NUMBER not in kinds:
        return False
    try:
        values = cells.convert(text, kinds, cell_format(kinds, "float64", Kind.POINT)).to_pylist()
    except ValueError:
        return False
    above = np.array([value for value in values[:-1] if value and math.isfinite(value)])
    total = values[-1]
    if total is None or len(above) < 2:
        return False
    slack = 1e-3 * abs(total) * (above % 1).any()  # decimals are often shown rounded
    # Earlier blocks are gone, but they can only have added to a sum of positive numbers.
    is_partial = before is not None and above.min() > 0
    return bool(abs(total - above.sum()) <= slack or (is_partial and total > above.sum()))
