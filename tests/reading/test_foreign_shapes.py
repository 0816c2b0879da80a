"""Shapes in `read(schema=)`: bare tuples, open axes, groups and patterns."""

import numpy as np
import pytest

import tfrio
from tfrio import Feature

VALUES = np.arange(36, dtype="float32").reshape(3, 12)


@pytest.fixture(params=[True, False], ids=["manifest", "foreign"])
def read(request, path):
    data = {"B1": VALUES, "B2": VALUES + 1, "obs/a": VALUES, "obs/b": VALUES, "id": range(3)}
    tfrio.write(data, path, manifest=request.param)
    return lambda schema, **options: tfrio.read(path, schema=schema, **options)


def shapes(ds):
    """Each feature's shape, which must be the same however the records are read."""
    batches = next(iter(ds.batches(3))), ds[[0, 1, 2]], ds.to_numpy()
    found = [{name: value.shape[1:] for name, value in batch.items()} for batch in batches]
    assert found[0] == found[1] == found[2] == {n: f.shape for n, f in ds.schema.items()}
    return {name: shape for name, shape in found[0].items() if shape not in ((), (12,))}


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"B1": (3, 4)}, {"B1": (3, 4)}),
        ({"B1": (2, -1), "B2": (2, None, 3)}, {"B1": (2, 6), "B2": (2, 2, 3)}),
        ({"B1": Feature("float64", (4, -1))}, {"B1": (4, 3)}),
        ({"B*": (3, 4)}, {"B1": (3, 4), "B2": (3, 4)}),
        ({"B[2-9]": (3, -1)}, {"B2": (3, 4)}),
        ({"B2": (6, 2), "B?": (3, 4)}, {"B1": (3, 4), "B2": (6, 2)}),
        ({"obs": (2, -1)}, {"obs/a": (2, 6), "obs/b": (2, 6)}),
        ({"obs": Feature("float32", (2, 6))}, {"obs/a": (2, 6), "obs/b": (2, 6)}),
    ],
)
def test_stated_shapes(read, schema, expected):
    ds = read(schema)
    assert shapes(ds) == expected and len(ds.schema) == 5
    assert ds[1]["B1"].ravel().tolist() == VALUES[1].tolist()
    decoded = tfrio.decode(list(ds.serialized()), schema=schema)
    assert decoded.select(list(ds.schema)).equals(ds.to_arrow())


def test_a_pattern_combines_with_a_name_and_with_columns(read):
    ds = read({"B*": (3, 4), "B1": "int16"}, columns=["B1"])
    assert dict(ds.schema) == {"B1": Feature("int16", (3, 4))}
    assert list(read({"B*": (3, 4)}, columns="id").schema) == ["id"]
    assert list(read({"obs": Feature("float32", (2, 6))}, columns="obs").schema) == [
        "obs/a",
        "obs/b",
    ]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"C*": (3, 4)}, r"'C\*', which the data does not have"),
        ({"C*": Feature("float32", (3, 4))}, r"'C\*', which the data does not have"),
        ({"B1": (5, -1)}, "12 values, which do not make the shape"),
        ({"B1": (-1, 2, -1)}, "only one dimension may vary"),
    ],
)
def test_a_shape_that_cannot_apply_is_refused(read, schema, message):
    with pytest.raises(tfrio.SchemaError, match=message):
        read(schema).to_numpy()


@pytest.mark.parametrize("manifest", [True, False])
def test_an_open_axis_may_differ_from_record_to_record(path, tmp_path, manifest):
    tfrio.write({"x": [[1, 2, 3, 4], None, [5, 6]]}, path, manifest=manifest)
    ds = tfrio.read(path, schema={"x": (2, -1)})
    expected = [[[1, 2], [3, 4]], None, [[5], [6]]]
    assert ds.to_arrow()["x"].to_pylist() == expected and ds[2]["x"].tolist() == expected[2]
    tfrio.write(ds, tmp_path / "copy/a.tfrecord")
    assert tfrio.read(tmp_path / "copy").to_arrow()["x"].to_pylist() == expected
    with pytest.raises(tfrio.SchemaError, match="record 2 .*2 values do not make the shape"):
        tfrio.read(path, schema={"x": (4, -1)}).to_numpy()


def test_a_pattern_gives_an_encoding_also_to_a_late_feature(tmp_path):
    for number in range(20):
        data = {f"B{number // 19}": np.ones((1, 2, 3), "uint16")}
        tfrio.write(
            data, tmp_path / f"{number}.tfrecord", schema=dict.fromkeys(data, "raw"), manifest=False
        )
    ds = tfrio.read(tmp_path, schema={"B*": Feature("uint16", (2, -1), encoding="raw")})
    assert ds.to_numpy()["B1"][19].tolist() == [[1] * 3] * 2


def test_a_feature_is_not_the_group_of_its_own_name(path):
    tfrio.write({"image": VALUES, "image/height": [3] * 3}, path, manifest=False)
    assert shapes(tfrio.read(path, schema={"image": (3, 4)})) == {"image": (3, 4)}


def test_writing_takes_a_tuple_but_no_open_axis(path):
    with pytest.raises(tfrio.SchemaError, match="only the first dimension may vary"):
        tfrio.write({"x": VALUES.reshape(3, 2, 6)}, path, schema={"x": (2, -1)})
    result = tfrio.write({"x": VALUES.reshape(3, 2, 6)}, path, schema={"x": (2, 6)})
    assert result.schema["x"].shape == (2, 6)
