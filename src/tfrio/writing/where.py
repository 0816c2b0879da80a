"""Find the stored records for which `where=` is true, by their folders' names if that can tell."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfrio.codec import decode
from tfrio.columns.column import Column, text_column
from tfrio.columns.to_arrow import arrow_type, to_arrow
from tfrio.conditions.expressions import to_expression
from tfrio.conditions.matching import matches, needed_names, possible_rows
from tfrio.conditions.parser import parse
from tfrio.errors import RowError, SchemaError
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature
from tfrio.schema.ragged import Array
from tfrio.storage.sets import hive, naming
from tfrio.storage.sets.manifest import Manifest
from tfrio.storage.stores.base import Location
from tfrio.storage.tfrecord.scan import Block, record_name
from tfrio.storage.tfrecord.shard import Shard
from tfrio.writing import sidecar
from tfrio.writing.encoding import appending
from tfrio.writing.options import Options
from tfrio.writing.plan import Plan
from tfrio.writing.sinks.shards import stored_file, stored_sidecar


class Where:
    """A condition on one set's features and sidecar columns. A feature's value comes first.

    Attributes:
        kinds: The type of each name that it uses.

    Raises:
        SchemaError: If the condition does not fit them.
    """

    def __init__(self, where: pc.Expression | str, folder: Location, manifest: Manifest) -> None:
        self._partition_by, self._beside = manifest.partition_by, manifest.job.get("sidecar", ())
        plan = appending.plan_for(Plan.of(Options()), [(folder, manifest)])
        # Serialized records do not say their shapes, so a condition takes single values.
        self._features = {
            name: dataclasses.replace(f, shape=()) if f.shape is None and not f.encoding else f
            for name, f in {**plan.stored, **plan.unlisted}.items()
        }
        kinds = {n: arrow_type(f) if f.dtype else pa.null() for n, f in self._features.items()}
        try:
            self._compile(where, kinds)
        except SchemaError:
            if not manifest.shards[0].sidecar:
                raise
            places = [folder / str(shard.sidecar) for shard in manifest.shards]
            self._compile(where, sidecar.joined_types(places) | kinds)

    def _compile(self, where: pc.Expression | str, kinds: Mapping[str, pa.DataType]) -> None:
        is_text = isinstance(where, str)
        self._expression = to_expression(parse(where), kinds, self._features) if is_text else where
        empty = pa.record_batch([pa.nulls(0, kind) for kind in kinds.values()], list(kinds))
        names = needed_names(self._expression, empty)
        self.kinds = {name: kinds[name] for name in (kinds if names is None else names)}

    def by_folder(self, shards: Sequence[Shard]) -> list[bool | None]:
        """Tell for each shard whether all its records match, or none. None if it must be read."""
        folders = [naming.partition_of(shard.name) for shard in shards]
        distinct = list(dict.fromkeys(folders))
        values = list(map(hive.values_of, distinct))
        columns = {
            name: _typed([each[name] for each in values], self._features[name])
            for name in self._partition_by
            if name in self.kinds
        }
        answers: Sequence[bool | None] = [None] * len(distinct)
        if len(columns) == len(self.kinds):
            answers = self._matches(columns, len(distinct), "a partition").tolist()
        elif columns:
            facts = [dict(zip(columns, row)) for row in zip(*columns.values())]
            possible = set(possible_rows(self._expression, facts, pa.schema(self.kinds)))
            answers = [None if row in possible else False for row in range(len(distinct))]
        answer_of = dict(zip(distinct, answers))
        return [answer_of[name] for name in folders]

    def mask(self, folder: Location, shard: Shard) -> Array:
        """Read a shard, and return True for each record that matches."""
        own = [name for name in self.kinds if name in self._features]
        others = {name: kind for name, kind in self.kinds.items() if name not in own}
        # A name may be a feature in some appends, and a sidecar column in others.
        others |= {name: self.kinds[name] for name in own if name in self._beside}
        table = stored_sidecar(folder, shard) if others else None
        beside = functools.cache(lambda name: _column_of(table, name, others[name]))
        masks = [np.zeros(0, bool)]
        for block in stored_file(folder, shard).blocks():
            rows, first = len(block.ends), block.first or 0
            columns = self._decoded(block, own)
            for name in others:
                if name not in columns:
                    columns[name] = beside(name).slice(first, rows)
                elif columns[name].null_count:
                    columns[name] = pc.coalesce(columns[name], beside(name).slice(first, rows))
            masks.append(self._matches(columns, rows, block.file))
        return np.concatenate(masks)

    def _decoded(self, block: Block, names: Sequence[str]) -> dict[str, pa.Array]:
        columns, rows, name = {}, len(block.ends), None
        try:
            tracks = decode.parse(block.payloads(), names) if names else {}
            for name in names:
                feature = self._features[name]
                if feature.dtype is None:
                    columns[name] = pa.nulls(rows)
                    continue
                track = tracks.get(name) or decode.absent(rows, feature.sequence)
                cells = decode.unpack(track, feature, block.data)
                columns[name] = to_arrow(decode.to_column(cells, feature), feature)
        except RowError as error:
            start = block.offset + int(block.starts[error.row])
            place = record_name(block.file, (block.first or 0) + error.row, start)
            raise RowError(error.problem, error.row, name).at(place) from None
        return columns

    def _matches(self, columns: Mapping[str, pa.Array], rows: int, place: str) -> Array:
        # In their first order, and with one more, since a batch needs a column to have rows.
        arrays = [*(columns[name] for name in self.kinds), pa.nulls(rows)]
        try:
            return matches(self._expression, pa.record_batch(arrays, [*self.kinds, ""]))
        except RowError as error:
            raise error.at(place) from None


def _typed(texts: Sequence[str | None], feature: Feature) -> pa.Array:
    """Parse the values in folders' names as their feature's type."""
    dtype = feature.dtype
    if dtype is None:
        return pa.nulls(len(texts))
    if dtype in dtypes.TEXT:
        column = text_column(dtype, [(t or "").encode(errors="surrogateescape") for t in texts])
    else:
        numbers = np.array([hive.stored_value(t, dtype) if t else 0 for t in texts], np.int64)
        column = Column(dtype, numbers.astype(dtypes.storage(dtype)))
    return to_arrow(column.replace(valid=np.array([text is not None for text in texts])), feature)


def _column_of(table: pa.Table, name: str, kind: pa.DataType) -> pa.Array:
    if name not in table.column_names:
        return pa.nulls(table.num_rows, kind)
    return table[name].combine_chunks().cast(kind)
