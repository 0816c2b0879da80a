"""Group the files of a listing, and write one record for each group."""

from __future__ import annotations

import contextlib
import dataclasses
import numbers
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal, Unpack

import numpy as np
import pyarrow as pa

from tfrio.columns.column import Column
from tfrio.columns.from_any import to_parts
from tfrio.columns.from_python import unified
from tfrio.columns.tables import Table, is_in_memory, is_table
from tfrio.columns.to_numpy import to_rows
from tfrio.errors import RowError, SchemaError, one_of, warn
from tfrio.formats.small_files import SmallFiles, text_types
from tfrio.formats.source import digest
from tfrio.formats.text.audit import Audit
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.options import CsvOptions, Settings
from tfrio.parallel import Threads
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, column_names, unknown_names
from tfrio.schema.ragged import Array, check_pad_value
from tfrio.storage.stores.paths import Locator, path_text, redacted
from tfrio.system import require
from tfrio.writing.groups.worker import (
    EMPTY_GROUP,
    FETCHES_AT_ONCE,
    Group,
    GroupReader,
    KnownTypes,
    Prepare,
    TaskReport,
    gap_error,
    missing_file,
    shown_key,
)
from tfrio.writing.job import Job
from tfrio.writing.map.worker import describe_item
from tfrio.writing.map.write_map import MapSource
from tfrio.writing.options import WriteOptions, parse_options
from tfrio.writing.result import Skip, WriteResult
from tfrio.writing.resume import function_identity
from tfrio.writing.sources.base import Outcome, StartOver


class _GroupSource(MapSource):
    """Map over the groups, and start over when a later file widens a column's type."""

    def __init__(self, reader: GroupReader, groups: list[Group], executor: str | Executor) -> None:
        super().__init__(reader, groups, executor, skip_errors=False)
        self._reader, self._groups = reader, groups
        files = sum(len(group.uris) for group in groups)
        self.fewest_items = max(1, FETCHES_AT_ONCE * len(groups) // max(files, 1))
        self.hints = KnownTypes(ColumnTypes(), frozenset())
        self._written = TaskReport()

    def identity(self) -> dict[str, object]:
        reader = self._reader
        uris = [[str(group.key), *map(redacted, group.uris)] for group in self._groups]
        features = [list(group.features) for group in self._groups[:1]]
        pad_value, csv = 0 if reader.pad_value is None else reader.pad_value, reader.csv
        if csv is not None:
            csv = dataclasses.replace(csv, keep_empty_rows=csv.keep_empty_rows or None)
        layout = [reader.series, features, reader.count, reader.lengths, repr(pad_value)]
        return {
            "the listing": digest(uris),
            "the features": digest([*layout, repr(csv)]),
            "prepare": function_identity(reader.prepare),
        }

    def state(self) -> Any:
        return {
            "cells": self.hints.cells.to_json(),
            "floats": sorted(self.hints.floats),
            "integers": sorted(self._written.integers),
            **({"gaps": self._written.gaps} if self._written.gaps else {}),
        }

    def restore(self, state: Any) -> None:
        self.hints = KnownTypes(ColumnTypes.from_json(state["cells"]), frozenset(state["floats"]))
        self._written = TaskReport({self.hints.cells}, set(), set(state["integers"]))
        if self._reader.pad_value is None:
            self._written.gaps = dict(state.get("gaps", {}))

    def review(self, outcome: Outcome) -> None:
        notes, written = outcome.notes or TaskReport(), self._written
        cells = self.hints.cells
        for seen in notes.cells:
            cells = cells.merge(seen)
        self.hints = KnownTypes(cells, self.hints.floats | notes.floats)
        written.cells |= notes.cells
        written.integers |= notes.integers
        if self.hints.floats & written.integers or any(c.changes(cells) for c in written.cells):
            self._written = TaskReport()
            raise StartOver
        written.gaps = notes.gaps | written.gaps
        for series, count in notes.blanks.items():
            written.blanks[series] = written.blanks.get(series, 0) + count

    def describe(self, index: int, item: Group) -> str:
        return f"the group {describe_item(shown_key(item.key))}"

    def earlier_skips(self, saved: Sequence[tuple[int, str]]) -> list[Skip]:
        skips = []
        for index, reason in saved:
            group = self._groups[index]
            possible = [Skip(shown_key(group.key), EMPTY_GROUP), *map(missing_file, group.uris)]
            skips.append(next(skip for skip in possible if skip.reason == reason))
        return skips

    def finish(self, skipped: list[Skip]) -> None:
        self.hints.cells.check()
        for series in filter(self._written.gaps.__contains__, self._reader.series):
            raise gap_error(series, self._written.gaps[series])
        if skipped:
            files = sum(skip.reason != EMPTY_GROUP for skip in skipped)
            warn(
                f"{files} missing files and {len(skipped) - files} groups with no file left were "
                f"skipped, and are listed in result.skipped. The first was {skipped[0].item}"
            )
        if blanks := self._written.blanks:
            counts = ", ".join(f"{count} in {name!r}" for name, count in blanks.items())
            warn(f"{sum(blanks.values())} empty cells were stored as NaN: {counts}")


@contextlib.contextmanager
def _hiding_credentials() -> Iterator[None]:
    """Redact errors that quote the listing, since any of its cells may be a signed URL."""
    try:
        yield
    except SchemaError as error:
        if (text := redacted(str(error))) != str(error):
            error.args = (text,)
            error.__cause__ = error.__context__ = None
        raise


def _listing_table(listing: Any, locate: Locator) -> Table:
    if isinstance(listing, str | os.PathLike):
        location, options = locate(listing), CsvOptions(keep_empty_rows=False)
        reader, audit = SmallFiles(Settings(options), ColumnTypes()), Audit(options)
        try:
            listing = reader.read(str(location), location.read(), audit)
            audit.finish(reader.types)
        except SchemaError as error:
            cure = "A listing takes no options: load it, and pass the table"
            raise SchemaError(f"{error}. {cure}") from None
    if not (is_in_memory(listing) or is_table(listing)):
        kind = type(listing).__name__
        raise TypeError(f"the listing must be a table or a file's path, not {kind}")
    return Table(listing if is_in_memory(listing) else pa.table(listing))


def _listed(table: Table, option: str, name: str) -> Column:
    """Return the column of the listing that an option names."""
    if name not in table.columns:
        raise unknown_names(option, [name], table.columns)
    try:
        parts = to_parts(name, table.columns[name][0 : table.length])
        if list(parts) != [name]:
            raise RowError("a struct cannot be a key or context; give its fields columns")
        return unified(parts[name], table.length)
    except RowError as error:
        raise RowError(error.problem, 0, name).at(f"row {error.row} of the listing") from None


def _same(first: object, second: object) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        one, other = np.asarray(first), np.asarray(second)
        return np.array_equal(one, other, equal_nan=one.dtype.kind == other.dtype.kind == "f")
    return bool(first == second or (first != first and second != second))


def _plain(value: Hashable) -> Hashable:
    """Convert a NumPy scalar to a Python one, unless that would lose a time's unit."""
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "mM" else value


def _groups(
    keys: Mapping[str, Column],
    uris: Sequence[str | os.PathLike[str] | None] | Array,
    context: Mapping[str, Column],
    choices: Mapping[str, str | None],
) -> list[Group]:
    listed = {name: to_rows(column) for name, column in keys.items()}
    for name, values in {**listed, "the file's path": uris}.items():
        for row, value in enumerate(values):
            if (is_list := isinstance(value, np.ndarray)) or value is None or value != value:
                problem = (
                    "must be one value, not a list"
                    if is_list
                    else "is null; fill it or drop the row"
                )
                raise SchemaError(f"row {row} of the listing: {name!r} {problem}")
    rows: dict[tuple[Hashable, ...], list[int]] = {}
    for row, key in enumerate(zip(*listed.values())):
        rows.setdefault(key, []).append(row)
    groups = [
        Group(
            _plain(key[0]) if len(key) == 1 else tuple(map(_plain, key)),
            dict(zip(listed, key)),
            [path_text(uris[row]) for row in members],
        )
        for key, members in rows.items()
    ]
    for name, column in context.items():
        values, choice = to_rows(column), choices[name]
        for group, members in zip(groups, rows.values()):
            value = group.features[name] = values[members[-1 if choice == "last" else 0]]
            for row in members if choice is None else ():
                if not _same(values[row], value):
                    raise SchemaError(
                        f"context column {name!r} varies within the group "
                        f"{shown_key(group.key)!r}: row {members[0]} of the listing has "
                        f"{_plain(value)!r} and row {row} has {_plain(values[row])!r}; "
                        f"choose with context={{{name!r}: 'first'}} or 'last'"
                    )
    return groups


def _choices(
    context: str | Sequence[str] | Mapping[str, str | None] | None,
) -> dict[str, str | None]:
    if not isinstance(context, Mapping):
        context = () if context is None else context
        return dict.fromkeys(column_names("context", context, allow_empty=True))
    for name, choice in context.items():
        if choice is not None:
            one_of(f"context[{name!r}]", choice, "first", "last")
    return dict(context)


def write_groups(
    listing: Any,
    path: Any,
    *,
    by: str | Sequence[str],
    uri: str = "uri",
    series: str | Sequence[str],
    context: str | Sequence[str] | Mapping[str, Literal["first", "last"] | None] = (),
    count: str | None = "num_files",
    lengths: str | None = "lengths",
    pad_value: float | None = None,
    prepare: Prepare | None = None,
    on_missing: Literal["raise", "skip"] = "raise",
    csv: CsvOptions | None = None,
    executor: Literal["process", "thread"] | Executor = "thread",
    **options: Unpack[WriteOptions],
) -> WriteResult:
    """Write one record for each group of CSV or Parquet files, in order of first appearance.

    Args:
        listing: A table with a row per file, or the path of one.
        path: As for `write`.
        by: The listing's columns that make a group. They are stored too.
        uri: The listing's column of paths or URLs. `storage_options` applies to these as well.
        series: The files' columns. Each is stored as (files x longest file), flattened.
        context: The listing's columns to store once. One that varies within a group is an error,
            unless it is mapped to "first" or "last".
        count: The feature that holds the number of files read, or None for none.
        lengths: The feature that holds each file's number of rows, or None for none.
        pad_value: Fills out short files, with 0 by default. If it is stated, it also stands for
            an empty cell among integers, which is otherwise an error.
        prepare: Takes each file as a pandas DataFrame with nullable dtypes, and returns one.
        on_missing: With "skip", files that do not exist are left out, and listed in the result.
        csv: How to read CSV files, where that cannot be detected.
        executor: As for `write_map`. "process" is faster if `prepare` is slow.
        **options: Those of `write`.
    """
    one_of("on_missing", on_missing, "raise", "skip")
    if not isinstance(pad_value, numbers.Real | None):
        raise TypeError(f"pad_value must be a number, not {pad_value!r}")
    if prepare is not None:
        if not callable(prepare):
            raise TypeError(f"prepare must be a function, not {type(prepare).__name__}")
        require("pandas", "pandas")
    checked = parse_options(options)
    locate = Locator(checked.storage_options)
    with _hiding_credentials():
        table, choices = _listing_table(listing, locate), _choices(context)
        names = column_names("series", series)
        keys = {name: _listed(table, "by", name) for name in column_names("by", by)}
        kept = {name: _listed(table, "context", name) for name in choices if name not in keys}
        features = [*keys, *kept, *names, *filter(None, (count, lengths))]
        if len(set(features)) < len(features):
            raise SchemaError(
                f"by, context, series, count and lengths must not share a name: {features}"
            )
        if uri not in table.columns:
            raise unknown_names("uri", [uri], table.columns)
        uris = table.columns[uri][0 : table.length]
        is_paths = isinstance(uris, list | tuple | np.ndarray)  # which may hold Path objects
        uris = uris if is_paths else to_rows(_listed(table, "uri", uri))
        groups = _groups(keys, uris, kept, choices)

    schema = dict(checked.schema)
    stated = {name: dtype for name, dtype in text_types(schema).items() if name in names}
    for dtype in stated.values():
        check_pad_value(pad_value or 0, dtypes.storage(dtype))
    for name in filter(None, (*names, lengths)) if groups else ():
        feature = schema.get(name, Feature())
        if feature.shape is None and not feature.sequence:  # even if all groups happen to be alike
            schema[name] = dataclasses.replace(feature, shape=(None,))
    for name, column in (keys | kept).items():
        if column.dtype and dtypes.is_time(column.dtype):
            schema.setdefault(name, Feature(column.dtype))  # NumPy's scalars have no zone
    checked = dataclasses.replace(checked, schema=Schema(schema))
    skip_missing = on_missing == "skip"
    fetchers = Threads(min(checked.workers, 2) * FETCHES_AT_ONCE)
    reader = GroupReader(
        names, stated, count, lengths, pad_value, prepare, skip_missing, csv, locate, fetchers
    )
    with _hiding_credentials(), fetchers:
        return Job(path, checked, _GroupSource(reader, groups, executor)).run()
