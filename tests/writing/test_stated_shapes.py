"""A stated shape folds flat values, and never flattens an array."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tfrio
from tfrio import Feature, SchemaError

ENCODED = [(None, "int64"), *((e, d) for e in ("raw", "tensor") for d in ("int64", "complex64"))]


@pytest.mark.parametrize("shape", [(None,), (6,)])
@pytest.mark.parametrize(("encoding", "dtype"), ENCODED)
def test_a_matrix_is_not_flattened(encoding, dtype, shape):
    matrix = np.ones((2, 3), dtype)
    for data in ([{"x": matrix}], [{"x": matrix.tolist()}], {"x": matrix[None]}):
        with pytest.raises(SchemaError, match=r"expected the shape .* got \(2, 3\)"):
            tfrio.encode(data, schema={"x": Feature(shape=shape, encoding=encoding)})
    steps = Feature(shape=shape, encoding=encoding, sequence=True)
    with pytest.raises(SchemaError, match=r"got \(2, 3\)"):
        tfrio.encode([{"x": matrix[None]}], schema={"x": steps})


def test_only_the_row_that_is_a_matrix_is_refused():
    column = pa.array([[[1, 2]], None, [], [[1, 2], [3, 4]]], pa.list_(pa.list_(pa.int8(), 2)))
    schema = {"x": Feature(shape=(None,))}
    assert len(tfrio.encode({"x": column[:3]}, schema=schema)) == 3
    with pytest.raises(SchemaError, match="row 3"):
        tfrio.encode({"x": column}, schema=schema)


def test_empty_lists_take_the_rank_of_a_shape_that_varies():
    schema = {"x": Feature("int64", (None, None), encoding="tensor", default=[])}
    empty = tfrio.encode({"x": np.zeros((2, 0, 0), np.int64)}, schema=schema)
    assert tfrio.encode({"x": np.zeros((2, 0), np.int64)}, schema=schema) == empty
    records = tfrio.encode({"x": [[[1, 2]], None]}, schema=schema)
    assert tfrio.decode(records, schema=schema)["x"].to_pylist() == [[[1, 2]], []]


def test_categories_that_arrow_lacks_are_stored_as_their_values():
    values, schema = [1j, 2j, 1j], {"x": "raw"}
    expected = tfrio.encode({"x": values}, schema=schema)
    assert tfrio.encode({"x": pd.Series(values, dtype="category")}, schema=schema) == expected
