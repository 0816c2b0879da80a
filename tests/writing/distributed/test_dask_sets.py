"""Appends, partitions and names through the distributed steps."""

import contextlib
import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from support import column, snapshot

import tfrio
from tfrio.writing.distributed import steps
from tfrio.writing.options import parse_options

pytestmark = pytest.mark.framework


def frame(start, stop, **more):
    ids = np.arange(start, stop)
    return dd.from_pandas(pd.DataFrame({"id": ids, "key": ids, "k": ids % 2, **more}), 3)


def test_sidecars_beside_their_partitions(tmp_path):
    tfrio.write(
        frame(0, 30),
        tmp_path / "{split}_partition_{shard1}.tfrecord",
        split={"train": 0.8, "test": 0.2},
        sidecar="key",
        sidecar_name="{split}_partition_{shard1}.parquet.snappy",
    )
    for stem in (f"{split}_partition_{n}" for split in ("train", "test") for n in (1, 2, 3)):
        keys = pd.read_parquet(tmp_path / f"{stem}.parquet.snappy")["key"].tolist()
        assert keys == column(tmp_path / f"{stem}.tfrecord")


@pytest.mark.parametrize("options", [{}, {"shards": 2}, {"partition_by": "k"}])
def test_appends_with_splits_and_sidecars(tmp_path, options):
    split = tfrio.Split({"a": 0.5, "b": 0.5}, by="id")
    options = options | {"split": split, "sidecar": "key", "mode": "append"}
    path = tmp_path / "{split}" / "d.tfrecord"
    tfrio.write(frame(0, 30, x=0.5), path, compression="gzip", **options)
    for is_repeat in False, True:
        result = tfrio.write(frame(30, 60, x=2), path, append_id="x", **options)
        assert (result.already_done, result.num_records) == (is_repeat, 30)
    tables = [tfrio.read(tmp_path / name).to_arrow() for name in "ab"]
    rows = sorted((row["id"], row["x"]) for table in tables for row in table.to_pylist())
    assert rows == [(n, 0.5 if n < 30 else 2.0) for n in range(60)]
    with pytest.raises(tfrio.SchemaError, match="partition 0: feature 'k', row 0: the set stores"):
        tfrio.write(frame(0, 3, k=0.5), path, **options)


def test_partitions_with_empty_ones_among_them(path):
    data = frame(0, 30)
    result = tfrio.write(data[(data.id < 3) | (data.id == 20)], path, partition_by="k")
    assert [file.removeprefix(f"{path.parent}/") for file in result.files] == [
        "k=0/data-00000-of-00002.tfrecord",
        "k=0/data-00001-of-00002.tfrecord",
        "k=1/data-00000-of-00001.tfrecord",
    ]
    assert column(path.parent) == [0, 2, 20, 1]


def coordinator(path, **options):
    checked = parse_options(options)
    return steps.Coordinator(path, checked, None, {}, empty_shards=False)


def detached(path, **options):
    with coordinator(path, **options) as first:
        setup = first.prepare()
        first.detach(setup)
    setup = pickle.loads(pickle.dumps(setup))
    parts = [{"id": np.arange(0)}, {"id": np.arange(2, 4)}]
    return setup, [steps.write_partition(setup, *pair) for pair in enumerate(parts)]


@pytest.mark.parametrize("mode", ["overwrite", "append"])
@pytest.mark.parametrize("commits", [True, False])
def test_another_process_commits_or_aborts(path, mode, commits):
    tfrio.write({"id": [0]}, path, shards=1)
    setup, staged = detached(path, mode=mode)
    tfrio.write({"id": [1]}, path, mode="append")
    before = {n: data for n, data in snapshot(path.parent).items() if n.count("/") < 2}
    with coordinator(path, mode=mode) as last:
        last.attach(setup)
        for pair in enumerate(staged):
            last.add(*pair)
        if commits:
            assert len(last.commit(setup).files) == 1
    if commits:
        assert column(path) == ([0, 1, 2, 3] if mode == "append" else [2, 3])
    else:
        assert snapshot(path.parent) == before


@pytest.mark.parametrize("store", ["local", "memory"])
@pytest.mark.parametrize(("where", "erases"), [("id == 2", True), ("id < 3", False)])
def test_an_erasure_removes_what_a_detached_append_has_staged(path, store, where, erases):
    url = str(path) if store == "local" else f"memory:/{path}"
    tfrio.write({"id": [1, 2, 8, 9]}, url, shards=2)
    setup, staged = detached(url, mode="append")
    tfrio.delete(url, where=where)
    assert bool(setup.stagings[0].folder.list()) != erases
    failure = pytest.raises(tfrio.TfrioError, match="a delete has erased")
    with failure if erases else contextlib.nullcontext(), coordinator(url, mode="append") as last:
        last.attach(setup)
        for pair in enumerate(staged):
            last.add(*pair)
        last.commit(setup)
    assert column(url) == ([1, 8, 9] if erases else [8, 9, 2, 3])


@pytest.mark.parametrize("options", [{"mode": "overwrite"}, {"mode": "append", "append_id": "x"}])
def test_a_staging_that_was_taken_over_is_left_alone(path, options):
    stale, _ = detached(path, **options)
    setup, staged = detached(path, **options)
    with pytest.raises(tfrio.TfrioError, match="has begun"), coordinator(path, **options) as late:
        late.attach(stale)
    with coordinator(path, **options) as last:
        last.attach(setup)
        last.add(1, staged[1])
        last.commit(setup)
    assert column(path) == [2, 3]
