"""JSON Lines."""

import datetime as dt
import io
import json
from unittest import mock

import pytest
from formats.text_reading import rows_of, scan
from hypothesis import given
from hypothesis import strategies as st
from support import gzipped

from tfrio.errors import SchemaError
from tfrio.formats.text import jsonl, streams
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.jsonl import read_jsonl


def read(*files, block=1 << 20, **more):
    files = [file.encode() if isinstance(file, str) else file for file in files]
    types, total, rows = ColumnTypes(), 0, []
    with mock.patch.object(streams, "BLOCK_BYTES", block):
        for file in files:
            types, count = scan(read_jsonl, io.BytesIO(file), "a.jsonl", known=types, **more)
            total += count
        for file in files:
            rows += rows_of(read_jsonl, io.BytesIO(file), "a.jsonl", types, **more)
    assert len(rows) == total
    return rows


TEXT = '{"a": 1, "b": {"c": ["é"]}}\n{"b": {"d": true}, "e": "2024-04-03"}\n'
ROWS = [
    {"a": 1, "b": {"c": ["é"], "d": None}, "e": None},
    {"a": None, "b": {"c": None, "d": True}, "e": "2024-04-03"},
]


@pytest.mark.parametrize("block", [16, 1 << 20])
@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.rstrip().encode("utf-8-sig"),
        TEXT.replace("\n", "\n\ufeff", 1).encode(),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n \r\n").encode(),
        gzipped(TEXT.encode()),
    ],
)
def test_forms_of_one_file(data, block):
    assert read(data, block=block) == ROWS


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1", "2.5"], [1.0, 2.5]),
        (["1", "NaN", "null"], [1.0, float("nan"), None]),
        (["1.50", "1e5", "true", '""'], ["1.50", "1e5", "true", ""]),
        (["1", "true"], ["1", "true"]),
        (['"007"', '"NULL"', '" x "'], ["007", "NULL", " x "]),
        (["1", str(2**63 - 1)], [1, 2**63 - 1]),
        (["1", str(2**63)], ["1", str(2**63)]),
        (["0.5", str(2**53 + 1)], ["0.5", str(2**53 + 1)]),
        (["1", "1e999"], ["1", "1e999"]),
        (["[]", "null", "[null, 1]", "[2.5]"], [[], None, [None, 1.0], [2.5]]),
        (['[{"b": 1}]', '[{"b": "x"}, {}]'], [[{"b": "1"}], [{"b": "x"}, {"b": None}]]),
    ],
)
def test_widening_within_and_across_files(values, expected):
    lines = [f'{{"a": {value}}}\n' for value in values]
    expected = [{"a": value} for value in expected]
    assert repr(read("".join(lines))) == repr(read(*lines)) == repr(expected)
    assert repr(read(*reversed(lines))) == repr(expected[::-1])


@pytest.mark.parametrize("block", [4, 1 << 20])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": 1', "one whole JSON object"),
        ('{"a": 1}{"a": 2}', "one whole JSON object"),
        ('{"a":\n1}', "one whole JSON object"),
        ("[1]", "one JSON object"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ('{"b": {"c": null, "c": 2}}', "'c' appears twice"),
        ('{"a": [1]}', "column 'a': found a list"),
        (r'{"b": "\ud800"}', "surrogate"),
        ('{"b": ' + "[" * 60 + "1" + "]" * 60 + "}", "nested more than"),
        pytest.param('{"b": ' + "[" * 10**5 + "]" * 10**5 + "}", "nested more than", id="deep"),
    ],
)
def test_a_bad_line(line, message, block):
    with pytest.raises(SchemaError, match=f"a.jsonl, line 3.*{message}"):
        read('{"a": 1}\n\n' + line + '\n{"a": 1}\n', block=block)


def test_files_that_disagree_on_nesting():
    with pytest.raises(SchemaError, match="a.jsonl, line 1, column 'a': found a"):
        read('{"a": {"b": 1}}', '{"a": 1}')


def test_columns():
    assert read('{"a": 1, "b": 2, "c": 3}', '{"c": []}', columns=["b", "a"]) == [
        {"b": 2, "a": 1},
        {"b": None, "a": None},
    ]


def test_stated_types():
    text = '{"a": 1.50, "b": {"c": ["7", 2.0]}, "d": "2024-04-03", "e": 1}\n'
    stated = {"a": "string", "b/c": "int8", "d": "datetime64[D]", "e": "float32"}
    expected = {"a": "1.50", "b": {"c": [7, 2]}, "d": dt.date(2024, 4, 3), "e": 1.0}
    assert repr(read(text, stated=stated)) == repr([expected])
    with pytest.raises(SchemaError, match="line 2, column 'b/c': '2.5' cannot be read as an int"):
        read(text + '{"b": {"c": [1, 2.5]}}', stated=stated)


SCALARS = st.sampled_from(
    [None, True, 0, -7, 2**53 + 1, 2**64, 0.1, 1e300, "", "2024-04-03", "n/a"]
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@given(
    st.lists(st.dictionaries(st.sampled_from("abc"), VALUES), max_size=3),
    st.dictionaries(st.just("a"), st.sampled_from(["number", "int8", "float32", "string", "bool"])),
)
def test_arrow_reads_as_the_standard_library_does(rows, stated):
    def outcome():
        try:
            return repr(read("\n".join(map(json.dumps, rows)), stated=stated))
        except SchemaError as error:
            return str(error)

    with mock.patch.object(jsonl.JsonBlock, "_by_arrow", return_value=None):
        plain = outcome()
    assert outcome() == plain
