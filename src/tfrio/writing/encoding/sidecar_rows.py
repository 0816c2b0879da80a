"""Extracts the values of a chunk that go to its sidecar."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tfrio.columns import from_any
from tfrio.columns.chunks import Chunk
from tfrio.columns.from_python import unified
from tfrio.columns.to_arrow import to_arrow
from tfrio.errors import RowError
from tfrio.schema.feature import covers
from tfrio.schema.ragged import Array
from tfrio.system import is_instance

_PLAIN = {
    pa.string_view(): pa.string(),
    pa.large_string(): pa.string(),
    pa.binary_view(): pa.binary(),
    pa.large_binary(): pa.binary(),
}


def sidecar_rows(chunk: Chunk, names: Sequence[str]) -> pa.Table:
    """Return the chunk's values from before any transform, in their own types."""
    arrays = {}
    for name in names:
        column = chunk.column(name) if name in chunk.names else None
        if is_instance(column, "pandas.api.extensions", "ExtensionArray"):
            from tfrio.columns.from_pandas import extension_values

            column = extension_values(column)
        if from_any.is_arrow_array(column):
            arrays[name] = _plain(column)
            continue
        related = [other for other in chunk.names if covers(other, name) or covers(name, other)]
        parts = from_any.joined({other: chunk.column(other) for other in related})
        for leaf in [leaf for leaf in parts if covers(name, leaf)] or [name]:
            try:
                arrays[leaf] = to_arrow(unified(parts.get(leaf, []), chunk.rows))
            except RowError as error:
                raise RowError(error.problem, error.row, leaf) from None
    # A copy: it waits for its row group, while the caller may refill the arrays.
    return take(pa.table(arrays), np.arange(chunk.rows))


def _plain(array: pa.Array) -> pa.Array:
    """Cast to one type for each kind of value, whichever way a partition happened to hold it."""
    if pa.types.is_dictionary(array.type):
        kind = array.type.value_type
        array = array.cast(pa.dictionary(array.type.index_type, _PLAIN.get(kind, kind)))
        return array.cast(array.type.value_type)
    return array.cast(_PLAIN[array.type]) if array.type in _PLAIN else array


def take(table: pa.Table, rows: Array) -> pa.Table:
    """Copy some rows of a table, chosen by a NumPy array."""
    indices = pa.py_buffer(np.ascontiguousarray(rows, np.int64))
    return table.take(pa.Array.from_buffers(pa.int64(), len(rows), [None, indices]))
