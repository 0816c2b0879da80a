"""The names of a label's classes."""

import pickle

import pytest

import tfrio
from tfrio import Feature, Schema, SchemaError
from tfrio.schema.feature import schema_to_json


def test_they_survive_a_write_and_a_pickle(path):
    label = Feature(class_names=["cat", "dög"])
    tfrio.write({"label": [1, 0]}, path, schema={"label": label})
    stored = tfrio.read(path).schema["label"]
    assert stored.class_names == pickle.loads(pickle.dumps(stored)).class_names == ("cat", "dög")
    assert repr(stored) == "Feature('int64', (), class_names=('cat', 'dög'))"


def test_a_manifest_without_them_does_not_mention_them():
    assert schema_to_json(Schema({"a": "int64"})) == [
        {"name": "a", "dtype": "int64", "shape": None}
    ]


@pytest.mark.parametrize("names", ["cat", {"cat", "dog"}, [1], 3])
def test_refusals(names):
    with pytest.raises(SchemaError, match="class_names must be a list of str"):
        Feature(class_names=names)
