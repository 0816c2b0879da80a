"""Whether a line above the header is a title, or the header itself with data below it.

`Prices,` above `item,price` has the same form as `name,` above `ann,red`. Taking the second for a
title would lose a row, so the signs of a title are counted, and too few of them are an error.
"""

from __future__ import annotations

from collections.abc import Sequence

from tfrio.formats.text.rows import Record


def is_comment(row: Record) -> bool:
    """Whether a row starts with `#`."""
    return row.cells[0].startswith("#")


def could_head(row: Record, header: Record, is_adjacent: bool, is_typed: bool) -> bool:
    """Whether a row above `header` has the form of a header for the same columns."""
    width = len(header.cells)
    if width == 1 and is_comment(row):
        return len(row.cells) == 1 and len(_words(row.cells[0])) == 1
    if len(row.cells) == width:
        return any(row.cells)
    # R leaves out the name of the index, and editors strip a tab from the end of a line.
    is_short = len(row.cells) == width - 1 and all(row.cells) and not is_comment(row)
    return is_short and is_adjacent and (width > 2 or (not is_typed and _is_plain_name(row)))


def title_signs(
    row: Record, header: Record, text: bytes, is_set_off: bool, values: Sequence[int]
) -> int:
    """How much speaks for `row` being a title: under 1 is too little, and over 1 is clear.

    Args:
        row: A row that could be the header.
        header: The later row that is taken for it.
        text: What the rows were cut from.
        is_set_off: Whether an empty row lies above `header`.
        values: For each column, the number of values under its name; 0 if there is text too.
    """
    several_typed = sum(map(bool, values)) > 1
    signs = is_set_off + (sum(values) > 2) + (several_typed and bool(values[0]))
    is_padded = len(row.cells) > 1 and not any(row.cells[1:])
    if is_prose(row, header, text):
        signs += 1
    elif (is_comment(row) or _is_plain_name(row)) and not (is_padded and is_set_off):
        signs -= 1
    # One stray word among numbers, under a name of two words, looks just the same.
    return signs if is_set_off or several_typed else min(signs, 1)


def is_prose(row: Record, other: Record, text: bytes) -> bool:
    """Whether a row is worded as a title or remark, and not as `other` is."""
    words = _words(row.cells[0])
    if len(words) > 2 or ":" in row.cells[0]:
        return True
    if not is_comment(row):
        return row.cells[0][:1].isupper() and (len(words) > 1 or other.cells[0][:1].islower())
    if len(row.cells) == 1 or not any(row.cells[1:]):
        return row.cells[0].startswith("# ")
    return b", " in text[row.start : row.end] and b", " not in text[other.start : other.end]


def _words(cell: str) -> list[str]:
    return cell.lstrip("#").split()


def _is_plain_name(row: Record) -> bool:
    return next(filter(None, row.cells))[0].islower()
