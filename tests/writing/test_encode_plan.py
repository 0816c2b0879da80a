"""Columns that the encoder reads in place give what the same columns give through Python."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from support import example, floats, ints, strings

import tfrio
from tfrio import Feature, SchemaError
from tfrio.columns import tables
from tfrio.writing import encode as encode_module
from tfrio.writing.encoding import encode, encode_plan
from tfrio.writing.inference import types

NUMBERS = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", ">i4"]
STATED = ["int16", "int64", "float32", "float64", "bytes", "string", "raw"]
STATED += [Feature(shape=()), Feature(shape=(2,)), Feature(nullable=True), Feature(default=1)]
NAMES = ["a", "ab", "b", "a/b", "é", "s/x", "k" * 25, "k" * 70]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def numbers(rng, shape):
    return (rng.normal(size=shape) * pick(rng, [1, 100, 30_000])).astype(pick(rng, NUMBERS))


def texts(rng, rows):
    return ["é" * pick(rng, [0, 1, 5, 90]) for _ in range(rows)]


def random_column(rng, rows):
    form = rng.integers(8)
    if form < 3:
        values = numbers(rng, (2 * rows, *pick(rng, [(), (), (1,), (2,), (3, 4), (0,)])))
        return pick(rng, [values[:rows], values[::-2], np.asfortranarray(values)[rows:]])
    if form == 3:
        return pick(
            rng, [texts(rng, rows), [{"x": 1}] * rows, [[1] * (n % 3) for n in range(rows)]]
        )
    skip, mask = rng.integers(12), rng.random(rows + 12) < pick(rng, [0, 0, 0.3, 0.95])
    if form < 6:
        values = numbers(rng, rows + 12)
        array = pa.array(values.astype(values.dtype.newbyteorder("=")), mask=mask)
    else:
        kind = pick(rng, [pa.string(), pa.large_string(), pa.binary(), pa.large_binary()])
        array = pa.array(texts(rng, rows + 12), mask=mask).cast(kind)
    array, cut = array.slice(skip, rows), rng.integers(rows)
    return pick(rng, [array, pa.chunked_array([array[:cut], array[cut:]])])


def random_options(rng, names):
    options = {"schema": {name: pick(rng, STATED) for name in names if rng.random() < 0.15}}
    choices = {"columns": names[:0:-1], "rename": {names[0]: "b"}, "transform": {names[0]: list}}
    options |= {key: value for key, value in choices.items() if value and rng.random() < 0.15}
    if rng.random() < 0.15:
        options |= {"schema": dict.fromkeys(names, Feature()) | options["schema"], "strict": True}
    return options


def outcome(action):
    try:
        return action()
    except SchemaError as error:
        return str(error)


def with_no_direct_columns(action):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encode_plan, "_untouched_columns", lambda *_: set())
        patch.setattr(encode_module, "_encode_few", lambda *_: None)
        return outcome(action)


def random_input(rng):
    rows = int(pick(rng, [1, 2, 9, 40]))
    names = [str(name) for name in rng.choice(NAMES, rng.integers(1, 5), replace=False)]
    with np.errstate(all="ignore"):
        columns = {name: random_column(rng, rows) for name in names}
    records = [{name: column[row] for name, column in columns.items()} for row in range(rows)]
    return columns, records, random_options(rng, names)


def test_direct_columns_change_neither_records_nor_schema_nor_errors(path, monkeypatch):
    rng, written = np.random.default_rng(0), 0
    for _ in range(150):
        columns, records, options = random_input(rng)
        batches = [tfrio.Batch(columns), tfrio.Batch(pick(rng, [columns, random_input(rng)[0]]))]
        data = pick(rng, [columns, columns, records, batches])
        monkeypatch.setattr(tables, "CHUNK_BYTES", pick(rng, [600, 1 << 20]))
        monkeypatch.setattr(types, "PREFIX_BYTES", pick(rng, [100, 1 << 20]))

        def action(data=data, options=options):
            with path.open("wb") as file:
                schema = tfrio.write(data, file, workers=1, **options).schema
            return path.read_bytes(), repr(schema)

        expected = with_no_direct_columns(action)
        assert outcome(action) == expected, (data, options)
        written += isinstance(expected, tuple)
    assert written > 60


def test_a_few_rows_are_encoded_as_many_are():
    rng = np.random.default_rng(1)
    for _ in range(150):
        columns, records, options = random_input(rng)
        data = pick(rng, [columns, records[:1], records])

        def action(data=data, options=options):
            return tfrio.encode(data, **options).to_pylist()

        assert outcome(action) == with_no_direct_columns(action), (data, options)
    assert encode_module._cached_plan.cache_info().currsize


def test_a_cached_plan_serves_only_its_own_types_and_options():
    for value, expected in [(1, ints(1)), (1.5, floats(1.5)), ("x", strings(b"x"))] * 2:
        assert tfrio.encode([{"v": value}]).to_pylist() == [example(v=expected)]
    assert tfrio.encode([{"v": 1}], schema={"v": "float32"})[0].as_py() == example(v=floats(1))
    with pytest.raises(SchemaError, match="would damage 'v'"):
        tfrio.encode([{"v": 1700000001.5}])


@pytest.mark.parametrize("wrap", [dict, pa.table])
def test_plain_columns_cost_no_python_in_any_chunk(path, monkeypatch, wrap):
    conformed, conform = [], encode.conform
    monkeypatch.setattr(encode, "conform", lambda *a: conformed.append(a[1]) or conform(*a))
    monkeypatch.setattr(tables, "CHUNK_BYTES", 4000)
    columns = {f"f{n}": np.arange(500) / (n + 1) for n in range(20)}
    columns |= {"text": pa.array(["a", None] * 250), "lists": pa.array([[1], []] * 250)}
    tfrio.write(wrap(columns), path)
    assert len(conformed) > 3
    assert sum(conformed) == 500  # the rows of "lists" alone


def test_a_compiled_plan_stays_in_its_process():
    known = encode.Known({"a": "int64"}, True, [lambda: None])
    assert pickle.loads(pickle.dumps(known)) == ({"a": "int64"}, True, [])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", "float64"])
def test_one_record_of_arrays_is_encoded_as_it_is_among_others(dtype):
    values = np.arange(6).astype(dtype)
    record = {"one": values[1], "row": values[::2], "grid": values.reshape(2, 3).T}
    assert tfrio.encode([record]).to_pylist() == tfrio.encode([record] * 2).to_pylist()[:1]


@pytest.mark.parametrize("rows", [1, 3])
def test_records_of_python_values_need_no_pipeline(monkeypatch, rows):
    monkeypatch.setattr(encode_module, "_encode_all", None)
    record = {"b": True, "f": [0.5, 2], "i": -3, "s": {"t": ["é", ""]}, "y": b"\0"}
    expected = {"b": ints(1), "f": floats(0.5, 2), "i": ints(-3)}
    expected |= {"s/t": strings("é".encode(), b""), "y": strings(b"\0")}
    encoded = tfrio.encode([record] * rows)
    encoded.validate(full=True)
    assert encoded.to_pylist() == [example(**expected)] * rows


@pytest.mark.parametrize("group", [{"b": [{"x": 1}]}, {"b/x": np.arange(1)}])
def test_a_rename_to_the_name_of_a_group_keeps_the_columns_in_order(path, group):
    columns = {"first": np.ones(1), "plain": np.ones(1), **group}
    assert list(tfrio.write(columns, path, rename={"first": "b"}).schema) == ["b", "plain", "b/x"]
