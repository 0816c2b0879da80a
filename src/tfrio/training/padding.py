"""The `pad` options: lists of different lengths as dense arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeAlias

import numpy as np

from tfrio._core import packing, spans
from tfrio.columns.column import Column
from tfrio.columns.to_numpy import to_numpy
from tfrio.errors import SchemaError, whole_number
from tfrio.frameworks.outputs import length_name
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, is_loose, unknown_names
from tfrio.schema.ragged import Array, check_pad_value

Pad: TypeAlias = Mapping[str, int | Literal["longest"]] | Literal["longest"] | None


def varies(feature: Feature) -> bool:
    """Tell whether a batch of the feature is a `Ragged`."""
    return not is_loose(feature) and (feature.sequence or None in (feature.shape or ()))


def padded_names(pad: Pad) -> list[str]:
    """List the features that the option names."""
    if not (isinstance(pad, Mapping | None) or (isinstance(pad, str) and pad == "longest")):
        raise TypeError(f"pad must be 'longest', or map features to lengths, not {pad!r}")
    return list(pad) if isinstance(pad, Mapping) else []


def filler(given: object, name: str, feature: Feature) -> Array:
    """Make one item of a feature's padding, from the `pad_value` option."""
    value, dtype = given.get(name) if isinstance(given, Mapping) else given, str(feature.dtype)
    shape = feature.shape or ()
    inner = [size or 1 for size in (shape if feature.sequence else shape[1:])]
    if dtype in dtypes.TEXT:
        text = value if isinstance(value, str | bytes) else "" if dtype == "string" else b""
        return np.full((1, *inner), text, object)
    values = np.zeros((1, *inner), dtypes.storage(dtype))
    if value is not None:
        check_pad_value(value, values.dtype)
        values.fill(value)
    return values


class Padding:
    """Pads the features in `widths`. A width of None is that of the batch's longest row."""

    def __init__(
        self, schema: Schema, pad: Pad, value: object, multiple: int | None, truncate: bool
    ) -> None:
        if isinstance(pad, str):
            pad = {name: "longest" for name, feature in schema.items() if varies(feature)}
        elif multiple is not None and "longest" not in (pad or {}).values():
            raise ValueError("pad_multiple rounds up pad='longest', so it needs that too")
        self._multiple = 1 if multiple is None else whole_number("pad_multiple", multiple)
        self._truncate = truncate
        self.widths: dict[str, int | None] = {}
        self._values: dict[str, object] = {}
        for name, width in (pad or {}).items():
            _check_paddable(name, schema)
            fixed = None if width == "longest" else whole_number(f"pad[{name!r}]", width)
            self.widths[name] = fixed
            self._values[name] = filler(value, name, schema[name]).flat[0]

    def padded(self, name: str, column: Column) -> dict[str, Column]:
        """Make a batch's rows dense. Returns them and their lengths, by their keys."""
        lists = column.as_lists()
        lengths = lists.splits[0][1:] - lists.splits[0][:-1]
        width, longest = self.widths[name], int(lengths.max(initial=0))
        if width is None:
            width = longest + -longest % self._multiple
        elif longest > width and not self._truncate:
            raise SchemaError(
                f"feature {name!r} has a row of {longest} values, more than the {width} in pad=; "
                "pad to a greater length, or pass truncate=True"
            )
        lengths, values = np.minimum(lengths, width), lists.values
        are_numbers = values.size and not lists.is_spans and values.dtype != object
        if are_numbers and len(lists.splits) == 1 and width < 2**31:
            dense = _filled(lists, lengths, width, self._values[name])
        else:
            rows = to_numpy(lists.replace(valid=None))
            dense = rows.to_padded(width, pad_value=self._values[name], truncate=True)
        return {
            name: Column(column.dtype, dense, valid=column.valid),
            length_name(name): Column("int64", lengths, valid=column.valid),
        }


def _filled(lists: Column, lengths: Array, width: int, value: object) -> Array:
    """Make lists of numbers dense, by packing each into a row of its own."""
    values, rows = np.ascontiguousarray(lists.values), np.arange(len(lists))
    padding = np.array(value, values.dtype).tobytes() * lists.width
    whole = spans.spans_of_rows(values.reshape(1, -1))
    pieces = np.zeros((len(rows), 4), np.int64)
    pieces[:, 1], pieces[:, 2], pieces[:, 3] = lists.splits[0][:-1], lengths, rows
    data: Array = packing.fill_rows(whole, pieces, len(rows), width, padding)
    return data.view(values.dtype).reshape(len(rows), width, *values.shape[1:])


def _check_paddable(name: str, schema: Schema) -> None:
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
