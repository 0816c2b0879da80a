"""`where`, `sample_fraction`, `limit`, `drop` and `shuffle`, for every kind of input."""

import datetime
import decimal
import json
import operator
from fractions import Fraction
from pathlib import Path

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import column, plain

import tfrio
from tfrio.conditions.expressions import to_expression
from tfrio.conditions.matching import evaluate
from tfrio.conditions.parser import parse
from tfrio.tools.choice import Choice

TABLE = pa.table(
    {
        "id": [0, 1, 2, 3],
        "x": pa.array([0.1, 2.5, float("nan"), None], pa.float32()),
        "half": np.array([0.1, 1, 2, 3], np.float16),
        "city": ["Oslo", "it's", "", None],
        "raw": [b"a", b"\xff", b"", None],
        "on": [True, False, True, None],
        "ids": [[], [1], [1, 2], None],
        "day": [datetime.date(2024, 3, n) for n in (1, 2, 3, 4)],
        "at": pa.array([0, 1, 3600 * 10**9, None], pa.timestamp("ns", "Europe/Oslo")),
        "clock": [datetime.time(n) for n in (1, 2, 3, 4)],
        "odd `name`": [1, 0, 0, 0],
        "user": [{"age": n} for n in (10, 20, 30, 40)],
    }
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(source, **options):
    tfrio.convert(source, "out.tfrecord", mode="overwrite", **options)
    return plain(tfrio.read("out.tfrecord").to_numpy())


@pytest.fixture(scope="module", params=["t.tfrecord", "t.parquet"])
def source(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("source") / request.param
    (tfrio.write if path.suffix == ".tfrecord" else pq.write_table)(TABLE, path)
    return path


CONDITIONS = {
    "id == 1 or id = 2 and on": [1, 2],
    "(id == 1 or id = 2) AND NOT on": [1],
    "not id <> 1": [1],
    "0 < id <= 2": [1, 2],
    "id in (0, 3, 9)": [0, 3],
    "x == 0.1 and half == .1": [0],
    "x != 2.5": [0, 2],
    "not x > 1": [0, 2],
    "x is nan or x is null": [2, 3],
    "x < 1e999 and x > id": [0, 1],
    "city == 'it''s' or city == \"\"": [1, 2],
    "city not in ['Oslo']": [1, 2],
    "raw == 'a' or raw == '\udcff'": [0, 1],
    "on == false": [1],
    "on = 1": [0, 2],
    "len(ids) >= 1 and len(city) < 4": [2],
    "ids is not null": [0, 1, 2],
    "day > 2024-03-02": [2, 3],
    "day <= '2024-03-02 12:00'": [0, 1],
    "at == '1970-01-01T00:00:00.000000001'": [1],
    "at == 1970-01-01T02:00+01:00": [2],
    "clock < '02:30'": [0, 1],
    "`odd ``name``` > 0": [0],
    "user/age > 25": [2, 3],
    "id > 99": [],
    " or ".join(["id=1"] * 1200): [1],
}


@pytest.mark.parametrize("where", CONDITIONS, ids=range(len(CONDITIONS)))
def test_conditions(source, where):
    assert converted(source, where=where, columns="id") == {"id": CONDITIONS[where]}


MISTAKES = {
    "": "needs a feature or a value, but has the end",
    "id >": "but has the end",
    "id > 1 && on": "'&' at character 8",
    "city == 'Oslo": "never closed",
    "city == Oslo": "names 'Oslo'.*Put text in quotes",
    "city == 5": "put the value in quotes",
    "id == '5'": "with the text '5'",
    "id == city": "compares 'id'",
    "x == null": "is null",
    "'id' == 1": "a feature on one side",
    "ids > 1": "holds several",
    "len(id) > 1": "takes a list or text",
    "id": "must compare it",
    "day > '03/04/2024'": "write it as 2024-03-31",
    "open('made', 'w')": "but has '\\('",
    "id == 1e99999999": "but has '1'",
    "(" * 60 + "on" + ")" * 60: "nested",
    "not " * 3000 + "on": "longer than",
}


@pytest.mark.parametrize("where", MISTAKES, ids=range(len(MISTAKES)))
def test_mistakes(source, where):
    with pytest.raises(ValueError, match=MISTAKES[where]):
        converted(source, where=where)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_integers_are_compared_exactly_with_any_number(dtype):
    low, high = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    values = [low, low + 1, 2, 3, high - 1, high]
    batch = pa.record_batch({"n": pa.array([*values, None], dtype)})
    signs = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
    for text in (f"{n}{part}" for n in (low - 1, low, 2, high, high + 1) for part in ("", ".5")):
        for sign, name in signs.items():
            where = to_expression(parse(f"n {sign} {text}"), {"n": batch[0].type}, {})
            mask = evaluate(where, batch).to_pylist()
            assert mask == [*(getattr(operator, name)(v, Fraction(text)) for v in values), None]


def test_a_number_is_rounded_as_a_bfloat16_feature_was():
    tfrio.write({"x": np.array([0.1, 0.2], ml_dtypes.bfloat16), "id": [0, 1]}, "b.tfrecord")
    assert converted("b.tfrecord", where="x == 0.1", columns="id") == {"id": [0]}


def test_class_names_decimals_and_dictionaries():
    label = tfrio.Feature("int64", class_names=["cat", "dog"])
    tfrio.write({"label": [1, 0, 1]}, "c.tfrecord", schema={"label": label})
    assert converted("c.tfrecord", where="label == 'dog'") == {"label": [1, 1]}
    with pytest.raises(tfrio.SchemaError, match="none of its classes"):
        converted("c.tfrecord", where="label == 'cow'")
    price = [decimal.Decimal("1.10"), decimal.Decimal("2.20")]
    pq.write_table(pa.table({"p": price, "k": pa.array(["a", "b"]).dictionary_encode()}), "d.pq")
    assert converted("d.pq", where="p == 1.1 and k < 'b'", drop="p") == {"k": ["a"]}


@pytest.fixture(params=["csv", "jsonl", "parquet", "npz", "tfrecord", "tfrecord.gz"])
def numbers(request):
    """Two files that together hold the ids up to 200."""
    kind = request.param
    for part, ids in enumerate(np.arange(200).reshape(2, 100)):
        data = {"id": ids, "rest": ids % 4, "twice": ids * 2}
        if kind == "npz":
            np.savez(f"in{part}.npz", **data)
        else:
            tfrio.write(data, f"_{part}.tfrecord")
            tfrio.convert(f"_{part}.tfrecord", f"in{part}.{kind}")
    return [f"in0.{kind}", f"in1.{kind}"]


def test_they_apply_in_order_and_alike_for_every_format(numbers):
    tfrio.write({"id": np.arange(1, 200, 4)}, "passing.tfrecord")
    sample = tfrio.read("passing.tfrecord").sample(0.6, seed=3).to_numpy()["id"].tolist()
    options = {"where": "rest == 1", "sample_fraction": 0.6, "seed": 3, "limit": 25, "drop": "rest"}
    options["rename"] = {"id": "key"}
    expected = {"key": sample[:25], "twice": [2 * n for n in sample[:25]]}
    assert converted(numbers, shards=3, **options) == expected
    assert converted(numbers, limit=0) == {"id": [], "rest": [], "twice": []}
    assert converted(numbers, limit=999, where="id > 197")["twice"] == [396, 398]
    if "tfrecord" in numbers[0]:
        tfrio.convert(numbers, "out.parquet", **options)
        assert pq.read_table("out.parquet").to_pydict() == expected


def test_any_input_can_be_shuffled(numbers):
    mixed = converted(numbers, shuffle=True, shards=2)
    assert sorted(mixed["id"]) == list(range(200)) != mixed["id"]
    assert mixed["twice"] == [2 * n for n in mixed["id"]]
    assert mixed == converted(numbers, shuffle=True) != converted(numbers, shuffle=True, seed=1)
    if "tfrecord" in numbers[0]:
        tfrio.convert(numbers, "out.parquet", shuffle=True, where="rest == 0")
        ids = pq.read_table("out.parquet")["id"].to_pylist()
        assert sorted(ids) == list(range(0, 200, 4)) != ids


def test_a_resume_needs_the_same_choice(numbers):
    def fragile(ids):
        if is_broken and np.asarray(ids).max() > 150:
            raise RuntimeError("stop")
        return ids

    options = {"shards": 5, "workers": 1, "transform": {"id": fragile}, "mode": "resume"}
    is_broken = True
    with pytest.raises(RuntimeError):
        tfrio.convert(numbers, "out.tfrecord", where="rest == 1", **options)
    is_broken = False
    with pytest.raises((ValueError, tfrio.TfrioError), match="how they are read"):
        tfrio.convert(numbers, "out.tfrecord", where="rest == 2", **options)
    tfrio.convert(numbers, "out.tfrecord", where="rest == 1", **options)
    assert column("out.tfrecord") == list(range(1, 200, 4))


def test_a_choice_is_identified_as_release_0_2_did_for_an_interrupted_conversion():
    assert repr(Choice.of("not len(a) > 1", 0.5, 3, 2)) == (
        "Choice(where=Logic(operator='not', terms=(Test(left=Name(name='a', is_length=True), "
        "operator='>', right=Fraction(1, 1)),)), fraction=0.5, limit=3, seed=2)"
    )


def test_class_folders():
    for name in ("a/1", "a/2", "b/3"):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).write_text(name)
    found = converted("pets", where="class_name == 'a'", drop=["path", "class_name"], shuffle=False)
    assert found == {"data": [b"a/1", b"a/2"], "label": [0, 0]}


def test_drop(source):
    assert "user/age" not in converted(source, drop="user")
    assert "id" not in converted(source, drop="x", sidecar="id")
    with pytest.raises(tfrio.SchemaError, match="drop names 'nope'"):
        converted(source, drop="nope")
    with pytest.raises(ValueError, match="neither columns"):
        converted(source, drop="x", columns="id")


def test_drop_in_text_files():
    Path("a.csv").write_text("id,day\n1,03/04/2024\n")  # ambiguous, were it kept
    Path("b.csv").write_text("id,extra\n2,5\n")
    assert converted(["a.csv", "b.csv"], drop="day") == {"id": [1, 2], "extra": [None, 5]}
    Path("c.jsonl").write_text(json.dumps({"id": 1, "user": {"name": "Ann", "age": 5}}))
    assert converted("c.jsonl", drop="user/name") == {"id": [1], "user/age": [5]}
