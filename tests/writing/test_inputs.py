"""Every kind of input gives the same records, and bad input publishes nothing."""

import io
import pickle
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import column, example, frame, ints, plain, run_python, snapshot

import tfrio
from tfrio import Batch, SchemaError
from tfrio.columns import tables
from tfrio.writing.sources import threads as threaded

ROWS = 700
MATRIX = np.random.default_rng(0).standard_normal((ROWS, 5))
COLUMNS = {"id": np.arange(ROWS), "x": MATRIX[:, :3], "y": MATRIX[:, 4]}
RECORDS = [{name: values[row] for name, values in COLUMNS.items()} for row in range(ROWS)]
TABLE = pa.table({**COLUMNS, "x": pa.FixedSizeListArray.from_arrays(MATRIX[:, :3].ravel(), 3)})


def structured(dtype):
    array = np.zeros(ROWS, dtype)
    for name, values in COLUMNS.items():
        array[name] = values
    return array


def memory_mapped(folder):
    np.save(folder / "x.npy", MATRIX)
    return {**COLUMNS, "x": np.load(folder / "x.npy", mmap_mode="r")[:, :3]}


class CStream:
    def __arrow_c_stream__(self, requested_schema=None):
        return pa.Table.from_batches(TABLE.to_batches(7)).__arrow_c_stream__()


def reusing_one_buffer():
    buffers = {name: values[:100].copy() for name, values in COLUMNS.items()}
    for start in range(0, ROWS, 100):
        for name, values in COLUMNS.items():
            buffers[name][:] = values[start : start + 100]
        yield Batch(buffers)


def reusing_one_record():
    record = {"x": np.zeros(3)}
    for given in RECORDS:
        record["x"][:] = given["x"]
        record.update(id=given["id"], y=given["y"])
        yield record


INPUTS = {
    "lists": lambda _: plain(COLUMNS),
    "fortran": lambda _: {**COLUMNS, "x": np.asfortranarray(COLUMNS["x"])},
    "big-endian": lambda _: {n: v.astype(v.dtype.newbyteorder(">")) for n, v in COLUMNS.items()},
    "reversed": lambda _: {n: v[::-1].copy()[::-1] for n, v in COLUMNS.items()},
    "range": lambda _: {**COLUMNS, "id": range(ROWS), "y": tuple(COLUMNS["y"])},
    "memory map": memory_mapped,
    "structured": lambda _: structured([("id", "i2"), ("x", "f8", 3), ("y", ">f8")]),
    "structured rows": lambda _: list(structured([("id", "i2"), ("x", "f8", 3), ("y", "f8")])),
    "pandas": lambda _: pd.DataFrame(RECORDS, index=np.arange(ROWS)[::-1]),
    "named index": lambda _: pd.DataFrame(RECORDS).set_index("id"),
    "kept index": lambda _: pd.DataFrame(RECORDS).set_index("id", drop=False),
    "series": lambda _: {**COLUMNS, "y": pd.Series(COLUMNS["y"], index=np.arange(ROWS)[::-1])},
    "arrow-backed": lambda _: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda _: pl.from_arrow(TABLE),
    "lazy polars": lambda _: pl.from_arrow(TABLE).lazy(),
    "arrow": lambda _: TABLE,
    "sliced": lambda _: pa.concat_tables([TABLE.slice(5), TABLE]).combine_chunks().slice(ROWS - 5),
    "chunked": lambda _: pa.Table.from_batches(TABLE.to_batches(13)),
    "tensor type": lambda _: {
        **COLUMNS,
        "x": pa.FixedShapeTensorArray.from_numpy_ndarray(COLUMNS["x"].copy()),
    },
    "reader": lambda _: TABLE.to_reader(50),
    "c stream": lambda _: CStream(),
    "records": lambda _: iter(RECORDS),
    "reused record": lambda _: reusing_one_record(),
    "reused batch": lambda _: reusing_one_buffer(),
    "serialized": lambda _: tfrio.encode(COLUMNS).to_pylist(),
    "mixed": lambda _: [
        *RECORDS[:10],
        TABLE.slice(10, 90),
        tfrio.encode([RECORDS[100]])[0].as_py(),
        Batch({name: values[101:] for name, values in COLUMNS.items()}),
    ],
}


@pytest.mark.parametrize("chunk_bytes", [2_000, tables.CHUNK_BYTES])
@pytest.mark.parametrize("name", INPUTS)
def test_every_input_gives_the_same_bytes(tmp_path, monkeypatch, name, chunk_bytes):
    expected = frame(*tfrio.encode(COLUMNS).to_pylist())
    monkeypatch.setattr(tables, "CHUNK_BYTES", chunk_bytes)
    monkeypatch.setattr(threaded, "LIGHT_BYTES", chunk_bytes // 2)
    result = tfrio.write(INPUTS[name](tmp_path), tmp_path / "out.tfrecord", workers=3)
    assert (tmp_path / "out.tfrecord").read_bytes() == expected
    assert (result.num_records, result.num_bytes) == (ROWS, len(expected))
    assert column(result.files) == list(range(ROWS))


@pytest.mark.parametrize(
    ("shards", "transform", "threads"), [(200, None, False), (4, None, True), (200, dict, True)]
)
def test_tiny_shards_are_not_handed_to_threads(path, monkeypatch, shards, transform, threads):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: started.append(1) or start(self))
    ids = np.arange(200_000)
    result = tfrio.write({"id": ids}, path, shards=shards, transform=transform, workers=2)
    assert bool(started) == threads
    assert np.array_equal(tfrio.read(result.files).to_numpy()["id"], ids)


def test_a_dataset_is_a_table(tmp_path):
    first = tfrio.write(COLUMNS, tmp_path / "a.tfrecord")
    second = tfrio.write(tfrio.read(first.files), tmp_path / "b.tfrecord", shards=2)
    assert second.schema == first.schema
    assert list(tfrio.read(second.files).serialized()) == list(tfrio.read(first.files).serialized())


def test_columns_are_only_ever_sliced(path):
    class Huge:
        shape, dtype, largest = (40_000, 128), np.dtype("f4"), 0

        def __len__(self):
            return self.shape[0]

        def __getitem__(self, rows):
            Huge.largest = max(Huge.largest, rows.stop - rows.start)
            return np.full((rows.stop - rows.start, 128), 1, "f4")

    assert tfrio.write({"x": Huge()}, path).num_records == 40_000
    assert Huge.largest < 10_000


def test_chunks_shrink_where_rows_are_large():
    sizes = [10] * 50_000 + [1 << 20] * 64
    table = tables.Table({"v": pa.array([bytes(size) for size in sizes], pa.large_binary())})
    chunks = list(table.chunks(0, table.length))
    assert sum(chunk.rows for chunk in chunks) == len(sizes)
    assert max(sum(sizes[c.start : c.stop]) for c in chunks) <= 2 * tables.CHUNK_BYTES


@pytest.mark.parametrize("name", ["e.tfrecord", "e.tfrecord.gz"])
@pytest.mark.parametrize(
    "data",
    [
        [],
        {},
        {"x": np.zeros((0, 3))},
        TABLE.slice(0, 0),
        pd.DataFrame({"s": pd.Series([], dtype="str")}),
    ],
)
def test_no_rows_give_a_valid_empty_file(tmp_path, name, data):
    result = tfrio.write(data, tmp_path / name)
    ds = tfrio.read(result.files)
    assert (len(ds), list(ds), list(ds.batches(4)), ds.to_arrow().num_rows) == (0, [], [], 0)
    assert list(ds.schema) == list(getattr(data, "column_names", data))
    if "x" in ds.schema:
        assert ds.to_numpy()["x"].shape == (0, 3)


def failing(error):
    yield from ({"id": i} for i in range(100_000))
    raise error


BAD = {
    "lengths": (lambda: {"a": [1, 2], "b": [1]}, SchemaError, "'a' has 2 rows and 'b' has 1"),
    "one record": (lambda: {"a": 1}, SchemaError, "'a'.*put the mapping in a list"),
    "text column": (lambda: {"a": "abc"}, SchemaError, "'a'"),
    "key": (lambda: [{"a": 1}, {2: 1}], SchemaError, "row 1: feature names must be str"),
    "bare array": (lambda: np.zeros((3, 2)), TypeError, "give an array a name"),
    "series": (lambda: pd.Series([1]), TypeError, "one column|of type int"),  # pandas 3; 2
    "swapped": (lambda: "out.tfrecord", TypeError, "data comes first"),
    "duplicate": (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), SchemaError, "twice"),
    "period": (lambda: {"p": pd.period_range("2020", periods=2, freq="Y")}, SchemaError, "'p'"),
    "late float": (
        lambda: ({"id": 1.5 if i == 90_000 else i} for i in range(100_000)),
        SchemaError,
        "'id', row 90000: expected int64.*schema=",
    ),
    "generator": (lambda: failing(KeyError("mine")), KeyError, "mine"),
    "interrupt": (lambda: failing(KeyboardInterrupt("stop")), KeyboardInterrupt, "stop"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_leaves_older_data_untouched(path, name):
    tfrio.write({"id": [7]}, path)
    before = snapshot(path.parent)
    make, error, message = BAD[name]
    with pytest.raises(error, match=message) as caught:
        tfrio.write(make(), path, mode="overwrite")
    assert snapshot(path.parent) == before
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"shard": 2}, TypeError, "unexpected keyword argument 'shard'"),
        ({"shards": 0}, ValueError, "at least 1"),
        ({"shards": 2.5}, TypeError, "integer"),
        ({"shards": 2, "max_shard_records": 3}, ValueError, "not both"),
        ({"max_shard_bytes": "big"}, ValueError, "256MB"),
        ({"mode": "extend"}, ValueError, "'overwrite'"),
        ({"compression": "zstd"}, ValueError, "gzip"),
        ({"compression_level": 10}, ValueError, "0 to 9"),
        ({"workers": 0}, ValueError, "workers"),
        ({"columns": ["idd"]}, SchemaError, "columns names 'idd'.*'id'"),
        ({"schema": {"idd": "int64"}}, SchemaError, "schema names 'idd'"),
        ({"schema": {"id": "integer"}}, SchemaError, "'id'.*unknown dtype"),
        ({"transform": {"idd": abs}}, SchemaError, "transform names 'idd'"),
        ({"sidecar": ["idd"]}, SchemaError, "sidecar names 'idd'"),
    ],
)
def test_bad_options(path, options, error, message):
    with pytest.raises(error, match=message):
        tfrio.write({"id": [1, 2]}, path, **options)
    assert snapshot(path.parent) == {}


def test_columns_choose_and_order_before_anything_is_converted(path):
    result = tfrio.write({"a": [1], "junk": [object()], "b": [2]}, path, columns=["b", "a"])
    assert list(result.schema) == ["b", "a"]
    assert path.read_bytes() == frame(example(a=ints(1), b=ints(2)))


def test_a_stream_may_lack_a_stated_feature(path):
    tfrio.write([{"id": 1}], path, schema={"label": tfrio.Feature("int64", nullable=True)})
    assert tfrio.read(path)[0] == {"id": 1, "label": None}


def test_encode_and_decode():
    records = tfrio.encode(TABLE, columns=["id"], transform={"id": lambda c: c.to_numpy() + 1})
    assert records[:2].to_pylist() == [example(id=ints(1)), example(id=ints(2))]
    for given in (
        records,
        records.to_pylist(),
        iter(records.to_pylist()),
        pa.chunked_array([records]),
    ):
        table = tfrio.decode(given, schema={"id": "int16"})
        assert table.equals(pa.table({"id": np.arange(1, ROWS + 1, dtype="int16")}))
    assert (len(tfrio.encode([])), tfrio.decode([]).num_rows) == (0, 0)
    with pytest.raises(TypeError, match="bytes"):
        tfrio.decode([records[0].as_py(), None])
    with pytest.raises(SchemaError, match="record 1: .*not a tf.train.Example"):
        tfrio.decode([records[0].as_py(), b"\xff"])


def test_a_100_mb_value(path):
    blob = np.random.default_rng(0).bytes(100 << 20)
    tfrio.write({"v": [b"a", blob, b"b"]}, path)
    assert [record["v"] for record in tfrio.read(path)] == [b"a", blob, b"b"]


def test_a_record_over_2_gib_is_refused(path):
    zeros = np.zeros(2**29, "f4")  # never touched, so never backed by memory
    rows = tfrio.Ragged(zeros, [0, 0, len(zeros)])
    with pytest.raises(SchemaError, match=r"'v', row 1: .*21474836\d\d bytes"):
        tfrio.write({"v": rows}, path)
    assert snapshot(path.parent) == {}


def test_a_column_over_2_gib(tmp_path):
    blobs = [bytes([row]) * (1 << 20) for row in range(3)] * 700
    tfrio.write({"v": blobs}, tmp_path / "big.tfrecord.gz", compression_level=1)
    table = tfrio.read(tmp_path / "big.tfrecord.gz").to_arrow()
    assert table.nbytes > 2**31
    assert all(value.as_py() == blob for value, blob in zip(table["v"], blobs, strict=True))


def test_numpy_work_imports_nothing_heavy(tmp_path):
    code = """
        import sys, numpy, tfrio
        tfrio.write({"x": numpy.ones((10, 3)), "s": ["a"] * 10}, "a.tfrecord", shards=2)
        tfrio.read("a.tfrecord").to_numpy(), list(tfrio.read("a.tfrecord").batches(2, shuffle=True))
        print({"pyarrow", "pandas", "fsspec", "rich", "loky", "google"} & set(sys.modules))
        tfrio.decode(tfrio.encode(tfrio.read("a.tfrecord").to_arrow()))
        print("pandas" in sys.modules)
    """
    assert run_python(tmp_path, code).stdout.split() == ["set()", "False"]


def test_progress_goes_to_standard_error_when_asked(path, capsys):
    tfrio.write(COLUMNS, path)
    assert capsys.readouterr() == ("", "")
    tfrio.write(COLUMNS, io.BytesIO(), progress=True)
    shown = capsys.readouterr()
    assert (shown.out, "700 records" in shown.err) == ("", True)


def test_every_public_name_is_documented():
    assert all(getattr(tfrio, name).__doc__ for name in tfrio.__all__)
