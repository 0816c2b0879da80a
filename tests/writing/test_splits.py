"""Splits, sidecars and transforms."""

import datetime as dt
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import column, plain, snapshot

import tfrio
from tfrio import SchemaError, Split
from tfrio.writing import sidecar

TENTHS = {str(number): 0.1 for number in range(10)}


def labels(folder, keys, seed=0, **columns):
    data = {"id": np.arange(len(keys)), "key": keys, **columns}
    split = Split(TENTHS, by=["key", *columns], seed=seed)
    result = tfrio.write(data, folder / "{split}", split=split, columns="id", mode="overwrite")
    found = {row: name for name, part in result.splits.items() for row in column(part.files)}
    return "".join(found[row] for row in range(len(keys)))


def test_the_hash_is_frozen(tmp_path):
    assert labels(tmp_path, [*range(-5, 15), 2**63 - 1, None]) == "7850522306374062441231"
    assert labels(tmp_path, [*"abcdefghij", "", "東京", "person-12345"], seed=42) == "8950562431951"
    assert labels(tmp_path, np.arange(12) + 0.5) == "087456063669"
    assert labels(tmp_path, [dt.date(2024, 1, day) for day in range(1, 13)]) == "611546770586"
    assert labels(tmp_path, list(range(12)), other=list("abcdefghijkl")) == "892212534685"
    by_position = tfrio.write({"id": range(30)}, tmp_path / "p/{split}", split={"a": 0.8, "b": 0.2})
    assert column(by_position.splits["b"].files) == [7, 16, 18, 19, 23, 29]


def test_equal_keys_land_together_in_any_type(tmp_path):
    numbers = [*range(-20, 20), None]
    forms = [
        pa.array(numbers, "i1"),
        pd.Series(numbers),
        pd.Categorical(numbers),
        pl.Series(numbers),
    ]
    assert {labels(tmp_path, form) for form in forms} == {labels(tmp_path, numbers)}
    words = [f"w{n}" for n in range(40)]
    forms = [pd.Categorical(words, words[::-1]), np.array(words), [word.encode() for word in words]]
    assert {labels(tmp_path, form) for form in forms} == {labels(tmp_path, words[::-1])[::-1]}
    days = np.arange(40).astype("M8[D]")
    assert (
        labels(tmp_path, days)
        == labels(tmp_path, days.astype("M8[ns]"))
        != labels(tmp_path, days, 1)
    )


@pytest.mark.parametrize("by", [None, "key"])
def test_one_pass_in_proportion_and_alike_for_any_source(tmp_path, by):
    data = {"id": np.arange(20_000), "key": np.arange(20_000) // 4}
    options = {"split": Split({"train": 0.8, "test": 0.2}, by=by), "max_shard_records": 5000}
    result = tfrio.write(data, tmp_path / "a/{split}.tfrecord", **options)
    train, test = (column(result.splits[name].files) for name in ("train", "test"))
    assert (sorted(train + test), train) == (list(range(20_000)), sorted(train))
    assert 3700 < len(test) == result.splits["test"].num_records < 4300
    assert not by or {i // 4 for i in train}.isdisjoint(i // 4 for i in test)
    make = lambda i: {"id": i, "key": i // 4}  # noqa: E731
    mapped = tfrio.write_map(
        make, range(20_000), tmp_path / "b/{split}.tfrecord", workers=2, **options
    )
    assert [Path(f).read_bytes() for f in mapped.files] == [
        Path(f).read_bytes() for f in result.files
    ]


@pytest.mark.parametrize(
    ("name", "split", "message"),
    [
        ("{split}", {"a": 0.8, "b": 0.1}, "sum to 1"),
        ("{split}", {"a": 1.5, "b": -0.5}, "positive"),
        ("{split}", {"../a": 1}, "usable in a path"),
        ("a", {"a": 1}, "{split}"),
        ("{split}", None, "{split}"),
        ("{split}", Split({"a": 1}, by="nope"), "split names 'nope'"),
        ("{split}", Split({"a": 1}, by="list"), "'list'.*one number"),
    ],
)
def test_bad_splits(tmp_path, name, split, message):
    with pytest.raises(ValueError, match=message):
        tfrio.write({"list": [[1]]}, tmp_path / name, split=split)
    assert snapshot(tmp_path) == {}


def sidecar_of(file):
    return pq.read_table(
        Path(file).parent / "sidecar" / Path(file).name.replace(".tfrecord", ".parquet")
    )


@pytest.mark.parametrize(
    "wrap", [dict, pd.DataFrame, pl.DataFrame, lambda d: pd.DataFrame(d).to_dict("records")]
)
def test_sidecar_rows_belong_to_their_records(tmp_path, monkeypatch, wrap):
    monkeypatch.setattr(sidecar, "ROW_GROUP", 7)
    data = {
        "id": np.arange(100),
        "exact": np.arange(100) + 0.1,
        "word": [f"w{i}" for i in range(100)],
    }
    result = tfrio.write(
        wrap(data),
        tmp_path / "{split}/a.tfrecord",
        sidecar=["exact", "word"],
        columns=["id", "word"],
        transform={"word": tfrio.StringLookup(vocabulary=data["word"])},
        split={"x": 0.6, "y": 0.4, "none": 0},
        max_shard_records=25,
    )
    for file in result.files:
        found, beside = plain(tfrio.read(file).to_numpy()), sidecar_of(file)
        assert beside.to_pydict() == {
            "exact": [i + 0.1 for i in found["id"]],
            "word": [f"w{i}" for i in found["id"]],
        }
        assert (found["word"], beside.schema.types) == (
            [i + 1 for i in found["id"]],
            [pa.float64(), pa.string()],
        )
    metadata = pq.read_metadata(tmp_path / "x/sidecar/a-00000.parquet")
    assert (metadata.num_row_groups, metadata.row_group(0).column(0).compression) == (4, "SNAPPY")


def test_sidecar_columns_stay_out_of_the_records_and_may_start_null(path, monkeypatch):
    monkeypatch.setattr(sidecar, "ROW_GROUP", 2)
    buffer = np.zeros(3, "i8")

    def batches():
        yield tfrio.Batch({"id": buffer, "note": [None] * 3})
        buffer[:] = 1
        yield tfrio.Batch({"id": buffer, "note": ["a"] * 3, "x": buffer})

    assert list(tfrio.write(batches(), path, sidecar=["id", "note"]).schema) == ["x"]
    assert sidecar_of(path).to_pydict() == {
        "id": [0, 0, 0, 1, 1, 1],
        "note": [None] * 3 + ["a"] * 3,
    }


@pytest.mark.parametrize(
    ("data", "of_column", "of_batch"),
    [
        ({"v": np.array([1, 2])}, lambda c: c * 2, lambda b: {"v": b["v"] * 2}),
        (pd.DataFrame({"v": [1, 2]}, [5, 3]), lambda c: c.mul(2), lambda b: b.assign(v=b.v * 2)),
        (
            pl.DataFrame({"v": [1, 2]}),
            lambda c: c.cum_sum().clip(0, 2) * 2,
            lambda b: b.select(pl.col("v") * 2),
        ),
        (
            pa.table({"v": [1, 2]}),
            lambda c: [2 * v for v in c.to_pylist()],
            lambda b: b.set_column(0, "v", [[2, 4]]),
        ),
        ([{"v": 1}, {"v": 2}], lambda c: c * 2, lambda b: {"v": b["v"] * 2}),
    ],
)
def test_functions_get_the_inputs_own_types(path, data, of_column, of_batch):
    for transform in ({"v": of_column}, of_batch):
        tfrio.write(data, path, transform=transform, schema={"v": "int8"}, mode="overwrite")
        assert column(path, "v") == [2, 4]


def test_vocabularies_work_in_every_writing_call(tmp_path):
    texts = ["A cat.", None, "", "dog cat"]
    options = {"transform": {"t": tfrio.TextVectorization(vocabulary=["cat", "dog"])}}
    tfrio.write({"t": texts}, tmp_path / "a", **options)
    tfrio.write_map(lambda t: {"t": t}, texts, tmp_path / "b", workers=2, **options)
    with tfrio.Writer(tmp_path / "c", **options) as writer:
        for text in texts:
            writer.write({"t": text})
    assert [column(tmp_path / name, "t") for name in "abc"] == [[[1, 2], None, [], [3, 2]]] * 3


def test_bad_transforms(path):
    strict = tfrio.StringLookup(vocabulary=["a"], num_oov_indices=0)
    for data, transform, error, message in [
        ({"v": [1, 2]}, {"v": lambda c: c[:1]}, SchemaError, "keep the number of rows"),
        ({"v": [1, 2]}, lambda b: None, SchemaError, "must return columns"),
        ({"v": [1, 2]}, {"v": lambda c: 1 / 0}, ZeroDivisionError, "transform of 'v'"),
        ({"v": ["a"] * 500_000 + ["b"]}, {"v": strict}, SchemaError, "'v', row 500000: .*'b'"),
        ([b""], {"v": abs}, SchemaError, "already serialized"),
    ]:
        with pytest.raises(error, match=message):
            tfrio.write(data, path, transform=transform)
