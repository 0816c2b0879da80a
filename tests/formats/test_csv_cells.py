"""The types that columns get, and their values."""

import datetime as dt
import itertools
import math
import pickle

import pyarrow as pa
import pytest
from formats.text_reading import read_whole
from hypothesis import given
from hypothesis import strategies as st

from tfrio.errors import SchemaError
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.options import CsvOptions

APRIL_3, APRIL_13 = dt.date(2024, 4, 3), dt.date(2024, 4, 13)


def file(cells, delimiter=","):
    return "".join(f'k{delimiter}"{cell}"\n' for cell in ["v", *cells]).encode()


def column(cells, stated=None, delimiter=",", **options):
    stated = {"v": stated} if stated else {}
    return read_whole(file(cells, delimiter), "a.csv", CsvOptions(**options), stated=stated)[0]["v"]


@pytest.mark.parametrize(
    ("cells", "kind", "values"),
    [
        (["1", "-2", "+5", " 7 ", "\u22123", "0"], "int64", [1, -2, 5, 7, -3, 0]),
        (["1", "", "NA", "n/a", "None", "-", "NULL", "#N/A"], "int64", [1] + [None] * 7),
        ([str(2**63 - 1), str(-(2**63))], "int64", [2**63 - 1, -(2**63)]),
        (["1", "2.50", ".5", "1e-3", "1e5", "-inf"], "double", [1, 2.5, 0.5, 1e-3, 1e5, -math.inf]),
        ([str(2**53), "0.5"], "double", [2**53, 0.5]),
        (["1.234", "2.345"], "double", [1.234, 2.345]),
        (["1,234", "1,5"], "double", [1.234, 1.5]),
        (["1,234", "0,234"], "double", [1.234, 0.234]),
        (["1,234", "1.5"], "double", [1234, 1.5]),
        (["1,234", "1,234,567", "12,34,567"], "int64", [1234, 1234567, 1234567]),
        (["1.234", "1.234,5", "1\u00a0234,5", "1 000"], "double", [1234, 1234.5, 1234.5, 1000]),
        (["1'234", "5"], "int64", [1234, 5]),
        (["TRUE", "false", "NA", "nan"], "bool", [True, False, None, None]),
        (["", "NA"], "null", [None, None]),
        (["NA", "DE", "None", "", "N/A"], "string", ["NA", "DE", "None", None, None]),
        (["2024-04-03", "2024/4/13", "NaT"], "date32[day]", [APRIL_3, APRIL_13, None]),
        (["03/04/2024", "13.04.2024"], "date32[day]", [APRIL_3, APRIL_13]),
        (["4/3/2024", "4/13/2024"], "date32[day]", [APRIL_3, APRIL_13]),
        (
            ["3 Apr 2024", "April 13, 2024", "03APR2024"],
            "date32[day]",
            [APRIL_3, APRIL_13, APRIL_3],
        ),
        (
            ["2024-04-03", "2024-04-03T10:20:30.5", "4/13/2024 12:05 AM"],
            "timestamp[us]",
            [
                dt.datetime(2024, 4, 3),
                dt.datetime(2024, 4, 3, 10, 20, 30, 500000),
                dt.datetime(2024, 4, 13, 0, 5),
            ],
        ),
        (
            ["2024-04-03T10:00Z", "2024-04-03 15:30:00+05:30", "2024-04-03 05:00 -0500"],
            "timestamp[us, tz=UTC]",
            [dt.datetime(2024, 4, 3, 10, tzinfo=dt.UTC)] * 3,
        ),
    ],
)
def test_values(cells, kind, values):
    found = column(cells)
    assert (str(found.type), found.to_pylist()) == (kind, values)


@pytest.mark.parametrize(
    "cells",
    [
        ["007", "12"],
        ["-01", "12"],
        ["1.50", "x"],
        [str(2**63), "1"],
        [str(2**53 + 1), "0.5"],
        [str(2**53 + 1), "NaN"],
        ["1e5", "12E3", "7"],
        ["0x1F", "1"],
        ["1_000", "\uff11"],
        ["1e999", "0.5"],
        ["+15550100123"],
        ["192.168.100.200"],
        ["555 010 012"],
        ["1.5", "1,5"],
        ["true", "1"],
        ["yes", "no"],
        ["2024-02-30", "2024-02-03"],
        ["13/04/2024", "04/13/2024"],
        ["01/02/03"],
        ["2024-04-03T10:00Z", "2024-04-03T10:00"],
        ["2024-04-03T10:00:00.123456789", "9999-01-01"],
    ],
)
def test_what_a_type_would_change_stays_text(cells):
    assert column(cells).to_pylist() == cells


def test_nan_is_a_value_and_nanoseconds_are_kept():
    assert str(column(["1", "NaN", ""]).to_pylist()) == "[1.0, nan, None]"
    times = column(["1970-01-01 00:00:01.000000001"])
    assert times.cast(pa.int64()).to_pylist() == [1_000_000_001]


@pytest.mark.parametrize(
    ("cell", "delimiter", "flag", "options", "value"),
    [
        ("1,234", ",", "--decimal", {"decimal": ","}, 1.234),
        ("1,234", ",", "--decimal", {"decimal": "."}, 1234),
        ("1.234", ";", "--decimal", {"thousands": "."}, 1234),
        ("1.234", ";", "--decimal", {"decimal": "."}, 1.234),
        ("03/04/2024", ",", "--date-order", {"date_order": "dmy"}, APRIL_3),
        ("04/03/2024", ",", "--date-order", {"date_order": "mdy"}, APRIL_3),
    ],
)
def test_an_ambiguity_names_its_cure(cell, delimiter, flag, options, value):
    with pytest.raises(SchemaError, match=f"a.csv, line 3, column 'v': '{cell}' could.*{flag}"):
        column(["", cell, cell], delimiter=delimiter)
    assert column([cell], delimiter=delimiter, **options).to_pylist() == [value]


def test_other_columns_show_the_decimal_mark():
    assert read_whole(b"a;b\n1,5;1.234\n", "a.csv")[0].to_pylist() == [{"a": 1.5, "b": 1234}]
    with pytest.raises(SchemaError, match="line 2, column 'b'.*--decimal"):
        read_whole(b"a\tb\n1,5\t1.234\n", "a.tsv")


def test_options_for_cells():
    assert column(["-999", "3"], missing=["-999"]).to_pylist() == [None, 3]
    assert column(["NA", "N/A", "3"], missing=[]).to_pylist() == ["NA", "N/A", "3"]
    assert column(["3/4/24"], date_order="dmy").to_pylist() == [APRIL_3]
    assert column(["1 234"], thousands=" ").to_pylist() == [1234]


@pytest.mark.parametrize(
    ("stated", "cells", "values"),
    [
        ("uint8", ["007", "12.0", "1.2E+02", "NaN"], [7, 12, 120, None]),
        ("int64", [f"{2**53 + 1}.0"], [2**53 + 1]),
        ("uint64", [str(2**64 - 1)], [2**64 - 1]),
        ("float32", ["1", str(2**64)], [1.0, 2.0**64]),
        ("number", ["007", "2"], [7, 2]),
        ("number", ["1e5"], [1e5]),
        ("bool", ["Yes", "0", "NA", "t"], [True, False, None, True]),
        ("string", ["1.50", "NULL", ""], ["1.50", "NULL", None]),
        ("datetime64[D]", ["20240403", "2024-04-13 00:00:00"], [APRIL_3, APRIL_13]),
        ("datetime64[s]", ["2024-04-03"], [dt.datetime(2024, 4, 3)]),
    ],
)
def test_stated_types(stated, cells, values):
    assert repr(column(cells, stated).to_pylist()) == repr(values)


@pytest.mark.parametrize(
    ("stated", "good", "bad"),
    [
        ("int64", "1", "1.5"),
        ("int64", "1", "inf"),
        ("int64", "1", "0x1F"),
        ("int64", "1", str(2**63)),
        ("uint64", "1", "-1"),
        ("float64", "1.5", "1,5"),
        ("number", "1", "cloud"),
        ("number", "0.5", str(2**53 + 1)),
        ("bool", "true", "2"),
        ("datetime64[D]", "2024-04-03", "2024-04-03 10:00"),
        ("datetime64[us]", "2024-04-03", "2024-02-30"),
    ],
)
def test_a_value_that_defies_its_stated_type(stated, good, bad):
    with pytest.raises(SchemaError, match=f"a.csv, line 4, column 'v': '{bad}' cannot be read"):
        column([good, "", bad, good], stated)


@pytest.mark.parametrize(
    ("first", "later", "changed", "again"),
    [
        ("1", "2", False, 1),
        ("1.5", "2", False, 1.5),
        ("", "x", False, None),
        ("NA", "2", False, None),
        ("NA", "DE", True, "NA"),
        ("1", "2.5", True, 1.0),
        ("1.50", "x", True, "1.50"),
        ("1,234", "1,5", True, 1.234),
        ("1.234", "1,5", True, 1234.0),
        ("03/04/2024", "13/04/2024", True, APRIL_3),
    ],
)
def test_a_later_file_widens_or_settles(first, later, changed, again):
    _, before = read_whole(file([first]), "a.csv", defer=True)
    _, after = read_whole(file([later]), "b.csv", known=pickle.loads(pickle.dumps(before)))
    assert before.changes(after) == (["v"] if changed else [])
    table, final = read_whole(file([first]), "a.csv", known=after)
    assert repr(table["v"].to_pylist()) == repr([again])
    assert final == after


def test_what_no_file_settles_is_raised_at_the_end():
    _, types = read_whole(file(["03/04/2024"]), "a.csv", defer=True)
    _, types = read_whole(file(["05/04/2024"]), "b.csv", known=types, defer=True)
    with pytest.raises(SchemaError, match="a.csv, line 2.*--date-order"):
        pickle.loads(pickle.dumps(types)).check()


CELLS = st.sampled_from(
    [
        *["", "NA", "nan", "1", "007", "1.5", "1,5", "1.234", "1,234", "1e5", "1e999", "true", "x"],
        *[str(2**53 + 1), str(2**64), "2024-04-03", "2024-02-30", "9999-01-01", "03/04/2024"],
        *["13/04/2024", "04/13/2024", "2024-04-03 10:00Z", "2024-04-03 10:00:00.123456789"],
    ]
)


@given(st.lists(CELLS | st.text("019.,-+e/: ", max_size=9), min_size=1, max_size=3))
def test_evidence_does_not_depend_on_order_or_files(cells):
    _, whole = read_whole(
        file(cells, ";"), "a.csv", CsvOptions(keep_extra_headers=True), defer=True
    )
    for order in itertools.permutations(cells):
        merged = ColumnTypes()
        for cell in order:
            merged = merged.merge(read_whole(file([cell], ";"), "a.csv", defer=True)[1])
        assert merged == whole
