"""`Dataset.map`: pass a decoder's columns through the user's transform."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tfrio.codec import decode as general
from tfrio.columns.cast import cast, is_all_null
from tfrio.columns.column import Column, errors_in
from tfrio.columns.tables import Table, is_in_memory
from tfrio.columns.to_numpy import may_be_null, plain_values, to_arrays, to_numpy
from tfrio.errors import RowError
from tfrio.parallel import Workers
from tfrio.reading.decoder import Decoder
from tfrio.reading.decoding.plan import located
from tfrio.reading.filters import known_names
from tfrio.reading.payloads import Payloads
from tfrio.reading.views import View
from tfrio.schema import dtypes
from tfrio.schema.feature import Feature, Schema, is_loose, unknown_names
from tfrio.schema.images import ImageType
from tfrio.schema.ragged import Ragged
from tfrio.system import Portable, ProcessLock
from tfrio.transforms import protocol
from tfrio.transforms.protocol import ColumnTransform, Step, run_steps
from tfrio.transforms.row_check import RowCheck
from tfrio.transforms.stages import Keyed, Transform, as_column, check_rows, stages_of

# The schema comes from the first records: at least, and at most, so many.
_FEWEST_SAMPLED, _MOST_SAMPLED = 8, 1024


def mapped(view: View, transform: Transform, names: tuple[str, ...] | None) -> View:
    """Pass a view through each stage of a transform. The first gets only these features."""
    for stage in stages_of(transform, view.reader.locate.storage_options) or [{}]:
        steps = itertools.chain(*stage.values()) if isinstance(stage, dict) else [stage]
        if any(map(protocol.takes_rng, steps)):
            raise ValueError(
                "a view's records are always the same, so map takes no random transform; pass it "
                "to the loader, as in batches(32, transform=...)"
            )
        view, names = view.holding(MappedContent(view, stage, names)), None
    return view


class MappedContent:
    """The features of a view after one stage of a transform, found when they are first needed."""

    def __init__(self, view: View, stage: Keyed | Step, names: tuple[str, ...] | None) -> None:
        self._view, self._stage, self._names = view, Portable(stage), names
        self._found: tuple[Decoder, Mapped] | None = None
        self._lock = ProcessLock()

    @property
    def decoder(self) -> Mapped:
        """The decoder. It is made again if the view's own schema has been inferred again."""
        with self._lock:
            source = self._view.decoder
            if self._found is None or self._found[0] is not source:
                self._found = source, self._tried(source)
            return self._found[1]

    def _sample(self) -> Payloads:
        parts: list[Payloads] = []
        with contextlib.closing(self._view.payloads(Workers(1))) as stream:
            for part in stream:
                parts.append(part.slice(0, min(len(part), _MOST_SAMPLED)))
                if sum(map(len, parts)) >= _FEWEST_SAMPLED:
                    break
        return Payloads.join(parts)

    def _tried(self, source: Decoder) -> Mapped:
        """Find the schema by trying the stage on some records."""
        stage, sample, features = self._stage.value, self._sample(), {}
        if isinstance(stage, dict):
            if missing := stage.keys() - source.schema.keys():
                raise unknown_names("map", sorted(missing), source.schema)
            stage = {n: protocol.for_feature(own, source.schema[n]) for n, own in stage.items()}
        source = source.only(self._names and known_names("columns", self._names, source.schema))
        schema = source.schema
        decode = functools.partial(source.decode, sample) if len(sample) else source.no_rows
        given, inputs = decode(), decode()  # since a function may change its input in place
        with located(sample):
            for name, value, origin in _apply(stage, given, schema, len(sample), RowCheck(True)):
                is_column = isinstance(value, Column)
                if origin and (is_column or not len(sample) or _is_equal(value, inputs[origin])):
                    features[name] = schema[origin]
                    continue
                with errors_in(name):
                    column = as_column(value)
                ids = protocol.vocabulary_of(stage[name]) if isinstance(stage, dict) else None
                image = _image_in(column, inputs, schema)
                features[name] = _feature_of(value, column, schema.get(name), ids, image)
        return Mapped(source, Portable(stage), Schema(features), frozenset(features))


@dataclasses.dataclass(frozen=True, eq=False)
class Mapped:
    """Decodes with `source`, and then applies one stage of a transform."""

    source: Decoder
    stage: Portable[Keyed | Step]
    schema: Schema
    made: frozenset[str]  # the features that the stage returns, of which `schema` may have some

    def only(self, names: tuple[str, ...] | None) -> Mapped:
        """Keep some features. A function of a batch still gets all of its own."""
        if names is None:
            return self
        schema = Schema({name: self.schema[name] for name in names})
        if isinstance(self.stage.value, dict):
            source, made = self.source.only(names), frozenset(names)
            return dataclasses.replace(self, source=source, schema=schema, made=made)
        return dataclasses.replace(self, schema=schema)

    def decode(self, payloads: Payloads) -> dict[str, Column]:
        """Decode and transform these records. Raises unless the result fits the schema."""
        if not (rows := len(payloads)):
            return self.no_rows()
        given, columns = self.source.decode(payloads), {}
        with located(payloads):
            applied = _apply(self.stage.value, given, self.source.schema, rows, RowCheck(False))
            results = {name: value for name, value, _ in applied}
            for name in sorted(results.keys() ^ self.made):
                raise RowError("the map gives it for some records, but not all", 0, name)
            for name, feature in self.schema.items():
                with errors_in(name):
                    columns[name] = _conformed(results[name], feature)
                    check_rows(len(columns[name]), rows)
        return columns

    def no_rows(self) -> dict[str, Column]:
        """Return empty columns of the right types, without calling the user's code."""
        return {name: _nulls(feature, 0) for name, feature in self.schema.items()}


def _apply(
    stage: Any, columns: Mapping[str, Column], schema: Schema, rows: int, check: RowCheck
) -> Iterator[tuple[str, object, str | None]]:
    """Yield each result's name and value, and the input feature that was returned as it, if any."""

    def call(function: Callable[[Any], Any], data: object) -> Any:
        result = check.call(function, data, rows, "the map", function)
        if check.error:
            raise check.error
        return result

    if not isinstance(stage, dict):
        batch = to_arrays(columns, schema)
        given = {id(array): (name, array) for name, array in batch.items()}
        for name, value in _leaves(call(stage, batch)):
            origin = given[id(value)][0] if id(value) in given else None
            # The column shares the array's memory, and keeps what NumPy has no type for.
            is_kept = origin is not None and not _round_trips(schema[origin])
            yield name, columns[str(origin)] if is_kept else value, origin
        return
    for name, column in columns.items():
        steps = stage.get(name, ())
        with errors_in(name):
            if all(isinstance(step, ColumnTransform) for step in steps):
                value = run_steps(steps, column, None)
            else:
                array = to_numpy(column, may_be_null(schema[name]))
                value = call(functools.partial(_run_on_array, steps), array)
        yield name, value, None if steps else name


def _run_on_array(steps: tuple[Step, ...], array: object) -> object:
    result = run_steps(steps, array, None)
    return to_numpy(result) if isinstance(result, Column) else result


def _leaves(result: Any, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the features of a function's result. A nested dict is a group."""
    if not isinstance(result, Mapping):
        if not is_in_memory(result):
            raise TypeError(
                f"a map must return a dict of features, not a {type(result).__name__}; to change "
                "one feature, pass a mapping such as {'x': function}"
            )
        result = Table(result, Schema()).columns
    for name, value in result.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", value


def _round_trips(feature: Feature) -> bool:
    """Tell whether a feature's arrays, converted back, give columns of its type and layout."""
    dtype = str(feature.dtype)
    return not (is_loose(feature) or dtypes.is_time(dtype) or dtype == dtypes.DECIMAL)


def _is_equal(value: object, stored: Column) -> bool:
    found, expected = (plain_values(c.without_nulls()) for c in (as_column(value), stored))
    return np.array_equal(found.ravel(), expected.ravel(), equal_nan=found.dtype.kind == "f")


def _image_in(column: Column, inputs: Mapping[str, Column], schema: Schema) -> ImageType | None:
    """Find the kind of the input images that a function chose among, as by `frames[:, 0]`."""
    made = set(plain_values(column).flat) if column.dtype == "bytes" else set()
    for name, feature in schema.items():
        if made and feature.image and not made.isdisjoint(plain_values(inputs[name]).flat):
            return feature.image
    return None


def _feature_of(
    value: object, column: Column, before: Feature | None, ids: str | None, image: ImageType | None
) -> Feature:
    """Describe a transform's result and its column. `before` is the input of the same name."""
    keeps_nulls = isinstance(value, Column) and before is not None and may_be_null(before)
    dtype = column.dtype or (before and before.dtype) or "float32"
    is_sequence = len(column.splits) > 1
    return Feature(
        dtype,
        column.shape[is_sequence:],
        encoding="tensor" if dtype in dtypes.COMPLEX or len(column.splits) > 2 else None,
        sequence=is_sequence,
        nullable=column.valid is not None or keeps_nulls or np.ma.isMaskedArray(value),
        vocabulary=ids,
        image=image,
    )


def _conformed(value: object, feature: Feature) -> Column:
    """Convert a result to a column of the feature's dtype and layout. Raises RowError."""
    if is_loose(feature) and isinstance(value, Column):
        return value
    column = as_column(value)
    if column.dtype is None and is_all_null(column) and not column.shape:
        return _nulls(feature, len(column))
    # A list's dtype depends on the values that it happens to hold, and an array's does not.
    is_typed = isinstance(value, np.ndarray | Ragged) and value.dtype != object
    if column.dtype != feature.dtype:
        problem = f"the map gave {feature.dtype} for the first records, and {column.dtype} here"
        try:
            if is_typed and column.values.size:
                raise RowError("")
            column = cast(column, str(feature.dtype), exact=True)
        except RowError as error:
            raise RowError(f"{problem}; make it return one dtype", error.row) from None
    wanted = (*[None] * feature.sequence, *(feature.shape or ()))
    if column.shape != wanted and len(column.shape) == len(wanted):
        column = column.tightened(keep=wanted.count(None)).loosened(wanted.count(None))
    if column.shape != wanted:
        if not column.values.size and wanted[:1] == (None,):  # empty lists show no inner shape
            return _nulls(feature, len(column)).replace(valid=column.valid)
        raise RowError(
            f"the map gave the shape {wanted} for the first records, and {column.shape} here; "
            "return lists or a tfrio.Ragged for rows whose length varies"
        )
    return column


def _nulls(feature: Feature, rows: int) -> Column:
    """Make a column of this feature in which every row is null."""
    cells = general.unpack(general.absent(rows, feature.sequence), feature, None, None)
    return general.to_column(cells, dataclasses.replace(feature, default=None))
