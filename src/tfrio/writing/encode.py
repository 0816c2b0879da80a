"""Encode data as records in memory, with no file."""

from __future__ import annotations

import dataclasses
import functools
import struct
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from tfrio._core import spans
from tfrio._core.buffers import Buffers
from tfrio.codec.encode import Framed
from tfrio.columns import from_python
from tfrio.writing.encoding import contract
from tfrio.writing.encoding.encode_plan import ColumnType, EncodePlan
from tfrio.writing.encoding.rounding import check_rounding
from tfrio.writing.inference.types import Inference
from tfrio.writing.options import RecordOptions, parse_options
from tfrio.writing.pipeline import Pipeline, pull
from tfrio.writing.plan import Plan
from tfrio.writing.sinks.base import Sink
from tfrio.writing.sources.inputs import source_for
from tfrio.writing.write import is_dask

if TYPE_CHECKING:
    import pyarrow as pa

_FEW_ROWS = 256


def encode(data: object, **options: Unpack[RecordOptions]) -> pa.LargeBinaryArray:
    """Return the records that `write` would write, as a `pyarrow.LargeBinaryArray`.

    It takes the same data, and the options `transform`, `rename`, `columns`, `schema`, `strict`
    and `workers`.
    """
    import pyarrow as pa

    try:
        framed = _encode_few(data, options)
    except (*from_python.COLLECTION_ERRORS, AttributeError):  # the full path says what is wrong
        framed = None
    offsets: Any
    if framed and len(framed.crcs) == 1:  # Arrow can skip one record's framing
        rows, values, offsets = 1, framed.data, struct.pack("2q", 12, len(framed.data) - 4)
    else:
        pieces = [framed] if framed else _encode_all(data, options)  # which the spans point into
        payloads = [piece.payloads() for piece in pieces] or [np.zeros(0, spans.SPAN)]
        values, offsets = spans.join(payloads[0] if len(pieces) == 1 else np.concatenate(payloads))
        rows = len(offsets) - 1
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(pa.large_binary(), rows, buffers, 0)


def _encode_few(data: object, options: RecordOptions) -> Framed | None:
    """Encode a few rows whose columns are all direct, which need no pipeline. Else return None."""
    if options and not options.keys() <= {"schema", "strict"}:
        return None
    if type(data) is list and 0 < (rows := len(data)) <= _FEW_ROWS:
        collector = from_python.new_collector()
        for record in data:
            collector.add_record(record)
        names, buffers = collector.take_buffers()
    elif type(data) is dict and len(lengths := set(map(_length, data.values()))) == 1:
        if not 0 < (rows := lengths.pop()) <= _FEW_ROWS:
            return None
        names, columns = list(data), list(data.values())
        for index, (name, column) in enumerate(data.items()):
            if type(column) is list:
                columns[index] = from_python.values_parts(name, column).get(name)
        buffers = Buffers(names, rows, columns)
    else:
        return None
    schema = options.get("schema")
    types: Any = tuple(buffers.types)
    stated = None if schema is None else tuple(schema.items())
    found = _cached_plan(tuple(names), types, stated, options.get("strict"))
    if found is None:
        return None
    framed, rounding = found.encoder.encode(buffers, {}, rows)
    spreads = {}
    for name, index in found.matrices.items():
        if rows > 1 or len(types[index][1]) > 1:  # or else each column has one value
            spreads[name] = buffers.spreads(index)
    check_rounding(found.others_plan, rounding, spreads)
    return framed


def _length(column: object) -> int:
    return len(column) if type(column) is np.ndarray or type(column) is list else 0


@functools.lru_cache(64)
def _cached_plan(
    names: tuple[str, ...], types: tuple[ColumnType, ...], schema: Any, strict: object
) -> EncodePlan | None:
    """Compile a plan for `_encode_few`, or return None if inference has anything to check."""
    plan = Plan.of(parse_options({"schema": dict(schema or ()), "strict": strict}))
    compiled = EncodePlan(plan, {}, list(names), list(types), [])
    has_default = any(feature.default is not None for feature in plan.schema.values())
    return None if compiled.others or compiled.others_plan.schema or has_default else compiled


def _encode_all(data: object, options: RecordOptions) -> list[Framed]:
    if is_dask(data):
        raise TypeError("encode works in memory; call it on each partition, with map_partitions")
    checked = dataclasses.replace(parse_options(options, RecordOptions), manifest=False)
    plan, source = Plan.of(checked), source_for(data, checked)
    if plan.strict:
        contract.check_plan(plan)
    sink = Sink()

    def new_pass(seeds: dict[str, str]) -> Pipeline:
        sink.abort()
        return Pipeline(Inference(plan, seeds), [sink], source)

    try:
        pipeline = pull(new_pass, checked.workers)
        pipeline.flush()
        pipeline.inference.check_names()
        pipeline.inference.schema()
        return [rows.framed for rows in sink.rows]
    finally:
        sink.abort()  # the rows refer to the pipeline, and that cycle would keep their buffers
