"""Tables as people save them give the right values, or an error that names the way out."""

import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tfrio
from tfrio import CsvOptions, SchemaError
from tfrio.cli.main import main


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(text, name="t.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return name


def converted(inputs, **options):
    tfrio.convert(inputs, "out/t.tfrecord", mode="overwrite", **options)
    return tfrio.read("out/t.tfrecord").to_arrow().to_pydict()


def refused(message, call, *args, **options):
    with pytest.raises(SchemaError, match=message):
        call(*args, **options)
    assert not list(Path().glob("out/*.tfrecord"))


def command(*arguments):
    return CliRunner().invoke(main, arguments)


def prices(cells):
    return put("id,price\n" + "".join(f'{n},"{cell}"\n' for n, cell in enumerate(cells)))


def json_prices(values, name="t.jsonl"):
    return put("".join(json.dumps({"price": value}) + "\n" for value in values), name)


def series(*texts, **options):
    uris = [put(text, f"{number}.csv") for number, text in enumerate(texts)]
    listing = {"g": list(range(len(uris))), "uri": uris}
    tfrio.write_groups(listing, "out/t.tfrecord", by="g", series="B2", mode="overwrite", **options)
    return tfrio.read("out/t.tfrecord").to_arrow()["B2"].to_pylist()


@pytest.mark.parametrize(("word", "encoding"), [("Dvořák", "cp1250"), ("café", "cp1252")])
@pytest.mark.parametrize("above", [1, 300_000])
def test_text_that_is_not_unicode(word, encoding, above):
    put(("id,name\n" + "1,a\n" * above + f"2,{word}\n").encode(encoding))
    refused(f"line {above + 2}: .*--encoding cp1252", converted, "t.csv")
    assert converted("t.csv", csv=CsvOptions(encoding=encoding))["name"][-1] == word


@pytest.mark.parametrize("prepare", [None, lambda frame: frame])
@pytest.mark.parametrize("text", ["B2,B3\n5,1\n,\n7,2\n", "B2\n5\n\n7\n"])
def test_an_empty_row_in_a_series(text, prepare):
    refused("0.csv, line 3 .*keep_empty_rows", series, text, prepare=prepare)
    assert series(text, csv=CsvOptions(keep_empty_rows=False), prepare=prepare) == [[5, 7]]
    keep = CsvOptions(keep_empty_rows=True)
    assert series(text, csv=keep, pad_value=-1, prepare=prepare) == [[5, -1, 7]]
    assert series("B2,B3\n5,1\n7,2\n,\n", prepare=prepare) == [[5, 7]]


@pytest.mark.parametrize("prepare", [None, lambda frame: frame])
@pytest.mark.parametrize("gap", ["", "NA", "#DIV/0!"])
def test_a_missing_integer_in_a_series(gap, prepare):
    files = "t,B2\n1,4\n", f"t,B2\n1,5\n2,{gap}\n3,0\n"
    for schema in (None, {"B2": "int16"}):
        message = "1.csv, row 1, column 'B2' .*pad_value=.*float32"
        refused(message, series, *files, prepare=prepare, schema=schema)
    assert series(*files, prepare=prepare, pad_value=0) == [[4], [5, 0, 0]]
    assert str(series(*files, prepare=prepare, schema={"B2": "float32"})[1]) == "[5.0, nan, 0.0]"
    with pytest.warns(UserWarning, match="1 empty cells were stored as NaN"):
        found = series(*files, *["t,B2\n1,1\n"] * 200, "t,B2\n1,0.5\n", prepare=prepare)
    assert str(found[1]) == "[5.0, nan, 0.0]"


def test_resuming_does_not_hide_a_missing_integer():
    files = ["t,B2\n1,\n2,1\n", *["t,B2\n1,1\n"] * 7]
    listing = {"g": list(range(8)), "uri": [put(t, f"{n}.csv") for n, t in enumerate(files)]}
    options = {"by": "g", "series": "B2", "shards": 4, "mode": "resume"}
    for _ in range(2):
        refused("0.csv, row 0", tfrio.write_groups, listing, "out/t.tfrecord", **options)
    assert tfrio.write_groups(listing, "out/t.tfrecord", pad_value=0, **options).num_records == 8


@pytest.mark.parametrize(
    "footer",
    [
        "Total,,60",
        ",GRAND TOTAL:,60\n,,\n",
        "Sum,,60\nAverage,,30",
        ",,60",
        "Total sales,,60",
        "All,,60",
        "Total,,60\n" + "A note,,\n" * 6,
        "Total (2 items),,60\n\nSource: the shop,,",
    ],
)
def test_a_row_of_totals(footer):
    text = "item,kind,B2\ntea,a,20\nrye,b,40\n"
    put(text + footer)
    refused("line 4 .*totals.*--drop-totals.*--keep-totals", converted, "t.csv")
    refused("1.csv, line 4 .*keep_totals", series, text, text + footer)
    assert series(text, text + footer, csv=CsvOptions(keep_totals=False)) == [[20, 40]] * 2
    assert command("convert", "t.csv", "a.tfrecord", "--drop-totals").exit_code == 0
    assert command("convert", "t.csv", "b.tfrecord", "--keep-totals").exit_code == 0
    assert len(tfrio.read("a.tfrecord")) == 2 and tfrio.read("b.tfrecord")[2]["B2"] == 60


@pytest.mark.parametrize(
    "rows",
    [
        "Shell,1\nTotal,2\nBP,3\n",
        "men,1\nTotal,1\nmen,2\nTotal,2\n",
        "a,1\nTotal Recall,1990\n",
        "a,1\nb,2\nc,3\n",
        "a,20\nb,40\n,61\n",
        "a,20\n,20\n",
        "12,1\n15,2\n7B,\n",
    ],
)
def test_a_total_that_is_data(rows):
    assert len(converted(put("name,n\n" + rows))["n"]) == rows.count("\n")


@pytest.mark.parametrize(
    "text",
    [
        "t,B2\ns,kg\n1,5\n2,7\n",
        "t,B2\n,m\nx,5\ny,7\n",
        "t,B2\nname,(kg)\nx,5\ny,7\n",
        "B2\nkg\n5\n7\n",
        "t,B2\n-,m\nx,5\ny,7\n",
        "t;B2\nTime;Mass\n[s];[kg]\n1;5\n2;7\n",
        "t,B2\n1,5\nt,B2\n2,7\n",
        "t,B2\r\n1,5\r\n\ufefft,B2\r\n2,7\r\n",
    ],
)
def test_a_row_of_units_or_a_second_header(text):
    message = "line [23] .*--drop-extra-headers.*--keep-extra-headers"
    refused(message, converted, put(text))
    refused(message, series, text)
    assert series(text, csv=CsvOptions(keep_extra_headers=False)) == [[5, 7]]
    assert converted("t.csv", csv=CsvOptions(keep_extra_headers=False))["B2"] == [5, 7]
    assert converted("t.csv", csv=CsvOptions(keep_extra_headers=True))["B2"][-1] == "7"


@pytest.mark.parametrize(
    "word", ["#DIV/0!", "#REF!", "#N/A", "missing", "-", "Unknown", "NA", "NULL"]
)
@pytest.mark.parametrize(("count", "total"), [(11, 100), (1, 4), (3, 4)])
@pytest.mark.parametrize("table", [prices, json_prices])
def test_errors_and_words_among_numbers_are_null(table, word, count, total):
    with pytest.warns(UserWarning, match=f"{count} of '{word}' in 'price'"):
        found = converted(table([word] * count + [1.5] * (total - count)))
    assert found["price"] == [None] * count + [1.5] * (total - count)


@pytest.mark.parametrize("table", [prices, json_prices])
def test_a_spreadsheet_s_errors_in_other_languages(table):
    errors = ["#¡DIV/0!", "#NOM?", "#ЗНАЧ!", "Err:502", "#NV", "#####"]
    with pytest.warns(UserWarning, match="6 in all"):
        assert converted(table([1, *errors]))["price"] == [1] + [None] * 6
    assert converted(table(["#wow!", "#1", "#sale"]))["price"] == ["#wow!", "#1", "#sale"]


def test_words_and_numbers_in_different_files_or_inside_lists():
    files = [json_prices(["n/a", "NaN", ""], "a.jsonl"), json_prices([1], "b.jsonl")]
    with pytest.warns(UserWarning, match="1 of 'n/a'"):
        assert converted(files)["price"] == [None, None, None, 1]
    assert converted(files[0])["price"] == ["n/a", "NaN", ""]
    with pytest.warns(UserWarning, match="1 of 'n/a' in 'price/eur'"):
        assert converted(json_prices([{"eur": "n/a"}, {"eur": 2}]))["price/eur"] == [None, 2]


def test_empty_cells_and_the_nulls_that_the_user_lists_pass_in_silence():
    assert converted(prices(["", 1]))["price"] == [None, 1]
    listed = CsvOptions(missing=["-999", "?"])
    for table in (prices, json_prices):
        assert converted(table([-999, "?", 1]), csv=listed)["price"] == [None, None, 1]
    assert converted(prices(["red", "unknown", "#REF!"]))["price"] == ["red", "unknown", "#REF!"]


@pytest.mark.parametrize(
    "odd",
    [
        "$1.50",
        "12%",
        "\uff11\uff12",
        "5 €",
        "(5)",
        "<0.5",
        "5 kg",
        "1.2M",
        "USD 3",
        "about 3",
        "\u0663",
    ],
)
@pytest.mark.parametrize("table", [prices, json_prices])
def test_a_decorated_number_among_plain_ones(table, odd):
    name = table([1, 2, odd, 4])
    refused("line [34], column 'price'.*schema={'price': 'string'}", converted, name)
    assert converted(name, schema={"price": "string"})["price"] == ["1", "2", odd, "4"]


@pytest.mark.parametrize("table", [prices, json_prices])
def test_a_stated_number_may_have_a_currency_or_wide_digits(table):
    found = converted(
        table([1, "$1.50", "-£2", "3 €", "\uff11\uff12"]), schema={"price": "float32"}
    )
    assert found["price"] == [1, 1.5, -2, 3, 12]


@pytest.mark.parametrize("at", [0, 20, 200_000])
def test_a_word_among_many_numbers(at):
    cells = [1.25] * max(at, 20)
    cells.insert(at, "sold out")
    put("id,price\n1,1\n" + "".join(f"1,{cell}\n" for cell in cells))
    refused(f"line {at + 3}, column 'price': 'sold out'.*--missing", converted, "t.csv")
    assert converted("t.csv", csv=CsvOptions(missing=["sold out"]))["price"].count(None) == 1


def test_other_strays_among_numbers():
    refused("line 4, column 'price': 'ask'", converted, prices([1.5, 2.5, "ask"]))
    refused("line 2 looks like units", converted, put("t,B2\n,-\n1,5\n"))
    refused("line 4, column 'price': '2,5' has another", converted, prices([1.5, 2.5, "2,5"]))
    refused("line 3, column 'price': '3'", converted, json_prices([1, 2, "3"]))
    refused("line 2, column 'price': '\\$4'", converted, json_prices([[1, 2], [3, "$4"]]))


@pytest.mark.parametrize(
    "cells",
    [
        ["12", "7B", "15"],
        ["7B", "12", "15"],
        ["12"] * 50 + ["7B"],
        ["250.01"] * 50 + ["V45.81"],
        ["22"] * 50 + ["X", "MT"],
        ["10001"] * 50 + ["02134", "abroad"],
        ["113803", "A/5 21171", "373450", "330877"],
        ["$1", "$2", "0"],
        ["tea", "3", "rye bread", "4", "5"],
    ],
)
def test_codes_and_mixed_text_stay_text(cells):
    assert converted(prices(cells))["price"] == cells


def test_the_command_names_its_own_flag_for_a_type():
    assert "--feature price=string" in command("convert", prices([1, "$2"]), "t.tfrecord").stderr


def arrays(*names):
    for number, name in enumerate(names):
        np.save(name, [number])
    return [f"{name}.npy" for name in names]


@pytest.mark.parametrize(
    "names", [("B2", "B3"), ("band_2", "band_3"), ("x-0", "x-2"), ("x-0-of-3", "x-1-of-3")]
)
def test_numbered_arrays_that_may_be_features(names):
    files, base = arrays(*names), names[0].rstrip("0123456789_-of")
    refused(f"columns=\\['{base}'\\]", converted, files)
    assert f"--columns {','.join(names)} " in command("convert", *files, "t.tfrecord").stderr
    assert converted(files, columns=list(names)) == {names[0]: [0], names[1]: [1]}
    assert converted(files, columns=[base]) == {base: [0, 1]}


def test_arrays_that_are_numbered_from_0_or_1_are_parts():
    refused("one order", converted, arrays("x0", "x1", "y1", "y0"))
    assert converted(arrays("x0", "x1", "y_1", "y_2")) == {"x": [0, 1], "y": [2, 3]}
    assert converted(arrays("B2", "y")) == {"B2": [0], "y": [1]}


@pytest.mark.parametrize("through", ["t.tfrecord", "t.npz"])
def test_a_condition_compares_integers_and_floats_exactly(through):
    big = [2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**63), 1]
    table = {
        "id": np.array(big),
        "x": np.array([2**24, 2**53, 2**63, -(2**63), np.nan], np.float32),
        "u": np.array([2**24 + 1, 2**53, 2**64 - 1, 0, 1], np.uint64),
    }
    np.savez("t.npz", **table)
    tfrio.write(table, "t.tfrecord", schema={"u": "raw"})
    for where, rows in {
        "id > x": [0, 1],
        "x > id": [2],
        "id == x": [3],
        "id != x": [0, 1, 2, 4],
        "id == u": [0, 4],
        "u > id": [2, 3],
    }.items():
        assert converted(through, where=where, columns="id")["id"] == [big[row] for row in rows], (
            where
        )


def test_a_condition_finds_a_stored_tenth():
    tfrio.write({"x": [0.1, 0.2]}, "t.tfrecord")
    for where in ("x <= 0.1", "x == 0.1", "x in (0.1, 5)", "x > 0.1"):
        assert command("count", "t.tfrecord", "--where", where).stdout == "1\n"


def test_a_field_in_the_name_of_an_export():
    tfrio.write({"x": [1]}, "t.tfrecord")
    with pytest.raises(ValueError, match="{day}"):
        tfrio.convert("t.tfrecord", "log-{day}.csv")
    assert not list(Path().glob("log*"))


@pytest.mark.parametrize("name", ["sales.csv", "sales.jsonl"])
def test_looking_at_a_table_points_to_convert(name):
    put("item,price\ntea,1.5\n" if "csv" in name else '{"item": "tea", "price": 1.5}\n', name)
    for subcommand in ("head", "info", "count", "stats"):
        result = command(subcommand, name)
        assert result.exit_code == 1
        assert "tfrio convert" in result.stderr and "repair" not in result.stderr


def test_an_average_under_dates_is_a_summary_but_under_names_is_data():
    text = "day,B2\n2024-04-13,1\n2024-04-14,3\nAverage,2\n"
    refused("line 4 .*--drop-totals", converted, put(text))
    refused("line 4 .*--drop-totals", series, text)
    assert converted(put("rating,n\nGood,1\nBad,3\nAverage,2\n"))["n"] == [1, 3, 2]


@pytest.mark.parametrize("count", [3, 200_000])
def test_an_unlabelled_sum_of_decimals(count):
    text = "day;B2\n" + "2024-04-13;1,25\n" * count
    put(text + f";{1.25 * count}\n".replace(".", ","))
    refused(f"line {count + 2} .*--drop-totals", converted, "t.csv")
    assert len(converted("t.csv", csv=CsvOptions(keep_totals=False))["B2"]) == count
    assert len(converted(put(text + ";2,5\n"))["B2"]) == count + 1


def test_a_footnote_under_numbers():
    text = "year,B2\n2023,1.5\n2024,5\nSource: the shop,\n"
    refused("0.csv, line 4 .*footnote", series, text, "year,B2\n" + "2023,1.5\n" * 9)
    put(text)
    refused("line 4 .*footnote.*--drop-totals", converted, "t.csv")
    assert converted("t.csv", csv=CsvOptions(keep_totals=False))["year"] == [2023, 2024]


def test_a_word_among_dates():
    days = ["2024-04-13", "pending", "2024-04-14", "2024-04-15"]
    refused("line 3, column 'price': 'pending'.*--missing", converted, prices(days))
    assert converted("t.csv", csv=CsvOptions(missing=["pending"]))["price"][1] is None


def test_features_survive_a_trip_through_parquet():
    for name, classes in {"a": ("cat", "dog"), "b": ("dog", "cat")}.items():
        schema = {"x": "raw", "y": tfrio.Feature("int64", class_names=classes)}
        tfrio.write({"x": [0.1, 0.2], "y": [0, 1]}, f"{name}.tfrecord", schema=schema)
        tfrio.convert(f"{name}.tfrecord", f"{name}.parquet")
    refused("'y' means something else in .*b.parquet", converted, ["a.parquet", "b.parquet"])
    for where in (None, "y >= 0"):
        assert converted("a.parquet", where=where)["x"] == [0.1, 0.2]
        assert tfrio.read("out/t.tfrecord").schema == tfrio.read("a.tfrecord").schema


@pytest.mark.parametrize("row", ["Subtotal,3", '"SUB-TOTAL:",3'])
def test_subtotals_in_the_middle_of_a_file(row):
    text = f"item,B2\na,1\nb,2\n{row}\n" + "c,4\n" * 9 + f"{row}\n" + "d,5\n" * 9
    refused("line 4 .*--drop-totals", converted, put(text))
    refused("line 4 .*--drop-totals", series, text, "item,B2\na,1\n")
    assert converted("t.csv", csv=CsvOptions(keep_totals=False))["B2"] == [1, 2, *[4] * 9, *[5] * 9]
    assert converted("t.csv", csv=CsvOptions(keep_totals=True))["B2"].count(3) == 2


def test_the_word_subtotal_in_ordinary_data():
    found = converted(put("subtotal,kind,n\nsubtotal is wrong,a,1\nb,subtotal,2\nc,d,4\n"))
    assert found["n"] == [1, 2, 4]


@pytest.mark.parametrize("first", ["Total,60\n", '"TOTAL:",60\r\n'])
def test_totals_in_the_first_row(first):
    rest = "tea,10\n" * 6
    text = "item,B2\n" + first + rest
    refused("line 2 .*--drop-totals", converted, put(text))
    refused("1.csv, line 2 .*keep_totals", series, "item,B2\n" + rest, text)
    assert converted("t.csv", csv=CsvOptions(keep_totals=False))["B2"] == [10] * 6
    assert converted("t.csv", csv=CsvOptions(keep_totals=True))["B2"] == [60] + [10] * 6
    assert converted(put(text + first + rest))["B2"].count(60) == 2


@pytest.mark.parametrize("at", [0, 3])
def test_totals_in_json_lines(at):
    rows = [{"item": item, "n": 20} for item in ("tea", "rye", "oil")]
    rows.insert(at, {"item": "Total", "n": 60})
    text = "".join(json.dumps(row) + "\n" for row in rows)
    refused(f"line {at + 2} .*--drop-totals", converted, put(f"\n{text}\n", "t.jsonl"))
    assert converted("t.jsonl", csv=CsvOptions(keep_totals=False))["n"] == [20] * 3
    assert converted("t.jsonl", csv=CsvOptions(keep_totals=True))["n"][at] == 60
    assert len(converted(put(text * 2, "t.jsonl"))["n"]) == 8


def test_whole_numbers_that_are_grouped_with_spaces():
    refused("line 3, column 'price': '1 234'.*--thousands ' '", converted, prices([15, "1 234"]))
    assert converted("t.csv", csv=CsvOptions(thousands=" "))["price"] == [15, 1234]
    assert converted("t.csv", schema={"price": "string"})["price"] == ["15", "1 234"]
    assert converted(prices(["1 234", 0.5]))["price"] == [1234, 0.5]
    assert converted(prices(["1 234", "tea", "rye"]))["price"] == ["1 234", "tea", "rye"]


@pytest.mark.parametrize(
    ("day", "odd"),
    [
        ("2024-04-13", "2024-02-30"),
        ("2024-04-13", "0000-00-00"),
        ("13.04.2024", "31.04.2024"),
        ("13 Apr 2024", "pending"),
        ("April 13, 2024", "April 31, 2024"),
    ],
)
def test_a_date_that_does_not_exist(day, odd):
    refused(f"line 4, column 'price': '{odd}'.*--missing", converted, prices([day, day, odd, day]))
    found = converted("t.csv", csv=CsvOptions(missing=[odd]))["price"]
    assert list(map(str, found)) == ["2024-04-13", "2024-04-13", "None", "2024-04-13"]
