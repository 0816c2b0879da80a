"""`{shard1}` and `sidecar_name`."""

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import column, snapshot

import tfrio
from tfrio.storage.sets.find.catalog import find_sidecar
from tfrio.storage.sets.find.search import discover

DATA = {"id": np.arange(12), "key": np.arange(12) * 10}


def published(folder):
    return [name for name in snapshot(folder) if "_tfrio" not in name]


def keys(path, use_manifests=True):
    sidecars = map(find_sidecar, discover(path, use_manifests, None).files)
    return [key for file in sidecars for key in pq.read_table(file.path)["key"].to_pylist()]


@pytest.mark.parametrize("manifest", [True, False])
def test_shards_count_from_one(tmp_path, manifest):
    path = tmp_path / "data_{shard1:04d}_of_{num_shards:04d}.tfrecord"
    tfrio.write(DATA, path, shards=4, manifest=manifest)
    assert published(tmp_path) == [f"data_000{n}_of_0004.tfrecord" for n in (1, 2, 3, 4)]
    assert column(path) == column(tmp_path) == list(range(12))
    with pytest.raises(FileExistsError):
        tfrio.write(DATA, path, shards=2)
    tfrio.write(DATA, path, shards=2, mode="overwrite")
    assert published(tmp_path) == ["data_0001_of_0002.tfrecord", "data_0002_of_0002.tfrecord"]


def test_a_run_from_one_is_a_set_without_a_manifest(tmp_path):
    path = tmp_path / "p_{shard1}.tfrecord"
    tfrio.write(DATA, path, max_shard_records=1, manifest=False)
    assert column(path) == list(range(12))


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ("p_{shard}.parquet.snappy", ["p_0.parquet.snappy", "p_1.parquet.snappy"]),
        ("ids/{shard1:02d}.pq", ["ids/01.pq", "ids/02.pq"]),
        ("ids.parquet.snappy", [f"ids-0000{n}-of-00002.parquet.snappy" for n in (0, 1)]),
    ],
)
@pytest.mark.parametrize("manifest", [True, False])
def test_sidecars_take_the_given_names(tmp_path, given, names, manifest):
    path = tmp_path / "p_{shard}.tfrecord"
    options = {"sidecar": "key", "sidecar_name": given, "manifest": manifest}
    tfrio.write(DATA, path, shards=3, **options)
    tfrio.write(DATA, path, shards=2, mode="overwrite", **options)
    assert published(tmp_path) == sorted([*names, "p_0.tfrecord", "p_1.tfrecord"])
    assert pq.read_table(tmp_path / names[1])["key"].to_pylist() == list(range(60, 120, 10))
    assert column(tmp_path) == column(tmp_path / "p_*") == list(range(12))
    if manifest:
        assert keys(path) == list(range(0, 120, 10))
        tfrio.write(DATA, path, mode="overwrite")
        assert published(tmp_path) == ["p_0.tfrecord"]


def test_each_split_has_its_own(tmp_path):
    options = {"split": {"a": 0.5, "b": 0.5}, "sidecar": "key"}
    path = tmp_path / "{split}.tfrecord"
    with pytest.raises(ValueError, match="gives two files one name"):
        tfrio.write(DATA, path, sidecar_name="ids.parquet", **options)
    tfrio.write(DATA, path, sidecar_name="{split}.parquet", **options)
    for name in "a.tfrecord", "b.tfrecord":
        assert keys(tmp_path / name) == [10 * n for n in column(tmp_path / name)]


@pytest.mark.parametrize(
    "name", ["../x.parquet", "/x.parquet", "_tfrio/x.parquet", "x.tfrecord", "{split}.parquet"]
)
def test_unfit_names_are_refused(path, name):
    with pytest.raises(ValueError, match="sidecar_name"):
        tfrio.write(DATA, path, sidecar="key", sidecar_name=name)
    assert not snapshot(path.parent)


def test_a_name_needs_a_sidecar(path):
    with pytest.raises(ValueError, match="give that too"):
        tfrio.write(DATA, path, sidecar_name="x.parquet")


@pytest.mark.parametrize("mode", ["error", "overwrite"])
@pytest.mark.parametrize("options", [{}, {"max_shard_records": 5}])
def test_no_other_file_is_replaced(tmp_path, mode, options):
    (tmp_path / "ids_0.parquet").write_bytes(b"the user's")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="not a sidecar of"):
        tfrio.write(
            DATA,
            tmp_path / "data.tfrecord",
            sidecar="key",
            sidecar_name="ids_{shard}.parquet",
            mode=mode,
            **options,
        )
    assert snapshot(tmp_path) == before


def test_a_usual_sidecar_avoids_a_named_one(tmp_path):
    tfrio.write(DATA, tmp_path / "a.tfrecord", sidecar="key", sidecar_name="sidecar/b.parquet")
    with pytest.warns(UserWarning, match="belongs to another set"):
        tfrio.write({"id": [1], "key": [7]}, tmp_path / "b.tfrecord", sidecar="key")
    assert keys(tmp_path / "a.tfrecord") == list(range(0, 120, 10))
    assert keys(tmp_path / "b.tfrecord") == keys(tmp_path / "b.tfrecord", False) == [7]


def test_a_missing_sidecar_is_an_error(path):
    tfrio.write(DATA, path, sidecar="key", sidecar_name="ids.parquet")
    path.with_name("ids.parquet").unlink()
    with pytest.raises(tfrio.CorruptRecordError, match="ids.parquet, the sidecar of"):
        keys(path)
