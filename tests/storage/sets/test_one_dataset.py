"""A folder or a glob is read only if its files are one whole dataset."""

import shutil

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from servers import HOST, Proxy, Web
from support import column, example, frame, gzipped, ints

import tfrio
from tfrio import CorruptRecordError, TfrioError


def put(folder, names):
    """Write one record, or one row of CSV, to each file. Return their ids."""
    for number, name in enumerate(names):
        content = f"id\n{number}\n".encode() if ".csv" in name else frame(example(id=ints(number)))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(gzipped(content) if name.endswith(".gz") else content)
    return list(range(len(names)))


@pytest.fixture
def data(tmp_path):
    return tmp_path / "d"


def converted(inputs, data):
    return column(tfrio.convert(inputs, data.parent / "out/o.tfrecord", mode="overwrite").files)


SPLITS = [
    "train test",
    "mnist_train_0 mnist_train_1 mnist_val_0",
    "Training Validation",
    "data holdout",
    "train calibration",
    "imagesTrain imagesDev extra more",
]


@pytest.mark.parametrize("stems", SPLITS)
@pytest.mark.parametrize("end", [".tfrecord", ".csv"])
def test_splits_in_one_folder_are_refused(data, stems, end):
    names = [stem + end for stem in stems.split()]
    ids = put(data, names)
    with pytest.raises(TfrioError, match="different sets.*glob or a list"):
        converted(data, data)
    assert not (data.parent / "out").exists()
    assert sorted(converted(data / f"*{end}", data)) == ids
    assert converted([data / name for name in names], data) == ids


def test_the_parts_of_a_split_are_refused_whatever_their_names(data):
    tfrio.write({"id": range(20)}, data / "{split}.tfrecord", split={"a": 0.5, "b": 0.5})
    with pytest.raises(TfrioError, match=r"a\.tfrecord, b\.tfrecord"):
        tfrio.read(data)
    assert len(tfrio.read(data / "*.tfrecord")) == tfrio.verify(data).num_records == 20


@pytest.mark.parametrize(
    "stems",
    [
        *("1|2", "1|2|4", "0|8|16", "train_0|train_1", "contest|latest|restraint", "bus|car|train"),
        *("a (1)|a (2)", "new|old", "site_001|site_002|site_005", "a0|a1|a3", "2024-01|2024-03"),
    ],
)
@pytest.mark.parametrize("end", [".tfrecord", ".csv"])
def test_ordinary_folders_are_one_dataset(data, stems, end):
    ids = put(data, [stem + end for stem in stems.split("|")])
    assert sorted(converted(data, data)) == sorted(converted(data / "*", data)) == ids


TWINS = "a%s.bak|a (1)%s|a%s.gz|a%s~|a copy%s|a - Copy%s|Copy of a%s|a_backup%s|a%s.1|a(2)%s.gz"


@pytest.mark.parametrize("twin", TWINS.split("|"))
@pytest.mark.parametrize("end", [".tfrecord", ".csv"])
def test_twins_are_refused(data, twin, end):
    names = ["a" + end, twin % end]
    put(data, [*names, "b" + end])
    for paths in (data, data / "*"):
        with pytest.raises(TfrioError, match="copies") as caught:
            converted(paths, data)
        assert all(name in str(caught.value) for name in names)
    assert converted([data / name for name in names], data) == [0, 1]


@pytest.mark.parametrize("below", ["day=1/a", "day=1/k=2/a", "2024/a", "2024/01/02/a"])
def test_a_stray_file_beside_folders_of_records_is_refused(data, below):
    put(data, ["sample.tfrecord", f"{below}.tfrecord"])
    with pytest.raises(TfrioError, match=f"sample.tfrecord.*{below}.tfrecord"):
        tfrio.read(data)
    assert column(data / "*.tfrecord") == [0]
    assert sorted(column(data / "**" / "*.tfrecord")) == [0, 1]


def test_records_in_a_plain_folder_beside_hive_folders_are_refused(data):
    put(data, ["day=1/a.tfrecord", "late/b.tfrecord"])
    for paths in (data, data / "*"):
        with pytest.raises(TfrioError, match="late/b.tfrecord"):
            tfrio.read(paths)


def test_a_stray_table_is_refused_too(data):
    put(data, ["sample.csv", "2023/a.csv", "2024/a.csv"])
    with pytest.raises(TfrioError, match="sample.csv.*2023/a.csv"):
        converted(data, data)


def test_notes_are_not_taken_for_a_table(data):
    put(data, ["a.csv"])
    (data / "plot.png").write_bytes(b"\x89PNG\0")
    assert converted(data, data) == [0]
    (data / "notes.txt").write_text("id\n9\n")
    with pytest.raises(TfrioError, match="notes.txt"):
        converted(data, data)


def test_subfolders_without_records_are_no_obstacle(data):
    put(data, ["a.tfrecord", "labels/all.csv", "_temporary/0/b.tfrecord", ".old/b.tfrecord"])
    (data / "empty").mkdir()
    assert column(data) == column(data / "*") == [0]


@pytest.mark.parametrize(
    ("form", "numbers"),
    [
        ("a-{:05}.tfrecord", [0, 1, 3]),
        ("a-{:05}.tfrecord", [1, 3, 4]),
        ("a_{:03}.tfrecord.gz", [0, 1, 3]),
        ("shard-{}.tfrecord", [1, 3]),
        ("data_{:04}_of_0003.tfrecord", [1, 3]),
        ("part-{}.csv", [0, 1, 3]),
    ],
)
def test_a_gap_in_the_numbers_is_refused(data, form, numbers):
    names = [form.format(number) for number in numbers]
    ids = put(data, names)
    for paths in (data, data / "*"):
        with pytest.raises(CorruptRecordError, match=f"{form.format(2)} is missing"):
            converted(paths, data)
    on_purpose = form.format(7).replace("7", "[0134]")
    assert converted(data / on_purpose, data) == converted([data / n for n in names], data) == ids


def test_a_template_does_not_end_at_a_gap(data):
    put(data, ["p_0.tfrecord", "p_1.tfrecord", "p_3.tfrecord"])
    with pytest.raises(CorruptRecordError, match="p_2.tfrecord is missing"):
        tfrio.read(data / "p_{shard}.tfrecord")


@pytest.mark.filterwarnings("ignore:an append adds files")
@pytest.mark.parametrize("first", [{}, {"shards": 2}, {"mode": "append"}])
def test_appended_records_are_found_without_the_manifest(data, first):
    path = data / "data.tfrecord"
    tfrio.write({"id": [0, 1]}, path, **first)
    tfrio.write({"id": [2]}, path, mode="append")
    tfrio.write({"id": [3]}, path, mode="append")
    for paths in (path, data, data / "*.tfrecord"):
        assert sorted(column(paths, manifest=False)) == [0, 1, 2, 3]
    tfrio.write({"id": [9]}, data / "data2.tfrecord", mode="append")
    shutil.rmtree(data / "_tfrio")
    assert sorted(column(path)) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*retrying")
def test_a_failing_request_for_the_manifest_is_an_error(data):
    tfrio.write({"id": pa.array([1], pa.int8())}, data / "a.tfrecord")
    with Web(data) as web, Proxy(web.port) as proxy:
        url, failures = f"http://{HOST}:{proxy.port}/a.tfrecord", [503, 503]
        proxy.fault = lambda _, path: failures.pop() if failures and "_tfrio" in path else None
        assert tfrio.read(url, retry_for=60).schema["id"].dtype == "int8"
        proxy.fault = lambda _, path: 503 if "_tfrio" in path else None
        with pytest.raises(OSError, match="(?s)503.*manifest=False"):
            tfrio.read(url, retry_for=0)
        assert column(url, manifest=False, retry_for=0) == [1]


def test_hive_folders_that_a_list_spells_out_are_columns_if_they_differ(data):
    tables, records = [], []
    for year in (2023, 2024):
        put(folder := data / "run=1" / f"year={year}", ["p.tfrecord"])
        pq.write_table(pa.table({"id": [0]}), folder / "p.parquet")
        tables.append(folder / "p.parquet")
        records.append(folder / "p.tfrecord")
    expected = {"id": [0, 0], "year": [2023, 2024]}
    for paths in (tables, records):
        result = tfrio.convert(paths, data.parent / "o.tfrecord", mode="overwrite")
        assert tfrio.read(result.files).to_arrow().to_pydict() == expected
    assert len(tfrio.read(records).filter(pc.field("year") == 2024)) == 1


def test_a_filter_on_durations_in_different_units(data):
    for name, unit, count in (("a", "s", 5), ("b", "ms", 5000)):
        table = pa.table({"id": [count], "wait": pa.array([count], pa.duration(unit))})
        tfrio.write(table, data / name / "data.tfrecord", partition_by="wait")
    ds = tfrio.read([data / "a", data / "b"], schema={"wait": "timedelta64[ms]"})
    assert ds.filter(pc.field("wait") == pa.scalar(5, pa.duration("s"))).to_arrow().num_rows == 2


@pytest.mark.parametrize(
    "stated", [{}, {"schema": {"id": "int64", "k": "int64"}, "columns": ["id", "k"]}]
)
def test_a_filter_finds_records_that_differ_from_their_folder(data, stated):
    put(data, ["k=1/a.tfrecord", "k=3/a.tfrecord"])
    tfrio.write({"id": [7], "k": [1]}, data / "k=2" / "a.tfrecord", manifest=False)
    for test in (pc.field("k") == 1, lambda batch: batch["k"] == 1):
        view = tfrio.read(data, **stated).filter(test, columns="k")
        assert view.to_arrow()["id"].to_pylist() == [0, 7]


@pytest.mark.parametrize("shards", [None, 2])
def test_a_path_with_doubled_braces_reads_what_it_wrote(data, shards):
    tfrio.write({"id": [0, 1]}, data / "log-{{day}}.tfrecord", shards=shards)
    assert column(data / "log-{{day}}.tfrecord") == column(data / "log-{day}.tfrecord") == [0, 1]
