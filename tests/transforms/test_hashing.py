"""`Hashing` gives the ids of the Keras layer."""

import json
import pickle

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf
import tf_keras

import tfrio
from tfrio import Feature, Hashing, SchemaError, from_keras

pytestmark = pytest.mark.framework

RNG = np.random.default_rng(0)
# FarmHash takes another path at 4, 8, 17, 33 and 65 bytes, and for each further 64.
STRINGS = [b"", b"mask", b"0", "é".encode(), *(RNG.bytes(size) for size in [*range(200), 5000])]
INTEGERS = [0, -1, 7, 2**63 - 1, -(2**63), *RNG.integers(-(2**40), 2**40, 50).tolist()]


@pytest.mark.parametrize("framework", [keras, tf_keras], ids=["keras3", "keras2"])
@pytest.mark.parametrize("salt", [None, 133, [1, 2], [-5, 2**62]])
@pytest.mark.parametrize(
    ("column", "mask"),
    [(STRINGS, None), (STRINGS, ""), (STRINGS, "mask"), (INTEGERS, None), (INTEGERS, -1)],
    ids=["strings", "empty mask", "mask", "integers", "integer mask"],
)
def test_ids_are_those_of_keras(framework, salt, column, mask):
    for bins in 1, 2, 1000, 2**40 + 1:
        layer = framework.layers.Hashing(bins, mask_value=mask, salt=salt)
        expected = layer(tf.constant(column)).numpy().tolist()
        config = json.loads(json.dumps(layer.get_config()))
        for ours in Hashing(bins, mask, salt), from_keras(layer), from_keras(config):
            assert pickle.loads(pickle.dumps(ours))(column).tolist() == expected


def test_shapes_and_nulls():
    hashing = Hashing(1000)
    a, b, seven = hashing(["a", "b", "7"]).tolist()
    assert hashing(pd.Series(["a", None, "b"], dtype="category")).tolist() == [a, None, b]
    assert hashing([np.nan, "a"]).tolist() == [None, a]
    assert hashing(pd.Series([np.nan])).tolist() == [None]
    assert hashing([["a", "b"], None, ["b", "a"]]).to_list() == [[a, b], None, [b, a]]
    assert hashing(np.array([["a", "b"]] * 2).T).tolist() == [[a, a], [b, b]]
    assert hashing(pa.array([7, None], pa.uint8())).tolist() == [seven, None]
    assert hashing([7.0]).tolist() == [seven]
    assert hashing([]).shape == (0,)


def test_threads_change_nothing(monkeypatch):
    expected = [Hashing(99)(column).tolist() for column in (STRINGS, INTEGERS)]
    monkeypatch.setattr("tfrio.transforms.values.SHARE_BYTES", 16)
    monkeypatch.setattr("tfrio.transforms.values.worker_count", lambda _: 5)
    assert [Hashing(99)(column).tolist() for column in (STRINGS, INTEGERS)] == expected


def test_when_writing(path):
    hashing = Hashing(50)
    data = {"site": ["a", None], "tags": [["a"], ["b", "c"]]}
    tfrio.write(data, path, transform=dict.fromkeys(data, hashing))
    dataset = tfrio.read(path)
    assert dataset.schema == {"site": Feature("int64", ()), "tags": Feature("int64", (None,))}
    assert dataset.to_numpy()["site"].tolist() == hashing(data["site"]).tolist()


def test_digest_tells_options_apart():
    options = [(5,), (6,), (5, "0"), (5, 0), (5, None, 0), (5, None, [0, 1])]
    assert len({Hashing(*each)._digest() for each in options}) == len(options)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Hashing(0), ValueError, "num_bins must be at least 1"),
        (lambda: Hashing(2.0), TypeError, "num_bins must be an integer"),
        (lambda: Hashing(2, 1.5), TypeError, "mask_value"),
        (lambda: Hashing(2, salt=[1, 2, 3]), ValueError, "one integer or two"),
        (lambda: Hashing(2, output_mode="one_hot"), ValueError, "only 'int'"),
        (lambda: Hashing(2)([1.0, 1.5]), SchemaError, "row 1: 1.5 is not a whole number"),
        (lambda: Hashing(2)(["a", 1]), SchemaError, "row 1: expected a string"),
        (lambda: Hashing(2, "")([1]), SchemaError, "row 0: expected a string"),
        (lambda: Hashing(2, 0)(["0"]), SchemaError, "row 0: expected an integer"),
        (
            lambda: from_keras(keras.layers.Hashing(2), vocabulary=["a"]),
            ValueError,
            "no vocabulary",
        ),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()
