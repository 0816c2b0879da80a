"""The typed decoder beside the general one, on the same payloads."""

import itertools
import math

import numpy as np
import pyarrow as pa
from core import native
from core.plain import BYTES, FLOATS, INTS, NO_KIND

from tfrio._core import results, spans
from tfrio._core.typed import TypedDecoder

NULL, UNFIT = None, "unfit"


def spec(name, dtype, shape=(), *, raw=False, unset_is_empty=False):
    if dtype in ("string", "bytes"):
        return name, BYTES, spans.SPAN, shape, dtype == "string", unset_is_empty, False
    kind = BYTES if raw else FLOATS if dtype == "float32" else INTS
    return name, kind, np.dtype(dtype), shape, False, unset_is_empty, False


def _flat(values):
    """Values as `plain.py` has them, and raw ones as their bytes."""
    if values.dtype == spans.SPAN:
        return spans.to_objects(np.ascontiguousarray(values), False)
    return (values.view("u4") if values.dtype == "f4" else values.astype("i8")).ravel().tolist()


def _expected(cell, feature):
    """What a cell of the general decoder means for this feature."""
    _, kind, dtype, shape, is_text, unset_is_empty, _ = feature
    if cell is None or (cell[0] == NO_KIND and not unset_is_empty):
        return NULL
    values = cell[1]
    if values and cell[0] != kind:
        return UNFIT
    if kind == BYTES and dtype != spans.SPAN:
        if len(values) != 1 or len(values[0]) % dtype.itemsize:
            return UNFIT
        values = _flat(np.frombuffer(values[0], dtype))
    elif kind == INTS:
        low, high = (
            (0, 1) if np.dtype(dtype).kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        if not all(low <= value <= high for value in values):
            return UNFIT
    elif is_text and any(value.decode(errors="ignore").encode() != value for value in values):
        return UNFIT
    size = math.prod(dim or 1 for dim in shape)
    return values if (len(values) % size == 0 if None in shape else len(values) == size) else UNFIT


def _rows(column, count):
    values, splits, valid, copies, offsets = column
    if offsets is not None:
        pairs = itertools.pairwise(offsets.tolist())
        assert [copies[a:b].tobytes() for a, b in pairs] == _flat(values.reshape(-1))
    edges = splits[0].tolist() if splits else range(count + 1)
    rows = [_flat(values[a:b]) for a, b in itertools.pairwise(edges)]
    for row in range(count) if valid is not None else ():
        if not valid[row]:
            assert not any(rows[row]), "nulls hold zeros"
            rows[row] = NULL
    assert valid is None or NULL in rows
    return rows


def _plain_value(value):
    if value is None:
        return NULL
    array = np.array(value, object if isinstance(value, str | bytes) else None)
    if array.dtype != object:
        return _flat(array)
    return [item.encode() if isinstance(item, str) else item for item in array.flat]


def decoded(held, features, skip_unknown=False):
    """Each feature's values, splits and validity, and for strings their copies and offsets."""
    batch = TypedDecoder(features, skip_unknown).start()
    batch.decode(held.spans)
    columns = results.columns(
        batch,
        [""] * len(features),
        lambda _, values, splits, valid, text: (values, splits, valid, *(text or (None, None))),
        lambda copies, _owners, _values=None, offsets=None: (copies, offsets),
        None,
    )
    return columns and list(columns.values())


def _arrow_rows(held, features, skip_unknown):
    """The rows of each column that Arrow imports, after it has checked all the buffers."""
    fields = []
    for name, _, dtype, shape, is_text, *_ in features:
        is_spans = dtype == spans.SPAN
        kind = (pa.string() if is_text else pa.binary()) if is_spans else pa.from_numpy_dtype(dtype)
        for dim in reversed(shape):
            kind = pa.list_(kind, dim or -1)
        fields.append((name, kind))
    batch = TypedDecoder(features, skip_unknown).start(joins_strings=True)
    assert batch.decode(held.spans)
    found = results.arrow(batch, lambda at: pa.RecordBatch._import_from_c(at, pa.schema(fields)))
    found.validate(full=True)
    for column, feature in zip(found.columns, features):
        rows = []
        for row in range(len(column)):
            values = column.slice(row, 1)
            for _ in feature[3]:
                values = values.flatten()
            is_null = not column[row].is_valid
            rows.append(NULL if is_null else _plain_value(values.to_numpy(zero_copy_only=False)))
        yield rows


def agrees(payloads, features, skip_unknown=False):
    """Whether the typed decoder takes these payloads. If so, its values must be the right ones."""
    held, batch = native.Strings(payloads), TypedDecoder(features, skip_unknown).start()
    batch.decode(held.spans)
    columns, records = decoded(held, features, skip_unknown), results.records(batch)
    assert (columns is None) == (records is None)
    if columns is None:
        return False
    keys = [feature[0].encode() for feature in features]
    general = native.decoded(payloads, keys if skip_unknown else None)
    assert isinstance(general, list), "the general decoder refuses them"
    assert all(set(context) <= set(keys) and not lists for context, lists in general)
    in_arrow = _arrow_rows(held, features, skip_unknown)
    for key, feature, column, rows in zip(keys, features, columns, in_arrow, strict=True):
        expected = [_expected(context.get(key), feature) for context, _ in general]
        assert _rows(column, len(payloads)) == rows == expected
        assert [_plain_value(record[feature[0]]) for record in records] == expected
    return True
