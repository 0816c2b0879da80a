"""Group the files of a listing, and write one record for each group."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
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
from tfrio.schema.ragged import check_pad_value
from tfrio.storage.stores.paths import Locator, path_text, redacted
from tfrio.system import require
from tfrio.writing.groups import worker
from tfrio.writing.groups.worker import (
    EMPTY_GROUP,
    Findings,
    Group,
    Prepare,
    missing_file,
    shown_key,
)
from tfrio.writing.job import Job
from tfrio.writing.map.worker import describe_item
from tfrio.writing.map.write_map import MapSource
from tfrio.writing.options import WriteOptions, parse_options
from tfrio.writing.result import Skip, WriteResult
from tfrio.writing.resume import function_identity
from tfrio.writing.sources.base import Outcome


class _GroupSource(MapSource):
    """Maps over the groups, and starts over when a later file widens a column's type."""

    def __init__(
        self, reader: worker.GroupReader, groups: list[Group], executor: str | Executor
    ) -> None:
        super().__init__(reader, groups, executor)
        self._groups, self._found = groups, Findings()  # in the records that have been written
        files = sum(len(group.uris) for group in groups)
        self.fewest_items = max(1, worker.FETCHES_AT_ONCE * len(groups) // max(files, 1))
        self.hints = ColumnTypes(), frozenset()  # the CSV columns' types, and the series of floats

    def identity(self) -> dict[str, object]:
        reader = self.work
        uris = [[str(group.key), *map(redacted, group.uris)] for group in self._groups]
        features = [list(group.features) for group in self._groups[:1]]
        pad_value, csv = 0 if reader.pad_value is None else reader.pad_value, reader.csv
        if csv is not None:
            csv = dataclasses.replace(csv, keep_empty_rows=csv.keep_empty_rows or None)
        layout = [reader.series, features, reader.count, reader.lengths, repr(pad_value)]
        return {
            "the listing": digest(uris),
            "the features": digest([*layout, repr(csv)]),
            "prepare": function_identity(reader.function),
        }

    def state(self) -> Any:
        (cells, floats), found = self.hints, self._found
        state = {"cells": cells.to_json(), "floats": sorted(floats), "gaps": found.gaps}
        return state | {"integers": sorted(found.integers)}

    def restore(self, state: Any) -> None:
        self.hints = ColumnTypes.from_json(state["cells"]), frozenset(state["floats"])
        gaps = state.get("gaps", {}) if self.work.pad_value is None else {}
        self._found = Findings({self.hints[0]}, integers=set(state["integers"]), gaps=gaps)

    def accept(self, outcome: Outcome) -> bool:
        notes, found = outcome.notes or Findings(), self._found
        cells = functools.reduce(ColumnTypes.merge, notes.cells, self.hints[0])
        floats = self.hints[1] | notes.floats
        self.hints = cells, floats
        found.cells |= notes.cells
        found.integers |= notes.integers
        found.blanks += notes.blanks
        found.gaps = notes.gaps | found.gaps
        if floats & found.integers or any(each.changes(cells) for each in found.cells):
            self._found = Findings()
            return False
        return True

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
        self.hints[0].check()
        for series in self.work.series:
            if series in self._found.gaps:
                raise worker.gap_error(series, self._found.gaps[series])
        if skipped:
            files = sum(skip.reason != EMPTY_GROUP for skip in skipped)
            warn(
                f"{files} missing files and {len(skipped) - files} groups with no file left were "
                f"skipped, and are listed in result.skipped. The first was {skipped[0].item}"
            )
        if blanks := self._found.blanks:
            counts = ", ".join(f"{count} in {name!r}" for name, count in blanks.items())
            warn(f"{blanks.total()} empty cells were stored as NaN: {counts}")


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
        raise TypeError(f"the listing must be a table or a path, not {type(listing).__name__}")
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
    uris: Any,
    context: Mapping[str, Column],
    choices: Mapping[str, str | None],
) -> list[Group]:
    listed = {name: to_rows(column) for name, column in keys.items()}
    for name, values in {**listed, "the file's path": uris}.items():
        for row, value in enumerate(values):
            if isinstance(value, np.ndarray):
                raise SchemaError(f"row {row} of the listing: {name!r} is a list, not one value")
            if value is None or value != value:
                raise SchemaError(f"row {row} of the listing: {name!r} is null; fill or drop it")
    rows: dict[tuple[Hashable, ...], list[int]] = {}
    for row, key in enumerate(zip(*listed.values())):
        rows.setdefault(key, []).append(row)
    groups = []
    for key, members in rows.items():
        shown = _plain(key[0]) if len(key) == 1 else tuple(map(_plain, key))
        groups.append(Group(shown, dict(zip(listed, key)), [path_text(uris[n]) for n in members]))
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


def _choices(context: Any) -> dict[str, str | None]:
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
        uris = table.columns[uri][0 : table.length] if uri in table.columns else None
        if not isinstance(uris, list | tuple | np.ndarray):  # which may hold Path objects
            uris = to_rows(_listed(table, "uri", uri))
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
    fetchers = Threads(min(checked.workers, 2) * worker.FETCHES_AT_ONCE)
    reader = worker.GroupReader(
        names, stated, count, lengths, pad_value, prepare, skip_missing, csv, locate, fetchers
    )
    with _hiding_credentials(), fetchers:
        return Job(path, checked, _GroupSource(reader, groups, executor)).run()
