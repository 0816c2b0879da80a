"""A short cut for small, plain CSV files, where finding the layout costs more than parsing.

One regular expression proves that a file has no cell that adds to what is known of its columns,
and none that Arrow would read differently. Arrow then parses it straight into those types.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

import pyarrow as pa
from pyarrow import csv

from tfrio.formats.text.cells import MARKERS
from tfrio.formats.text.column_types import Column, ColumnTypes
from tfrio.formats.text.header import is_name
from tfrio.formats.text.kinds import Kind, conflict, family

_NAME = rb"[A-Za-z_][\w.:/()-]*+(?: [\w.:/()-]++)*+"
_HEAD = re.compile(rb"(%s(?:,%s)++)\r?\n(?=([^\r\n]*+))" % (_NAME, _NAME))
_INTEGER = rb"-?+[1-9]\d{0,14}+|0"
_DECIMAL = rb"-?+(?:[1-9]\d{0,14}+|0)\.\d{1,20}+(?:e-\d\d)?+"
_DATE = rb"(?:19|20)\d\d-\d\d-\d\d"
# Printable ASCII without quotes, delimiters of any dialect, or spaces at its ends.
_TEXT = rb"[!#-+\--:<-{}~]++(?: ++[!#-+\--:<-{}~]++)*+"
_DAY = Kind.DATE | Kind.NAIVE
_FIRST_CELL = re.compile(b"(%s)|(%s)" % (_INTEGER, _DATE))

_READ = csv.ReadOptions(use_threads=False)
_PARSE = csv.ParseOptions(quote_char=False)


def read_clean(
    data: bytes, columns: Sequence[str] | None, stated: Mapping[str, str], known: ColumnTypes
) -> tuple[pa.Table, ColumnTypes] | None:
    """What `read_csv` gives with default options, or None if the file is not plain enough."""
    head = _HEAD.match(data)
    if head is None or len(data) >= _READ.block_size:
        return None
    first = () if known.columns else tuple(map(_first_kinds, head[2].split(b",")))
    wanted = None if columns is None else tuple(columns)
    plan = _plan(head[1], first, wanted, tuple(stated.items()), known)
    if plan is None or not plan[0].fullmatch(data, head.end()):
        return None
    try:
        table = csv.read_csv(pa.BufferReader(data), _READ, _PARSE, plan[1])
    except pa.ArrowInvalid:  # a day that no calendar has
        return None
    return table, known if known.columns else plan[2]


def read_clean_together(
    files: Sequence[bytes], columns: Sequence[str], stated: Mapping[str, str], known: ColumnTypes
) -> tuple[pa.Table, ColumnTypes, list[int]] | None:
    """Plain files with one header as one table, and each one's rows: one call costs far less."""
    header = files[0][: files[0].find(b"\n") + 1]
    if sum(map(len, files)) >= _READ.block_size or not all(f.startswith(header) for f in files):
        return None
    bodies = [file[len(header) :] + b"\n" * (file[-1:] != b"\n") for file in files]
    found = read_clean(b"".join([header, *bodies]), columns, stated, known) if header else None
    return found and (*found, [body.count(b"\n") for body in bodies])


def _first_kinds(cell: bytes) -> Kind | None:
    found = _FIRST_CELL.fullmatch(cell)
    return None if found is None else Kind.NUMBER if found[1] else _DAY


@lru_cache(maxsize=128)
def _plan(
    header: bytes,
    first: tuple[Kind | None, ...],
    columns: tuple[str, ...] | None,
    stated: tuple[tuple[str, str], ...],
    known: ColumnTypes,
) -> tuple[re.Pattern[bytes], csv.ConvertOptions, ColumnTypes] | None:
    names = header.decode().split(",")
    wanted = names if columns is None else list(dict.fromkeys(columns))
    if len(set(names)) < len(names) or not all(map(is_name, names)):
        return None
    if not wanted or not set(wanted) <= set(names):
        return None
    families = {name: family(dict(stated).get(name)) for name in wanted}
    if first:
        seen = dict(zip(names, first))
        known = ColumnTypes(
            {(n,): Column(kinds, families[n]) for n in wanted if (kinds := seen.get(n))}
        )
    cells = dict.fromkeys(names, _TEXT)
    for name in wanted:
        column = known.columns.get((name,))
        if column is None or column.stated != families[name]:
            return None
        cell = _cell_pattern(column, known.readings[name,].type)
        if cell is None or known.readings[name,].doubt or known.readings[name,].comma:
            return None
        cells[name] = cell
    row = b",".join(b"(?:%s|)" % cell for cell in cells.values())
    convert = csv.ConvertOptions(
        column_types={name: known.readings[name,].type for name in wanted},
        include_columns=wanted,
        null_values=[""],
        strings_can_be_null=True,
        true_values=[],
        false_values=[],
    )
    # Empty rows are left out, and a row of totals gets a warning.
    special = rb",*+(?:[\r\n]|\Z)|(?i:total|grand )"
    return re.compile(rb"(?:(?!%s)%s(?:\r?\n|\Z))++" % (special, row)), convert, known


def _cell_pattern(column: Column, type: pa.DataType) -> bytes | None:
    """The cells that add nothing to a column's kinds, and that Arrow reads as `convert` does."""
    kinds, stated = column
    if stated and (stated == "bool" or conflict(kinds, stated) is not None):
        return None
    if Kind.TEXT in kinds:
        markers = "|".join(map(re.escape, MARKERS)).encode()
        return rb"(?!(?:%s)(?:[,\r\n]|\Z))%s" % (markers, _TEXT)
    if _DAY in kinds and pa.types.is_temporal(type):
        return _DATE
    if Kind.NUMBER | Kind.FRACTION | Kind.POINT in kinds and pa.types.is_floating(type):
        unseen = b"" if Kind.ONE_POINT in kinds else rb"(?!-?[1-9]\d{0,2}\.\d{3}(?!\d))"
        return b"%s%s|%s" % (unseen, _DECIMAL, _INTEGER)
    if Kind.NUMBER in kinds and type in (pa.int64(), pa.float64()):
        return _INTEGER
    return None
