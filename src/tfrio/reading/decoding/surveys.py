"""Infer a plan from a sample of the records or from all of them, and decode all at once."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from tfrio.codec.decode import parse
from tfrio.columns.column import Column
from tfrio.errors import CorruptRecordError, RowError
from tfrio.parallel import Workers
from tfrio.reading.decoder import Decoder
from tfrio.reading.decoding.fields import Field, Observed, Survey
from tfrio.reading.decoding.plan import DecodePlan, Unpacked, located
from tfrio.reading.decoding.resolver import Resolver
from tfrio.reading.files import DataFile
from tfrio.reading.payloads import Payloads
from tfrio.schema.feature import Schema

Part = TypeVar("Part")
Convert: TypeAlias = Callable[[Mapping[str, Column], Schema, int], Part]
_Fields: TypeAlias = Mapping[str, Field]
_Unpacked: TypeAlias = tuple[Payloads, Unpacked, _Fields]

SAMPLE_FILES = 8
SAMPLE_BLOCKS = 8


def _unpack(resolver: Resolver, payloads: Payloads) -> _Unpacked:
    with located(payloads):
        if resolver.may_match_more and not resolver.draft.skips_others:
            resolver = resolver.knowing(set(parse(payloads.spans)))
        return payloads, resolver.draft.unpack(payloads), resolver.fields


def _count(survey: Survey, payloads: Payloads, unpacked: Unpacked, fields: _Fields) -> None:
    survey.rows += len(payloads)
    survey.names.update(unpacked)
    for name, cells in unpacked.items():
        try:
            if cells is not None:
                converts = name in fields and fields[name].converts
                survey.features.setdefault(name, Observed()).add(cells, converts)
        except RowError as error:
            raise RowError(error.problem, 0, name).at(payloads.place(error.row)) from None


def sampled(resolver: Resolver, files: Sequence[DataFile]) -> DecodePlan:
    """Infer the plan from the first records of a few files, spread over the dataset."""
    survey = Survey(is_whole=True)
    step = -(-len(files) // SAMPLE_FILES)
    chosen = files[::step]
    for number, file in enumerate(itertools.chain(chosen, files if step > 1 else ())):
        if number >= len(chosen) and survey.rows:  # the others only if those were all empty
            break
        try:
            with contextlib.closing(file.blocks(read_ahead=False)) as blocks:
                for block in itertools.islice(blocks, SAMPLE_BLOCKS // len(chosen)):
                    _count(survey, *_unpack(resolver, Payloads.of([block])))
                is_small = file.size < 1 << 18 and step == 1
                survey.is_whole &= is_small and next(blocks, None) is None
        except CorruptRecordError:
            survey.is_whole = False
            if not survey.rows:  # otherwise it is raised when reading gets there
                raise
        names = [*survey.names, *resolver.fields]
        if survey.rows and not any(resolver.fields.get(name, Field()).is_open for name in names):
            survey.is_whole = False
            break
    return resolver.resolve(survey)


def surveyed(
    resolver: Resolver,
    source: Iterable[Payloads],
    workers: Workers,
    keep: list[_Unpacked] | None = None,
) -> DecodePlan:
    """Infer the plan from every record. What was unpacked is appended to `keep`."""
    survey = Survey(is_whole=True)
    with contextlib.closing(workers.map(lambda some: _unpack(resolver, some), source)) as results:
        for unpacked in results:
            _count(survey, *unpacked)
            if keep is not None:
                keep.append(unpacked)
    return resolver.resolve(survey)


def read_all(
    resolver: Resolver, source: Iterable[Payloads], workers: Workers, convert: Convert[Part]
) -> tuple[DecodePlan, list[Part]]:
    """Infer the plan from every record, and convert them all, in at least one part."""
    if not resolver.needs_records:
        plan = resolver.resolve()
        return plan, convert_all(plan, source, workers, convert)
    kept: list[_Unpacked] = []
    plan = surveyed(resolver, source, workers, kept)

    def finish(unpacked: _Unpacked) -> Part:
        payloads, cells, _ = unpacked
        with located(payloads):
            columns = plan.shaped(cells, payloads)
        return convert(columns, plan.schema, len(payloads))

    kept.reverse()
    parts = list(workers.map(finish, (kept.pop() for _ in range(len(kept)))))
    return plan, parts or [convert(plan.no_rows(), plan.schema, 0)]


def convert_all(
    decoder: Decoder, source: Iterable[Payloads], workers: Workers, convert: Convert[Part]
) -> list[Part]:
    """Decode and convert every record by a known schema, in at least one part."""
    schema = decoder.schema
    parts = list(workers.map(lambda some: convert(decoder.decode(some), schema, len(some)), source))
    return parts or [convert(decoder.no_rows(), schema, 0)]
