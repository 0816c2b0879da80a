"""Finds the series in a view: the stretches of records that windows may slide over."""

from __future__ import annotations

import numpy as np

from tfrio.columns.column import Column, concat
from tfrio.columns.to_numpy import detached, plain_values, to_rows
from tfrio.reading import random_access
from tfrio.reading.views import View
from tfrio.schema.ragged import Array, take_rows
from tfrio.training.orders.window_shapes import WindowShape


def changes(column: Column) -> Array:
    """Mark each row after the first that differs from the one before. NaN equals NaN."""
    values = plain_values(column).reshape(len(column), column.width)
    before, after = values[:-1], values[1:]
    changed = ((before != after) & ((before == before) | (after == after))).any(axis=1)
    valid = column.valid
    return np.asarray(changed if valid is None else changed | (valid[:-1] != valid[1:]))


def series_of(view: View, shape: WindowShape) -> tuple[Array | range, Array]:
    """Return the numbers of a view's records, series after series, and where each series starts.

    A series ends at a gap in the view, a change of key and, unless `across_files`, a new file.
    """
    if shape.across_files and shape.by:
        return _series_by_key(view, shape.by)
    numbers = view.numbers()
    file_starts = view.reader.numbering.firsts[: 0 if shape.across_files else None]
    if isinstance(numbers, range) and numbers.step == 1:
        breaks = file_starts - numbers.start
    else:
        listed = random_access.as_array(numbers)
        breaks = np.flatnonzero((np.diff(listed) != 1) | np.isin(listed[1:], file_starts)) + 1
    edges = np.concatenate([[0, len(numbers)], breaks, _key_changes(view, shape.by)])
    return numbers, np.unique(edges.clip(0, len(numbers)))


def _key_changes(view: View, by: tuple[str, ...]) -> Array:
    """Find the positions of the records whose key differs from that of the record before."""
    found, first = [np.zeros(0, np.int64)], 0  # the position of the first row in `keys`
    last: dict[str, Column] = {}
    for columns in view.decoded(by) if by else ():
        keys = {name: detached(column) for name, column in columns.items()}
        keys = {name: concat([last[name], c]) if last else c for name, c in keys.items()}
        found += [first + 1 + np.flatnonzero(changes(column)) for column in keys.values()]
        rows = len(keys[by[0]])
        last, first = {n: c.slice(rows - 1, rows) for n, c in keys.items()}, first + rows - 1
    return np.concatenate(found)


def _series_by_key(view: View, by: tuple[str, ...]) -> tuple[Array, Array]:
    """Join each key's first stretch in a file to its last stretch in the files before.

    Stretches are found among all the records, so that those which the view drops leave gaps.
    """
    whole = view.unselected()
    count, file_starts = len(whole.numbers()), view.reader.numbering.firsts
    edges = np.unique(np.concatenate([[0, count], file_starts, _key_changes(whole, by)]))
    files = file_starts.searchsorted(edges[:-1], "right").tolist()
    columns = whole.decoder.only(by).decode(whole.fetch(edges[:-1])).values()
    keys = zip(*([repr(np.asarray(row).tolist()) for row in to_rows(c)] for c in columns))
    latest: dict[tuple[str, ...], tuple[int, int]] = {}  # the file and series of each key
    series = np.empty(len(files), np.int64)
    for number, (key, file) in enumerate(zip(keys, files)):
        before, continued = latest.get(key, (file, 0))
        series[number] = continued if before < file else number
        latest[key] = file, int(series[number])
    order = np.argsort(series, kind="stable")
    splits, numbers = take_rows(edges, order)
    is_first = np.zeros(count, bool)
    is_first[splits[:-1][np.diff(series[order], prepend=-1) != 0]] = True
    if not view.is_whole:
        is_kept = np.isin(numbers, view.numbers())
        is_first[1:] |= ~is_kept[:-1]
        numbers, is_first = numbers[is_kept], is_first[is_kept]
    return numbers, np.append(np.flatnonzero(is_first), len(numbers))
