import csv
import datetime
import gzip
import json
import math
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfrio
from tfrio import Feature

TEXTS = ['a "b", \\ \n\x01 東京', "", None]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    columns = {
        "n": [2**62 + 1, None, -3],
        "x": pa.array([1.0, math.nan, None], pa.float32()),
        "exact": [0.1, -math.inf, 1e300],
        "text": TEXTS,
        "list": [[0.5, 2.0], [], None],
        "pair": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int64(), 2)),
        "steps": [[["a"], []], [], None],
        "when": pa.array([1500, None, 0], pa.timestamp("ms", "Europe/Paris")),
        "day": [datetime.date(2024, 4, 3)] * 3,
        "ok": [True, False, None],
    }
    tfrio.write(columns, "t.tfrecord", schema={"exact": "raw", "steps": Feature(sequence=True)})


def test_parquet_holds_what_to_arrow_gives():
    result = tfrio.convert("t.tfrecord", "out/t.parquet")
    got, wanted = pq.read_table("out/t.parquet"), tfrio.read("t.tfrecord").to_arrow()
    assert repr(got.to_pylist()) == repr(wanted.to_pylist())
    assert (result.num_records, result.num_bytes) == (3, os.path.getsize("out/t.parquet"))
    assert os.listdir("out") == ["t.parquet"]


def test_json_lines_keep_null_empty_and_nan_apart():
    tfrio.convert("t.tfrecord", "t.JSONL.gz")
    rows = [
        json.loads(line)
        for line in gzip.decompress(Path("t.JSONL.gz").read_bytes()).split(b"\n")[:-1]
    ]
    assert repr({name: [row[name] for row in rows] for name in rows[0]}) == repr(
        {
            "n": [2**62 + 1, None, -3],
            "x": [1.0, math.nan, None],
            "exact": [0.1, -math.inf, 1e300],
            "text": TEXTS,
            "list": [[0.5, 2.0], [], None],
            "pair": [[1, 2], None, [3, 4]],
            "steps": [[["a"], []], [], None],
            "when": ["1970-01-01T00:00:01.500Z", None, "1970-01-01T00:00:00.000Z"],
            "day": ["2024-04-03"] * 3,
            "ok": [True, False, None],
        }
    )


def test_csv_keeps_null_empty_and_nan_apart():
    tfrio.convert("t.tfrecord", "t.csv", columns=["n", "x", "text", "list"])
    assert Path("t.csv").read_bytes().decode() == (
        'n,x,text,list\n4611686018427387905,1.0,"a ""b"", \\ \n\x01 東京","[0.5,2.0]"\n'
        ',NaN,"","[]"\n-3,,,\n'
    )


@pytest.mark.parametrize("name", ["one.csv", "one.tsv"])
@pytest.mark.parametrize("values", [[1, None, 3], ["a", None, "b"]])
def test_a_lone_null_is_still_a_row(name, values):
    tfrio.write({"v": values}, "one.tfrecord")
    tfrio.convert("one.tfrecord", name)
    tfrio.convert(name, "back.tfrecord")
    assert tfrio.read("back.tfrecord").to_arrow()["v"].to_pylist() == values


def test_floats_come_back_bit_for_bit():
    values = np.random.default_rng(0).integers(0, 2**32, 5000, np.uint32).view(np.float32)
    values = values[np.isfinite(values)]
    tfrio.write({"v": values}, "f.tfrecord")
    tfrio.convert("f.tfrecord", "f.jsonl")
    tfrio.convert("f.jsonl", "back.tfrecord", schema={"v": "float32"})
    assert Path("back.tfrecord").read_bytes() == Path("f.tfrecord").read_bytes()


def test_formulas_are_guarded_and_counted():
    cells = ["=1+1", "+1", "-1", "@x", "\tx", " =x", "a=b"]
    tfrio.write({"=h": cells, "n": [-1] * 7}, "f.tfrecord")

    def rows(**options):
        tfrio.convert("f.tfrecord", "f.csv", mode="overwrite", **options)
        with open("f.csv", newline="") as file:
            return list(csv.reader(file))

    with pytest.warns(UserWarning, match="guarded 7 cells"):
        guarded = rows()
    assert guarded == [["'=h", "n"], *(["'" + c, "-1"] for c in cells[:-1]), ["a=b", "-1"]]
    assert rows(exact=True) == [["=h", "n"], *([cell, "-1"] for cell in cells)]


def test_with_no_manifest_every_record_decides():
    records = [{"v": 1, "s": b"text", "b": b"text", "pad": "x" * 4000}] * 2500
    tfrio.write([*records, {"v": [1, 2], "b": b"\xff", "late": 1}], "n.tfrecord", manifest=False)
    with pytest.warns(UserWarning, match="^'b' is not text"):
        tfrio.convert("n.tfrecord", "n.jsonl", columns=["v", "s", "b", "late"])
    lines = Path("n.jsonl").read_text().splitlines()
    assert json.loads(lines[0]) == {"v": [1], "s": "text", "b": "dGV4dA==", "late": None}
    assert json.loads(lines[-1]) == {"v": [1, 2], "s": None, "b": "/w==", "late": 1}


def test_tensors_of_any_rank():
    tfrio.write(
        {"t": [np.ones((1, 2), "i4"), None, np.ones(1, "i4")]}, "r.tfrecord", schema={"t": "tensor"}
    )
    tfrio.convert("r.tfrecord", "r.jsonl")
    assert [json.loads(line)["t"] for line in Path("r.jsonl").read_text().splitlines()] == [
        {"data": [1, 1], "shape": [1, 2]},
        None,
        {"data": [1], "shape": [1]},
    ]


@pytest.mark.parametrize("name", ["old.parquet", "old.csv", "old.jsonl.gz"])
def test_a_failure_leaves_the_old_file(name):
    tfrio.write({"v": np.zeros((3000, 200), np.float32)}, "big.tfrecord")
    with open("big.tfrecord", "r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"x")
    Path(name).write_text("old")
    before = set(os.listdir())
    with pytest.raises(tfrio.CorruptRecordError):
        tfrio.convert("big.tfrecord", name, mode="overwrite")
    assert (Path(name).read_text(), set(os.listdir())) == ("old", before)
    with pytest.warns(UserWarning, match="skipped"):
        result = tfrio.convert("big.tfrecord", name, mode="overwrite", on_corrupt="skip")
    assert result.num_records == 2999


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["n", "both", "id"]),
        ({"shuffle": True, "where": "n > 4", "limit": 9}, ["n", "both", "id"]),
        ({"columns": ["id", "n"]}, ["id", "n"]),
        ({"columns": "key", "rename": {"id": "key"}}, ["key"]),
        ({"columns": "n"}, ["n"]),
        ({"drop": "both"}, ["n", "id"]),
        ({"drop": "id"}, ["n", "both"]),
        ({"sidecar": [], "shuffle": True}, ["n", "both"]),
    ],
    ids=str,
)
def test_sidecar_columns_come_along(options, names):
    data = {"n": range(20), "both": range(20), "id": [f"#{n}" for n in range(20)]}
    tfrio.write(data, "s.tfrecord", sidecar=["id", "both"], columns=["n", "both"], shards=3)
    for name in "s.parquet", "s.jsonl":
        tfrio.convert("s.tfrecord", name, **options)
    rows = pq.read_table("s.parquet").to_pylist()
    assert rows == list(map(json.loads, Path("s.jsonl").read_text().splitlines()))
    numbers = [row.get("n", place) for place, row in enumerate(rows)]
    assert sorted(numbers) == list(range(5, 14) if "where" in options else range(20))
    assert (numbers != sorted(numbers)) == ("shuffle" in options)
    expected = [[(name, (data | {"key": data["id"]})[name][n]) for name in names] for n in numbers]
    assert [list(row.items()) for row in rows] == expected


def test_sidecars_of_bytes_and_of_exploded_records_and_lost_ones():
    tfrio.write({"x": [[1, 2], [3]], "id": [b"\xff", b"a"]}, "s.tfrecord", sidecar="id")
    with pytest.warns(UserWarning, match="'id' is not text"):
        tfrio.convert("s.tfrecord", "s.csv", explode="x")
    assert Path("s.csv").read_text() == 'x,id\n1,"/w=="\n2,"/w=="\n3,"YQ=="\n'
    with pytest.raises(tfrio.SchemaError, match="names 'y'"):
        tfrio.convert("s.tfrecord", "t.csv", columns=["id", "y"])
    Path("sidecar/s.parquet").unlink()
    with pytest.raises(tfrio.SchemaError, match=r"pass sidecar=\[\]"):
        tfrio.convert("s.tfrecord", "t.csv")
    assert tfrio.convert("s.tfrecord", "t.csv", columns="x").num_records == 2
