"""Read a dataset's first records, for `tfrio head` and for notebooks."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Mapping, Sequence

from tfrio._core import spans
from tfrio.columns.column import Column
from tfrio.display.values import Preview
from tfrio.errors import CorruptRecordError, SchemaError
from tfrio.parallel import Workers
from tfrio.reading.decoding import surveys
from tfrio.reading.decoding.plan import to_records
from tfrio.reading.payloads import Payloads
from tfrio.reading.random_access import numbers_for
from tfrio.reading.views import View
from tfrio.schema.feature import Feature, Schema
from tfrio.schema.ragged import Record

_BLOCK_BYTES = 1 << 16


def _small_reads(view: View) -> Generator[Payloads, None, None]:
    for file in view.reader.files:
        with contextlib.closing(file.blocks(_BLOCK_BYTES, read_ahead=False)) as blocks:
            yield from (Payloads.of([block]) for block in blocks)


def _first(view: View, count: int) -> tuple[list[Payloads], CorruptRecordError | None]:
    """Return the first records, and any damage that ended them early."""
    found: list[Payloads] = []
    try:
        is_plain = view.is_whole and view.is_stored
        with contextlib.closing(_small_reads(view) if is_plain else view.stream()) as parts:
            for part in parts:
                found.append(part.slice(0, count))
                if (count := count - len(part)) <= 0:
                    break
    except CorruptRecordError as error:
        if not found:
            raise
        return found, error
    return found, None


def _as_records(columns: Mapping[str, Column], _: Schema, rows: int) -> list[Record]:
    return to_records(columns, rows)


def preview(view: View, count: int, at: Sequence[int | slice] | None = None) -> Preview:
    """Read little further than the first `count` records, or just those `at` some positions."""
    given, files, undecoded = view.reader.given, view.reader.files, None
    numbers: Sequence[int] = range(count)
    if at is not None:
        indices = (each if isinstance(each, slice) else [each] for each in at)
        numbers = [int(n) for index in indices for n in numbers_for(index, view.count_to)]
    found, damage = ([view.fetch(numbers)], None) if at else _first(view, max(count, 1))
    try:
        if view.is_stored:
            plan, parts = surveys.read_all(given, found, Workers(1), _as_records)
            schema = plan.schema
        else:
            schema = view.schema
            parts = surveys.convert_all(view.decoder, found, Workers(1), _as_records)
        records = [record for part in parts for record in part]
    except SchemaError as error:
        if given.columns is not None or given.fields or not view.is_stored:
            raise
        undecoded, schema = str(error), Schema({"record": Feature("bytes", ())})
        records = [{"record": data} for s in found for data in spans.to_objects(s.spans, False)]
    counts = [f.file.expected.records if f.file.expected else f.known_count for f in files]
    total = None if None in counts else sum(filter(None, counts))
    if not (view.is_whole and view.is_stored):
        total = view.count() if view.is_counted else None
    names, size = [file.name for file in files], sum(file.size for file in files)
    is_guess = given.needs_records and total != len(records)
    records, numbers = records[: len(numbers)], numbers[: len(records)]
    return Preview(names, size, total, schema, records, numbers, is_guess, undecoded, damage)
