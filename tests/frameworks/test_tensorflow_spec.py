"""`Schema.from_tf`: what is written with it parses with the spec that it came from."""

import numpy as np
import pytest
import tensorflow as tf

import tfrio
from tfrio import Feature, Schema, SchemaError

pytestmark = pytest.mark.framework
Fixed, Steps, Var = tf.io.FixedLenFeature, tf.io.FixedLenSequenceFeature, tf.io.VarLenFeature


def test_an_example():
    spec = {
        "label": Fixed([], tf.float32),
        "grid": Fixed(tf.TensorShape([2, 2]), tf.int64, [1, 2, 3, 4]),
        "name": Fixed((), tf.string, "x\0"),
        "tags": Var(tf.string),
        "boxes": Steps([2], tf.float32, allow_missing=True, default_value=-1),
        "renamed": tf.io.RaggedFeature(tf.int64, value_key="ids"),
        "mfcc": Fixed([], tf.string),
    }
    schema = Schema.from_tf(spec, overrides={"mfcc": Feature("float64", encoding="raw")})
    assert schema == {
        "label": Feature("float32", ()),
        "grid": Feature("int64", (2, 2), default=[[1, 2], [3, 4]]),
        "name": Feature("bytes", (), default=b"x\0"),
        "tags": Feature("bytes", (None,)),
        "boxes": Feature("float32", (None, 2)),
        "ids": Feature("int64", (None,)),
        "mfcc": Feature("float64", encoding="raw"),
    }
    assert [name for name in schema if schema[name].nullable] == ["tags", "boxes", "ids"]
    record = {"label": 1, "tags": ["a"], "boxes": [[1, 2]], "ids": [7.0], "mfcc": [0.1, 2]}
    record |= {"grid": None, "name": "é"}
    (payload,) = tfrio.encode([record], schema=schema).to_pylist()
    parsed = tf.io.parse_single_example(payload, spec)
    assert parsed["label"] == 1.0 and parsed["name"] == "é"
    assert parsed["grid"].numpy().tolist() == [[1, 2], [3, 4]]
    assert parsed["boxes"].numpy().tolist() == [[1, 2]]
    assert parsed["renamed"].numpy().tolist() == [7]
    assert tf.io.decode_raw(parsed["mfcc"], tf.float64).numpy().tolist() == [0.1, 2]


def test_a_sequence_example():
    context = {"id": Fixed([], tf.int64)}
    lists = {"xy": Steps([2], tf.float32), "words": Var(tf.string), "t": Steps([], tf.string, True)}
    schema = Schema.from_tf(context, lists, {"t": Feature("int16", encoding="raw")})
    assert schema["xy"] == Feature("float32", (2,), sequence=True)
    assert [name for name in schema if schema[name].nullable] == ["words", "t"]
    record = {"id": 3, "xy": [[1, 2], [3, 4]], "words": [["a"], ["b", "c"]], "t": [[5, 6]]}
    (payload,) = tfrio.encode([record], schema=schema).to_pylist()
    _, steps = tf.io.parse_single_sequence_example(payload, context, lists)
    assert steps["xy"].numpy().tolist() == record["xy"]
    assert steps["words"].values.numpy().tolist() == [b"a", b"b", b"c"]
    assert tf.io.decode_raw(steps["t"], tf.int16).numpy().tolist() == [[5, 6]]
    assert list(Schema.from_tf(None, lists)) == list(lists)


@pytest.mark.parametrize(
    ("spec", "override", "expected"),
    [
        (Fixed([], tf.string, ""), "string", Feature("string", (), default=b"")),
        (Fixed([], tf.string, ""), "tensor", Feature(encoding="tensor", nullable=True)),
        (Fixed([], tf.int64), Feature(class_names=["a"]), Feature(int, (), class_names=["a"])),
        (
            Fixed([2], tf.int64, np.arange(2)),
            Feature("uint8", (1, 2)),
            Feature("uint8", (1, 2), default=[[0, 1]]),
        ),
        (Var(tf.float32), Feature(shape=(None, 4)), Feature(float, (None, 4), nullable=True)),
    ],
)
def test_an_override_is_completed_from_the_spec(spec, override, expected):
    assert repr(Schema.from_tf({"a": spec}, overrides={"a": override})["a"]) == repr(expected)


@pytest.mark.parametrize(
    ("spec", "override", "message"),
    [
        (tf.io.SparseFeature("i", "v", tf.int64, 9), None, "SparseFeature joins several"),
        (
            tf.io.RaggedFeature(tf.int64, partitions=[tf.io.RaggedFeature.RowLengths("n")]),
            None,
            "partitioned RaggedFeature",
        ),
        (Steps([], tf.int64), None, "sequence_features="),
        (Fixed([], tf.float64), None, "only int64, float32 and string, not float64"),
        (Fixed([None], tf.int64), None, "every length"),
        (Fixed([2], tf.int64, [1, 2, 3]), None, "reshape"),
        (Fixed([], tf.int64, "a"), None, "convert"),
        ("int64", None, "expected a tf.io"),
        (Fixed([], tf.int64), "float32", "is stored as float32"),
        (Fixed([], tf.float32), "raw", "is stored as bytes"),
        (Fixed([2], tf.string), "raw", "another number of values"),
        (Fixed([2], tf.int64), Feature(shape=(None, 2)), "another number of values"),
        (Steps([2], tf.int64, True), Feature(shape=(3,)), "another number of values"),
        (Fixed([], tf.int64), Feature(default=0), "lets a record lack"),
        (Fixed([], tf.int64), Feature(sequence=True), "is a feature list"),
        (Fixed([], tf.int64, -1), "uint8", "default -1 does not fit"),
    ],
)
def test_refusals_name_the_feature(spec, override, message):
    with pytest.raises(SchemaError, match=f"feature 'a'.*{message}"):
        Schema.from_tf({"a": spec}, overrides=override and {"a": override})


def test_refusals_of_the_whole_spec():
    with pytest.raises(SchemaError, match="overrides names 'b'"):
        Schema.from_tf({"a": Var(tf.int64)}, overrides={"b": "raw"})
    with pytest.raises(SchemaError, match="twice"):
        Schema.from_tf({"a": Var(tf.int64)}, {"a": Var(tf.int64)})
    with pytest.raises(SchemaError, match="expected a tf.io FixedLenSequenceFeature, Var"):
        Schema.from_tf({}, {"a": Fixed([], tf.int64)})
    with pytest.raises(TypeError, match="a spec maps names"):
        Schema.from_tf([Var(tf.int64)])
