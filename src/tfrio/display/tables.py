"""Plain text in columns."""

from __future__ import annotations

from collections.abc import Sequence

from rich.cells import cell_len

from tfrio.display.values import printable

_GAP = "  "


def _widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(cell_len, column)) for column in zip(*rows)]


def width(rows: Sequence[Sequence[str]]) -> int:
    """The columns of a terminal that `aligned` would fill."""
    return sum(_widths(rows)) + len(_GAP) * (len(rows[0]) - 1)


def aligned(rows: Sequence[Sequence[str]], right: Sequence[bool] = ()) -> list[str]:
    """A line for each row. `right` says which columns line up on the right."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths, lines = _widths(rows), []
    for row in rows:
        pads = [" " * (size - cell_len(cell)) for cell, size in zip(row, widths)]
        sides = zip(row, pads, right or [False] * len(row))
        lines.append(_GAP.join(p + c if flush else c + p for c, p, flush in sides).rstrip())
    return lines
