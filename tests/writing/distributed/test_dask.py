import os
import signal
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import h5py
import keras
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
import zarr
from distributed import Client, LocalCluster
from support import column, contents, plain, snapshot

import tfrio
from tfrio import SchemaError
from tfrio.reading.exports import dataframes
from tfrio.writing.distributed import dask as dask_writing

pytestmark = pytest.mark.framework

WORDS = ["pain", "fever", "knee", "cough"]


def claims(first, count=100):
    ids = np.arange(first, first + count)
    notes = [f"{WORDS[i % 4].title()}, and {WORDS[i % 3]}!" for i in ids]
    codes = pd.Categorical([f"c{i % 5}" for i in ids])
    return pd.DataFrame(
        {"claim": ids, "person": ids % 37, "notes": notes, "code": codes, "cost": ids / 2}
    )


@pytest.fixture(scope="module")
def cluster():
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as started:
        yield started


@pytest.fixture
def client(cluster):
    with Client(cluster) as connected:
        yield connected


@pytest.mark.parametrize("kill", [False, True])
def test_the_whole_job(client, tmp_path, kill):
    def load(partition):
        (tmp_path / f"loaded-{partition}-{os.urandom(4).hex()}").touch()
        ids = np.arange(100 * partition, 100 * partition + 100)
        return table.loc[ids]

    def cost(values):
        # Midway: some of this worker's partitions are staged, and this one is under way.
        if kill and values.iloc[0] == 250 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return values

    table = claims(0, 800)
    text = keras.layers.TextVectorization(vocabulary=WORDS, output_sequence_length=4)
    lookup = keras.layers.StringLookup(vocabulary=["c1", "c0", "c3"])
    options = {
        "transform": {"notes": text, "code": lookup, "cost": cost},
        "split": tfrio.Split({"train": 0.8, "test": 0.2}, by="person", seed=42),
        "sidecar": ["person", "claim"],
    }
    frame = dd.from_map(load, range(8), meta=table.iloc[:0], enforce_metadata=False)
    result = tfrio.write(frame, tmp_path / "out/{split}/data.tfrecord", **options)

    people, found = [], []
    for name, split in result.splits.items():
        ds = tfrio.read(tmp_path / "out" / name)
        assert (len(ds.files), ds.files) == (8, split.files)
        beside = pq.read_table(tmp_path / "out" / name / "sidecar").to_pandas()
        (parsed,) = tf.data.TFRecordDataset(ds.files).batch(999).map(ds.schema.tf_parser())
        rows = table.loc[beside["claim"]]
        assert sorted(parsed) == ["code", "cost", "notes"]
        np.testing.assert_array_equal(parsed["notes"], text(rows["notes"].tolist()))
        np.testing.assert_array_equal(parsed["code"], lookup(rows["code"].tolist()))
        np.testing.assert_array_equal(parsed["cost"], rows["cost"])
        assert len(os.listdir(tmp_path / "out" / name / "_tfrio")) == 1
        people.append(set(beside["person"]))
        found += beside["claim"].tolist()
    assert (sorted(found), people[0] & people[1]) == (list(range(800)), set())
    assert (tmp_path / "killed").exists() == kill
    assert kill or len(list(tmp_path.glob("loaded-*"))) == 9
    assert not any(client.run(lambda: "tensorflow" in __import__("sys").modules).values())


def test_the_vocabulary_is_sent_once(tmp_path, monkeypatch):
    sizes, computed = [], dask_writing._computed

    def measured(tasks, on_done):
        import cloudpickle

        graph = dict(dask.highlevelgraph.HighLevelGraph.merge(*(task.dask for task in tasks)))
        sizes.append(sum(len(cloudpickle.dumps(node)) for node in graph.values()))
        return computed(tasks, on_done)

    monkeypatch.setattr(dask_writing, "_computed", measured)
    lookup = tfrio.StringLookup(vocabulary=[f"word-{i:015}" for i in range(50_000)])
    tfrio.write(dd.from_pandas(claims(0), 20), tmp_path / "a", transform={"code": lookup})
    assert 1_000_000 < max(sizes) < 3_000_000


def test_write_map_and_write_groups_on_the_clients_executor(client, tmp_path):
    make = lambda i: {"id": i, "pid": os.getpid()}  # noqa: E731
    tfrio.write_map(make, range(500), tmp_path / "a", executor=client.get_executor(), shards=3)
    assert column(tmp_path / "a") == list(range(500))
    assert os.getpid() not in column(tmp_path / "a", "pid")
    with pytest.raises(ZeroDivisionError, match="item 3"):
        tfrio.write_map(
            lambda i: {"x": 1 // (i - 3)}, range(9), tmp_path / "b", executor=client.get_executor()
        )
    (tmp_path / "in.csv").write_text("v\n1\n2\n")
    listing = {"uri": [tmp_path / "in.csv"] * 3, "g": [0, 1, 0]}
    tfrio.write_groups(listing, tmp_path / "c", by="g", series="v", executor=client.get_executor())
    assert column(tmp_path / "c", "v") == [[1, 2, 1, 2], [1, 2]]


@pytest.mark.parametrize("scheduler", ["sync", "threads", "processes"])
def test_local_schedulers(tmp_path, scheduler):
    table = claims(0).set_index("claim")
    with dask.config.set(scheduler=scheduler, num_workers=2):
        result = tfrio.write(dd.from_pandas(table, 4), tmp_path / "a")
    assert contents(result) == contents(tfrio.write(table, tmp_path / "b", shards=4))


@pytest.mark.parametrize("shards", [1, 3, 120])
def test_shards_are_even_ranges_of_rows(tmp_path, shards):
    options = {"shards": shards, "sidecar": "person"}
    tfrio.write(dd.from_pandas(claims(0), 7), tmp_path / "dask/a.tfrecord.gz", **options)
    tfrio.write(claims(0), tmp_path / "pandas/a.tfrecord.gz", **options)
    found, expected = snapshot(tmp_path / "dask"), snapshot(tmp_path / "pandas")
    assert list(found) == list(expected)
    assert [name for name in found if found[name] != expected[name] and "_tfrio" not in name] == []


def test_rolling_shards_stay_within_partitions(path):
    result = tfrio.write(dd.from_pandas(claims(0), 2), path, max_shard_records=30)
    assert [len(tfrio.read(file)) for file in result.files] == [30, 20, 30, 20]


def test_arrays_that_are_lazy_or_on_disk(tmp_path):
    array = np.random.default_rng(0).random((100, 6))
    (expected,) = contents(tfrio.write({"x": array[:, :5], "y": array[:, 5]}, tmp_path / "numpy"))
    lazy = da.from_array(array, (30, 2))
    for index, y in enumerate([lazy[:, 5].rechunk(50), array[:, 5]]):
        result = tfrio.write({"x": lazy[:, :5], "y": y}, tmp_path / f"dask{index}")
        assert (len(result.files), b"".join(contents(result))) == (4, expected)
    with pytest.raises(SchemaError, match="one length"):
        tfrio.write({"x": lazy, "y": lazy[1:]}, tmp_path / "bad")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["y"] = array[:, :5], array[:, 5]
        assert contents(tfrio.write(file, tmp_path / "hdf5")) == [expected]
    stored = {"x": zarr.array(array[:, :5], chunks=(7, 2)), "y": zarr.array(array[:, 5])}
    assert contents(tfrio.write(stored, tmp_path / "zarr")) == [expected]


def frame_of(partitions, meta):
    with dask.config.set({"dataframe.convert-string": False}):
        tables = [
            dask.delayed(pd.DataFrame)({"v": pd.Series(values, dtype=None if values else meta)})
            for values in partitions
        ]
        return dd.from_delayed(tables, meta={"v": meta}, verify_meta=False)


@pytest.mark.parametrize(
    ("partitions", "meta"),
    [
        ([[], [None, None], ["a", None], []], object),
        ([[1, 2], [0.5]], "f8"),
        ([[0.5], [1, 2]], "i8"),
        ([[[], None], [[1], [2, 3]], [[]]], object),
    ],
)
def test_odd_partitions_share_one_schema(path, partitions, meta):
    tfrio.write(frame_of(partitions, meta), path)
    assert column(path, "v") == [value for values in partitions for value in values]


@pytest.mark.parametrize("partitions", [[[1], [2], [0.5]], [[1], [2], ["a"]], [[None], [1], ["a"]]])
def test_a_partition_of_another_type_is_named(path, partitions):
    with pytest.raises(SchemaError, match="partition 2") as caught:
        tfrio.write(frame_of(partitions, "i8"), path)
    assert "'v'" in str(caught.value)
    assert list(path.parent.glob("*.tfrecord*")) == []


def test_a_task_that_runs_twice_doubles_nothing_and_resume_skips_it(tmp_path, monkeypatch):
    def load(partition):
        loaded.append(partition)
        return claims(100 * partition) if len(loaded) != broken else 1 / 0

    def twice(*arguments):
        write(*arguments)
        return write(*arguments)

    def run(folder):
        frame = dd.from_map(load, range(6), meta=claims(0, 0), enforce_metadata=False)
        options = {"split": {"a": 0.5, "b": 0.5}, "sidecar": "person", "max_shard_records": 30}
        with dask.config.set(scheduler="sync"):
            tfrio.write(frame, tmp_path / folder / "{split}/a", mode="resume", **options)

    write, loaded, broken = dask_writing._write_partition, [], None
    run("whole")
    monkeypatch.setattr(dask_writing, "_write_partition", twice)
    broken, loaded = 5, []
    with pytest.raises(ZeroDivisionError, match="finished shards"):
        run("resumed")
    finished, loaded, broken = set(loaded[1:-1]), [], None
    run("resumed")
    assert sorted(loaded) == sorted(set(range(6)) - finished)
    assert snapshot(tmp_path / "resumed") == snapshot(tmp_path / "whole")


def test_to_dask_is_lazy_and_keeps_types(client, path, monkeypatch):
    monkeypatch.setattr(dataframes, "PARTITION_BYTES", 1 << 20)
    rows = 30_000
    data = {
        "id": np.arange(rows),
        "x": np.ones((rows, 50)),
        "b": [b"\xff"] * rows,
        "n": [1, None] * 15_000,
    }
    result = tfrio.write(data, path, max_shard_records=25_000)
    frame = tfrio.read(path).to_dask()
    assert frame.npartitions > 3
    assert frame["id"].sum().compute() == rows * (rows - 1) // 2
    computed = frame.compute()
    assert computed["id"].tolist() == list(range(rows))
    assert computed.dtypes.equals(frame.dtypes)
    assert plain(computed.iloc[0].tolist()) == [0, [1] * 50, b"\xff", 1]
    later = tfrio.read(path).to_dask()
    Path(result.files[1]).unlink()
    assert later.head(1)["id"].tolist() == [0]
