"""A view's identity, which a saved state holds, differs exactly when its choice of records does."""

import datetime
import json

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import tfrio
from tfrio.dataset.dataset import view_of

ID, WORD, TIME = pc.field("id"), pc.field("word"), pc.field("time")


@pytest.fixture
def identity(path):
    times = pa.array([1, 2], pa.timestamp("ns"))
    tfrio.write({"id": [1, 2], "word": ["a", "b"], "time": times}, path)
    return lambda test: json.dumps(view_of(tfrio.read(path).filter(test)).identity())


def test_other_expressions_have_other_identities(identity):
    middle = [*range(10), *range(1000, 1080), *range(90, 100)]
    moments = [pa.scalar(n, pa.timestamp("ns")) for n in (1, 2)]
    expressions = [
        *(ID.isin(ids) for ids in (range(100), middle)),
        *("x" * 500 + end + "x" * 500 == WORD for end in "ab"),
        *(moment < TIME for moment in (*moments, datetime.datetime(2020, 1, 1))),
        *(ID.cast(kind) > 1 for kind in ("int8", "float32")),
        *(ID > 1, ID >= 1, ID > 1.5, ~(ID > 1), WORD.is_null(), ID.is_null()),
    ]
    assert len(set(map(identity, expressions))) == len(expressions)


def test_the_order_of_a_set_does_not_matter(identity):
    assert identity(WORD.isin(["a", "b", "a"])) == identity(WORD.isin(["b", "a"]))


def test_an_integer_that_arrow_cannot_compare_with_a_float_names_the_cast(path):
    tfrio.write({"id": [16777217], "x": [0.5]}, path)
    with pytest.raises(tfrio.SchemaError, match="cast\\('float64'\\)"):
        len(tfrio.read(path).filter(pc.field("x") < ID))
    assert len(tfrio.read(path).filter(ID.cast("float64") > pc.field("x").cast("float64"))) == 1
