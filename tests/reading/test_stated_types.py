"""A stated type converts, and each set keeps its own units, encodings and defaults."""

import datetime
import pickle

import numpy as np
import pyarrow as pa
import pytest
from support import plain

import tfrio
from tfrio import Feature

DAY = np.array(["2024-01-02"], "M8[D]")


def write_sets(folder, *sets):
    paths = [folder / f"{number}.tfrecord" for number in range(len(sets))]
    for path, (values, feature) in zip(paths, sets):
        data = {"id": range(len(values))} | ({} if feature == "absent" else {"v": values})
        tfrio.write(data, path, schema={"v": feature} if isinstance(feature, Feature) else None)
    return paths


@pytest.mark.parametrize("encoding", [None, "raw", "tensor"])
@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (DAY.astype("M8[ms]"), "datetime64[s]"),
        (DAY.astype("M8[s]"), "datetime64[D]"),
        (DAY, "datetime64[ns]"),
        (np.array([3000], "m8[ms]"), "timedelta64[s]"),
    ],
)
def test_a_time_is_converted(path, values, dtype, encoding):
    tfrio.write({"t": values}, path, schema={"t": Feature(encoding=encoding)})
    found = tfrio.read(path, schema={"t": dtype}).to_numpy()["t"]
    assert (found.dtype, found[0]) == (dtype, values[0])


@pytest.mark.parametrize("dtype", ["datetime64[s]", "datetime64[D]", "timedelta64[ms]"])
def test_a_time_that_would_change_is_refused(path, dtype):
    tfrio.write({"t": DAY.astype("M8[ms]") + np.timedelta64(1, "ms")}, path)
    with pytest.raises(tfrio.SchemaError, match="'t'"):
        tfrio.read(path, schema={"t": dtype}).to_numpy()


def test_zones_lists_and_defaults_are_converted(path):
    zoned = pa.array([1000, None], pa.timestamp("ms", "Asia/Tokyo"))
    data = {"t": zoned, "l": pa.array([[2000], []], pa.list_(pa.duration("ms")))}
    tfrio.write(data, path, schema={"t": Feature(default=5000)})
    stated = {"t": "datetime64[s, UTC]", "l": "timedelta64[s]"}
    found = tfrio.read(path, schema=stated).to_numpy()
    assert found["t"].view("i8").tolist() == [1, 5]
    assert found["l"].values.view("i8").tolist() == [2]
    assert tfrio.read(path, schema={"t": "int64"})[0]["t"] == 1000


@pytest.mark.parametrize("encoding", [None, "raw", "tensor"])
def test_sets_in_different_units_meet_in_the_stated_one(tmp_path, encoding):
    units = [(DAY.astype(f"M8[{unit}]"), Feature(encoding=encoding)) for unit in ("ms", "s", "us")]
    paths = write_sets(tmp_path, *units)
    ds = tfrio.read(paths, schema={"v": "datetime64[s]"})
    assert ds.to_numpy()["v"].tolist() == [datetime.datetime(2024, 1, 2)] * 3
    for schema in (None, {"v": Feature(shape=())}):
        with pytest.raises(tfrio.SchemaError, match="in one set"):
            tfrio.read(paths, schema=schema)


@pytest.mark.parametrize("stated", ["float64", Feature("float64", encoding="raw")])
def test_raw_sets_of_different_widths_are_converted(tmp_path, stated):
    raw = Feature(encoding="raw")
    paths = write_sets(tmp_path, (np.full((1, 2), 1.5, "f4"), raw), (np.full((1, 2), 0.1), raw))
    found = tfrio.read(paths, schema={"v": stated}).to_numpy()["v"]
    assert found.tolist() == [[1.5, 1.5], [0.1, 0.1]]


def test_a_tensor_is_not_read_as_raw(path):
    tfrio.write({"v": np.ones((1, 2), "f2")}, path, schema={"v": "tensor"})
    with pytest.raises(tfrio.SchemaError, match="encoding='tensor'"):
        tfrio.read(path, schema={"v": Feature("float16", encoding="raw")})


@pytest.mark.parametrize(
    ("second", "filled"), [(None, [2, None]), (Feature(default=7), [2, 7]), ("absent", [None] * 2)]
)
def test_each_set_has_its_own_default(tmp_path, second, filled):
    paths = write_sets(tmp_path, ([1, None], Feature(default=-1)), ([2, None], second))
    assert plain(tfrio.read(paths[::-1]).to_numpy()["v"]) == [*filled, 1, -1]
    ds, expected = pickle.loads(pickle.dumps(tfrio.read(paths))), [1, -1, *filled]
    assert ds.to_arrow()["v"].to_pylist() == [row["v"] for row in ds] == expected
    assert plain(ds[[3, 1, 2]]["v"]) == [expected[row] for row in (3, 1, 2)]
    (batch,) = ds.batches(4, shuffle=True)
    assert sorted(map(str, plain(batch["v"]))) == sorted(map(str, expected))
    assert plain(next(iter(ds.windows(2, batch_size=2)))["v"]) == [expected[:2], filled]
    assert ds.schema["v"].default is None
    stated = tfrio.read(paths, schema={"v": Feature(default=0)})
    assert stated.to_numpy()["v"].tolist() == [1, 0, filled[0] or 0, 0]


def test_a_file_with_no_manifest_has_no_default(tmp_path):
    paths = write_sets(tmp_path, ([1, None], Feature(default=-1)))
    tfrio.write({"id": [0, 1], "v": [2, None]}, tmp_path / "bare.tfrecord", manifest=False)
    ds = tfrio.read([*paths, tmp_path / "bare.tfrecord"])
    assert ds.to_arrow()["v"].to_pylist() == [1, -1, 2, None]


def test_a_default_fills_its_own_sets_length(tmp_path):
    sets = [([[1] * n, None], Feature(shape=(n,), default=0)) for n in (2, 3)]
    found = tfrio.read(write_sets(tmp_path, *sets)).to_numpy()["v"]
    assert found.to_list() == [[1, 1], [0, 0], [1, 1, 1], [0, 0, 0]]


def test_a_set_without_nulls_leaves_the_default_alone(tmp_path):
    ds = tfrio.read(write_sets(tmp_path, ([1, None], Feature(default=-1)), ([2, 3], None)))
    assert (ds.schema["v"].default, type(ds.to_numpy()["v"])) == (-1, np.ndarray)


@pytest.mark.parametrize("zone", ["+05:30", "-03:30", "+02:00", "-13:00", "Asia/Kolkata"])
def test_polars_gets_the_same_instants(path, zone):
    kind = pa.timestamp("us", zone)
    tfrio.write({"t": pa.array([7, None], kind), "l": pa.array([[8], []], pa.list_(kind))}, path)
    frame = tfrio.read(path).to_polars()
    assert frame["t"].to_physical().to_list() == [7, None]
    assert frame["l"].to_physical().to_list() == [[8], []]
    assert frame["t"].dtype.time_zone is not None


def test_decoding_by_a_complete_schema_is_as_by_any_other():
    rows = [{"n": 1, "text": "é", "ids": [1, 2], "x": 0.5}, {"n": 300, "ids": []}]
    features = {
        "x": tfrio.Feature("float64", ()),
        "n": tfrio.Feature("int16", ()),
        "text": tfrio.Feature("string", ()),
        "ids": tfrio.Feature("int32", (None,)),
    }
    for records in (tfrio.encode(rows), tfrio.encode([*rows, {"other": 1}])):
        found = tfrio.decode(records, schema=tfrio.Schema(features))
        assert found.equals(tfrio.decode(records, schema=features))
    narrow = tfrio.Schema(features | {"n": tfrio.Feature("int8", ())})
    with pytest.raises(tfrio.SchemaError, match="'n'.*record 1"):
        tfrio.decode(tfrio.encode(rows), schema=narrow)


def test_each_sets_default_takes_the_open_axis(tmp_path):
    first = [[1, 2], None], Feature(shape=(2,), default=0)
    second = [[1, 2, 3, 4], None], Feature(shape=(4,), default=[5, 6, 7, 8])
    ds = tfrio.read(write_sets(tmp_path, first, second), schema={"v": (2, -1)})
    expected = [[[1], [2]], [[0], [0]], [[1, 2], [3, 4]], [[5, 6], [7, 8]]]
    assert ds.to_arrow()["v"].to_pylist() == [record["v"].tolist() for record in ds] == expected


@pytest.mark.parametrize(("default", "filled"), [(7, [[7]]), ([7, 8], [[7, 8]]), ([[7]], [[7]])])
def test_the_default_of_a_varying_tensor_gets_its_rank(tmp_path, default, filled):
    feature = Feature("int64", (None, None), encoding="tensor", default=default)
    (path,) = write_sets(tmp_path, ([[[1, 2]], None], feature))
    ds = tfrio.read(path)
    assert ds.to_arrow()["v"].to_pylist() == [[[1, 2]], filled] and ds[1]["v"].tolist() == filled
    with pytest.raises(tfrio.SchemaError, match=r"the default .* does not fit"):
        tfrio.read(path, schema={"v": Feature(default=[[[7]]])}).to_arrow()
