"""`filter`, `select`, `sample`, `split` and `file_column`."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from support import plain, shrink

import tfrio
from tfrio.reading.decoding.plan import DecodePlan

ROWS = 200
TABLE = pa.table(
    {
        "id": np.arange(ROWS),
        "label": [None if n % 7 == 0 else n % 3 for n in range(ROWS)],
        "user": [f"user {n // 4}" for n in range(ROWS)],
        "ids": [[n] * (n % 5) for n in range(ROWS)],
    }
)


@pytest.fixture(params=["plain", "gzip", "no manifest"])
def ds(request, tmp_path, monkeypatch):
    shrink(monkeypatch)
    path = tmp_path / ("data.tfrecord.gz" if request.param == "gzip" else "data.tfrecord")
    tfrio.write(TABLE, path, shards=3, manifest=request.param != "no manifest")
    return tfrio.read(path)


def ids(view):
    """The view's ids, which every way of reading it must agree on."""
    found = view.to_numpy()["id"].tolist()
    assert [int(record["id"]) for record in view] == found
    assert [i for batch in view.batches(7) for i in batch["id"].tolist()] == found
    assert pa.table(view)["id"].to_pylist() == view.to_arrow()["id"].to_pylist() == found
    assert len(view) == len(found) == len(list(view.serialized()))
    assert view[:]["id"].tolist() == [int(view[n]["id"]) for n in range(len(found))] == found
    assert pickle.loads(pickle.dumps(view)).to_numpy()["id"].tolist() == found
    assert list(view.to_numpy()) == list(view.schema)
    return found


def where(test):
    return [row["id"] for row in TABLE.to_pylist() if test(row)]


def test_a_null_counts_as_false(ds):
    positive = where(lambda row: (row["label"] or 0) > 0)
    assert ids(ds.filter(pc.field("label") > 0)) == positive
    assert ids(ds.filter(lambda batch: batch["label"] > 0, columns="label")) == positive
    assert ids(ds.filter(~(pc.field("label") > 0))) == where(lambda row: row["label"] == 0)
    nulls = ds.filter(pc.field("label").is_null())
    assert ids(nulls) == list(range(0, ROWS, 7))
    assert nulls[1]["label"] is None


def test_views_compose(ds):
    long = ds.filter(lambda batch: batch["ids"].lengths > 2, columns=["ids"])
    expected = where(lambda row: len(row["ids"]) > 2)
    assert ids(long) == expected
    assert ids(long.select(range(5, 40, 2)).select([-1, 0, 0])) == [expected[n] for n in (39, 5, 5)]
    assert ids(long.select(slice(None, None, -3)).filter(pc.field("id") < 90)) == [
        n for n in expected[::-3] if n < 90
    ]
    assert ids(ds.select(range(150, 20, -10)).select(range(2, 5))) == [130, 120, 110]
    assert ids(ds.select(np.arange(ROWS) % 50 == 1)) == [1, 51, 101, 151]
    assert ids(ds.filter(pc.field("id") < 0)) == ids(ds.select([])) == []
    assert ids(ds.filter(pc.scalar(True))) == list(range(ROWS))
    assert len(ds.filter(pc.field(list(ds.schema).index("label")) == 9)) == 0


def test_a_sample_is_exact_and_seeded(ds):
    first = ids(ds.sample(0.25, seed=1))
    assert (len(first), first) == (50, sorted(set(first)))
    assert first == ids(ds.sample(0.25, seed=1)) != ids(ds.sample(0.25, seed=2))
    assert (ids(ds.sample(0)), len(ds.sample(1))) == ([], ROWS)


@pytest.mark.parametrize("by", [None, "user", ["user", "label"]])
def test_a_split_is_that_of_writing(ds, tmp_path, by):
    split = tfrio.Split({"train": 0.7, "test": 0.3}, by=by, seed=4)
    for source in (ds, ds.filter(pc.field("id") > 30)):
        tfrio.write(source, tmp_path / "out/{split}.tfrecord", split=split, mode="overwrite")
        for name, view in source.split(split).items():
            assert ids(view) == ids(tfrio.read(tmp_path / f"out/{name}.tfrecord")) != []


def test_a_filter_decodes_the_rest_only_for_what_passes_and_counts_once(path, monkeypatch):
    tfrio.write(TABLE, path)
    seen = []
    for name in ("decode", "arrow"):

        def spy(plan, payloads, method=getattr(DecodePlan, name)):  # noqa: B008
            seen.append((list(plan.fields), len(payloads)))
            return method(plan, payloads)

        monkeypatch.setattr(DecodePlan, name, spy)
    view = tfrio.read(path).filter(pc.field("id").isin([3, 4]) & (pc.field("user") != "ids"))
    assert seen == []
    assert view.to_arrow().to_pylist() == TABLE.slice(3, 2).to_pylist()
    assert seen == [(["id", "user"], ROWS), (TABLE.column_names, 2)]
    assert len(view) == len(view) == 2
    assert seen[2:] == [(["id", "user"], ROWS)]


def test_the_file_column(ds, tmp_path):
    named = tfrio.read(ds.files, file_column="file")
    expected = {i: file for file in ds.files for i in ids(tfrio.read(file))}
    for view in (named, named.filter(pc.field("id").isin([1, 99, 198])), named.sample(0.5)):
        for batch in view.batches(16, shuffle=True):
            assert batch["file"].tolist() == [expected[i] for i in batch["id"].tolist()]
    assert named[-1]["file"] == ds.files[-1]
    assert ids(named.filter(pc.field("file") == ds.files[1])) == ids(tfrio.read(ds.files[1]))
    only = tfrio.read(ds.files, file_column="file", columns=["file"])
    assert plain(only.to_numpy()) == {"file": list(expected.values())}
    tfrio.write(named, tmp_path / "copy")
    assert tfrio.read(tmp_path / "copy")[0]["file"] == ds.files[0]
    with pytest.raises(tfrio.SchemaError, match="already a feature"):
        tfrio.read(ds.files, file_column="id").to_arrow()


def test_windows_never_span_a_gap(ds):
    view = ds.filter(lambda batch: batch["id"] % 5 > 0).select(range(60))
    starts = [n for n in range(73) if n % 5 in (1, 2) and n not in (65, 66)]  # a file starts at 67
    for shuffle in (False, True):
        found = [
            w for b in view.windows(3, batch_size=4, shuffle=shuffle) for w in b["id"].tolist()
        ]
        assert sorted(found) == [[n, n + 1, n + 2] for n in starts]


def test_a_view_is_written_as_its_records(ds, tmp_path):
    view = ds.filter(pc.field("label") == 1)
    tfrio.write(view, tmp_path / "out", shards=2)
    copy = tfrio.read(tmp_path / "out")
    assert list(copy.serialized()) == list(view.serialized())
    assert "user 49" not in view.select(range(3))._repr_html_()


def test_an_error_names_the_record_of_a_view(path):
    tfrio.write({"id": range(100), "n": [1] * 90 + [300] * 10}, path)
    view = tfrio.read(path, schema={"n": "int8"}).filter(pc.field("id").isin([5, 95]))
    for read in (view.to_arrow, lambda: view[1], lambda: list(view.batches(4, shuffle="global"))):
        with pytest.raises(tfrio.SchemaError, match=r"'n', record 95 of .*data.tfrecord"):
            read()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda ds: ds.filter(pc.field("nope") > 0), tfrio.SchemaError, "nope.*it has 'id'"),
        (lambda ds: ds.filter(pc.field("user") > 0), tfrio.SchemaError, "does not fit"),
        (lambda ds: ds.filter(pc.field("id") + 1), TypeError, "true or false"),
        (lambda ds: ds.filter(len, columns="nope"), tfrio.SchemaError, "nope"),
        (lambda ds: ds.filter("id > 0"), TypeError, "pyarrow expression"),
        (lambda ds: len(ds.filter(lambda batch: batch["id"])), TypeError, "True or False"),
        (lambda ds: len(ds.filter(lambda batch: True)), TypeError, "for each record"),
        (lambda ds: ds.select([ROWS]), IndexError, "out of range"),
        (lambda ds: ds.select(range(ROWS + 1)), IndexError, "out of range"),
        (lambda ds: ds.select([True, False]), TypeError, "a mask needs 200"),
        (lambda ds: ds.select([0.5]), TypeError, "indices"),
        (lambda ds: ds.sample(2), ValueError, "fraction"),
        (lambda ds: ds.split({"a": 1}), TypeError, "Split"),
        (lambda ds: ds.split(tfrio.Split({"a": 1}, by="ids")), tfrio.SchemaError, "one number"),
        (lambda ds: ds.sample(0.5).write_index(), ValueError, "view"),
    ],
)
def test_bad_input(path, make, error, words):
    tfrio.write(TABLE, path)
    with pytest.raises(error, match=words):
        make(tfrio.read(path))
