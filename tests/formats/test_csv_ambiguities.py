"""Finding the header, empty rows and the encoding, where a CSV file is ambiguous."""

import io
import pickle
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner

import tfrio
from tfrio import CsvOptions, SchemaError
from tfrio.cli.main import main
from tfrio.formats.text import streams


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def converted(inputs, **options):
    tfrio.convert(inputs, "out/data.tfrecord", mode="overwrite", **options)
    return tfrio.read("out/data.tfrecord").to_arrow().to_pydict()


def grouped(files, **options):
    listing = {"g": [1] * len(files), "uri": files}
    tfrio.write_groups(listing, "g.tfrecord", by="g", series="a", mode="overwrite", **options)
    return tfrio.read("g.tfrecord").to_arrow().to_pylist()[0]


def with_warning(call, *args, **options):
    """The result, and the text of the one warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        result = call(*args, **options)
    (warning,) = [w for w in caught if w.category is UserWarning]
    return result, str(warning.message)


@pytest.mark.parametrize(
    "text",
    [
        "#tag,count\nfoo,x\nbar,2\nbaz,3\n",
        "name,\nann,red\nbob,3\n",
        "text\t\nhello\tpos\nbye\tneg\n",
        "# tag;count\nfoo;x\n" + "bar;2\n" * 50,
        "#tag,count\n#foo,x\nbar,y\nbaz,z\n",
        "#tag,count\r\r\nfoo,x\r\r\nbar,2\r\r\nbaz,3\r\r\n",
        "Name,\nAnn,red\nBob,3\n",
        "first name,\nann,red\nbob,3\n",
        "name,\nann,red\n" + "bob,3\n" * 50,
        "name,,\nann,red,x\nbob,blue,y\n",
        "name,colour,\nann,red,x\nbob,blue,3\n",
        "name,\nann,\nbob,red\ncid,3\ndan,4\n",
        "#tag,count,n\nfoo,x,y\nbar,2,3\nbaz,3,4\n",
        "#tag\nfoo\n1\n2\n",
    ],
)
def test_a_guess_at_the_header_costs_no_row(text):
    with pytest.raises(SchemaError, match="could be line 1 or line.*--skip-rows"):
        converted(put("t.csv", text))
    text_cells = {"column_2": "string"} if "bob,3\n" * 50 in text else None
    options = CsvOptions(skip_rows=0, keep_extra_headers=True)
    found = converted("t.csv", csv=options, schema=text_cells)
    assert len(next(iter(found.values()))) == text.count("\n") - 1


@pytest.mark.parametrize("text", ["text\nhello\tpos\nbye\tneg\n", "a\tb\nr1\tx\ty\nr2\tu\tv\n"])
def test_a_header_that_lacks_a_name_is_not_a_title(text):
    with pytest.raises(SchemaError, match="--skip-rows"):
        converted(put("t.csv", text))


@pytest.mark.parametrize(
    "title",
    ["Price list\n", "Prices,\n,\n", "prices,\n,\n", "# by me, today\n\n", "# prices\n", "x\n"],
)
def test_titles_are_still_left_out(title):
    put("t.csv", title + "item,price\ntea,3\nrye,4\noil,5\n")
    assert converted("t.csv") == {"item": ["tea", "rye", "oil"], "price": [3, 4, 5]}


def test_a_header_that_lacks_a_name_below_a_title():
    with pytest.raises(SchemaError, match="could be line 3 or line 4"):
        converted(put("t.csv", "Spring report,\n,\nname,\nann,red\nbob,3\n"))


@pytest.mark.parametrize("title", ["Price list,\n", "# by me, today\n", "#version,2\n"])
def test_a_title_right_above_one_column_of_numbers(title):
    assert converted(put("t.csv", title + "item,price\n" + "tea,3\n" * 9))["price"] == [3] * 9


def test_a_title_above_a_table_of_text():
    found = converted(put("t.csv", "Staff list,,\na,b,c\nx,y,z\n"))
    assert found == {"a": ["x"], "b": ["y"], "c": ["z"]}


def test_a_comment_that_could_be_the_header():
    with pytest.raises(SchemaError, match="could be a comment.*--skip-rows"):
        converted(put("t.csv", "# by me, today\nname,job\nann,cook\n"))
    assert converted("t.csv", csv=CsvOptions(skip_rows=1)) == {"name": ["ann"], "job": ["cook"]}


@pytest.mark.parametrize("block", [8, 1 << 20])
@pytest.mark.parametrize(
    ("text", "line", "kept"),
    [
        ("a,b\n1,4\n,\n3,6\n", 3, [1, None, 3]),
        ("a,b\n,\n1,4\n", 2, [None, 1]),
        ('a;b\r\n1;" x"\r\n"";""\r\n\r\n ; \r\n3;y\r\n;\r\n', 3, [1, None, None, 3, None]),
        ("a,b,c\n1,2,3\n,\n4,5,6\n", 3, [1, None, 4]),
        ("a\n1\n\n3\n", 3, [1, None, 3]),
        ("a\r\n" + "1\r\n" * 1100 + "\r\n3\r\n", 1102, [1] * 1100 + [None, 3]),
        ("a,b\n" + "1,1\n" * 1100 + ",\n" * 9 + "3,3\n", 1102, [1] * 1100 + [None] * 9 + [3]),
    ],
    ids=range(7),
)
def test_empty_rows_above_data(text, line, kept, block):
    with mock.patch.object(streams, "BLOCK_BYTES", block):
        found, message = with_warning(converted, put("t.csv", text))
        assert found["a"] == [value for value in kept if value]
        assert f"line {line}:" in message and "keep_empty_rows" in message
        assert converted("t.csv", csv=CsvOptions(keep_empty_rows=True))["a"] == kept


@pytest.mark.parametrize("text", ["a,b\n1,2\n\n3,4\n,\n,\n", ",\na,b\n1,2\n3,4\n", "a\n1\n3\n\n"])
def test_empty_rows_that_move_nothing_need_no_warning(text):
    assert converted(put("t.csv", text))["a"] == [1, 3]


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_empty_rows_in_a_series(executor):
    files = [put(f"{n}.csv", "a,b\n1.0,4.0\n,\n3.0,6.0\n") for n in range(6)]
    with pytest.raises(SchemaError, match="0.csv, line 3 .*keep_empty_rows"):
        grouped(files, executor=executor, workers=2)
    leave_out = CsvOptions(keep_empty_rows=False)
    assert grouped(files, csv=leave_out, executor=executor, workers=2)["lengths"] == [2] * 6
    record, message = with_warning(grouped, files[:1], csv=CsvOptions(keep_empty_rows=True))
    assert str(record["a"]) == "[1.0, nan, 3.0]" and "1 empty cells" in message


def test_the_flag_that_keeps_empty_rows():
    put("t.csv", "a,b\n1,4\n,\n3,6\n")
    result = CliRunner().invoke(main, ["convert", "t.csv", "t.tfrecord", "--keep-empty-rows"])
    assert (result.exit_code, result.stderr) == (0, "")
    assert tfrio.read("t.tfrecord").to_arrow()["b"].to_pylist() == [4, None, 6]


def test_options_that_were_stored_without_keep_empty_rows():
    old = CsvOptions(delimiter=";")
    del vars(old)["keep_empty_rows"]
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded.keep_empty_rows is None and {loaded} == {CsvOptions(delimiter=";")}
    assert repr(loaded) == (
        "CsvOptions(delimiter=';', quote='\"', encoding=None, decimal=None, thousands=None, "
        "date_order=None, skip_rows=None, names=None, missing=None)"
    )
    assert repr(CsvOptions(keep_empty_rows=True)).endswith("missing=None, keep_empty_rows=True)")


@pytest.mark.parametrize("kind", [np.array, pa.array])
def test_names_may_be_any_sequence(kind):
    assert repr(CsvOptions(names=kind(["a", "b"]))) == repr(CsvOptions(names=["a", "b"]))


@pytest.mark.parametrize(
    ("name", "text"),
    [("t.csv", "a,city\n1,Plzeň\n"), ("t.jsonl", '{"city": "Plzeň"}\n'), ("t", "city\nPlzeň\n")],
)
def test_text_that_is_not_unicode_needs_its_encoding(name, text):
    files = [put(f"{n}{name}", text.encode("cp1250")) for n in range(2)]
    with pytest.raises(SchemaError, match="line [12]: .*--encoding cp1252"):
        converted(files)
    assert converted(files, csv=CsvOptions(encoding="cp1250"))["city"] == ["Plzeň"] * 2


def test_text_that_is_not_unicode_in_a_stream_a_series_and_a_listing():
    data = "g,a,uri,city\n1,1,ok.csv,Plzeň\n".encode("cp1250")
    put("ok.csv", "a\n1\n")
    with pytest.raises(SchemaError, match="line 2: .*--encoding"):
        converted(io.BytesIO(data))
    with pytest.raises(SchemaError, match="t.csv, line 2: .*CsvOptions.encoding"):
        grouped([put("t.csv", data)])
    with pytest.raises(SchemaError, match="t.csv, line 2: .*pass the table"):
        tfrio.write_groups("t.csv", "l.tfrecord", by="g", series="a")
