"""Reading everything at once, and the two ways of inferring a schema: from all records, or some."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from tfrio.codec.decode import Cells
from tfrio.columns.column import Column
from tfrio.errors import CorruptRecordError
from tfrio.parallel import Workers
from tfrio.reading.decoding.fields import Fields, located
from tfrio.reading.decoding.inference import Survey
from tfrio.reading.files import DataFile
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Schema

Part = TypeVar("Part")
Convert: TypeAlias = Callable[[Mapping[str, Column], Schema, int], Part]
_Unpacked: TypeAlias = tuple[Payloads, dict[str, Cells | None]]

SAMPLE_FILES = 8
SAMPLE_BLOCKS = 8


def _unpack(fields: Fields, payloads: Payloads) -> _Unpacked:
    with located(payloads):
        return payloads, fields.unpack(payloads)


def _count(survey: Survey, fields: Fields, unpacked: _Unpacked) -> None:
    payloads, cells = unpacked
    with located(payloads):
        survey.add(cells, len(payloads), fields.converted)


def sampled(fields: Fields, files: Sequence[DataFile]) -> Fields:
    """The fields, completed from the first records of a few files spread over the dataset."""
    survey = Survey(is_whole=True)
    step = -(-len(files) // SAMPLE_FILES)
    chosen = files[::step]
    for number, file in enumerate(itertools.chain(chosen, files if step > 1 else ())):
        if number >= len(chosen) and survey.rows:  # the others only if those were all empty
            break
        try:
            with contextlib.closing(file.blocks(read_ahead=False)) as blocks:
                for block in itertools.islice(blocks, SAMPLE_BLOCKS // len(chosen)):
                    _count(survey, fields, _unpack(fields, Payloads.of([block])))
                is_small = file.size < 1 << 18 and step == 1
                survey.is_whole &= is_small and next(blocks, None) is None
        except CorruptRecordError:
            survey.is_whole = False
            if not survey.rows:  # otherwise it is raised when reading gets there
                raise
        if survey.rows and fields.states_all(survey.names):
            survey.is_whole = False
            break
    return fields.inferred(survey)


def surveyed(
    fields: Fields,
    source: Iterable[Payloads],
    workers: Workers,
    keep: list[_Unpacked] | None = None,
) -> Fields:
    """The fields, completed from every record. What was unpacked is appended to `keep`."""
    survey = Survey(is_whole=True)
    with contextlib.closing(workers.map(lambda some: _unpack(fields, some), source)) as results:
        for unpacked in results:
            _count(survey, fields, unpacked)
            if keep is not None:
                keep.append(unpacked)
    return fields.inferred(survey)


def read_all(
    fields: Fields, source: Iterable[Payloads], workers: Workers, convert: Convert[Part]
) -> tuple[Fields, list[Part]]:
    """Infer the schema from every record, and convert them all, in at least one part."""
    if not fields.needs_records:
        fields = fields.inferred(Survey(is_whole=False))
        return fields, convert_all(fields, source, workers, convert)
    kept: list[_Unpacked] = []
    fields = surveyed(fields, source, workers, kept)
    schema = fields.schema

    def finish(unpacked: _Unpacked) -> Part:
        payloads, cells = unpacked
        with located(payloads):
            columns = fields.shaped(cells, payloads)
        return convert(columns, schema, len(payloads))

    kept.reverse()
    parts = list(workers.map(finish, (kept.pop() for _ in range(len(kept)))))
    return fields, parts or [convert(fields.no_rows(), schema, 0)]


def convert_all(
    fields: Fields, source: Iterable[Payloads], workers: Workers, convert: Convert[Part]
) -> list[Part]:
    """Decode and convert every record by a known schema, in at least one part."""
    schema = fields.schema
    parts = list(workers.map(lambda some: convert(fields.decode(some), schema, len(some)), source))
    return parts or [convert(fields.no_rows(), schema, 0)]
