"""Arrow's rarer types give their values or a SchemaError, and unsound arrays give the error."""

import ctypes
import enum
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tfrio
from tfrio import SchemaError


def written(data, tmp_path, **options):
    tfrio.write(data, tmp_path / "t.tfrecord", mode="overwrite", **options)
    return tfrio.read(tmp_path / "t.tfrecord").to_arrow()


def runs(values):
    return pa.RunEndEncodedArray.from_arrays(pa.array([2, 3, 6], pa.int16()), values)


def coded(values):
    return pa.DictionaryArray.from_arrays(pa.array([0, 0, 1, 2, 2, 2], pa.int8()), values)


VALUES = {
    "int": (pa.array([7, None, 9]), [7, None, 9]),
    "view": (pa.array(["a", None, "b" * 20], pa.string_view()), ["a", None, "b" * 20]),
    "views": (pa.array([["a"], None, []], pa.list_(pa.string_view())), [["a"], None, []]),
    "bool8": (pa.array([2, None, 0], pa.int8()).view(pa.bool8()), [True, None, False]),
    "uuid": (
        pa.array([uuid.UUID(int=1).bytes, None, bytes(16)], pa.uuid()),
        [uuid.UUID(int=1).bytes, None, bytes(16)],
    ),
}
if hasattr(pa, "json_"):  # pyarrow 19
    VALUES["json"] = (pa.array(["1", None, "{}"], pa.json_(pa.string_view())), ["1", None, "{}"])


@pytest.mark.parametrize("layout", [runs, coded])
@pytest.mark.parametrize("name", VALUES)
def test_encoded_columns_give_their_values(tmp_path, name, layout):
    values, (a, b, c) = VALUES[name]
    array, expected = layout(values), [a, a, b, c, c, c]
    assert repr(written({"x": array}, tmp_path)["x"].to_pylist()) == repr(expected)
    assert written({"x": array[1:3]}, tmp_path)["x"].to_pylist() == expected[1:3]
    chunked = pa.chunked_array([array[:1], array[1:4], array[4:]])
    assert written(pa.table({"x": chunked}).to_reader(), tmp_path)["x"].to_pylist() == expected
    lists = pa.ListArray.from_arrays([0, 2, 2], array)
    assert written({"x": lists}, tmp_path)["x"].to_pylist() == [[a, a], []]
    struct = pa.StructArray.from_arrays([array], ["y"], mask=pa.array([True] + [False] * 5))
    assert written({"x": struct}, tmp_path)["x/y"].to_pylist() == [None, *expected[1:]]


def test_a_union_is_refused_by_name():
    union = pa.UnionArray.from_sparse(
        pa.array([0, 1, 0], pa.int8()), [pa.array([1, 2, 3]), pa.array(["a", "b", "c"])]
    )
    struct = pa.StructArray.from_arrays([union], ["y"], mask=pa.array([True, False, False]))
    for column in (union, runs(union), coded(union), struct, pa.chunked_array([union, union])):
        with pytest.raises(SchemaError, match=r"'x.*cannot store.*union"):
            tfrio.encode({"x": column})


def test_polars_integers_of_128_bits(tmp_path):
    frame = pl.DataFrame(
        {"x": [-5, None], "xs": [[1], [2, 3]], "big": [1, 2**100]},
        {"x": pl.Int128, "xs": pl.List(pl.Int128), "big": pl.Int128},
    )
    for data in (frame, frame.lazy()):
        table = written(data, tmp_path, columns=["x", "xs"])
        assert table.to_pydict() == {"x": [-5, None], "xs": [[1], [2, 3]]}
        with pytest.raises(SchemaError, match=r"'big', row 1.*64 bits"):
            tfrio.encode(data)


def unsound_struct():
    """A struct whose offset is applied to its field as well, as polars 1.34 exports a slice."""
    struct = pa.array([{"a": 1}, None, {"a": 3}, {"a": 4}])[2:]
    schema, array = (ctypes.c_int64 * 9)(), (ctypes.c_int64 * 10)()
    struct._export_to_c(ctypes.addressof(array), ctypes.addressof(schema))
    field = (ctypes.c_int64 * 3).from_address(ctypes.c_int64.from_address(array[6]).value)
    field[0], field[2] = 2, 2  # its length and its offset
    return pa.Array._import_from_c(ctypes.addressof(array), ctypes.addressof(schema))


def test_an_unsound_array_is_refused_if_it_is_used():
    columns = {"id": pa.array([1, 2]), "s": unsound_struct()}
    for data in (columns, [tfrio.Batch(columns)], {"s": pa.chunked_array([columns["s"]])}):
        with pytest.raises(SchemaError, match=r"'s'.*not valid.*polars"):
            tfrio.encode(data)
    assert len(tfrio.encode(columns, columns="id")) == 2


class Name(str, enum.Enum):  # noqa: UP042
    ID = "id"
    K = "k"


@pytest.mark.parametrize(
    "sequence",
    [
        np.array,
        pd.Index,
        pd.Series,
        pa.array,
        pl.Series,
        set,
        iter,
        lambda names: dict.fromkeys(names).keys(),
        lambda names: list(map(Name, names)),
    ],
)
def test_any_sequence_of_names_works(tmp_path, sequence):
    data = {"id": [1, 2], "k": [3, 4], "x": [5, 6]}
    assert written(data, tmp_path, sidecar=sequence(["id", "k"])).column_names == ["x"]
    assert written(data, tmp_path, columns=sequence(["id", "k"])).column_names == ["id", "k"]
    chosen = tfrio.read(tmp_path / "t.tfrecord", columns=sequence(["k"]))
    assert repr(list(chosen.schema)) == "['k']"
    assert repr(tfrio.Split({"a": 1.0}, by=sequence(["id", "k"])).by) == "('id', 'k')"
