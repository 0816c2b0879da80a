"""Decoded rows as the batches that users get."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfrio.codec.decode import is_loose
from tfrio.columns.column import Column
from tfrio.columns.to_numpy import detached, to_numpy
from tfrio.errors import SchemaError, whole_number
from tfrio.schema import dtypes
from tfrio.schema.feature import Schema, unknown_names
from tfrio.schema.ragged import Ragged, check_pad_value, masked_rows


def length_name(name: str) -> str:
    """The key under which a padded feature's lengths come."""
    return f"{name}_length"


def parse_pad(pad: Any, schema: Schema) -> dict[str, int | None]:
    """The `pad` option, as each feature's width; None stands for the longest in the batch."""
    if isinstance(pad, str) and pad == "longest":
        pad = {
            name: pad
            for name, f in schema.items()
            if not is_loose(f) and (f.sequence or None in (f.shape or ()))
        }
    if not isinstance(pad, Mapping | None):
        raise TypeError(f"pad must be 'longest', or map features to lengths, not {pad!r}")
    widths = {}
    for name, width in (pad or {}).items():
        if name not in schema:
            raise unknown_names("pad", [name], schema)
        if is_loose(schema[name]):
            raise SchemaError(
                f"feature {name!r} varies in more than its first dimension, and cannot be padded"
            )
        if length_name(name) in schema:
            raise SchemaError(
                f"padding {name!r} gives its lengths as {length_name(name)!r}, which is already a "
                "feature; leave that one out with columns="
            )
        widths[name] = None if width == "longest" else whole_number(f"pad[{name!r}]", width)
    return widths


def _pad_value(given: Any, name: str, schema: Schema) -> Any:
    value, dtype = given.get(name) if isinstance(given, Mapping) else given, str(schema[name].dtype)
    if dtype in dtypes.TEXT:
        return value if isinstance(value, str | bytes) else "" if dtype == "string" else b""
    if value is not None:
        check_pad_value(value, dtypes.storage(dtype))
    return value


class Batcher:
    """Cuts columns into batches, of records or of windows of `length` records."""

    def __init__(
        self,
        schema: Schema,
        batch_size: int,
        length: int | None,
        widths: Mapping[str, int | None],
        pad_value: Any,
        truncate: bool,
    ) -> None:
        self.schema, self.batch_size, self.length, self.widths = schema, batch_size, length, widths
        self._truncate = truncate
        self._pad_values = {name: _pad_value(pad_value, name, schema) for name in widths}

    def batches(self, columns: Mapping[str, Column], count: int) -> list[dict[str, Any]]:
        """The batches of `count` items. None of them shares memory with another."""
        edges = [*range(0, count, self.batch_size), count]
        batches: list[dict[str, Any]] = [{} for _ in edges[1:]]
        rows = self.length or 1
        for name, column in columns.items():
            feature, column = self.schema[name], detached(column)
            nullable = feature.nullable and feature.default is None
            if not (column.splits or nullable or column.valid is not None or name in self.widths):
                values = self._windowed(column.values)
                for batch, start, stop in zip(batches, edges, edges[1:]):
                    batch[name] = values[start:stop].copy() if len(batches) > 1 else values
                continue
            for batch, start, stop in zip(batches, edges, edges[1:]):
                part = column.slice(start * rows, stop * rows)
                if len(batches) > 1:
                    part = part.replace(values=part.values.copy())
                if name in self.widths:
                    padded, lengths = self._padded(name, part.as_lists(), nullable)
                    batch[name], batch[length_name(name)] = map(self._windowed, (padded, lengths))
                else:
                    batch[name] = self._windowed(to_numpy(part, nullable))
        return batches

    def _windowed(self, rows: Any) -> Any:
        if self.length is None:
            return rows
        if isinstance(rows, Ragged):
            return Ragged(rows, np.arange(0, len(rows) + 1, self.length))
        return rows.reshape(len(rows) // self.length, self.length, *rows.shape[1:])

    def _padded(self, name: str, column: Column, nullable: bool) -> tuple[Any, Any]:
        ragged, pad_value = to_numpy(column, nullable), self._pad_values[name]
        width, longest = self.widths[name], int(ragged.lengths.max(initial=0))
        if width is not None and longest > width and not self._truncate:
            raise SchemaError(
                f"feature {name!r} has a row of {longest} values, more than the {width} in pad=; "
                "pad to a greater length, or pass truncate=True"
            )
        padded = ragged.to_padded(width, pad_value=pad_value, truncate=True)
        lengths = ragged.lengths.clip(max=padded.shape[1])
        return padded, lengths if ragged.mask is None else masked_rows(lengths, ragged.mask)
