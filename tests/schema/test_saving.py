"""`Schema.save` and `Schema.load`."""

import json

import numpy as np
import pytest

from tfrio import Feature, Schema
from tfrio.schema.feature import schema_to_json

# Every later release must open this. Never edit it.
VERSION_1 = """{"format": "tfrio.schema", "version": 1, "features": [
    {"name": "é", "dtype": "float64", "shape": [null, 2], "encoding": "raw", "nullable": true},
    {"name": "steps", "dtype": "string", "shape": [], "sequence": true},
    {"name": "label", "dtype": "int8", "shape": [], "default": -1, "class_names": ["a", "b"]},
    {"name": "blob", "dtype": "bytes", "shape": null, "default": {"hex": "ff00"}},
    {"name": "day", "dtype": "datetime64[D]", "shape": [],
     "default": {"time": "datetime64[D]", "count": 1}},
    {"name": "open", "dtype": null, "shape": null, "default": {"float": "inf"}}]}"""
SCHEMA = Schema(
    {
        "é": Feature("float64", (None, 2), encoding="raw", nullable=True),
        "steps": Feature("string", (), sequence=True),
        "label": Feature("int8", (), default=-1, class_names=["a", "b"]),
        "blob": Feature("bytes", default=b"\xff\0"),
        "day": Feature("date", (), default=np.datetime64("1970-01-02")),
        "open": Feature(default=np.inf),
    }
)


def test_version_1_is_read_and_written(tmp_path):
    (tmp_path / "old.json").write_text(VERSION_1, "utf-8")
    assert repr(Schema.load(tmp_path / "old.json")) == repr(SCHEMA)
    SCHEMA.save(tmp_path / "old.json")
    assert json.loads((tmp_path / "old.json").read_bytes()) == json.loads(VERSION_1)


@pytest.mark.parametrize("schema", [SCHEMA, Schema()])
def test_round_trips(tmp_path, schema):
    for path in tmp_path / "new" / "schema.json", "memory://schemas/schema.json":
        schema.save(path)
        assert schema_to_json(Schema.load(path)) == schema_to_json(schema)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2.*upgrade tfrio"),
        ({"version": None}, "damaged"),
        ({"format": "tfrio.vocabulary"}, "not written by Schema.save"),
        ({"features": None}, "malformed"),
        ({"features": [{"name": "a", "dtype": "int7", "shape": []}]}, "unknown dtype 'int7'"),
    ],
)
def test_unusable_files_are_named(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(VERSION_1) | change))
    with pytest.raises(ValueError, match=f"bad.json.*{message}"):
        Schema.load(tmp_path / "bad.json")
