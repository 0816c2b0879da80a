"""What reading returns keeps its meaning: in tables, under masks, and beside foreign files."""

import json

import numpy as np
import pyarrow as pa
import pytest
from support import example, frame, ints

import tfrio

TIMES = np.array([1700000001.25, 1700000031.75, 0.1])
FEATURES = {
    "t": "raw",
    "image": "raw",
    "label": tfrio.Feature(class_names=["cat", "dog"]),
    "count": tfrio.Feature(default=-1),
}


@pytest.fixture
def described(path):
    images = np.arange(12, dtype="uint8").reshape(3, 2, 2)
    data = {"t": TIMES, "image": images, "label": [0, 1, 0], "count": [1, None, 3], "x": [1, 2, 3]}
    tfrio.write(data, path, schema=FEATURES)
    return tfrio.read(path)


EXPORTS = {
    "to_arrow": lambda ds: ds.to_arrow(),
    "a view": lambda ds: ds.select([0, 1, 2]).to_arrow(),
    "a stream": pa.table,
    "a batch": lambda ds: next(iter(ds.batches(3, format="arrow"))),
    "decode": lambda ds: tfrio.decode(list(ds.serialized()), schema=ds.schema),
    "to_pandas": lambda ds: ds.to_pandas(),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_a_table_is_written_as_its_features_were(described, tmp_path, export):
    tfrio.write(EXPORTS[export](described), tmp_path / "copy/a.tfrecord")
    copy = tfrio.read(tmp_path / "copy")
    assert copy.schema == described.schema and copy.schema["label"].class_names == ("cat", "dog")
    assert copy.to_numpy()["t"].tolist() == TIMES.tolist()


def test_only_features_with_more_to_say_have_metadata(described, path):
    schema = described.to_arrow().schema
    assert json.loads(schema.field("t").metadata[b"tfrio.feature"])["encoding"] == "raw"
    assert schema.field("x").metadata is None
    assert set(described.to_pandas().attrs["tfrio.features"]) == set(FEATURES)
    assert tfrio.read(path, columns="x").to_pandas().attrs == {}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_lies_under_the_mask_of_floats(path, dtype):
    schema = {"x": tfrio.Feature(dtype), "v": tfrio.Feature(dtype), "n": "int64"}
    tfrio.write({"x": [1, None], "v": [[1, 2], None], "n": [1, None]}, path, schema=schema)
    ds = tfrio.read(path)
    for batch in (ds.to_numpy(), ds[[0, 1]], next(iter(ds.batches(2)))):
        assert np.array_equal(batch["x"].data, [1, np.nan], equal_nan=True)
        assert np.array_equal(batch["v"].data, [[1, 2], [np.nan] * 2], equal_nan=True)
        assert (batch["x"].tolist(), batch["n"].data.tolist()) == ([1, None], [1, 0])
    zeros = tfrio.read(path, schema={"x": tfrio.Feature(default=0)})
    assert zeros.to_numpy()["x"].tolist() == [1, 0]


def test_a_float16_set_does_not_round_a_foreign_file(tmp_path):
    ours, foreign = tmp_path / "ours/a.tfrecord", tmp_path / "foreign.tfrecord"
    tfrio.write({"x": np.array([0.5], "float16")}, ours)
    tfrio.write({"x": np.array([1234.567], "float32")}, foreign, manifest=False)
    both = tfrio.read([ours, foreign])
    assert both[1]["x"] == both.to_numpy()["x"][1] == np.float32(1234.567)
    assert tfrio.read(ours).schema["x"].dtype == "float16"


@pytest.mark.framework
def test_a_polars_scan_refuses_a_feature_that_sampling_missed(tmp_path):
    import polars as pl

    for number in range(20):
        extra = {"late": ints(7)} if number == 19 else {}
        (tmp_path / f"{number}.tfrecord").write_bytes(frame(example(id=ints(number), **extra)))
    ds = tfrio.read(tmp_path)
    for query in (ds.scan_polars(), ds.scan_polars().filter(pl.col("id") > 3)):
        with pytest.raises(Exception, match=r"'late'.*infer_schema"):
            query.collect()
    assert tfrio.read(tmp_path, columns="id").scan_polars().collect().height == 20
    ds.infer_schema()
    assert ds.scan_polars().collect()["late"].sum() == 7


@pytest.mark.parametrize("name", ["sales.csv", "sales.jsonl", "sales"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_text_file_names_the_command_that_converts_it(tmp_path, name, encoding):
    (tmp_path / name).write_text("day,price\n" + "monday,1.5\n" * 9, encoding)
    with pytest.raises(tfrio.CorruptRecordError, match="tfrio convert") as caught:
        tfrio.read(tmp_path / name).to_numpy()
    assert "repair" not in str(caught.value)


def test_machines_with_their_own_file_at_one_path_keep_their_indexes(path, tmp_path):
    saved = []
    for count in (5, 7):
        tfrio.write({"id": range(count)}, path, mode="overwrite")
        assert tfrio.read(path, index_dir=tmp_path / "shared")[-1]["id"] == count - 1
        saved.append({file: file.read_bytes() for file in (tmp_path / "shared").iterdir()})
    assert saved[0].items() < saved[1].items()


@pytest.mark.framework
@pytest.mark.parametrize("manifest", [True, False])
def test_dask_partitions_never_start_inside_a_record(path, tmp_path, manifest):
    inner = frame(tfrio.encode({"id": [-1], "file": [bytes(1000)]})[0].as_py()) * 8000
    files = [bytes(1 << 20)] * 60 + [inner] + [bytes(1 << 20)] * 4
    tfrio.write({"id": range(65), "file": files}, path, manifest=manifest)
    parts = tfrio.read(path, columns="id", index_dir=tmp_path / "indexes").to_dask()
    assert parts.npartitions == 2
    assert parts.compute(scheduler="sync")["id"].tolist() == list(range(65))


@pytest.mark.parametrize("manifest", [True, False])
def test_a_mistyped_name_is_refused_unless_the_feature_may_be_absent(path, manifest):
    tfrio.write({"v": [1]}, path, manifest=manifest)
    with pytest.raises(tfrio.SchemaError, match=r"'w'.*'v'.*nullable=True"):
        tfrio.read(path, schema={"w": "int64"}).to_arrow()
    for schema, value in [
        ({"w": tfrio.Feature("int64", nullable=True)}, None),
        ({"w": tfrio.Feature("int64", default=7)}, 7),
        ({"v": "int64", "w": "int64"}, None),
    ]:
        assert tfrio.read(path, schema=schema).to_arrow().to_pylist() == [{"v": 1, "w": value}]
