"""The last step of a loader: decoded columns are cut into batches, padded and transformed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from tfrio.columns.column import Column, joined_text
from tfrio.columns.to_numpy import attached, detached, may_be_null, to_numpy
from tfrio.errors import RowError
from tfrio.frameworks.outputs import Output, TextBuffer, length_name
from tfrio.reading import in_order
from tfrio.reading.decoding.plan import DecodePlan
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, unknown_names
from tfrio.schema.ragged import Array, Ragged
from tfrio.system import is_instance
from tfrio.training.items import Items, Records
from tfrio.training.padding import Padding, varies
from tfrio.training.transforming import Transforms
from tfrio.transforms.protocol import BatchRng, run_steps
from tfrio.transforms.stages import Keyed, as_column, check_rows

# "buffers" is for TensorFlow: as "numpy", but single strings come as a `TextBuffer`.
# "unfinished" is "numpy" before the late steps and the functions of a batch.
Format: TypeAlias = Literal["numpy", "arrow", "buffers", "unfinished"]
# A dict of arrays, a `pyarrow.RecordBatch`, or whatever the user's function makes of one.
Batch: TypeAlias = Any

# A batch is a view of its task's arrays, unless keeping one would then keep too many others.
_MOST_VIEWS = 32


class Batcher:
    """Makes batches.

    Args:
        columns: What each decoded column holds.
        is_packed: Whether the early transforms have already run.
    """

    def __init__(
        self,
        columns: Mapping[str, Output],
        padding: Padding,
        transforms: Transforms,
        is_packed: bool,
    ) -> None:
        self._padding, self._transforms, self._is_packed = padding, transforms, is_packed
        self.early = set() if is_packed else set(transforms.early)
        self.outputs: dict[str, Output] = {}  # before any transform that has yet to run
        for name, output in columns.items():
            self.outputs[name] = output
            if name in padding.widths:
                self.outputs[name] = output._replace(is_padded=True, width=padding.widths[name])
                lengths = Feature("int64", (), nullable=may_be_null(output.feature))
                self.outputs[length_name(name)] = Output(lengths, output.length)
        self._reshaped = {n for n, each in self.outputs.items() if each.length or each.is_padded}
        self._is_plain = transforms.is_empty and not self._reshaped
        self._schema = Schema({name: output.feature for name, output in columns.items()})

    def large_task(self, batch_size: int) -> int:
        """Count the items that may share a task's set-up, if their decoded size is known."""
        outputs = self.outputs.values()
        is_open = any(each.is_padded or varies(each.feature) for each in outputs)
        if is_open or self._is_packed or not self._transforms.is_empty:
            return 0
        row_bytes = 1 + sum(
            dtypes.storage(str(feature.dtype)).itemsize
            * math.prod(filter(None, (length, *(feature.shape or ()))))
            for feature, length, *_ in outputs
        )
        return min(_MOST_VIEWS * batch_size, 4 * in_order.TASK_BYTES // row_bytes)

    def batches(
        self,
        items: Items,
        edges: Sequence[int],
        form: Format,
        rng_for: Callable[[int], np.random.Generator],
    ) -> list[Batch]:
        """Decode items, and cut them into batches at `edges`. No two batches share a value.

        Args:
            rng_for: Gives the generator of a batch, by its number among these.
        """
        place, bounds = items.place, list(itertools.pairwise(edges))
        if form == "arrow" and self._is_plain:
            from tfrio.columns.to_arrow import record_batch

            if isinstance(items, Records) and isinstance(items.decoder, DecodePlan):
                whole = items.decoder.arrow(items.payloads)
            else:
                whole = record_batch(items.decode(), self._schema, edges[-1])
            return [whole.slice(start, stop - start) for start, stop in bounds]
        is_random, copies = self._transforms.is_random, len(bounds) > _MOST_VIEWS
        rngs = [BatchRng(rng_for(n)) if is_random else None for n in range(len(bounds))]
        batches: list[dict[str, Batch]] = [{} for _ in bounds]
        for name, column in items.decode().items():
            output, is_early = self.outputs[name], name in self.early
            if is_early and name in self._transforms.elementwise:
                column, is_early = self._transforms.apply_early(name, column, None, place), False
            if form == "numpy" and not is_early:
                column = detached(column)
            if form != "arrow" and not is_early and _is_dense(column, output):
                parts = _cut(_windowed(column.values, output.length), edges)
                for batch, values in zip(batches, parts):
                    batch[name] = values.copy() if copies else values
                continue
            rows = output.length or 1
            for batch, rng, (start, stop) in zip(batches, rngs, bounds):
                part = column if len(bounds) == 1 else column.slice(start * rows, stop * rows)
                if is_early:
                    part = self._transforms.apply_early(name, part, rng, place, start * rows)
                if output.is_padded:
                    for key, made in self._padding.padded(name, part).items():
                        batch[key] = self._value(key, made, form)
                    continue
                if copies and not is_early:
                    part = part.replace(values=part.values.copy())
                batch[name] = self._value(name, part, form)
        if form == "unfinished" or (self._transforms.is_empty and form != "arrow"):
            return batches
        return [self.finished(batch, rng, form) for batch, rng in zip(batches, rngs)]

    def _value(self, name: str, column: Column, form: Format) -> Batch:
        feature, length = self.outputs[name][:2]
        if form == "arrow":
            import pyarrow as pa

            from tfrio.columns.to_arrow import to_arrow

            is_loose = feature.encoding == "tensor" and None in (feature.shape or (0, None))[1:]
            array = to_arrow(column if is_loose else attached(column), feature)
            return array if length is None else pa.FixedSizeListArray.from_arrays(array, length)
        is_text = form == "buffers" and column.is_spans and column.valid is None
        if is_text and not column.shape and length is None:
            data, offsets = joined_text(column)
            return TextBuffer(data.tobytes(), offsets.astype(np.int64))
        return _windowed(to_numpy(column, may_be_null(feature)), length)

    @functools.cached_property
    def _metadata(self) -> dict[str, dict[bytes, bytes] | None]:
        """The Arrow metadata of the features that reach a function of the batch as they are."""
        from tfrio.columns.to_arrow import arrow_schema

        changed = {*self._reshaped, *self._transforms.early, *self._transforms.late}
        return {f.name: f.metadata for f in arrow_schema(self._schema) if f.name not in changed}

    def finished(self, batch: dict[str, Batch], rng: BatchRng | None, form: Format) -> Batch:
        """Run the late steps, and then the functions of the whole batch."""
        result: Batch = self._keyed(batch, self._transforms.late, rng, form, -1)
        if form == "arrow":
            import pyarrow as pa

            metadata = self._metadata
            fields = [pa.field(n, a.type, metadata=metadata.get(n)) for n, a in result.items()]
            result = pa.RecordBatch.from_pydict(result, pa.schema(fields))
        for number, stage in enumerate(self._transforms.function):
            if not isinstance(stage, dict):
                if (result := run_steps([stage], result, rng)) is None:
                    raise TypeError("the transform returned None; it must return the batch")
                continue
            is_arrow = is_instance(result, "pyarrow", "RecordBatch")
            values = dict(zip(result.schema.names, result.columns)) if is_arrow else result
            if not isinstance(values, Mapping):
                raise TypeError(
                    f"a mapping of transforms needs a dict, not a {type(values).__name__}"
                )
            if missing := [name for name in stage if name not in values]:
                raise unknown_names("transform", missing, values)
            made = self._keyed(dict(values), stage, rng, "arrow" if is_arrow else "numpy", number)
            result = type(result).from_pydict(made) if is_arrow else made
        return result

    def _keyed(
        self, batch: dict[str, Batch], keyed: Keyed, rng: BatchRng | None, form: Format, stage: int
    ) -> dict[str, Batch]:
        """Replace some values of a batch by what their steps make of them."""
        for name, steps in keyed.items():
            value = batch[name]
            try:
                result = run_steps(steps, value, rng)
                batch[name] = self._typed((stage, name), result, np.ma.isMA(value), form)
                check_rows(len(batch[name]), len(value))
            except RowError as error:
                raise RowError(error.problem, 0, name).at(f"row {error.row} of a batch") from None
        return batch

    def _typed(self, key: object, result: Batch, nullable: bool, form: Format) -> Batch:
        """Bring what a feature's steps returned to the batch's format, and to one type."""
        if form != "arrow" and isinstance(result, np.ndarray | Ragged) and result.shape:
            kind = result.dtype.kind
            if kind == "O" or (kind not in "US" and self._transforms.has_dtype(key, result.dtype)):
                return result
            nullable = np.ma.isMA(result)
        column = self._transforms.typed(key, as_column(result))
        if form != "arrow":
            return to_numpy(column, nullable)
        from tfrio.columns.to_arrow import to_arrow

        return to_arrow(column)


def _is_dense(column: Column, output: Output) -> bool:
    """Tell whether batches are just slices of the values, which takes little Python for each."""
    is_whole = not column.splits and column.valid is None and not column.is_spans
    return is_whole and not (output.is_padded or may_be_null(output.feature))


def _cut(values: Array, edges: Sequence[int]) -> Iterable[Array]:
    """Slice dense values into batches. NumPy does that faster by itself, if all are equal."""
    count = len(edges) - 1
    if edges[-1] == count * edges[1] == len(values):
        return values.reshape(count, edges[1], *values.shape[1:])
    return [values[start:stop] for start, stop in itertools.pairwise(edges)]


def _windowed(rows: Batch, length: int | None) -> Batch:
    if length is None:
        return rows
    if isinstance(rows, Ragged):
        return Ragged(rows, np.arange(0, len(rows) + 1, length))
    return rows.reshape(len(rows) // length, length, *rows.shape[1:])
