"""`rename`, `strict`, and the forms that a transform may take."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import column, contents, plain

import tfrio
from tfrio import Feature, SchemaError

FRAME = pd.DataFrame({"id": [1, 2, 3], "label_col": [0, 1, 0], "word": ["a", "B", "c"]})


def written(data, path, **options):
    tfrio.write(data, path, mode="overwrite", **options)
    return plain(tfrio.read(path).to_numpy())


def test_rename_comes_between_transform_and_columns(path):
    found = written(
        FRAME,
        path,
        transform={"label_col": lambda labels: labels + 1},
        rename={"label_col": "label"},
        columns=["label"],
        schema={"label": "float32"},
    )
    assert repr(found) == "{'label': [1.0, 2.0, 1.0]}"
    options = {"transform": lambda df: {"new": df.id}, "rename": {"new": "newer"}}
    assert written(FRAME, path, **options) == {"newer": [1, 2, 3]}
    swapped = written({"a": [1], "b": [2]}, path, rename={"a": "b", "b": "a"})
    assert swapped == {"a": [2], "b": [1]}


@pytest.mark.parametrize("kind", [list, pa.Table.from_pylist])
def test_structs_and_their_fields_are_renamed(path, kind):
    data = kind([{"s": {"a": 1, "b": 2}, "n": 3}])
    assert written(data, path, rename={"s": "t"}) == {"t/a": [1], "t/b": [2], "n": [3]}
    assert written(data, path, rename={"s/a": "a"}, columns="a") == {"a": [1]}
    assert written(data, path, rename={"s": "t", "s/b": "b"}, columns="t") == {"t/a": [1]}


def test_sidecars_and_split_keys_keep_their_old_names(tmp_path):
    options = {"split": tfrio.Split({"all": 1}, by="word"), "sidecar": ["id", "word"]}
    rename = {"label_col": "id", "word": "text"}
    tfrio.write(FRAME, tmp_path / "{split}.tfrecord", rename=rename, **options)
    assert plain(tfrio.read(tmp_path / "all.tfrecord").to_numpy()) == {
        "id": [0, 1, 0],
        "text": ["a", "B", "c"],
    }
    assert pd.read_parquet(tmp_path / "sidecar").equals(FRAME[["id", "word"]])


@pytest.mark.parametrize("data", [FRAME, FRAME[:0], FRAME.to_dict("records")])
def test_a_bad_rename_writes_nothing(path, data):
    with pytest.raises(SchemaError, match="rename names 'lable_col'"):
        tfrio.write(data, path, rename={"lable_col": "label"})
    with pytest.raises(SchemaError, match=r"feature 'id'.*rename gives two columns this name"):
        tfrio.write(data, path, rename={"label_col": "id"})
    with pytest.raises(TypeError, match="rename must map"):
        tfrio.write(data, path, rename={"id": 3})
    assert not list(path.parent.iterdir())


def test_a_renamed_feature_of_a_dataset_keeps_its_encoding(path, tmp_path):
    tfrio.write({"t": [1700000001.5]}, path, schema={"t": "raw"})
    copy = tmp_path / "copy.tfrecord"
    assert written(tfrio.read(path), copy, rename={"t": "u"}) == {"u": [1700000001.5]}
    tfrio.convert(path, copy, rename={"t": "v"}, columns="v", mode="overwrite")
    assert tfrio.read(copy).schema == {"v": Feature("float64", (), encoding="raw")}


def test_a_transform_may_be_a_list_or_a_path(path, tmp_path):
    tfrio.StringLookup(vocabulary=["a", "b"]).save(tmp_path / "words.json")
    steps = [lambda words: words.str.lower(), tmp_path / "words.json", lambda ids: ids * 10]
    assert written(FRAME, path, transform={"word": steps})["word"] == [10, 20, 0]
    saved = str(tmp_path / "words.json")
    assert written(FRAME.to_dict("records"), path, transform={"word": saved})["word"] == [1, 0, 0]


def test_a_random_transform_follows_the_seed(tmp_path):
    def noise(name, **options):
        transform = {"x": lambda x, rng: rng.random(len(x))}
        data = {"x": np.zeros(100)}
        return tfrio.write(data, tmp_path / name, transform=transform, shards=2, **options)

    first, second = contents(noise("a", workers=1))
    assert first != second
    assert contents(noise("b", workers=3)) == [first, second] != contents(noise("c", seed=1))
    own = tfrio.encode({"x": [1]}, transform={"x": lambda x, rng=7: [rng]})
    assert own == tfrio.encode({"x": [7]})


CONTRACT = {
    "id": Feature("int64", ()),
    "x": Feature("float32", (2,)),
    "note": Feature("bytes", (), default=b""),
    "tags": Feature("int64", (None,), nullable=True),
}
GOOD = {"id": 1, "x": [1, 2], "note": "n", "tags": [3]}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (GOOD | {"id": None}, "'id', row 1500: strict=True, but the value is null"),
        ({"id": 1}, "'x', row 1500: strict=True, but the value is"),
        (GOOD | {"extra": 1}, "'extra', row 1500: strict=True, and the schema has no such"),
        (GOOD | {"id": 0.5}, "'id', row 1500: 0.5 does not fit int64"),
        (GOOD | {"id": "1"}, "'id', row 1500: expected int64"),
        (GOOD | {"id": []}, r"'id', row 1500: expected the shape \(\)"),
        (GOOD | {"x": [1, 2, 3]}, r"'x', row 1500: expected the shape \(2,\)"),
    ],
)
def test_strict_names_the_feature_and_the_row(path, bad, message):
    with pytest.raises(SchemaError, match=message):
        tfrio.write([GOOD] * 1500 + [bad], path, schema=CONTRACT, strict=True)
    assert not list(path.parent.iterdir())


def test_strict_allows_the_nulls_that_the_schema_does(path):
    options = {"schema": CONTRACT, "strict": True}
    found = written([{"id": 1.0, "x": [1, 2], "note": None}], path, **options)
    assert found == {"id": [1], "x": [[1, 2]], "note": [b""], "tags": [None]}
    table = pd.DataFrame([GOOD | {"extra": 1}])
    assert "extra" not in written(table, path, columns=list(CONTRACT), **options)
    assert set(written(table, path, sidecar=["extra", "id"], **options)) == set(CONTRACT)
    assert tfrio.write([], path.parent / "none", **options).schema == CONTRACT


def test_strict_gives_a_struct_s_empty_lists_to_its_fields(path):
    schema = {"boxes/label": Feature("int64", (None,))}
    records = [{"boxes": []}, {"boxes": [{"label": 3}]}]
    assert written(records, path, schema=schema, strict=True) == {"boxes/label": [[], [3]]}
    assert written(records[:1], path, schema=schema, strict=True) == {"boxes/label": [[]]}


@pytest.mark.parametrize("call", ["write", "convert"])
def test_strict_overrules_what_a_dataset_brings(path, tmp_path, call):
    def copy(schema):
        source = tfrio.read(path) if call == "write" else path
        getattr(tfrio, call)(source, tmp_path / "b.tfrecord", schema=schema, strict=True)

    tfrio.write({"t": [1.5], "id": [1]}, path, schema={"t": "raw"})
    contract = {"t": Feature("float32", ()), "id": Feature("int64", ())}
    with pytest.raises(SchemaError, match=r"'id', row 0.*no such feature"):
        copy({"t": contract["t"]})
    copy(contract)
    assert tfrio.read(tmp_path / "b.tfrecord").schema == contract
    assert column(tmp_path / "b.tfrecord", "t", manifest=False) == [1.5]


def test_strict_refuses_what_it_cannot_check(path):
    with pytest.raises(ValueError, match="give that too"):
        tfrio.write([GOOD], path, strict=True)
    with pytest.raises(SchemaError, match="needs the feature 'x', which columns= leaves out"):
        tfrio.encode([GOOD], schema=CONTRACT, strict=True, columns="id")
    with pytest.raises(SchemaError, match="already serialized"):
        tfrio.write([b""], path, schema=CONTRACT, strict=True)
