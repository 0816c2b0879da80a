"""Encodings, compression, dialects and headers, whole and streamed."""

import bz2
import csv
import io
import lzma
import pickle
import subprocess
import sys
import zipfile
from unittest import mock

import pyarrow as pa
import pytest
from formats.text_reading import read_whole, rows_of, scan
from hypothesis import example, given
from hypothesis import strategies as st
from support import gzipped

from tfrio.errors import SchemaError
from tfrio.formats.small_files import SmallFiles
from tfrio.formats.text import rows as csv_rows
from tfrio.formats.text import streams
from tfrio.formats.text.column_types import ColumnTypes
from tfrio.formats.text.csv import read_csv
from tfrio.formats.text.options import CsvOptions, Settings

TEXT = "id,item,price\n1,café,2.5\n2,tea,3\n"
ROWS = [{"id": 1, "item": "café", "price": 2.5}, {"id": 2, "item": "tea", "price": 3.0}]
PLAIN = TEXT.encode()


def streamed(data, options=None, block=16, **more):
    with mock.patch.object(streams, "BLOCK_BYTES", block):
        types, count = scan(read_csv, io.BytesIO(data), "a.csv", options, **more)
        found = rows_of(read_csv, io.BytesIO(data), "a.csv", types, options, **more)
    assert len(found) == count
    return found


def rows(data, **options):
    data = data.encode() if isinstance(data, str) else data
    found = read_whole(data, "a.csv", CsvOptions(**options))[0].to_pylist()
    assert streamed(data, CsvOptions(**options)) == found
    return found


def zipped(*names):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(zipfile.ZipInfo(name), PLAIN)
    return out.getvalue()


COMPRESSED = {
    "gzip": gzipped(PLAIN[:20]) + gzipped(PLAIN[20:]),
    "bz2": bz2.compress(PLAIN),
    "xz": lzma.compress(PLAIN),
    "zstd": pa.compress(PLAIN, "zstd", asbytes=True),
    "pzstd": b"\x50\x2a\x4d\x18" + bytes(4) + pa.compress(PLAIN, "zstd", asbytes=True),
    "zip": zipped("a.csv", "__MACOSX/._a.csv"),
}


@pytest.mark.parametrize("kind", COMPRESSED)
def test_compressed(kind):
    assert rows(COMPRESSED[kind]) == ROWS
    with pytest.raises(SchemaError, match="a.csv: the compressed data is truncated"):
        rows(COMPRESSED[kind][:-5])


@pytest.mark.parametrize("kind", ["gzip", "bz2", "xz", "zstd"])
def test_a_failing_store_is_not_taken_for_damage(kind):
    class Failing(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise ConnectionResetError
            return super().read(20)

    with pytest.raises(ConnectionResetError):
        scan(read_csv, Failing(COMPRESSED[kind]), "a.csv")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings(encoding):
    assert rows(TEXT.encode(encoding)) == ROWS


@pytest.mark.parametrize(("word", "encoding"), [("молоко", "cp1251"), ("masło", "cp1250")])
def test_other_encodings_must_be_named(word, encoding):
    data = f"id,item\n1,{word}\n".encode(encoding)
    with pytest.raises(SchemaError, match="a.csv, line 2.*--encoding"):
        rows(data)
    assert rows(data, encoding=encoding) == [{"id": 1, "item": word}]


@pytest.mark.parametrize(
    "text",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.rstrip(),
        TEXT.replace(",", "\t"),
        TEXT.replace(",", "|"),
        TEXT.replace(",", ";").replace(".", ","),
        "sep=:\n" + TEXT.replace(",", ":"),
        TEXT.replace(",", " , "),
        TEXT.replace("\n", ",\n"),
        TEXT.replace("5\n", "5,\n").replace("3\n", "3,\n"),
        "\n" + TEXT.replace("\n", "\n\n  \n,,\n"),
        '"id", "item", "price"\n"1", "café", "2.5"\n"2", "tea" ,"3"\n',
        "Prices\n" + TEXT,
        "Prices,,\n,,\n" + TEXT,
        "Prices, spring\n\n" + TEXT.replace(",", ";"),
        "# one, two, three\n# four\n" + TEXT,
    ],
)
def test_forms_of_one_table(text):
    assert rows(text, keep_empty_rows=False) == ROWS


@pytest.mark.parametrize("above", ["Shop,north\nYear,2024\n", "Made,2024-04-03,noon\n\n"])
def test_rows_of_cells_above_the_header_are_left_out(above):
    assert rows(above + TEXT) == ROWS
    assert rows(above + TEXT, skip_rows=2) == ROWS


def test_a_title_above_one_column():
    assert rows('Spring report\n""\na\nNA\n1\n') == [{"a": None}, {"a": 1}]


def test_rows_of_units_and_totals_may_be_kept():
    assert rows("a,b\nx,1\ny,2\nTotal,3\n", keep_totals=True)[-1] == {"a": "Total", "b": 3}
    assert rows("a,b\nkg,m\n1,2\n3,4\n", keep_extra_headers=True)[1] == {"a": "1", "b": "2"}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, []),
        ("a,b\n", {}, []),
        ('""\nx\n', {}, [{"column_1": "x"}]),
        (",a\n0,x\n", {}, [{"column_1": 0, "a": "x"}]),
        ("a,b,\n1,2,3\n", {"skip_rows": 0}, [{"a": 1, "b": 2, "column_3": 3}]),
        ("land,2023,2024\nx,1,2\n", {}, [{"land": "x", "2023": 1, "2024": 2}]),
        ("1,2\n3,4\n", {"names": ["a", "b"]}, [{"a": 1, "b": 2}, {"a": 3, "b": 4}]),
        ("1,2\n3,4\n", {"skip_rows": 0}, [{"1": 3, "2": 4}]),
        ('a\n1\n""\n2\n\n', {}, [{"a": 1}, {"a": None}, {"a": 2}]),
        ("a\n1,5\n2\n", {}, [{"a": 1.5}, {"a": 2.0}]),
        ("a\nx, y\n", {"delimiter": r"\t"}, [{"a": "x, y"}]),
        ("a\nx;y\nz|w\n", {}, [{"a": "x;y"}, {"a": "z|w"}]),
        ("Spring report\n\na\n1\n", {}, [{"a": 1}]),
        ("# made today\na\n1\n", {}, [{"a": 1}]),
        ("a\nx\n1\n", {}, [{"a": "x"}, {"a": "1"}]),
        ("Words\na\tb\nx\ty\n", {}, [{"a": "x", "b": "y"}]),
        ("#a,b\nx,y\nu,v\n", {}, [{"#a": "x", "b": "y"}, {"#a": "u", "b": "v"}]),
        ('a,b\n" x ","y\r\n""z"""\n', {}, [{"a": " x ", "b": 'y\r\n"z"'}]),
        ('a,b\n5" disk,x\n', {}, [{"a": '5" disk', "b": "x"}]),
        ('a\tb\n"x" y\t"z\n', {"quote": ""}, [{"a": '"x" y', "b": '"z'}]),
    ],
)
def test_layouts(text, options, expected):
    assert rows(text, **options) == expected


def test_empty_lines_in_one_column_are_empty_rows():
    with pytest.raises(SchemaError, match="line 3 has only empty cells"):
        rows("a\n1\n\n2\n")
    assert rows("a\n1\n\n2\n", keep_empty_rows=False) == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a,b,a\n1,2,3\n", "line 1: the header has 'a' 2 times"),
        (b'a,b\n"x\ny",2\n\n3\n', "line 5: expected 2 cells but found 1"),
        (b"a,b\n1,2\n3,4,\n5,6\n", "line 3: expected 2 cells but found 3"),
        (b"a,b\n1,2,3\n4,5,6\n", "line 2: expected 2 cells but found 3"),
        (b"a,b\nx,y,z\nu,v,w\n", "line 2: expected 2 cells but found 3"),
        (b"a\nx, y\nz, w\n", "line 2: expected 1 cell but found 2.*--delimiter"),
        (b"a,b,\n1,2,\n3,4,5\n", "line 3: '5' is in a column that has no header"),
        (b'a,b\n1,"x\n2,y\n', "line 2: a quote is opened and never closed"),
        (b'"a,b\n1,2\n', "line 1: a quote is opened and never closed"),
        (b'a,b\n1,"x\n2,"y"\n', "line 2: a cell opens with a quote.*--quote"),
        (b"1,2\n3,4\n", "line 1: expected a header.*--names"),
        (b"x,2\ny,4\n", "line 1: expected a header.*--names"),
        (PLAIN + "3,thé,1\n".encode("cp1252"), "line 4: .*--encoding"),
        (TEXT.encode("cp1252") + "3,thé,1\n".encode(), "line 2: .*--encoding"),
        (TEXT.encode("utf-16")[:-3], "line 3: the text is not valid utf-16"),
        (b"a,b\n1,\0\n", "line 2: found a NUL byte"),
        (zipped("a.csv", "b.csv"), "a zip must hold one file, not 2"),
        (zipped("[Content_Types].xml", "b.xml"), "is a workbook"),
    ],
)
def test_errors(data, message):
    with pytest.raises(SchemaError, match=f"^a.csv.*{message}"):
        read_whole(data, "a.csv")
    with pytest.raises(SchemaError, match=f"^a.csv.*{message}"):
        streamed(data)


def test_an_open_quote_does_not_gather_the_whole_file():
    file = io.BytesIO(b'a,b\n1,"x\n' + b"2,y\n" * 100_000)
    with (
        mock.patch.object(streams, "BLOCK_BYTES", 1000),
        mock.patch.object(csv_rows, "LONGEST_ROW", 10_000),
        pytest.raises(SchemaError, match="line 2: a quote is opened"),
    ):
        scan(read_csv, file, "a.csv")
    assert file.tell() < 20_000


def test_columns():
    assert read_whole(PLAIN, "a.csv", columns=["price", "id"])[0].column_names == ["price", "id"]
    assert read_whole(b"", "a.csv", columns=["id"])[0].to_pydict() == {"id": []}
    with pytest.raises(SchemaError, match="a.csv has no column 'ID'; .* 'id', 'item', 'price'"):
        read_whole(PLAIN, "a.csv", columns=["ID"])


def test_the_end_of_a_long_file_decides():
    data = b"a;b;c;d\n" + b"1;1.50;03/04/2024;x\n" * 3000 + b"0,5;many;13/04/2024;caf\xe9\n"
    options = CsvOptions(encoding="cp1252")
    found = streamed(data, options, block=4096)
    assert [str(value) for value in found[0].values()] == ["1.0", "1.50", "2024-04-03", "x"]
    assert found[-1]["d"] == "café"
    with pytest.raises(SchemaError, match="line 3002, column 'a': '0,5' cannot be read as an int"):
        scan(read_csv, io.BytesIO(data), "a.csv", options, stated={"a": "int32"})


@given(
    st.lists(st.lists(st.text('x ,;"\r\n\ufeffé', max_size=4), min_size=2, max_size=2), max_size=8),
    st.sampled_from(",;\t"),
    st.integers(1, 40),
)
def test_quoted_text_survives_any_block_size(table, delimiter, block):
    table = [["x", "x"]] * 11 + table
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([["a", "b"], *table])
    expected = [{"a": a or None, "b": b or None} for a, b in table if a or b]
    with mock.patch("tfrio.formats.text.header._SAMPLE_ROWS", 1):
        assert streamed(out.getvalue().encode(), block=block) == expected


@given(st.text('x ,,"\n\r\u00a0', max_size=20))
def test_arrow_splits_rows_as_the_plain_way_does(text):
    def outcome():
        layout = csv_rows.Layout(csv_rows.Dialect(",", '"'), ["a", "b"], 2)
        try:
            parts = csv_rows.split_rows([(1, text.encode() + b"\n")], layout, "a.csv")
            return [row for part in parts for row in pa.table(part.columns).to_pylist()]
        except SchemaError as error:
            return str(error)

    with mock.patch.object(csv_rows.RowBlock, "_split_by_arrow", return_value=None):
        plain = outcome()
    assert outcome() == plain


USUAL = [["7", "-12", "0", ""], ["0.5", "1.234", "7", "1.5e-07", ""], ["2024-04-03"], ["x y", "NA"]]
ODD = ["007", "-0", "0x1F", " 1", "NULL", "2024-02-30", "1" * 17, '"1"', "1;2", "true", "1,", "\n"]


@st.composite
def nearly_clean_files(draw):
    kinds = draw(st.lists(st.sampled_from(USUAL), min_size=3, max_size=3))
    files = []
    for _ in range(2):
        table = draw(st.lists(st.tuples(*map(st.sampled_from, kinds)).map(list), max_size=4))
        if table and draw(st.booleans()):
            draw(st.sampled_from(table))[draw(st.integers(0, 2))] = draw(st.sampled_from(ODD))
        end = draw(st.sampled_from(["\n", "\r\n"]))
        text = end.join(map(",".join, ["abc", *table])) + draw(st.sampled_from(["", end]))
        files.append(text.encode())
    return files


@example([b"a,b,c\n0.5,x,1\n", b"a,b,c\n1.234,y,2\n"], None, {}, b",")
@given(
    nearly_clean_files(),
    st.sampled_from([None, ["c", "a"]]),
    st.dictionaries(st.just("a"), st.sampled_from(["number", "int8", "float32", "string", "bool"])),
    st.sampled_from([b",", b";", b"\t"]),
)
def test_files_read_together_equal_files_read_alone(files, columns, stated, delimiter):
    named = [(str(n), data.replace(b",", delimiter)) for n, data in enumerate(files * 2)]

    def outcome(read):
        reader = SmallFiles(Settings(CsvOptions(), columns, stated), ColumnTypes())
        try:
            read(reader)  # so that the second reading has the final types
            tables = [(table.schema, repr(table.to_pylist())) for table in read(reader)]
            reader.types.check()
        except SchemaError as error:
            return str(error)
        return tables, reader.types

    together = outcome(lambda r: [f.table.slice(f.start, f.length) for f in r.read_all(named)])
    assert together == outcome(lambda reader: [reader.read(*file) for file in named])


@pytest.mark.parametrize(
    "data",
    [
        b"date,B2\n2024-04-03,7\n2024-04-04,\n",
        b'"date";"B2"\r\n"13.04.2024";"7"\r\n"14.04.2024";"NA"\r\n\r\n',
        gzipped("d\u00eda\tB2\n2024-04-03\t7\n2024-04-04\t".encode("utf-16")),
    ],
)
def test_like_files_are_read_together(data):
    reader = SmallFiles(Settings(CsvOptions(), None, {"B2": "number"}), ColumnTypes())
    first, second = reader.read_all([("a", data), ("b", data)])
    assert first.table is second.table and (second.start, second.length) == (2, 2)
    assert first.table["B2"].to_pylist() == [7, None] * 2


@pytest.mark.parametrize(
    ("odd", "kind"),
    [(b"kg,m\n1,2\n", "units"), (b"1,2\n,\n3,4\n", "empty cells"), (b"1,2\nTotal,2\n", "totals")],
)
def test_one_odd_file_among_many_is_named(odd, kind):
    files = [(f"{n}.csv", b"a,b\n" + (odd if n == 13 else b"1,2\n")) for n in range(20)]
    found = SmallFiles(Settings(CsvOptions(), None, {}), ColumnTypes()).read_all(files)
    assert [next(found).name for _ in range(13)] == [name for name, _ in files[:13]]
    with pytest.raises(SchemaError, match=f"^13.csv, line.*{kind}"):
        next(found)


def test_a_quote_is_not_closed_by_the_next_file():
    files = [("a", b'a,b\n1,"x\n'), ("b", b'a,b\n2,y"\n')]
    with pytest.raises(SchemaError, match="a, line 2: a quote is opened"):
        list(SmallFiles(Settings(CsvOptions(), ["a"], {}), ColumnTypes()).read_all(files))


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ";;"},
        {"encoding": "rot13"},
        {"decimal": ",", "thousands": ","},
        {"date_order": "ydm"},
        {"skip_rows": -1},
        {"names": ["a", "a"]},
        {"missing": "NA"},
    ],
)
def test_bad_options(options):
    with pytest.raises((ValueError, TypeError), match=list(options)[-1]):
        CsvOptions(**options)


def test_options_are_values():
    options = CsvOptions(missing=["-"])
    assert {pickle.loads(pickle.dumps(options))} == {CsvOptions(missing=("-",))}


def test_imports_stay_light():
    script = r"""
import io, sys
import tfrio.formats.text.options
assert "pyarrow" not in sys.modules
tables = [
    b"a,b\n1,2\n",
    b'a;b;c;d;e\n1,5;13/4/2024;true;" x";12345678901234567\n;;;;\nNA;2024-01-01;;;\n',
    b"a;b\n2024-01-01;1\n;\n;2\n",
    b'{"a": [1]}',
    b'{"a": [1, "x"], "b": {"c": 1.5}}',
]
options = tfrio.CsvOptions(keep_empty_rows=False)
for data in tables:
    tfrio.convert(io.BytesIO(data), io.BytesIO(), csv=options)
assert "pandas" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
