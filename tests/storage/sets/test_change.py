"""Replacing, deleting and compacting, on a local disk."""

import datetime
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hardening.operations import observed
from release.v0_2 import cases
from support import column, example, ints, snapshot

import tfrio
from tfrio import SchemaError, TfrioError
from tfrio.storage.sets import intent
from tfrio.storage.sets.commit import transaction

pytestmark = pytest.mark.filterwarnings("ignore:an append adds files")

RELEASED = Path(__file__).parents[2] / "release"
SPLIT = tfrio.Split({"a": 0.5, "b": 0.5}, by="id")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "lake" / "data.tfrecord"


def day(number, start=0, rows=4):
    ids = [100 * number + start + n for n in range(rows)]
    return {"id": ids, "day": [number] * rows, "user": [n % 4 for n in ids]}


def ids(*numbers):
    return [n for number in numbers for n in day(number)["id"]]


def noted(data):
    return data | {"note": [f"note {n}" for n in data["id"]]}


def append_days(path, *numbers, notes=False, **options):
    for n in numbers:
        data, more = (noted(day(n)), {"sidecar": "note"}) if notes else (day(n), {})
        tfrio.write(data, path, mode="append", append_id=str(n), **more, **options)


def held(path):
    """The ids, once every way of reading agrees and the files on disk are exactly the set's."""
    dataset, found = tfrio.read(path), column(path)
    assert found == column(path.parent) == column(path.parent / "**" / "*.tfrecord*")
    assert sorted(dataset.files) == sorted(map(str, path.parent.rglob("*.tfrecord*")))
    assert tfrio.verify(path).ok
    if sidecars := list(path.parent.rglob("*.parquet")):
        assert len(sidecars) == len(dataset.files)
        assert dataset.sidecar()["note"].to_pylist() == [f"note {n}" for n in found]
    own = {file.suffix for file in (path.parent / "_tfrio").iterdir()}
    assert own <= {".json", ".blocks"}
    return found


LAYOUTS = {
    "plain": {},
    "gzip": {"compression": "gzip", "notes": True},
    "zlib": {"compression": "zlib", "max_shard_records": 3},
    "by day": {"partition_by": "day", "notes": True},
    "by user": {"partition_by": "user", "notes": True, "sidecar_name": "ids/{shard}.parquet"},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_series_of_changes_gives_what_a_list_would(path, layout):
    draw, options = random.Random(layout), LAYOUTS[layout]
    append_days(path, 1, 2, 3, **options)
    rows = {n: str(n // 100) for n in ids(1, 2, 3)}  # each id's append
    with_notes = noted if options.get("notes") else dict
    for step in range(1, 15):
        number, user = draw.randrange(1, 5), draw.randrange(4)
        new, before = day(number, 4 * step), tfrio.read(path).version
        kind = ["where", "id", "compact", "user", "day", "rollback"][step % 6]
        gone = {n for n in rows if n // 100 == number}
        if kind in ("id", "rollback"):
            gone = {n for n in rows if rows[n] == str(number)}
        if kind == "where":
            result = tfrio.write(with_notes(new), path, mode="replace", where=f"day == {number}")
        elif kind == "id":
            result = tfrio.write(with_notes(new), path, mode="replace", append_id=str(number))
        elif kind == "compact":
            result, gone = tfrio.compact(path), set()
        elif kind == "user":
            result = tfrio.delete(path, where=pc.field("user") == user)
            gone = {n for n in rows if n % 4 == user}
        elif kind == "day":
            result = tfrio.delete(path, where=f"day == {number}")
        elif str(number) in dict(tfrio.read(path).appends):
            result = tfrio.delete(path, append_id=str(number))
        else:
            continue
        owners = {rows[n] for n in gone}
        rows = {n: name for n, name in rows.items() if n not in gone}
        if kind in ("where", "id"):
            rows |= dict.fromkeys(
                new["id"], str(number) if kind == "id" or owners == {str(number)} else None
            )
        assert result.num_deleted == len(gone)
        assert sorted(held(path)) == sorted(rows)
        dataset = tfrio.read(path)
        assert all(list(rows.values()).count(name) == n for name, n in dataset.appends)
        assert dataset.compression.lower() == options.get("compression", "")
        assert kind == "compact" or (dataset.version != before) == bool(
            gone or kind in ("where", "id")
        )


def test_a_backfill_keeps_its_place_its_names_and_the_other_files(path):
    days = {name: [value for n in (1, 2, 3) for value in day(n)[name]] for name in day(1)}
    files = tfrio.write(noted(days), path, partition_by="day", sidecar="note").files
    others = [Path(files[n]).stat().st_mtime_ns for n in (0, 2)]
    result = tfrio.write(noted(day(2, 50, 2)), path, mode="replace")
    assert (result.files, result.num_records, result.num_deleted) == ([files[1]], 2, 4)
    assert held(path) == [*ids(1), 250, 251, *ids(3)]
    assert others == [Path(files[n]).stat().st_mtime_ns for n in (0, 2)]
    tfrio.write(noted(day(2, 60, 3)), path, mode="replace", max_shard_records=1)
    assert held(path) == [*ids(1), 260, 261, 262, *ids(3)]
    assert tfrio.write({"day": np.zeros(0, int), "note": []}, path, mode="replace").num_deleted == 0


def by_writer(data, path, **options):
    with tfrio.Writer(path, **options) as writer:
        writer.write_batch(data)


def by_map(data, path, **options):
    tfrio.write_map(lambda _: tfrio.Batch(data), [0], path, executor="thread", **options)


def by_dataset(data, path, **options):
    tfrio.write(data, source := path.parent.parent / "source" / "s.tfrecord")
    tfrio.write(tfrio.read(source), path, **options)


def by_dask(data, path, **options):
    dataframe = pytest.importorskip("dask.dataframe")
    tfrio.write(dataframe.from_pandas(pa.table(data).to_pandas(), npartitions=2), path, **options)


@pytest.mark.parametrize(
    "write", [by_writer, by_map, by_dataset, pytest.param(by_dask, marks=pytest.mark.framework)]
)
@pytest.mark.parametrize("selector", [{}, {"where": "day == 2"}, {"append_id": "2"}], ids=str)
def test_every_writing_call_replaces(path, write, selector):
    append_days(path, 1, 2, 3, partition_by="day")
    write(day(2, 50, 2), path, mode="replace", **selector)
    assert held(path) == [*ids(1), 250, 251, *ids(3)]


def test_write_groups_replaces(path, tmp_path):
    (file := tmp_path / "pixel.csv").write_text("band\n1\n2\n")
    for label in 1, 2:
        listing = {"field": ["a"], "uri": [str(file)], "label": [label]}
        options = {"by": "field", "uri": "uri", "series": ["band"], "context": ["label"]}
        tfrio.write_groups(
            pa.table(listing), path, mode="replace", where="label > 0", executor="thread", **options
        )
    assert column(path, "label") == [2]


def test_replace_creates_a_set_and_may_be_repeated(path):
    for _ in range(2):
        tfrio.write(
            noted(day(1, 0, 1)), path, mode="replace", where="note == 'note 100'", sidecar="note"
        )
    assert held(path) == [100]


def test_a_set_replaces_a_part_of_itself(path):
    append_days(path, 1, 2, partition_by="day", notes=True)
    part = tfrio.read(path).filter((pc.field("day") == 1) & (pc.field("user") < 2))
    tfrio.write(part, path, mode="replace")
    assert held(path) == [100, 101, *ids(2)]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda p: tfrio.delete(p), ValueError, "needs where= or append_id="),
        (lambda p: tfrio.delete(p, where="usr == 1"), SchemaError, "usr"),
        (lambda p: tfrio.delete(p, where=pc.field("usr") == 1), SchemaError, "usr"),
        (lambda p: tfrio.delete(p, where=pc.field("user")), TypeError, "true or false"),
        (lambda p: tfrio.delete(p, where=len), TypeError, "pyarrow expression"),
        (lambda p: tfrio.delete(p, append_id="9"), ValueError, "no append named '9'"),
        (lambda p: tfrio.delete(p.with_name("x"), append_id="1"), FileNotFoundError, "no such"),
        (lambda p: tfrio.compact(tfrio.read(p).files[1]), TfrioError, "only a part of the set"),
        (lambda p: tfrio.write(day(1), p, mode="replace"), ValueError, "the set has none"),
        (lambda p: tfrio.write(day(1), p, mode="replace", where="dy == 1"), SchemaError, "dy"),
        (
            lambda p: tfrio.write(day(1), p, mode="replace", where="user < 3"),
            SchemaError,
            "every new",
        ),
        (
            lambda p: tfrio.write(day(1), p, mode="append", where="day == 1"),
            ValueError,
            "that mode",
        ),
        (lambda p: tfrio.write({"id": ["x"]}, p, mode="replace", append_id="1"), SchemaError, "id"),
    ],
)
def test_a_refusal_changes_nothing(path, call, error, words):
    append_days(path, 1, 2)
    before = snapshot(path.parent)
    with pytest.raises(error, match=words):
        call(path)
    assert snapshot(path.parent) == before


def test_files_with_no_manifest_are_refused_with_the_call_that_gives_one(path):
    tfrio.write(day(1), path, manifest=False)
    for call in (
        lambda: tfrio.delete(path, where="user == 1"),
        lambda: tfrio.compact(path.parent),
        lambda: tfrio.write(day(1), path, mode="replace", where="day == 1"),
    ):
        with pytest.raises(TfrioError, match=r"no manifest.*tfrio\.convert\("):
            call()
    assert tfrio.read(path).version is None


def test_a_tfds_folder_is_refused(tmp_path):
    tfrio.write(day(1), path := tmp_path / "1.0.0" / "train.tfrecord", tfds="mine")
    with pytest.raises(TfrioError, match="TFDS folder"):
        tfrio.delete(path, where="user == 1")


def test_deleted_means_gone_and_only_those_shards_are_rewritten(path):
    data = {"id": [1, 2, 3, 4], "name": ["kept", "SECRET", None, "kept"], "note": list("abcd")}
    files = tfrio.write(data, path, shards=2, sidecar="note").files
    before = snapshot(path.parent)
    planned = tfrio.delete(path.parent, where=pc.field("name") != "kept", dry_run=True)
    assert snapshot(path.parent) == before
    result = tfrio.delete(path, where=pc.field("name") != "kept")
    for each in planned, result:
        assert (each.num_deleted, each.num_records, each.rewritten) == (1, 3, files[:1])
    assert column(path) == [1, 3, 4]
    assert not any(b"SECRET" in content for content in snapshot(path.parent).values())
    assert sorted(pq.read_table(path.parent / "sidecar")["note"].to_pylist()) == list("acd")
    after = snapshot(path.parent)
    assert tfrio.delete(path, where="name == 'SECRET'").num_deleted == 0
    assert snapshot(path.parent) == after


@pytest.mark.parametrize("where", ["mail == 'b' and id > 0", pc.field("mail") == "b"], ids=str)
def test_where_names_a_sidecar_column_that_not_every_sidecar_has(path, where):
    tfrio.write({"id": [1], "note": ["x"]}, path, sidecar="note")
    tfrio.write({"id": [2], "mail": [None]}, path, sidecar="mail", mode="append")
    tfrio.write({"id": [3, 4], "mail": ["a", "b"]}, path, sidecar="mail", mode="append")
    assert tfrio.delete(path, where=where).num_deleted == 1
    tfrio.compact(path)
    assert tfrio.read(path).sidecar().to_pydict() == {
        "note": ["x", None, None],
        "mail": [None, None, "a"],
    }


def test_records_stay_as_bytes_and_the_set_remembers_all(path):
    schema = {"x": "raw", "y": tfrio.Feature("int64", class_names=["cat", "dog"])}
    data = {"id": np.arange(6), "x": np.arange(12.0).reshape(6, 2), "y": [0, 0, 0, 1, 1, 1]}
    tfrio.write(data, path, schema=schema)
    old = tfrio.read(path)
    records, features = list(old.serialized()), old.schema
    tfrio.delete(path, where="y == 'cat'")
    assert (list(tfrio.read(path).serialized()), tfrio.read(path).schema) == (records[3:], features)
    assert len(list(tfrio.read(path).windows(2))) == 2
    tfrio.delete(path, where=pc.list_element(pc.field("x"), 0) == 8)
    assert column(path) == [3, 5]
    with pytest.raises(ValueError, match="not consecutive"):
        tfrio.read(path).windows(2)


def test_serialized_records_are_searched_too(path):
    tfrio.write([example(id=ints(n)) for n in range(4)], path)
    tfrio.delete(path, where="id >= 2")
    assert column(path) == [0, 1]
    tfrio.write({"id": [7, 8]}, path, mode="overwrite")
    tfrio.write([example(id=ints(8))], path, mode="append")
    assert tfrio.delete(path, where="id == 8").num_deleted == 2


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_tables_and_indexes_follow_a_large_shard(path, tmp_path, compression):
    data = {"id": np.arange(3000), "x": np.random.default_rng(0).random((3000, 200), np.float32)}
    tfrio.write(data, path, compression=compression)
    options = {"index_dir": tmp_path / "index"}
    assert tfrio.read(path, **options)[2000]["id"] == 2000
    tfrio.delete(path, where="id < 100")
    assert len(list((path.parent / "_tfrio").glob("*.blocks"))) == 1
    dataset = tfrio.read(path, **options)
    assert dataset[2000]["id"] == 2100
    for shuffle in True, compression is None and "global":
        batches = dataset.batches(500, shuffle=shuffle)
        assert sorted(n for batch in batches for n in batch["id"]) == list(range(100, 3000))


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["a/b", "", None, "__HIVE_DEFAULT_PARTITION__", "é %41", "007"]),
        pa.array([b"\xff", b"a", None]),
        pa.array([True, False, None]),
        pa.array([2**63 - 1, 3], pa.uint64()),
        pa.array([-3, None, 4], pa.int8()),
        pa.array([datetime.date(2026, 1, 2), None, datetime.date(1, 1, 1)]),
        pa.array([0, 86_400_000], pa.date64()),
        pa.array([1_700_000_000_123_456_789, 0], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([5, 60], pa.duration("s")),
        pa.array([5, 60], pa.time32("s")),
    ],
    ids=lambda values: str(values.type),
)
def test_partitions_whose_files_are_gone_are_dropped_by_their_values(path, values):
    tfrio.write(pa.table({"id": range(len(values)), "k": values}), path, partition_by="k")
    for folder in path.parent.glob("k=*"):
        shutil.rmtree(folder)
    for value in values:
        where = pc.field("k") == value if value.is_valid else pc.field("k").is_null()
        assert tfrio.delete(path, where=where).num_deleted == 1
    assert held(path) == []


def test_a_lifecycle_rule_is_mended(path):
    append_days(path, 1, 2, 3, 4, partition_by="day", notes=True)
    for number in 1, 2:
        shutil.rmtree(path.parent / f"day={number}")
    for call in lambda: append_days(path, 5), lambda: tfrio.delete(path, where="user == 1"):
        with pytest.raises(TfrioError, match=r"tfrio\.delete"):
            call()
    assert tfrio.delete(path, where="day == 4 and user > 0").num_deleted == 3
    tfrio.write(noted(day(2)), path, mode="replace")
    tfrio.delete(path, where="day < 2")
    assert held(path) == [*ids(2, 3), 400]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_set_with_everything_deleted_is_empty_and_grows_again(path, layout):
    append_days(path, 1, 2, **LAYOUTS[layout])
    schema = tfrio.read(path).schema
    assert tfrio.delete(path, where="id > 0").num_records == 0
    assert (held(path), tfrio.read(path).schema) == ([], schema)
    append_days(path, 3, **LAYOUTS[layout])
    tfrio.compact(path)
    assert held(path) == ids(3)


def test_append_ids_after_each_change(path):
    def again(number, start=0):
        return tfrio.write(day(number, start), path, mode="append", append_id=str(number))

    append_days(path, 1, 2, 3)
    tfrio.delete(path, where="user == 0")
    assert len(tfrio.compact(path).files) == 1
    assert again(1).already_done  # and so the erased user does not come back
    assert tfrio.read(path).appends == [("1", 3), ("2", 3), ("3", 3)]
    assert [tfrio.delete(path, append_id="1").num_deleted for _ in range(2)] == [3, 0]
    assert [again(1, 50).already_done for _ in range(2)] == [False, True]
    assert held(path) == [201, 202, 203, 301, 302, 303, 150, 151, 152, 153]
    tfrio.write(day(2, 60), path, mode="replace", append_id="2")
    assert again(2, 60).already_done
    with pytest.raises(TfrioError, match="other records"):
        again(2)
    assert tfrio.delete(path, append_id="3", where="user < 3").num_deleted == 2
    assert tfrio.read(path).appends == [("3", 1), ("1", 4), ("2", 4)]
    tfrio.write(tfrio.read(path), path, mode="overwrite")
    assert tfrio.read(path).appends[0] == ("3", None)
    with pytest.raises(TfrioError, match="no longer known"):
        tfrio.delete(path, append_id="3")


def test_a_backfill_inherits_the_one_append_that_it_replaces(path):
    append_days(path, 1, 2, 3, partition_by="day")
    tfrio.write(day(3, 50), path, mode="append", append_id="late", partition_by="day")
    tfrio.write({"id": [250, 360, 400], "day": [2, 3, 4]}, path, mode="replace")
    assert tfrio.read(path).appends == [("1", 4), ("2", 1), ("3", None), ("late", None)]
    assert tfrio.write(day(2), path, mode="replace", append_id="2").num_deleted == 1
    with pytest.raises(TfrioError, match="no longer known"):
        tfrio.write(day(3), path, mode="replace", append_id="3")
    assert held(path) == [*ids(1, 2), 360, 400]


def test_compaction_joins_neighbours_that_fit(path):
    append_days(path, 1, 2)
    tfrio.write(day(3, rows=40), path, mode="append")
    append_days(path, 4, 5, 6)
    before = tfrio.read(path)
    found, size = column(path), Path(before.files[-1]).stat().st_size
    result = tfrio.compact(path, max_shard_bytes=2 * size)
    assert result.files == [before.files[n] for n in (0, 2, 3, 5)]
    assert result.removed == [before.files[n] for n in (1, 4)]
    assert (held(path), tfrio.read(path).version) == (found, before.version)


def test_compaction_keeps_each_partition_in_order(path):
    append_days(path, 1, 2, 3, partition_by="user")
    assert len(tfrio.compact(path).files) == 4
    assert held(path) == [100 * number + user for user in range(4) for number in (1, 2, 3)]


@pytest.mark.parametrize("name", ["{split}/data.tfrecord", "{split}.tfrecord"])
def test_every_split_changes_together(tmp_path, name):
    path = f"{tmp_path}/{name}"
    append_days(path, 1, 2, split=SPLIT, partition_by="day")
    tfrio.write(day(1), path.format(split="backup"), partition_by="day")

    def both():
        return sorted(n for split in "ab" for n in column(path.format(split=split)))

    tfrio.write(day(2, 50, 1), path, mode="replace", split=SPLIT)  # one split gets no row
    assert both() == [*ids(1), 250]
    result = tfrio.delete(path, where="user < 2")
    assert (list(result.splits), result.num_deleted, both()) == (["a", "b"], 2, [102, 103, 250])
    assert column(path.format(split="backup")) == ids(1)
    with pytest.raises(SchemaError, match="split"):  # which it still remembers
        tfrio.write(day(3), path.format(split="a"), mode="append", partition_by="day")


def test_a_version_can_be_read_until_more_than_appends_follow(path, tmp_path):
    append_days(path, 1)
    first = tfrio.read(path)
    tfrio.write({"id": [7], "extra": ["x"]}, path, mode="append", append_id="wider")
    second = tfrio.read(path)
    append_days(path, 2)
    for spelling in path, path.parent, path.parent / "*.tfrecord":
        for old in first, second:
            found = tfrio.read(spelling, version=old.version)
            assert found.to_arrow() == old.to_arrow()
            assert (found.schema, found.version, found.appends) == (
                old.schema,
                old.version,
                old.appends,
            )
    tfrio.write(tfrio.read(path), tmp_path / "copy.tfrecord", shards=2)
    copies = tmp_path / "copy.tfrecord", shutil.copytree(path.parent, tmp_path / "moved"), path
    assert len({tfrio.read(copy).version for copy in copies}) == 1
    tfrio.delete(path, append_id="2")
    assert tfrio.read(path).version == second.version
    tfrio.write(day(1, 50), path, mode="replace", append_id="1")
    with pytest.raises(TfrioError, match="replaced, deleted or compacted"):
        tfrio.read(path, version=first.version)
    with pytest.raises(ValueError, match="an earlier Dataset"):
        tfrio.read(path, version=3)


def test_the_version_of_several_sets(tmp_path):
    paths = [tmp_path / name / "data.tfrecord" for name in "ab"]
    for number, path in enumerate(paths):
        append_days(path, number)
    version = tfrio.read(paths).version
    append_days(paths[0], 5)
    assert column(paths, version=version) == ids(0, 1)


USES = {
    "all": lambda dataset: dataset.to_numpy(),
    "one": lambda dataset: dataset[5],
    "batches": lambda dataset: list(dataset.batches(2)),
    "shuffled": lambda dataset: list(dataset.batches(2, shuffle=True)),
    "global": lambda dataset: list(dataset.batches(2, shuffle="global")),
    "sidecar": lambda dataset: dataset.sidecar(),
}
CHANGES = {
    "replace": lambda path: tfrio.write(noted(day(2, 4)), path, mode="replace", append_id="2"),
    "thin": lambda path: tfrio.delete(path, where="id == 200"),
    "remove": lambda path: tfrio.delete(path, append_id="2"),
    "compact": tfrio.compact,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_readers_and_states_say_that_their_shards_were_replaced(path, change, compression):
    append_days(path, 1, 2, notes=True, compression=compression)
    datasets = {use: tfrio.read(path) for use in USES if not (compression and use == "global")}
    loader = tfrio.read(path).batches(2, shuffle=True)
    next(iter(loader))
    state = loader.state_dict()
    CHANGES[change](path)
    for use, dataset in datasets.items():
        with pytest.raises(tfrio.CorruptRecordError, match="replaced"):
            USES[use](dataset)
    with pytest.raises(ValueError, match="replaced, deleted or compacted"):
        tfrio.read(path).batches(2, shuffle=True).load_state_dict(state)


@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_a_set_of_the_second_release(tmp_path, layout):
    folder = shutil.copytree(cases.FIXTURES / "sets" / layout, tmp_path / "set")
    path = cases.path_of(folder, layout)

    def found():
        return sorted(n for each in cases.sets_of(folder, layout) for n in column(each))

    expected = [n for n in found() if n % 2 == 0 and n // 100 != 2]
    tfrio.delete(path, where="id >= 0 and label == 1")
    tfrio.compact(path)
    assert tfrio.delete(path, append_id="day 2").num_deleted == 6
    assert found() == expected
    split = {"split": cases.SPLIT} if layout == "split" else {}
    new = cases.day(2) if "sidecar" not in cases.LAYOUTS[layout] else noted(cases.day(2))
    tfrio.write(new, path, mode="replace", append_id="day 2", **split)
    assert found() == sorted(expected + new["id"])
    assert all(tfrio.verify(each).ok for each in cases.sets_of(folder, layout))


@pytest.mark.parametrize("name", ["encodings", "numbers", "rolled", "sequences", "table"])
def test_a_set_of_the_first_release(tmp_path, name):
    path = shutil.copytree(RELEASED / "fixtures/sets" / name, tmp_path / name) / "data.tfrecord"
    old = tfrio.read(path)
    records, version = list(old.serialized()), old.version
    tfrio.write(old, path, mode="replace", append_id="again")
    tfrio.compact(path)
    tfrio.delete(path, append_id="again")
    assert (list(tfrio.read(path).serialized()), tfrio.read(path).version) == (records, version)


def test_only_a_changed_set_is_closed_to_older_releases(path):
    def version():
        return json.loads(next(path.parent.glob("_tfrio/*.json")).read_text())["version"]

    append_days(path, 1, 2)
    assert version() == 2
    tfrio.compact(path)
    append_days(path, 3)
    assert version() == 3


def test_one_partition_costs_the_same_however_many_there_are(tmp_path):
    def operations(count, call):
        path, seen = tmp_path / str(count) / "data.tfrecord", []
        data = {"id": range(count), "day": range(count)}
        tfrio.write(data, path, partition_by="day", mode="overwrite")
        with observed(path.parent, seen.append):
            call(path)
        return len(seen)

    appended = operations(5, lambda p: append_days(p, 3, partition_by="day"))
    for call in (
        lambda p: tfrio.write(day(3), p, mode="replace"),
        lambda p: tfrio.delete(p, where="day == 3"),
    ):
        assert operations(5, call) == operations(50, call) <= 3 * appended


def test_a_counted_glob_matches_every_shard_after_each_change(path):
    tfrio.write(day(1), path, shards=2)
    append_days(path, 2)
    tfrio.delete(path, where="day == 1")
    tfrio.write(day(3), path, mode="replace", where="day == 3")
    assert sorted(map(str, path.parent.glob("data-*-of-*"))) == sorted(tfrio.read(path).files)


@pytest.mark.parametrize("name", ["data.tfrecord", "data-{shard:05d}-of-00004.tfrecord"])
def test_a_name_with_a_count_stands_for_the_set_after_each_change(path, name):
    def counted():
        found = column(path.with_name("data@4.tfrecord"))
        assert found == column(path.with_name("data.tfrecord@*"))
        return found

    tfrio.write(day(1), path := path.with_name(name), shards=4)
    append_days(path, 2)
    assert counted() == ids(1, 2)
    tfrio.delete(path, where="id == 101")
    assert counted() == [100, 102, 103, *ids(2)]
    with pytest.raises(FileNotFoundError, match="00000-of-00005"):
        tfrio.read(path.with_name("data@5.tfrecord"))
    path.with_name("data-00002-of-00004.tfrecord").unlink()
    with pytest.raises(tfrio.CorruptRecordError, match="00002-of-00004.tfrecord is missing"):
        counted()


def test_a_name_with_a_count_outlives_the_shards_that_had_it(path):
    tfrio.write(day(1), path, shards=2)
    append_days(path, 2)
    tfrio.delete(path, where="day == 1")
    assert column(path.with_name("data@2.tfrecord")) == ids(2)


def test_a_sidecar_column_that_is_also_a_feature_stays_one(path):
    tfrio.write(day(1), path, partition_by="day", sidecar="user", columns=list(day(1)))
    tfrio.write(day(1, 1, 2), path, mode="replace")
    assert column(path, "user") == tfrio.read(path).sidecar()["user"].to_pylist() == [1, 2]


def test_a_sidecar_column_that_an_append_added_stays_out_of_the_records(path):
    append_days(path, 1, notes=True, partition_by="day")
    mailed = noted(day(2)) | {"mail": list("abcd")}
    tfrio.write(mailed, path, mode="append", partition_by="day", sidecar=["note", "mail"])
    tfrio.write(mailed | {"mail": list("wxyz")}, path, mode="replace")
    assert list(tfrio.read(path).schema) == ["id", "day", "user"]
    assert tfrio.read(path).sidecar()["mail"].to_pylist() == [None] * 4 + list("wxyz")


@pytest.mark.parametrize("mode", ["append", "replace"])
def test_a_sidecar_column_keeps_its_type(path, mode):
    append_days(path, 1, 2, notes=True, partition_by="day")
    numbered = day(1) | {"note": [1, 2, 3, 4]}
    with pytest.raises(SchemaError, match="keep one type"):
        tfrio.write(numbered, path, mode=mode, partition_by="day", sidecar="note")
    assert held(path) == ids(1, 2)


def test_a_delete_removes_the_shards_that_an_interrupted_overwrite_kept(path):
    rows = [{"user": "erased"}, {"user": "stays"}]

    def write(mode, fails=False):
        with tfrio.Writer(path, mode=mode, max_shard_records=1) as writer:
            writer.write_batch({"user": ["erased", "stays", "new"]})
            if fails:
                raise KeyError

    def holders():
        return [name for name, data in snapshot(path.parent).items() if b"erased" in data]

    tfrio.write(rows, path)
    with pytest.raises(KeyError):
        write("overwrite", fails=True)
    assert len(holders()) == 2
    tfrio.delete(path, where="user == 'erased'")
    assert holders() == []
    write("resume")
    assert column(path, "user") == ["erased", "stays", "new"]


def test_a_backfill_of_the_start_of_a_shard_stays_ahead_of_its_other_records(path):
    append_days(path, 1, 2)
    tfrio.compact(path)
    tfrio.write(day(1, 50), path, mode="replace", append_id="1", max_shard_records=2)
    assert held(path) == day(1, 50)["id"] + ids(2)


def test_windows_never_join_records_that_lay_apart(path, tmp_path):
    def windows(source=path, **options):
        return [batch["id"][0].tolist() for batch in tfrio.read(source).windows(2, **options)]

    for number in range(1, 6):
        tfrio.write(day(number, rows=2), path, mode="append", append_id=str(number))
    tfrio.delete(path, where="id < 200")
    tfrio.delete(path, append_id="5")
    tfrio.write(day(3, 50, 2), path, mode="replace", append_id="3")
    assert windows(across_files=True) == [
        [200, 201],
        [201, 350],
        [350, 351],
        [351, 400],
        [400, 401],
    ]
    tfrio.compact(path)
    with pytest.raises(ValueError, match="across_files=True"):
        windows()
    tfrio.delete(path, where="day == 3")
    with pytest.raises(ValueError, match=r"by=\['day'\]"):
        windows(across_files=True)
    assert windows(across_files=True, by="day") == [[200, 201], [400, 401]]
    tfrio.write(tfrio.read(path), copy := tmp_path / "copy.tfrecord")
    with pytest.raises(ValueError, match="were thinned"):
        windows(copy)


def test_only_windows_across_files_mind_a_shard_that_went(path):
    append_days(path, 1, 2, 3)
    tfrio.delete(path, append_id="2")
    assert len(list(tfrio.read(path).windows(4))) == 2
    with pytest.raises(ValueError, match="not consecutive"):
        tfrio.read(path).windows(4, across_files=True)


def test_rolling_back_the_latest_append_restores_the_features(path):
    tfrio.write({"id": [1], "v": [[1.0, 2.0]]}, path, mode="append")
    good = tfrio.read(path).schema
    tfrio.write({"v": [[1.0]], "typo": [1]}, path, mode="append", append_id="bad")
    tfrio.compact(path)
    tfrio.delete(path, append_id="bad")
    assert tfrio.read(path).schema == good


def test_the_text_index_of_a_shard_goes_with_its_records(path):
    tfrio.write(day(1), path, shards=2)
    indexes = list(map(Path, tfrio.read(path).write_index()))
    tfrio.delete(path, where="id == 100")
    assert [index.exists() for index in indexes] == [False, True]
    tfrio.write(day(2), path, shards=2, mode="overwrite")
    assert not indexes[1].exists()


# Commits that land in between


def test_an_append_during_a_replace_is_kept(path):
    append_days(path, 1, partition_by="day")
    with tfrio.Writer(path, mode="replace") as writer:
        writer.write_batch(day(1, 50, 1))
        tfrio.write(day(1, 70, 1), path, mode="append", partition_by="day")
    assert held(path) == [150, 170]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda p: tfrio.write(day(1, 70, 1), p, mode="replace"), [170, *ids(2)]),
        (lambda p: tfrio.delete(p, where="user > 0"), [100, 200]),
        (lambda p: tfrio.write(day(1, 9, 1), p, mode="overwrite", partition_by="day"), [109]),
    ],
)
def test_a_replace_does_not_undo_a_change_that_landed_in_between(path, between, expected):
    append_days(path, 1, 2, partition_by="day")
    with (
        pytest.raises(TfrioError, match="changed nothing"),
        tfrio.Writer(path, mode="replace") as slow,
    ):
        slow.write_batch(day(1, 50))
        between(path)
    assert held(path) == expected


def test_a_stale_view_does_not_bring_deleted_records_back(path):
    append_days(path, 1, partition_by="day")
    tfrio.write(day(1, 50), path, mode="append", partition_by="day", append_id="bad")
    stale = tfrio.read(path)
    first = stale.select(range(2)).to_arrow()
    tfrio.delete(path, append_id="bad")
    with pytest.raises(TfrioError):
        tfrio.write(stale.select(range(2)), path, mode="replace")
    assert (first.num_rows, held(path)) == (2, ids(1))


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_commit_while_a_delete_copies_records(path, monkeypatch, mode):
    from tfrio.writing.editing import Editor

    append_days(path, 1)
    finish = Editor.finish

    def overtaken(editor):
        tfrio.write(day(2) | {"extra": [1] * 4}, path, mode=mode)
        return finish(editor)

    monkeypatch.setattr(Editor, "finish", overtaken)
    if mode == "append":
        tfrio.delete(path, where="user > 0")
    else:
        with pytest.raises(TfrioError, match="changed nothing"):
            tfrio.delete(path, where="user > 0")
    assert held(path) == [100] * (mode == "append") + ids(2)
    assert "extra" in tfrio.read(path).schema


def test_changes_and_appends_at_once_all_land(path, monkeypatch):
    monkeypatch.setattr(transaction, "BEGIN_SECONDS", 300)  # so that a slow machine fails none
    append_days(path, 1, 2, 3, 4, partition_by="day")
    tfrio.write(day(4, 50), path, mode="append", partition_by="day")
    calls = [
        lambda: tfrio.write(day(1, 50), path, mode="replace"),
        lambda: tfrio.write(day(9), path, mode="replace", append_id="9"),
        lambda: tfrio.delete(path, append_id="2"),
        lambda: tfrio.delete(path, where="id == 300"),
        lambda: tfrio.compact(path),
        lambda: append_days(path, 5, 6, 7, partition_by="day"),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda call: call(), calls))
    expected = day(1, 50)["id"] + day(4, 50)["id"] + ids(3, 4, 5, 6, 7, 9)[1:]
    assert sorted(held(path)) == sorted(expected)


def test_any_write_finishes_an_interrupted_delete(path, monkeypatch):
    append_days(path, 1, 2, notes=True)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError) as caught:
        patch.setattr(intent, "remove_files", lambda *_: 1 / 0)
        tfrio.delete(path, where="id <= 200")
    assert "repeat the call" in caught.value.__notes__[0]
    for call in lambda: tfrio.read(path), lambda: tfrio.compact(path, dry_run=True):
        with pytest.raises(TfrioError, match="delete or compact"):
            call()
    append_days(path, 3, notes=True)
    assert held(path) == [201, 202, 203, *ids(3)]


@pytest.mark.parametrize("export", ["to_pandas", "to_arrow", "to_numpy"])
def test_overwriting_a_set_from_its_own_table_keeps_its_sidecars_or_refuses(path, export):
    tfrio.write(noted(day(1)), path, sidecar="note")
    table = getattr(tfrio.read(path), export)()
    with pytest.raises(SchemaError, match=r"sidecar=\[\]"):
        tfrio.write(table, path, mode="overwrite")
    assert held(path) == ids(1)
    tfrio.write(noted(day(2)), path, mode="overwrite")  # the column is in the records now
    tfrio.write(noted(day(3)), path, mode="overwrite", sidecar="note")
    tfrio.write(day(4), path, mode="overwrite")  # and this set was never read
    assert held(path) == ids(4)


@pytest.mark.parametrize("call", ["write", "write_map"])
def test_resuming_a_finished_set_notices_an_edited_function(path, call):
    def run(function):
        if call == "write":
            return tfrio.write(day(1), path, transform={"id": function}, mode="resume")
        return tfrio.write_map(function, [{"id": 1}], path, executor="thread", mode="resume")

    run(lambda value: value)
    assert run(lambda value: value).already_done
    with pytest.raises(SchemaError, match="function has been edited"):
        run(lambda value: value if value is not None else 0)


def test_a_name_that_moved_from_the_sidecar_into_the_records_is_found_in_both(path):
    rows = {"x": [1, 2], "user": [7, 8], "note": ["a", "b"]}
    tfrio.write(rows, path, sidecar=["user", "note"])
    tfrio.write(rows | {"x": [3, 4]}, path, sidecar=["note"], mode="append")
    assert tfrio.delete(path, where="user == 7").num_deleted == 2
    assert column(path, "x") == [2, 4]
