"""`partition_by`, and finding the files in Hive folders."""

import datetime
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.dataset as pads
import pytest
from support import column, example, frame, ints, snapshot

import tfrio
from tfrio import SchemaError, TfrioError
from tfrio.storage.sets import hive
from tfrio.storage.sets.find.catalog import find_sidecar
from tfrio.storage.sets.find.search import discover
from tfrio.writing.sinks import spill

DATA = {"id": np.arange(8), "day": [10, 2] * 4, "land": ["FR", "FR", "DE", "DE"] * 2}
ORDER = [3, 7, 1, 5, 2, 6, 0, 4]


def published(folder):
    return [name for name in snapshot(folder) if "_tfrio" not in name]


def partitions(path):
    return discover(path, True, None).partitions


def test_folders_and_every_way_to_read_them(path):
    lake = path.parent
    result = tfrio.write(DATA, path, partition_by=["day", "land"])
    names = [f"day={day}/land={land}/data.tfrecord" for day in (2, 10) for land in ("DE", "FR")]
    assert result.files == [str(lake / name) for name in names]
    for spelling in path, lake, lake / "*/*/*.tfrecord", lake / "**/*.tfrecord", lake / "day=*":
        assert column(spelling) == ORDER
        assert tfrio.read(spelling).schema == result.schema
        assert partitions(spelling)[1] == {"day": "2", "land": "FR"}
    assert column(lake / "day=10") == column(lake / "day=10/*/*") == [2, 6, 0, 4]
    assert partitions(lake / "day=10") == [{"land": "DE"}, {"land": "FR"}]
    assert partitions(lake / "*/land=FR/*") == [{"day": "2"}, {"day": "10"}]
    assert partitions(result.files) == [{}] * 4
    assert tfrio.read(result.files[0]).to_arrow().to_pydict()["land"] == ["DE", "DE"]
    assert tfrio.verify(lake).ok


def test_any_text_is_a_safe_name(tmp_path):
    texts = ["..", ".", "a/b", "a\\b", "", None, hive.NULL, "%2F", "é =:*?[", "\0\n", "x.", "NA"]
    lake = tmp_path / "lake"
    data = {"id": np.arange(len(texts)), "_k/=": texts}
    tfrio.write(data, lake / "d.tfrecord", partition_by="_k/=", sidecar="id", columns=list(data))
    assert os.listdir(tmp_path) == ["lake"]
    assert len(os.listdir(lake)) == len(texts) + 1
    expected = [texts[number] for number in column(lake)]
    assert column(lake, "_k/=") == [values["_k/="] for values in partitions(lake)] == expected
    assert sorted(column(lake)) == list(range(len(texts)))
    # Arrow finds the same values in the folders of the sidecars.
    sidecars = [find_sidecar(file).path for file in discover(lake, True, None).files]
    seen = pads.dataset(sidecars, partitioning="hive", partition_base_dir=str(lake)).to_table()
    pairs = zip(seen["id"].to_pylist(), seen["_k/="].to_pylist())
    assert all(text == texts[number] for number, text in pairs if texts[number] != hive.NULL)


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (np.int8([-3]), "-3"),
        ([True], "true"),
        ([b"\xff"], "%FF"),
        ([datetime.date(2026, 1, 2)], "2026-01-02"),
        (pa.array([datetime.date(2026, 1, 2)], pa.date64()), "2026-01-02"),
        (np.array(["2026-01-02T03:04:00.50"], "M8[ns]"), "2026-01-02%2003%3A04%3A00.5"),
        (pa.array([0], pa.timestamp("s", "Asia/Tokyo")), "1970-01-01%2000%3A00%3A00"),
        (np.array([90], "m8[s]"), "90"),
        (pa.array(["a"]).dictionary_encode(), "a"),
    ],
)
def test_values_come_back_with_their_type(tmp_path, values, text):
    tfrio.write({"k": values}, tmp_path / "plain.tfrecord")
    tfrio.write({"k": values}, tmp_path / "lake/d.tfrecord", partition_by="k")
    assert published(tmp_path / "lake") == [f"k={text}/d.tfrecord"]
    found = [tfrio.read(tmp_path / name).to_arrow() for name in ("lake", "plain.tfrecord")]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        ([1.5], {}, SchemaError, "after a float"),
        ([[1, 2]], {}, SchemaError, "one plain value"),
        (["a", "é" * 50], {}, SchemaError, "row 1: its folder.* 302 bytes"),
        ([1], {"partition_by": "j"}, SchemaError, "partition_by names 'j'"),
        ([1], {"shards": 2}, ValueError, "cannot be combined with shards"),
    ],
)
def test_what_is_refused(path, values, options, error, message):
    with pytest.raises(error, match=message):
        tfrio.write({"k": values}, path, **{"partition_by": "k", **options})
    assert not os.listdir(path.parent)


def test_no_records(path):
    tfrio.write({"k": np.arange(0)}, path, partition_by="k")
    assert len(tfrio.read(path.parent)) == 0
    with pytest.warns(UserWarning, match=r"\*/data\*\.tfrecord"):
        tfrio.write({"k": [1]}, path, partition_by="k", mode="append")
    assert column(path.parent, "k") == [1]


@pytest.mark.parametrize("manifest", [True, False])
def test_overwriting_removes_the_old_folders(path, manifest):
    options = {"sidecar": "land", "manifest": manifest}
    tfrio.write(DATA, path, partition_by="day", max_shard_records=3, **options)
    with pytest.raises(FileExistsError):
        tfrio.write(DATA, path, partition_by="id", **options)
    data = {"id": [0], "day": [2], "land": ["FR"]}
    tfrio.write(data, path, partition_by="day", mode="overwrite", **options)
    assert published(path.parent) == ["day=2/data.tfrecord", "day=2/sidecar/data.parquet"]
    assert not (path.parent / "day=10").exists()
    assert column(path.parent) == [0]


def test_with_splits_shuffle_sidecars_gzip_and_appends(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "RUN_BYTES", 20_000)
    options = {"split": {"a": 0.5, "b": 0.5}, "sidecar": "key", "shuffle": True, "mode": "append"}
    for start in 0, 1000:
        ids = np.arange(start, start + 1000)
        parts = (tfrio.Batch({"id": n, "key": n, "k": n % 5}) for n in np.split(ids, 10))
        path = tmp_path / "{split}" / "d.tfrecord.gz"
        tfrio.write(parts, path, partition_by="k", max_shard_records=60, **options)
    found = column(tmp_path / "a")
    assert sorted(found + column(tmp_path / "b")) == list(range(2000))
    assert found == column(tmp_path / "a/d.tfrecord.gz") == column(tmp_path / "a/*/*.gz")
    assert [n // 1000 for n in found] == sorted(n // 1000 for n in found)
    assert column(tmp_path / "a/k=3") == [n for n in found if n % 5 == 3]
    sidecars = [find_sidecar(file).path for file in discover(tmp_path / "a", True, None).files]
    assert pads.dataset(sidecars).to_table()["key"].to_pylist() == found


def test_thousands_of_values_need_few_descriptors(path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
    try:
        tfrio.write({"id": np.arange(4000) % 2000}, path, partition_by="id")
        assert column(path.parent) == sorted(np.arange(4000) % 2000)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("spelling", ["", "data.tfrecord", "*/*/*", "day=2"])
def test_a_missing_folder_is_an_error(path, spelling):
    tfrio.write(DATA, path, partition_by=["day", "land"])
    shutil.rmtree(path.parent / "day=2/land=FR")
    with pytest.raises(tfrio.CorruptRecordError, match="land=FR.data.tfrecord is missing"):
        tfrio.read(path.parent / spelling)
    assert column(path.parent / "day=10") == [2, 6, 0, 4]
    assert column(path.parent, manifest=False) == [3, 7, 2, 6, 0, 4]


def test_no_set_takes_the_files_of_another(tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    tfrio.write(DATA, one / "d.tfrecord", partition_by="day")
    tfrio.write(DATA, two / "day=2/d.tfrecord")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="part of the set"):
        tfrio.write(DATA, one / "day=2/d.tfrecord", mode="overwrite")
    with pytest.raises(FileExistsError, match="part of the set"):
        tfrio.write(DATA, two / "d.tfrecord", partition_by="day", mode="overwrite")
    with pytest.raises(TfrioError, match="is a shard of the set .*one.d.tfrecord'; append to that"):
        tfrio.write(DATA, one / "day=2/d.tfrecord", mode="append")
    assert snapshot(tmp_path) == before
    tfrio.write({"day": [3]}, one / "e.tfrecord", partition_by="day")
    with pytest.raises(TfrioError, match=r"different sets \(d.tfrecord, e.tfrecord\)"):
        tfrio.read(one)


def test_folders_that_differ_in_case_on_a_disk_that_ignores_it(path):
    if not (path.parent.parent / path.parent.name.upper()).exists():
        path.with_name("_TFRIO").symlink_to("_tfrio")  # which is how such a disk is recognised
    with pytest.raises(TfrioError, match="ignores case"):
        tfrio.write({"k": ["a", "A"]}, path, partition_by="k")


def test_the_folders_of_other_programs(tmp_path):
    names = ["y=2/part-r-00000", "y=2/part-r-00003", "y=10/m=a%20b/part-00001-x.c000.tfrecord"]
    others = ["_temporary/y=3/part-r-00000", "_misc/x.tfrecord", ".y=4/x.tfrecord"]
    for number, name in enumerate(names + others):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(frame(example(id=ints(number))))
    for name in "_SUCCESS", "._SUCCESS.crc", "y=2/.part-r-00000.crc":
        (tmp_path / name).touch()
    assert column(tmp_path) == [0, 1, 2]
    assert partitions(tmp_path) == [{"y": "2"}, {"y": "2"}, {"y": "10", "m": "a b"}]
    (tmp_path / "own.tfrecord").write_bytes(frame(example(id=ints(9))))
    with pytest.raises(tfrio.TfrioError, match="own.tfrecord and in subfolders"):
        tfrio.read(tmp_path)
