"""Payloads with valid checksums, read as a user would: to a table, or to one of our errors."""

import io
import math

import numpy as np
from core import plain, runtime
from fuzzing import examples

import tfrio

SCHEMAS = [
    None,
    {"a": "string"},
    {"a": "int8"},
    {"a": tfrio.Feature("float64", (None, 2))},
    {"a": tfrio.Feature("int16", encoding="raw")},
    {"a": "tensor"},
    {"a": tfrio.Feature("int64", (), default=7)},
    {"s": tfrio.Feature("float32", (None,), sequence=True)},
]
# What the Python layer refuses on purpose, although protobuf accepts it.
MIXED, CLASH, FOREIGN = "values, got", "both a context feature", "not a tf.train.Example"


def seeds():
    protos = [plain.tensor(3, [2], b"\x38\x05"), plain.tensor(7, [1, 2], b"\x42\x01x")]
    for index, seed in enumerate(examples.seeds()):
        yield bytes([seed[0] | (index % 16) << 1]) + seed[1:]
    for proto in protos:
        yield bytes([5 << 1]) + plain.example({b"a": (plain.BYTES, [proto])})


def _flat(value):
    if isinstance(value, list):
        return [leaf for item in value for leaf in _flat(item)]
    if isinstance(value, float):
        return ["nan" if math.isnan(value) else value]
    return [] if value is None else [value]


def _values(cell):
    kind, values = cell
    return np.array(values, np.uint32).view(np.float32).tolist() if kind == plain.FLOATS else values


def check(data):
    payloads = examples.payloads_in(data)
    choice = data[0] >> 1 & 15 if data else 0
    schema = SCHEMAS[choice] if choice < len(SCHEMAS) else None
    records = list(map(runtime.record, payloads))
    judged = schema is None and all(lists is not None for _, lists in records)
    file = io.BytesIO(b"".join(map(plain.frame, payloads)))
    try:
        dataset = tfrio.read(file, schema=schema, workers=1)
        table = dataset.to_arrow()
        dataset.to_numpy()
    except tfrio.SchemaError as error:
        if judged:
            _check_refusal(str(error), records)
        return
    table.validate(full=True)
    if not judged:
        return
    assert set(table.column_names) == {key.decode() for c, s in records for key in [*c, *s]}
    for name in table.column_names:
        for value, (context, lists) in zip(table[name].to_pylist(), records, strict=True):
            key = name.encode()
            cells = [context[key]] if key in context else lists.get(key, [])
            assert _flat(value) == _flat(list(map(_values, cells)))


def _check_refusal(message, records):
    kinds = {}
    for context, lists in records:
        for key, cells in [*((key, [cell]) for key, cell in context.items()), *lists.items()]:
            kinds.setdefault(key, set()).update(kind for kind, _ in cells if kind != plain.NO_KIND)
    if FOREIGN in message:
        context, lists = records[int(message.split()[1])]
        cells = [*context.values(), *(cell for steps in lists.values() for cell in steps)]
        assert all(kind == plain.NO_KIND for kind, _ in cells), message
    elif CLASH in message:
        assert {key for c, _ in records for key in c} & {key for _, s in records for key in s}
    else:
        assert MIXED in message and any(len(found) > 1 for found in kinds.values()), message
