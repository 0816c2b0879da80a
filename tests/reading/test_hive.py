"""Hive folders as features, and filters that leave other folders' files alone."""

# ruff: noqa: SIM300
import datetime
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import example, frame, ints, plain, strings

import tfrio
from tfrio import Feature
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.tfrecord import ranges

NULL = "__HIVE_DEFAULT_PARTITION__"
DAY, COUNTRY, ID = pc.field("day"), pc.field("country"), pc.field("id")
DAYS = [datetime.date(2026, 1, n) for n in (1, 2, 3)]
ROWS = [
    {"id": 6 * d + 2 * c + n, "day": day, "country": country}
    for d, day in enumerate(DAYS)
    for c, country in enumerate(["FR", "a/b", None])
    for n in range(2)
]


def put(folder, *records):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "part-00000-6f1c-c000.tfrecord").write_bytes(frame(*records))
    (folder / ".part-00000-6f1c-c000.tfrecord.crc").write_bytes(b"crc")


def as_spark_does(lake):
    for row in ROWS[::2]:
        country = {None: NULL, "a/b": "a%2Fb"}.get(row["country"], row["country"])
        records = (example(id=ints(row["id"] + n)) for n in range(2))
        put(lake / f"day={row['day']}" / f"country={country}", *records)
    (lake / "_SUCCESS").touch()


def by_tfrio(lake):
    tfrio.write(pa.Table.from_pylist(ROWS), lake / "data.tfrecord", partition_by=["day", "country"])


@pytest.fixture(params=[as_spark_does, by_tfrio])
def lake(request, tmp_path):
    request.param(tmp_path / "lake")
    return tmp_path / "lake"


@pytest.fixture
def opened(monkeypatch):
    """The folders of the data files that get opened."""
    folders, real, real_native = set(), type(LOCAL).open, ranges.native_source

    def spy(self, path, *args):
        if path.endswith(".tfrecord"):
            folders.add(Path(path).parent)
        return real(self, path, *args)

    def native_spy(file):
        folders.add(Path(file.name).parent)
        return real_native(file)

    monkeypatch.setattr(type(LOCAL), "open", spy)
    monkeypatch.setattr(ranges, "native_source", native_spy)
    return folders


def rows(ds):
    return sorted(ds.to_arrow().to_pylist(), key=lambda row: row["id"])


def test_folders_come_back_as_typed_features(lake):
    ds = tfrio.read(lake)
    assert ds.schema == {
        "id": Feature("int64", ()),
        "day": Feature("datetime64[D]", ()),
        "country": Feature("string", ()),
    }
    assert [ds.schema[name].nullable for name in ("day", "country")] == [False, True]
    assert rows(ds) == rows(pickle.loads(pickle.dumps(ds))) == ROWS
    assert rows(tfrio.read(lake / "*" / "*" / "*.tfrecord")) == ROWS
    records = [plain(record) for record in [*ds, *ds.__getitems__([17, 0, 5]), ds[9]]]
    assert all(record == ROWS[record["id"]] for record in records)
    for shuffle in (True, "global"):
        batches = ds.batches(5, shuffle=shuffle, format="arrow")
        assert sorted(pa.Table.from_batches(batches).to_pylist(), key=lambda r: r["id"]) == ROWS
    assert rows(tfrio.read(tfrio.write(ds, lake.parent / "copy.tfrecord").files)) == ROWS


def test_columns_types_and_defaults_apply_to_them(lake):
    schema = {"country": Feature("bytes", default=b"?")}
    ds = tfrio.read(lake, columns="country", schema=schema, file_column="file")
    assert sorted(ds.to_numpy()["country"]) == [b"?"] * 6 + [b"FR"] * 6 + [b"a/b"] * 6
    assert len(ds.filter(COUNTRY == b"?")) == 6
    assert list(tfrio.read(lake, columns="id").schema) == ["id"]
    with pytest.raises(tfrio.SchemaError, match="does not fit the data"):
        tfrio.read(lake, columns="id").filter(COUNTRY == "FR")


FILTERS = [
    (DAY == DAYS[1], 3),
    ((DAY > DAYS[0]) & (COUNTRY == "a/b"), 2),
    ((COUNTRY == "FR") & (ID > 0), 3),
    (COUNTRY.is_null(), 3),
    (COUNTRY != "FR", 3),
    (COUNTRY.isin(["FR", None]), 6),
    (~(pc.day(DAY) < 3) & ~ID.is_null(), 3),
    ((DAY == DAYS[0]) | (ID == 17), 9),
    (ID < 3, 9),
]


@pytest.mark.parametrize(("expression", "folders"), FILTERS, ids=str)
def test_a_filter_opens_no_other_folder(lake, opened, expression, folders):
    view = tfrio.read(lake).filter(expression)
    expected = pa.Table.from_pylist(ROWS).filter(expression).to_pylist()
    assert rows(view) == expected and len(view) == len(expected)
    assert sum(len(batch["id"]) for batch in view.batches(4, shuffle=True)) == len(expected)
    assert len(opened) == len(view.files) == folders


def test_functions_and_chains_of_filters_prune_too(lake, opened):
    view = tfrio.read(lake).filter(lambda b: b["day"] == np.datetime64(DAYS[2]), columns="day")
    assert rows(view) == ROWS[12:] and len(opened) == 3
    opened.clear()
    assert rows(view.filter(ID > 12).filter(COUNTRY == "FR")) == [ROWS[13]] and len(opened) == 1


def test_a_filter_after_a_selection_and_one_that_nothing_passes(lake, opened):
    ds = tfrio.read(lake)
    backwards = ds.select(slice(None, None, -1))
    everything = tfrio.read(lake).to_arrow()[::-1]
    assert len(backwards) == 18 and backwards.schema
    opened.clear()
    view = backwards.filter(ID != 7).filter(DAY == DAYS[1])
    assert view.to_arrow() == everything.filter((ID != 7) & (DAY == DAYS[1]))
    assert len(view) == 5 and len(opened) <= 3 + 1  # the largest file gives a record's size
    opened.clear()
    nothing = ds.filter(COUNTRY == "DE")
    assert (len(nothing), rows(nothing), list(nothing.batches(2))) == (0, [], [])
    assert nothing.schema == ds.schema and not opened


def test_a_loader_of_a_pruned_view_resumes(lake):
    def loader():
        return tfrio.read(lake).filter(DAY != DAYS[1]).batches(5, shuffle=True)

    first = loader()
    batches = iter(first)
    next(batches)
    second = loader()
    second.load_state_dict(first.state_dict())
    assert [plain(b["id"]) for b in second] == [plain(b["id"]) for b in batches] != []


@pytest.mark.framework
def test_polars_prunes_and_dask_has_the_columns(lake, opened):
    import polars as pl

    ds = tfrio.read(lake)
    scan = ds.scan_polars()
    opened.clear()
    query = scan.filter(pl.col("id") > 6, pl.col("day") == DAYS[1], pl.col("country") == "FR")
    assert query.collect().to_dicts() == [ROWS[7]] and len(opened) == 1
    assert ds.to_dask().compute(scheduler="sync").groupby("country").size().tolist() == [6, 6]


@pytest.mark.parametrize(
    ("texts", "dtype", "values"),
    [
        (["-1", "2", NULL], "int64", [-1, 2, None]),
        (["007", "8"], "string", ["007", "8"]),
        (["false", "true"], "bool", [False, True]),
        (["1.5", "1.0E10"], "float64", [1.5, 1e10]),
        (["1.1", "1.10"], "string", ["1.1", "1.10"]),
        (["", "1"], "string", ["", "1"]),
        (["NA", "%2E%2E", "a b"], "string", ["NA", "..", "a b"]),
        (["%FF", "a"], "bytes", [b"\xff", b"a"]),
        ([NULL], "string", [None]),
        (["2026-01-02 03%3A04%3A05"], "datetime64[us]", [datetime.datetime(2026, 1, 2, 3, 4, 5)]),
    ],
)
def test_types_follow_from_the_names(tmp_path, texts, dtype, values):
    for number, text in enumerate(texts):
        put(tmp_path / f"k={text}", example(id=ints(number)))
    ds = tfrio.read(tmp_path)
    assert ds.schema["k"].dtype == dtype and [row["k"] for row in rows(ds)] == values
    assert plain(ds.filter(pc.field("k") == values[0]).to_numpy()["id"]) == [0][: texts != [NULL]]


@pytest.mark.parametrize(
    "values",
    [
        pa.array(["1", "", " 1", NULL]),
        pa.array([b"\xff", b"1"]),
        pa.array([-3, 4], pa.int8()),
        pa.array([True, False]),
        pa.array([1, 10**9 + 500], pa.timestamp("ns", "Asia/Kolkata")),
        pa.array([0, 86400], pa.timestamp("s")),
        pa.array([0, 86_400_000], pa.date64()),
        pa.array([5, 6], pa.duration("ms")),
        pa.array([5, 6], pa.time32("s")),
    ],
    ids=lambda values: str(values.type),
)
def test_every_type_that_we_write_prunes(tmp_path, values):
    table = pa.table({"id": range(len(values)), "k": values})
    tfrio.write(table, tmp_path / "data.tfrecord", partition_by="k")
    for number, value in enumerate(values):
        view = tfrio.read(tmp_path).filter(pc.field("k") == value)
        assert view.to_arrow() == table.slice(number, 1) and len(view.files) == 1


def test_a_stated_type_parses_the_names(tmp_path):
    put(tmp_path / "month=01", example(id=ints(0)))
    put(tmp_path / "month=12", example(id=ints(1)))
    ds = tfrio.read(tmp_path, schema={"month": "uint8"})
    assert rows(ds.filter(pc.field("month") < 5)) == [{"id": 0, "month": 1}]
    for stated in ("bool", Feature("int64", (2,))):
        with pytest.raises(tfrio.SchemaError, match="month"):
            tfrio.read(tmp_path, schema={"month": stated}).to_arrow()


@pytest.mark.parametrize("manifest", [True, False])
def test_records_that_have_the_feature_keep_their_own_values(tmp_path, manifest):
    for number, hours in enumerate([[0, 1], [1, 2]]):
        data = {"id": [2 * number, 2 * number + 1], "hour": hours}
        tfrio.write(data, tmp_path / f"hour={number}" / "data.tfrecord", manifest=manifest)
    for predicate in (pc.field("hour") == 1, lambda batch: batch["hour"] == 1):
        ds = tfrio.read(tmp_path)
        assert [row["id"] for row in rows(ds.filter(predicate, columns="hour"))] == [1, 2]
    assert [row["id"] for row in rows(ds.filter(pc.field("hour") == 2))] == [3]


def test_folders_of_different_writers_and_depths(tmp_path):
    tfrio.write({"id": [0], "k": ["a"]}, tmp_path / "k=a" / "data.tfrecord")
    tfrio.write({"id": [1]}, tmp_path / "k=b" / "data.tfrecord")
    put(tmp_path / "k=7" / "j=1", example(id=ints(2)))
    put(tmp_path / "k=d", example(id=ints(3), k=strings(b"d")))
    ds = tfrio.read(tmp_path / "**" / "*.tfrecord")
    expected = [(0, "a", None), (1, "b", None), (2, "7", 1), (3, "d", None)]
    assert [(row["id"], row["k"], row["j"]) for row in rows(ds)] == expected
    assert [row["id"] for row in rows(ds.filter(pc.field("j").is_null()))] == [0, 1, 3]
    assert [row["id"] for row in rows(ds.filter(pc.field("k") == "7"))] == [2]


def test_a_filter_may_name_a_feature_that_only_other_folders_have(tmp_path):
    put(tmp_path / "k=1", example(id=ints(0)))
    put(tmp_path / "k=2", example(id=ints(1), tags=ints(4, 5)))
    first = pc.field("k") == 1
    assert rows(tfrio.read(tmp_path).filter(first & pc.field("tags").is_null()))[0]["id"] == 0
    view = tfrio.read(tmp_path).filter(~first & (pc.list_value_length(pc.field("tags")) == 2))
    assert len(view) == len(view.files) == 1


def test_only_folders_below_the_path_or_under_a_wildcard_count(tmp_path):
    as_spark_does(tmp_path)
    day = tmp_path / "day=2026-01-01"
    assert list(tfrio.read(day).schema) == ["id", "country"]
    assert list(tfrio.read(day / "country=FR").schema) == ["id"]
    assert list(tfrio.read(tmp_path / "*" / "country=FR" / "*").schema) == ["id", "day"]


@pytest.mark.parametrize("own", [{"k": ints(1)}, {}])
def test_the_last_record_of_a_large_file_may_differ_from_its_folder(tmp_path, own):
    filler = example(id=ints(1), pad=strings(bytes(1 << 20)))
    put(tmp_path / "k=1", example(id=ints(0)))
    put(tmp_path / "k=2", *[filler] * 10, example(id=ints(2), **own))
    for predicate in (pc.field("k") == 1, lambda batch: batch["k"] == 1):
        view = tfrio.read(tmp_path, columns=["id", "k"]).filter(predicate, columns="k")
        assert [row["id"] for row in rows(view)] == [0, 2][: len(view.files)]
        assert len(view.files) == 1 + len(own)
