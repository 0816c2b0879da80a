"""Each row of the type table, written and read back."""

import datetime as dt
import decimal
import zoneinfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import column, example, floats, frame, ints, plain, strings

import tfrio
from tfrio import Feature, SchemaError

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]


def round_trip(data, path, **options):
    tfrio.write(data, path, mode="overwrite", **options)
    return tfrio.read(path)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_keep_their_type_and_extremes(path, dtype):
    info = np.iinfo(dtype)
    values = np.array([info.min, 0, min(info.max, 2**63 - 1)], dtype)
    back = round_trip({"v": values}, path).to_numpy()["v"]
    assert back.dtype == dtype
    assert back.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("given", "read"),
    [("bool", "bool"), ("float16", "float16"), ("float32", "float32"), ("float64", "float32")],
)
def test_other_numbers(path, given, read):
    values = np.array([0, 0.1, -np.inf, np.nan]).astype(given)
    back = round_trip({"v": values}, path).to_numpy()["v"]
    assert back.dtype == read
    np.testing.assert_array_equal(back, values.astype(read))


@pytest.mark.parametrize("encoding", ["raw", "tensor"])
@pytest.mark.parametrize("dtype", ["bool", *INTEGERS, "float16", "float64", "complex128", "M8[ms]"])
def test_encodings_are_exact(path, encoding, dtype):
    values = np.random.default_rng(0).integers(0, 256, (5, 2, 3 * np.dtype(dtype).itemsize), "u1")
    values = values % 2 == 0 if dtype == "bool" else values.view(dtype)
    back = round_trip({"v": values}, path, schema={"v": encoding}).to_numpy()["v"]
    assert (back.dtype, back.shape, back.tobytes()) == (values.dtype, (5, 2, 3), values.tobytes())


def test_uint64_beyond_int64_points_to_tensor(path):
    data = {"v": np.array([1, 2**63], "uint64")}
    with pytest.raises(SchemaError, match=r"'v', row 1: 9223372036854775808.*'tensor'"):
        tfrio.write(data, path)
    assert plain(round_trip(data, path, schema={"v": "tensor"}).to_numpy()) == {"v": [1, 2**63]}


def test_whole_floats_that_change_are_refused(path):
    values = np.array([0.1, 16777217.0, 1700000001.0])
    assert column_of(round_trip({"t": values}, path, schema={"t": "raw"})) == values.tolist()
    with pytest.raises(SchemaError, match=r"schema=\{'t': 'raw'\}"):
        round_trip({"t": np.tile(values[1:], 400_000), "fine": np.full(800_000, 1e30)}, path)
    round_trip({"t": values}, path, schema={"t": "float32"})


def column_of(dataset):
    (values,) = plain(dataset.to_numpy()).values()
    return values


@pytest.mark.parametrize("values", [np.array([1.0, 1e39]), [[1.0], [2.0, -1e300]]])
def test_float_overflow_is_refused(path, values):
    with pytest.raises(SchemaError, match="'v', row 1: .*infinite"):
        tfrio.write({"v": values}, path)


@pytest.mark.parametrize(
    "values",
    [
        [4, None, 6],
        np.ma.array([4, 5, 6], mask=[0, 1, 0]),
        pd.Series([4, None, 6], dtype="Int64"),
        pd.Series([4, pd.NA, 6], dtype=object),
        pd.Series([4, np.nan, 6], dtype=object),
        pa.array([4, None, 6]),
        pl.Series([4, None, 6]),
    ],
)
def test_a_null_leaves_the_key_out(path, values):
    ds = round_trip({"v": values}, path)
    assert path.read_bytes() == frame(example(v=ints(4)), example(), example(v=ints(6)))
    assert ds.to_arrow()["v"].equals(pa.chunked_array([[4, None, 6]]))
    assert ds.to_pandas()["v"].dtype == "Int64"
    assert [record["v"] for record in ds] == column_of(ds) == [4, None, 6]
    assert column(path, "v", schema={"v": Feature(default=-1)}) == [4, -1, 6]


@pytest.mark.parametrize(
    "values",
    [
        [[1], [4, None]],
        pa.array([[1], [4, None]]),
        pa.array([[1, 2], [4, None]], pa.list_(pa.int8(), 2)),
        pa.array([[{"a": 1}], [{"a": 4}, None]]),
        [[{"a": 1}], [{"a": 4}, {}]],
        np.ma.array([[1, 2], [4, 5]], mask=[[0, 0], [0, 1]]),
        [["a"], ["b", None]],
    ],
)
def test_a_null_in_a_list_is_refused(path, values):
    with pytest.raises(SchemaError, match=r"'v(/a)?', row 1: a list holds a null"):
        tfrio.write({"v": values}, path)


@pytest.mark.parametrize("wrap", [list, pa.array, pd.Series])
def test_null_empty_and_nan_stay_apart(path, wrap):
    rows = round_trip(
        {"v": wrap([[np.nan], [], None] if wrap is not pa.array else [[1.0], [], None])}, path
    ).to_arrow()
    assert rows["v"].to_pylist()[1:] == [[], None]
    assert len(rows["v"][0]) == 1


def test_pandas_nan_is_a_value_in_floats_and_a_null_elsewhere(path):
    data = pd.DataFrame({"f": [np.nan, 1.0], "s": ["a", np.nan], "o": pd.Series([np.nan, b"x"])})
    table = round_trip(data, path).to_arrow()
    assert table["f"].null_count == 0
    assert np.isnan(table["f"][0].as_py())
    assert table.select(["s", "o"]).to_pydict() == {"s": ["a", None], "o": [None, b"x"]}


TEXTS = ["naïve", "東京", "😀", "", "a\0"]


@pytest.mark.parametrize(
    "values",
    [
        TEXTS,
        np.array(TEXTS, object),
        *([np.array(TEXTS, "T")] if hasattr(np.dtypes, "StringDType") else []),  # NumPy 2
        pd.Series(TEXTS),
        pd.Series(TEXTS, dtype="string[python]"),
        pd.Categorical(TEXTS),
        pa.array(TEXTS, pa.string_view()),
        pa.array(TEXTS).dictionary_encode(),
        pl.Series(TEXTS),
        pl.Series(TEXTS, dtype=pl.Categorical),
    ],
)
def test_text_stays_text_and_bytes_stay_bytes(path, values):
    blobs = [b"\xff", b"a\0\0", b"", b"\0", b"x"]
    ds = round_trip({"s": values, "b": blobs}, path)
    assert plain(ds.to_numpy()) == ds.to_arrow().to_pydict() == {"s": TEXTS, "b": blobs}


def test_numpy_fixed_width_strings(path):
    data = {"u": np.array([["a", "é"]]), "s": np.array([b"ab"], "S5"), "v": np.zeros(1, "V2")}
    assert plain(round_trip(data, path)[0]) == {"u": ["a", "é"], "s": b"ab", "v": b"\0\0"}


@pytest.mark.parametrize(
    "kind",
    [
        pa.date32(),
        pa.date64(),
        pa.timestamp("s"),
        pa.timestamp("ns", "Europe/Paris"),
        pa.timestamp("ms", "+05:30"),
        pa.duration("us"),
        pa.time32("ms"),
        pa.time64("ns"),
    ],
    ids=str,
)
def test_times_keep_unit_and_zone(path, kind):
    count = 86_400_000 if kind == pa.date64() else 12345
    table = pa.table({"t": pa.array([count, None], f"int{kind.bit_width}").cast(kind)})
    assert round_trip(table, path).to_arrow().equals(table)
    assert path.read_bytes() == frame(example(t=ints(count)), example())


def test_python_and_numpy_times(path):
    paris = dt.datetime(2024, 7, 1, 12, tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    record = {
        "date": dt.date(1969, 12, 31),
        "naive": dt.datetime(2024, 1, 2, 3, 4, 5, 6),
        "zoned": paris,
        "wait": dt.timedelta(days=-1, microseconds=1),
        "clock": dt.time(23, 59),
        "dates": [dt.date(2020, 1, 1), dt.date(2021, 1, 1)],
    }
    assert round_trip([record], path).to_arrow().to_pylist() == [record]
    assert tfrio.read(path).schema["zoned"].dtype == "datetime64[us, Europe/Paris]"
    nanos = pd.Timestamp("2024-01-01 00:00:00.000000001")
    assert round_trip([{"t": nanos}], path).to_pandas()["t"][0] == nanos
    hours = np.array(["2024-01-01T05", "NaT"], ">M8[h]")
    assert column_of(round_trip({"t": hours}, path)) == [dt.datetime(2024, 1, 1, 5), None]


BOXES = [[[1, 2, 3, 4]], [], None, [[5, 6, 7, 8], [9, 10, 11, 12]]]


@pytest.mark.parametrize("encoding", [None, "raw"])
@pytest.mark.parametrize(
    "values",
    [
        BOXES,
        [None if b is None else np.array(b, "i8").reshape(-1, 4) for b in BOXES],
        pa.array(BOXES),
        pa.array(BOXES, pa.large_list(pa.list_(pa.int64(), 4))),
        pl.Series(BOXES),
        tfrio.Ragged(np.arange(1, 13).reshape(3, 4), [0, 1, 1, 1, 3], [0, 0, 1, 0]),
    ],
)
def test_a_first_dimension_that_varies(path, values, encoding):
    ds = round_trip({"v": values}, path, schema={"v": Feature(encoding=encoding)})
    assert ds.schema["v"] == Feature("int64", (None, 4), encoding=encoding)
    assert column_of(ds) == ds.to_arrow()["v"].to_pylist() == BOXES
    assert ds.to_numpy()["v"].to_padded().shape == (4, 2, 4)


def test_ragged():
    rows = tfrio.Ragged(np.arange(6), [0, 2, 2, 6])
    assert (rows[0].tolist(), rows[-1].tolist(), rows[::-2].to_list()) == (
        [0, 1],
        [2, 3, 4, 5],
        [[2, 3, 4, 5], [0, 1]],
    )
    assert rows.to_padded(3, pad_value=-1, truncate=True).tolist() == [
        [0, 1, -1],
        [-1] * 3,
        [2, 3, 4],
    ]
    with pytest.raises(ValueError, match="row 2 has 4 values"):
        rows.to_padded(3)
    with pytest.raises(IndexError):
        rows[3]
    with pytest.raises(ValueError, match="row_splits"):
        tfrio.Ragged([1], [0, 2])


STRUCTS = [
    {
        "user": {"id": 1, "geo": {"lat": 0.5}},
        "objects": [{"x": 1, "tag": "a"}, {"x": 2, "tag": "b"}],
    },
    {"user": None, "objects": []},
]


@pytest.mark.parametrize("wrap", [list, pa.Table.from_pylist, pd.DataFrame, pl.DataFrame])
def test_structs_become_their_leaves(path, wrap):
    assert round_trip(wrap(STRUCTS), path).to_arrow().to_pydict() == {
        "user/id": [1, None],
        "user/geo/lat": [0.5, None],
        "objects/x": [[1, 2], []],
        "objects/tag": [["a", "b"], []],
    }
    # Older releases of pyarrow sort the fields that `from_pylist` infers.
    stored = [name for name in tfrio.read(path).schema if name.startswith("user/")]
    assert list(tfrio.read(path, columns=["user"]).schema) == stored
    assert stored == ["user/id", "user/geo/lat"] or wrap == pa.Table.from_pylist
    assert list(round_trip(wrap(STRUCTS), path, columns=["objects/x"]).schema) == ["objects/x"]


@pytest.mark.parametrize("wrap", [list, pa.Table.from_pylist, pd.DataFrame])
def test_a_clash_of_names_is_refused(path, wrap):
    with pytest.raises(SchemaError, match="'a/b'.*twice"):
        tfrio.write(wrap([{"a": {"b": 1}, "a/b": 2}]), path)


def test_tensors_may_vary_freely(path):
    images = [np.arange(6.0).reshape(2, 3), np.zeros((0, 4)), None, np.ones((1, 1))]
    ds = round_trip({"v": images}, path, schema={"v": "tensor"})
    assert ds.schema["v"] == Feature("float64", (None, None), encoding="tensor")
    assert [None if v["v"] is None else v["v"].shape for v in ds] == [(2, 3), (0, 4), None, (1, 1)]
    assert ds.to_arrow()["v"].to_pylist() == plain(images)
    again = round_trip(ds.to_arrow().take([0, 2, 3]), path, schema={"v": "tensor"})
    assert column_of(again) == plain([images[0], None, images[3]])

    ds = round_trip({"v": [np.int8(1), np.ones((1, 2), "i1")]}, path, schema={"v": "tensor"})
    assert ds.to_arrow()["v"].to_pylist() == [
        {"data": [1], "shape": []},
        {"data": [1, 1], "shape": [1, 2]},
    ]
    with pytest.raises(SchemaError, match="'v', row 1: .*'tensor'"):
        round_trip({"v": images[:2]}, path)


@pytest.mark.parametrize("wrap", [list, pa.array])
@pytest.mark.parametrize(
    ("rows", "shape"),
    [
        ([[1, 2], [], None, [3]], ()),
        ([[[1, 2]], [], [[3, 4], [5, 6]]], (2,)),
        ([[[1], [], [2, 3]], None, [[4]], [[], []]], (None,)),
        ([[["a"], ["b", "c"]], []], (None,)),
    ],
)
def test_sequences(path, wrap, rows, shape):
    ds = round_trip({"s": wrap(rows)}, path, schema={"s": Feature(sequence=True)})
    assert (ds.schema["s"].shape, ds.schema["s"].sequence) == (shape, True)
    assert column_of(ds) == ds.to_arrow()["s"].to_pylist() == [plain(r["s"]) for r in ds] == rows


@pytest.mark.parametrize("encoding", ["raw", "tensor"])
@pytest.mark.parametrize("wrap", [list, pa.array])
def test_an_encoded_sequence_with_no_steps_needs_no_type(path, encoding, wrap):
    rows = [[[0.1], [0.2, 0.3]], [], None]
    schema = {"s": Feature(sequence=True, encoding=encoding)}
    assert column_of(round_trip({"s": wrap(rows)}, path, shards=3, schema=schema)) == rows


def test_lists_of_lists_point_to_sequences(path):
    with pytest.raises(SchemaError, match="'v', row 1: .*sequence=True"):
        tfrio.write({"v": [[[1], [2]], [[1], [2, 3]]]}, path)


@pytest.mark.parametrize(
    ("values", "stated", "stored"),
    [
        ([1.0, -2.0], "int8", [ints(1), ints(-2)]),
        ([1, 0], "bool", [ints(1), ints(0)]),
        ([1, 2**24], "float32", [floats(1), floats(2**24)]),
        (["a", b"b"], "string", [strings(b"a"), strings(b"b")]),
        ([decimal.Decimal("1.50")], "string", [strings(b"1.50")]),
        (pa.array([decimal.Decimal("1.5")]), "float32", [floats(1.5)]),
        (np.array(["1970-01-02"], "M8[D]"), "datetime64[s]", [ints(86400)]),
        ([[1, 2, 3, 4]], Feature(shape=(2, 2)), [ints(1, 2, 3, 4)]),
        ([b"\1\0\2\0"], Feature("int16", (2,), encoding="raw"), [strings(b"\1\0\2\0")]),
    ],
)
def test_a_stated_type_converts(path, values, stated, stored):
    tfrio.write({"v": values}, path, schema={"v": stated})
    assert path.read_bytes() == frame(*(example(v=feature) for feature in stored))


@pytest.mark.parametrize(
    ("values", "stated"),
    [
        ([1.0, 1.5], "int64"),
        ([1.0, np.nan], "int64"),
        ([1.0, 2.0**63], "int64"),
        ([1, 128], "int8"),
        ([1, -1], "uint64"),
        ([1, 2], "bool"),
        ([1, 2**24 + 1], "float32"),
        ([1, 2**24 + 1], "float64"),
        ([1, 2**63 - 1], Feature("float64", encoding="raw")),
        ([1.0, 1e6], "float16"),
        ([b"a", b"\xff"], "string"),
        ([None, "1"], "int64"),
        ([None, 1], "string"),
        (np.array([0, 1], "M8[ms]"), "datetime64[s]"),
        ([[1, 2], [1]], Feature(shape=(2,))),
        ([None, np.ones((3, 2))], Feature(shape=(2, 3))),
        ([[1, 2], [1, 2, 3]], Feature(shape=(None, 2))),
        ([None, 5], Feature(sequence=True)),
    ],
)
def test_a_stated_type_never_changes_a_value(path, values, stated):
    with pytest.raises(SchemaError, match="feature 'v', row 1: "):
        tfrio.write({"v": values}, path, schema={"v": stated})
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize(
    "value", [object(), {1}, 2**64, 1j, decimal.Decimal(1), "\ud800", [1, "a"]]
)
def test_unsupported_values_name_feature_and_row(path, value):
    for data in ({"v": [None, value]}, [{"v": None}, {"v": value}]):
        with pytest.raises(SchemaError, match="feature 'v', row 1: "):
            tfrio.write(data, path)


@pytest.mark.parametrize(
    "arguments",
    [
        {"dtype": "int65"},
        {"shape": (-2,)},
        {"encoding": "gif"},
        {"default": {}},
    ],
)
def test_impossible_features(arguments):
    with pytest.raises(SchemaError):
        Feature(**arguments)


def test_only_the_first_dimension_may_vary_in_a_write(path):
    with pytest.raises(SchemaError, match="only the first dimension may vary"):
        tfrio.write({"v": np.ones((1, 2, 3))}, path, schema={"v": Feature(shape=(2, None))})


@pytest.mark.parametrize("default", [999, [1, 999], 1.5, "one"])
def test_a_default_must_fit_its_dtype_whatever_the_shape(path, default):
    with pytest.raises(SchemaError, match=r"'a'.*default"):
        tfrio.write({"a": [1, None]}, path, schema={"a": Feature("int8", default=default)})
    assert not path.exists()


@pytest.mark.parametrize("default", ["one", [1, 2]])
def test_a_default_that_misses_the_inferred_type_is_refused(path, default):
    with pytest.raises(SchemaError, match=r"'a'.*default .* does not fit"):
        tfrio.write({"a": [1, None]}, path, schema={"a": Feature(default=default)})
    assert not path.exists()


def test_defaults_are_kept_in_the_manifest(path):
    schema = {
        "b": Feature("bytes", default=b"\xff"),
        "f": Feature("float32", (2,), default=np.inf),
        "l": Feature("int64", (None,), default=[]),
        "t": Feature("datetime64[s]", default=dt.datetime(2020, 1, 1)),
    }
    ds = round_trip([dict.fromkeys(schema)], path, schema=schema)
    assert plain(ds[0]) == {"b": b"\xff", "f": [np.inf] * 2, "l": [], "t": dt.datetime(2020, 1, 1)}
    with pytest.raises(SchemaError, match="default"):
        tfrio.read(path, schema={"f": Feature("float32", (2,), default=[1, 2, 3])})
