"""Types are inferred alike however the work is chunked."""

import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import column, contents, example, floats, frame, ints, strings

import tfrio
from tfrio import Feature, SchemaError
from tfrio.writing.encoding import encode
from tfrio.writing.inference import types
from tfrio.writing.sources import items
from tfrio.writing.sources import threads as threaded


def test_a_float_in_the_prefix_makes_the_feature_float(path):
    tfrio.write(({"v": v} for v in [1] * 999 + [1.5, 2]), path)
    assert path.read_bytes() == frame(*(example(v=floats(v)) for v in [1] * 999 + [1.5, 2]))
    with pytest.raises(SchemaError, match="'v', row 1000: expected int64.*schema="):
        tfrio.write(({"v": v} for v in [1] * 1000 + [1.5]), path, mode="overwrite")


def test_columns_in_memory_start_over_wider(path):
    values = [1] * 200_000 + [1.5]
    assert tfrio.write({"v": values}, path, shards=3).schema["v"] == Feature("float32", ())
    assert column(path, "v") == values


def test_lengths_nulls_and_keys_widen_at_any_time(path):
    records = [{"a": [1, 2], "b": 1, "c": np.int8(1)}] * 50_000 + [{"a": [3], "c": 300, "new": "x"}]
    schema = tfrio.write(iter(records), path).schema
    assert schema == {
        "a": Feature("int64", (None,)),
        "b": Feature("int64", ()),
        "c": Feature("int64", ()),
        "new": Feature("string", ()),
    }
    assert [feature.nullable for feature in schema.values()] == [False, True, False, True]
    assert tfrio.read(path).to_arrow().slice(50_000).to_pylist() == [{**records[-1], "b": None}]


def test_empty_lists_and_nulls_leave_the_kind_open(path):
    tfrio.write([{"v": []}, {"v": None}, {"v": np.array([])}, {"v": ["a"]}], path)
    empty = example(v=strings())
    assert path.read_bytes() == frame(empty, example(), empty, example(v=strings(b"a")))


def test_empty_lists_long_before_the_first_value_still_read_as_empty(path):
    values = [[], None] * 2000 + [[1.5], []]
    tfrio.write(({"v": v} for v in values), path)
    assert column(path, "v") == values
    assert list(tfrio.read(path).serialized())[-1] == example(v=floats())


def test_lists_that_are_always_empty(path):
    tfrio.write({"v": [[], []]}, path)
    assert path.read_bytes() == frame(example(v=ints()), example(v=ints()))


def test_a_typed_column_of_nulls_does_not_fix_the_kind(path):
    parts = [pa.table({"v": pa.nulls(2000, pa.string())}), pa.table({"v": [1]})]
    assert tfrio.write(parts, path).schema["v"].dtype == "int64"


@pytest.mark.parametrize(
    ("first", "second", "schema"),
    [
        (1, "a", {}),
        ("a", 1.5, {}),
        (np.datetime64(1, "s"), np.datetime64(1, "ms"), {}),
        (np.datetime64(1, "s"), 1, {}),
        (np.ones(2, "f4"), np.ones(2, "f8"), {"v": "raw"}),
        (np.ones((2, 3)), np.ones((2, 4)), {}),
    ],
)
@pytest.mark.parametrize("row", [1, 60_000])
def test_conflicts_name_the_row_and_the_cure(path, first, second, schema, row):
    with pytest.raises(SchemaError, match=f"'v', row {row}: .*schema="):
        tfrio.write(iter([{"v": first}] * row + [{"v": second}]), path, schema=schema)


numbers = st.sampled_from([0, 300, True, 0.5])
values = {
    "n": st.none() | numbers,
    "l": st.sampled_from([None, [], [], [], [1], [2, 3], [0.5], 7]),
    "t": st.sampled_from([None, None, [], [], ["a"], [b"b"]]),
    "o": st.sampled_from([None, [], [], [{"x": 1}], [{"x": 2, "y": "b"}]]),
    "s": st.sampled_from([None, [], [[]], [[], []], [[1], []], [[0.5]]]),
}


@settings(max_examples=300)
@given(
    st.lists(st.fixed_dictionaries({}, optional=values), max_size=12),
    st.integers(1, 8),
    st.sampled_from([{}, {"max_shard_records": 2}]),
)
@hypothesis.example([{"n": 0}, {"n": None, "s": [[1], []]}, {"s": [[0.5]], "n": 0.5}], 1, {})
def test_chunking_changes_nothing(records, prefix, options):
    def attempt(gather_bytes, workers):
        with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
            patch.setattr(items, "GATHER_BYTES", gather_bytes)
            patch.setattr(items, "ENOUGH_ROWS", 1)
            patch.setattr(threaded, "LIGHT_BYTES", 0)
            patch.setattr(encode, "PREFIX_RECORDS", prefix)
            patch.setattr(types, "PREFIX_RECORDS", prefix)
            schema = {"s": Feature(sequence=True)} if any("s" in r for r in records) else {}
            try:
                result = tfrio.write(
                    iter(records),
                    Path(folder, "a.tfrecord"),
                    schema=schema,
                    workers=workers,
                    **options,
                )
            except SchemaError as error:
                return str(error)
            table = tfrio.read(result.files).to_arrow()
            for name in set(table.column_names) & {"n", "l", "s"}:
                wrapped = [r.get(name) for r in records]
                if name == "l" and result.schema["l"].shape:
                    wrapped = [[7] if value == 7 else value for value in wrapped]
                assert table[name].to_pylist() == wrapped
            return contents(result), repr(result.schema), table.to_pylist()

    assert attempt(1, 1) == attempt(200, 3) == attempt(1 << 20, 1)
