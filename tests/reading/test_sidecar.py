"""`Dataset.sidecar`."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from support import plain

import tfrio

IDS = np.arange(40)
DATA = {"id": IDS, "key": [f"k{i}" for i in IDS], "exact": IDS / 3, "odd": IDS % 2}


def write(path, **options):
    return tfrio.write(DATA, path, **{"sidecar": ["key", "exact"], "shards": 4} | options)


def assert_aligned(ds):
    ids = plain(ds.to_numpy()["id"])
    expected = {"key": [f"k{i}" for i in ids], "exact": [i / 3 for i in ids]}
    assert ds.sidecar().to_pydict() == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shards": 50},
        {"shuffle": True, "compression": "gzip"},
        {"manifest": False},
        {"shards": None, "partition_by": "odd"},
    ],
)
def test_row_n_belongs_to_record_n_of_any_view(path, options):
    write(path, **options)
    ds = tfrio.read(path)
    assert len(ds) == 40
    odd = ds.filter(pc.field("odd") == 1)
    views = [ds, odd, odd.select([3, 3, -1, 0]), ds.select(slice(None, None, -3)), ds.select([])]
    for view in [*views, ds.sample(0.3), *ds.split(tfrio.Split({"a": 0.5, "b": 0.5})).values()]:
        assert_aligned(view)


def test_named_sidecars_lists_of_files_and_urls(tmp_path):
    files = write(tmp_path / "p_{shard}.tfrecord", sidecar_name="p_{shard}.parquet.snappy").files
    assert_aligned(tfrio.read([files[2], files[0], files[2]]))
    assert_aligned(tfrio.read(write(f"memory://{tmp_path.name}/data.tfrecord").files))


def test_columns_are_chosen_and_those_that_came_later_are_null_before(path):
    write(path)
    tfrio.write({"id": [40], "odd": [0], "more": [True]}, path, sidecar="more", mode="append")
    ds = tfrio.read(path).select([0, 40])
    assert ds.sidecar(["more", "key"]).to_pydict() == {"more": [None, True], "key": ["k0", None]}
    with pytest.raises(tfrio.SchemaError, match="'id', which .* it has 'exact', 'key', 'more'"):
        ds.sidecar("id")


def test_a_sidecar_that_cannot_be_matched_is_an_error(path):
    write(path)
    ds, sidecars = tfrio.read(path), sorted((path.parent / "sidecar").iterdir())
    pq.write_table(pa.table({"key": ["k10"]}), sidecars[1])
    sidecars[2].write_bytes(b"not Parquet")
    os.remove(sidecars[3])
    assert_aligned(ds.select(range(10)))
    for first, problem in [(10, "1 rows, but .* 10 records"), (20, "not valid"), (30, "missing")]:
        with pytest.raises(tfrio.CorruptRecordError, match=problem):
            ds.select([first]).sidecar()


def test_the_sidecar_of_a_later_write_is_not_given(path):
    write(path)
    ds = tfrio.read(path)
    assert len(ds) == 40
    tfrio.write(DATA | {"id": IDS + 1000}, path, sidecar="key", shards=4, mode="overwrite")
    with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
        ds.sidecar()


def test_a_set_without_sidecars_says_so(path):
    write(path, sidecar=None)
    with pytest.raises(tfrio.TfrioError, match="has no sidecar"):
        tfrio.read(path).sidecar()
