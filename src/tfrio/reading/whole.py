"""Reading everything at once, and the two ways of inferring a schema: from all records, or some."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tfrio.columns.column import Column
from tfrio.columns.garbage import fewer_collections
from tfrio.errors import CorruptRecordError
from tfrio.parallel import thread_map
from tfrio.reading.decoder import Fields, Payloads, located
from tfrio.reading.files import DataFile
from tfrio.reading.inference import Census
from tfrio.reading.loader.runs import payloads_of, record_run
from tfrio.schema.feature import Schema

Part = TypeVar("Part")

SAMPLE_FILES = 8
SAMPLE_BLOCKS = 8


def _count(census: Census, fields: Fields, payloads: Payloads, unpacked: Any = None) -> None:
    with located(payloads):
        unpacked = fields.unpack(payloads) if unpacked is None else unpacked
        census.add(unpacked, len(payloads.spans), fields.converted)


def sampled(fields: Fields, files: Sequence[DataFile]) -> Fields:
    """The fields, completed from the first records of a few files spread over the dataset."""
    census = Census(is_whole=True)
    step = -(-len(files) // SAMPLE_FILES)
    chosen = files[::step]
    for number, file in enumerate(itertools.chain(chosen, files if step > 1 else ())):
        if number >= len(chosen) and census.rows:  # the others only if those were all empty
            break
        try:
            with contextlib.closing(file.blocks(read_ahead=False)) as blocks:
                for block in itertools.islice(blocks, SAMPLE_BLOCKS // len(chosen)):
                    _count(census, fields, payloads_of([record_run(block)]))
                is_small = file.size < 1 << 18 and step == 1
                census.is_whole &= is_small and next(blocks, None) is None
        except CorruptRecordError:
            census.is_whole = False
            if not census.rows:  # otherwise it is raised when reading gets there
                raise
        if census.rows and fields.states_all(census.names):
            census.is_whole = False
            break
    return fields.inferred(census)


def surveyed(
    fields: Fields, source: Iterable[Payloads], workers: int, keep: Any = None
) -> tuple[Fields, Census]:
    """The fields, completed from every record. What was unpacked is appended to `keep`."""

    def unpack(payloads: Payloads) -> tuple[Payloads, Any]:
        with located(payloads):
            return payloads, fields.unpack(payloads)

    census = Census(is_whole=True)
    with contextlib.closing(thread_map(unpack, source, workers)) as results:
        for payloads, unpacked in results:
            _count(census, fields, payloads, unpacked)
            if keep is not None:
                keep.append((payloads, unpacked))
    return fields.inferred(census), census


def read_all(
    fields: Fields,
    source: Iterable[Payloads],
    workers: int,
    convert: Callable[[Mapping[str, Column], Schema, int], Part],
) -> tuple[Fields, list[Part]]:
    """Decode and convert every record, in at least one part. Each is read only once."""
    if fields.needs_records:
        kept: list[Any] = []
        fields, _ = surveyed(fields, source, workers, kept)
        kept.reverse()
        tasks: Iterable[Any] = (kept.pop() for _ in range(len(kept)))
    else:
        fields, tasks = fields.inferred(Census(is_whole=False)), ((each, None) for each in source)
    schema = fields.schema

    def finish(task: tuple[Payloads, Any]) -> Part:
        payloads, unpacked = task
        with located(payloads), fewer_collections(len(schema)):
            unpacked = fields.unpack(payloads) if unpacked is None else unpacked
            columns = fields.shaped(unpacked, payloads)
        return convert(columns, schema, len(payloads.spans))

    return fields, list(thread_map(finish, tasks, workers)) or [
        convert(fields.no_rows(), schema, 0)
    ]
