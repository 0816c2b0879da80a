"""Decode serialized records that are already in memory."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tfrio._core import spans
from tfrio.codec.decode import count_features, layout_of
from tfrio.columns.column import merge
from tfrio.columns.from_any import to_parts
from tfrio.columns.tables import Table, TableChunk
from tfrio.columns.to_arrow import record_batch
from tfrio.errors import RowError
from tfrio.parallel import Workers
from tfrio.reading.decoding.plan import DecodePlan
from tfrio.reading.decoding.resolver import Resolver, parse_options
from tfrio.reading.decoding.surveys import read_all
from tfrio.reading.payloads import Payloads
from tfrio.schema.dtypes import WIRE_DTYPES
from tfrio.schema.feature import Feature, Schema, SchemaLike, column_names, is_loose
from tfrio.schema.ragged import Array
from tfrio.system import worker_count

_UNSTATED = Feature()
_ONE_KIND = {1 << kind for kind in WIRE_DTYPES}
_MOST_PLANS = 1024
_MOST_CACHED_ROWS = 1024
_MOST_CACHED_FEATURES = 1 << 16
# A server decodes one small request after another, and making a plan costs more than that.
_PLANS: dict[Hashable, DecodePlan] = {}


class _GivenPayloads(Payloads):
    """Records that came from the caller, and from no file."""

    def __init__(self, spans: Array, memory: object, first: int) -> None:
        self.spans, self.owners, self._memory, self._first = spans, (), memory, first

    def place(self, row: int) -> str:
        return f"record {self._first + row}"


def _payloads(records: Any) -> Iterator[Payloads]:
    """Cut the records into tasks."""
    if type(records) is list and len(records) == 1 and type(records[0]) is bytes:
        yield _GivenPayloads(spans.span_of(records[0]), records[0], 0)
        return
    if hasattr(records, "numpy"):  # a TensorFlow tensor
        records = records.numpy()
    if not (hasattr(records, "__getitem__") and hasattr(records, "__len__")):
        records = list(records)
    table = Table({"": records})
    if table.length:
        first = _chunk_payloads(next(table.chunks(0, 1)))
        yield from map(_chunk_payloads, table.chunks(0, table.length, count_features(first.spans)))


def _chunk_payloads(chunk: TableChunk) -> Payloads:
    with contextlib.suppress(RowError):
        parts = to_parts("", chunk.column("")).get("", [])
        if parts and all(part.column.dtype == "bytes" and not part.column.shape for part in parts):
            column = merge(parts, chunk.rows)
            if column.valid is None or column.valid.all():
                values = np.ascontiguousarray(column.values)
                return _GivenPayloads(values, column.owners, chunk.start)
    raise TypeError("decode takes serialized records: bytes, with no nulls among them")


def _is_open(feature: Feature) -> bool:
    return feature.dtype is None or is_loose(feature)


def _plan_key(
    schema: SchemaLike | None, columns: tuple[str, ...] | None, payloads: Payloads
) -> Hashable:
    """Identify all that decides the plan for these records. None if only inference can tell."""
    layout = layout_of(payloads.spans) if len(payloads) <= _MOST_CACHED_ROWS else None
    stated = {} if schema is None else schema if isinstance(schema, Schema) else Schema(schema)
    # The counts of values give a shape only if there is no encoding, and there are no nulls.
    if any(feature.encoding and _is_open(feature) for feature in stated.values()):
        return None
    for key, seen, _ in layout or ():
        if seen not in _ONE_KIND and _is_open(stated.get(key.decode(errors="replace"), _UNSTATED)):
            return None
    # By every attribute, since `==` ignores some, and takes 0 for False.
    features = tuple([(name, *vars(f).values(), repr(f.default)) for name, f in stated.items()])
    return layout and (features, columns, layout)


def decode(
    records: Any,
    *,
    schema: SchemaLike | None = None,
    columns: str | Sequence[str] | None = None,
    workers: int | None = None,
) -> pa.Table:
    """Decode serialized Examples or SequenceExamples to a `pyarrow.Table`.

    Args:
        records: An Arrow binary array, or any iterable of bytes.
        schema: As for `read`. Whatever it leaves out is inferred from all the records.
        columns: The features to decode.
        workers: Threads that decode.
    """
    is_single = isinstance(records, bytes | bytearray | memoryview)
    source = _payloads([records] if is_single else records)
    first = list(itertools.islice(source, 2))
    names = None if columns is None else column_names("columns", columns)
    key = _plan_key(schema, names, first[0]) if len(first) == 1 else None
    if (plan := _PLANS.get(key)) is not None:
        return pa.Table.from_batches([plan.arrow(first[0])])
    resolver = Resolver((), False, *parse_options(schema, names))
    with Workers(worker_count(workers) if len(first) > 1 else 1) as threads:
        plan, batches = read_all(resolver, itertools.chain(first, source), threads, record_batch)
    if key:
        if len(_PLANS) >= min(_MOST_PLANS, _MOST_CACHED_FEATURES // (len(plan.fields) + 1)):
            _PLANS.clear()
        _PLANS[key] = plan
    return pa.Table.from_batches(batches)
