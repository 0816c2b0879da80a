import dataclasses
import json
import re
import shlex
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tfrio
from tfrio import Feature
from tfrio.cli import flags
from tfrio.cli.main import main
from tfrio.formats import stored

HOSTILE = "\x1b[2J\x9b\u202e[bold]<script>alert(1)</script>\n"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text("id,name,x\n1,Ann,0.1\n2,,2.5\n3,null,NaN\n")
    tfrio.convert("t.csv", "t.tfrecord")


def run(line, code=0, **options):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


def test_convert_ends_with_a_summary():
    result = run("convert t.csv o.tfrecord --shards 2 --columns x,id --feature x=float64:raw")
    assert result.stderr == ""
    assert result.stdout.splitlines() == [
        "Wrote 3 records (150 B) in 2 files, "
        "o-00000-of-00002.tfrecord to o-00001-of-00002.tfrecord",
        "",
        "feature  type           shape   nulls",
        "x        float64 (raw)  scalar  no",
        "id       int64          scalar  no",
    ]


def test_slices_and_splits():
    np.save("a.npy", np.arange(300).reshape(100, 3))
    run("convert a.npy {split}.tfrecord --slice X=:2 --slice y=2 --split a=.5,b=.5 --split-by y")
    parts = [tfrio.read(f"{name}.tfrecord").to_numpy() for name in "ab"]
    assert sorted([*parts[0]["y"], *parts[1]["y"]]) == list(range(2, 300, 3))
    assert (parts[0]["X"][:, 1] + 1 == parts[0]["y"]).all()


def test_standard_input_and_output():
    run("convert - o.tfrecord --names a,b --missing -9 --delimiter '\\t'", input="1\t-9\n2\t3\n")
    result = run("convert o.tfrecord - --to jsonl")
    assert result.stdout == '{"a":1,"b":null}\n{"a":2,"b":3}\n'
    assert result.stderr.startswith("Wrote 2 records")


@pytest.mark.parametrize(
    ("text", "feature"),
    [
        ("raw", Feature(encoding="raw")),
        ("Nx4:uint8:sequence", Feature("uint8", (None, 4), sequence=True)),
        ("datetime64[s, +01:00]:scalar", Feature("datetime64[s, +01:00]", ())),
        ("string:default=1:2", Feature("string", default="1:2")),
        ("default=[1,2]", Feature(default=[1, 2])),
    ],
)
def test_feature_syntax(text, feature):
    assert flags.features([f"x={text}"]) == {"x": feature}


def test_the_flags_cover_the_library():
    options = {option.name: option for option in main.commands["convert"].params}
    assert {field.name for field in dataclasses.fields(tfrio.CsvOptions)} <= set(options)
    assert tuple(options["input_format"].type.choices) == stored.INPUT_FORMATS
    assert tuple(options["output_format"].type.choices) == stored.OUTPUT_FORMATS


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        (
            "convert t.csv t.tfrecord",
            1,
            "t.tfrecord already exists; to replace it, pass --overwrite",
        ),
        ("convert no.csv o.tfrecord", 1, "no such file: no.csv"),
        ("convert day.csv o.tfrecord", 1, "say dmy or mdy with --date-order"),
        ("convert t.csv o.tfrecord --feature name=int64", 1, "line 2"),
        ("convert t.csv o.tfrecord --feature nope=int64", 1, "--feature names 'nope'"),
        ("convert t.csv o.tfrecord --feature x=nope", 2, "unknown dtype"),
        ("convert t.csv o.tfrecord --slice x=1", 2, "--slice does not apply"),
        ("convert t.csv o.tfrecord --slice x=a", 2, "X=0:42"),
        ("convert t.csv o.tfrecord --max-shard-bytes big", 2, "--max-shard-bytes must be"),
        ("convert t.csv o.tfrecord --split a=1", 2, "--split and '{split}'"),
        ("convert t.csv o.tfrecord --overwrite --resume", 2, "not both"),
        ("convert t.csv o.tfrecord --decimal x", 2, "--decimal must be"),
        ("convert t.csv", 2, "Missing argument"),
        ("convert t.csv t.csv/o.tfrecord", 1, "t.csv"),
        ("head t.csv", 1, "Not a TFRecord file"),
        ("head t.tfrecord --columns nope", 1, "--columns names 'nope'"),
        ("head t.tfrecord --html t.tfrecord --overwrite", 2, "is an input"),
        ("info nothing", 1, "no such file"),
        ("repair t.tfrecord t.tfrecord --overwrite", 2, "is an input"),
    ],
)
def test_mistakes(line, code, message):
    Path("day.csv").write_text("day\n03/04/2024\n")
    result = run(line, code)
    assert message in result.stderr and result.stdout == ""


def test_a_value_that_reads_like_an_option_is_quoted_unchanged():
    Path("odd.csv").write_text("n\nsee manifest=False now\n")
    assert (
        "'see manifest=False now'" in run("convert odd.csv o.tfrecord --feature n=int64", 1).stderr
    )


def test_info():
    assert run("info t.tfrecord").stdout.splitlines()[1:] == [
        "records      3",
        f"size         {Path('t.tfrecord').stat().st_size} B",
        "compression  none",
        "schema       from manifest",
        f"version      {tfrio.read('t.tfrecord').version}",
        "",
        "feature  type     shape   nulls",
        "id       int64    scalar  no",
        "name     string   scalar  yes",
        "x        float32  scalar  no",
    ]
    found = json.loads(run("info t.tfrecord --json --ignore-manifest").stdout)
    assert (found["num_records"], found["schema_from"]) == (3, "all records")
    assert [(f["dtype"], f["nullable"]) for f in found["features"]][1] == ("bytes", True)
    code = run("info t.tfrecord --tensorflow").stdout
    assert "'id': tf.io.FixedLenFeature([], tf.int64)" in code and "import tfrio" not in code


def test_head():
    assert run("head t.tfrecord").stdout.splitlines() == [
        "#  id  name      x",
        "0   1  Ann     0.1",
        "1   2  null    2.5",
        '2   3  "null"  nan',
    ]
    assert json.loads(run("head t.tfrecord --json").stdout) == [
        {"id": 1, "name": "Ann", "x": 0.1},
        {"id": 2, "name": None, "x": 2.5},
        {"id": 3, "name": "null", "x": "NaN"},
    ]


def test_head_abridges_and_reads_only_the_start():
    tfrio.write({"v": np.arange(10**6).reshape(1000, -1)}, "big.tfrecord", manifest=False)
    with open("big.tfrecord", "r+b") as file:
        file.seek(200_000)
        file.write(b"damage")
    _, row = run("head big.tfrecord -n 1").stdout.splitlines()
    assert row.startswith("0  [0, 1, 2, ") and row.endswith(", …] (1000)") and len(row) < 130
    result = run("head big.tfrecord -n 1000", 1)
    assert "[1000, 1001" in result.stdout and "`tfrio repair`" in result.stderr


def test_records_that_are_not_examples():
    tfrio.write([b"plain text", b"\xff\xfe"], "p.tfrecord")
    result = run("head p.tfrecord --json")
    assert json.loads(result.stdout) == [{"record": "plain text"}, {"record": {"base64": "//4="}}]
    assert "shown as bytes" in result.stderr
    assert json.loads(run("info p.tfrecord --json").stdout)["num_records"] == 2


@pytest.mark.parametrize("line", ["info", "head", "verify", "index", "head --columns nope"])
def test_text_cannot_control_the_terminal(line):
    tfrio.write({HOSTILE: [HOSTILE], "list": [[HOSTILE]]}, "dir/\x1b[31m.tfrecord")
    text = run(f"{line} dir", int("nope" in line), color=True).output
    text = re.sub("\x1b\\[[01]m", "", text).removeprefix("\x1b[31merror")  # our own styles
    assert text.replace("\n", "").isprintable()
    assert "[bold]" in text or line in ("verify", "index")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_and_the_notebook():
    record = {
        HOSTILE: HOSTILE,
        "png": b"\x89PNG\r\n\x1a\n" + b'"><script>',
        "svg": b'<svg onload="alert(1)"/>',
        "pixels": np.zeros((8, 8), np.uint8),
        "wave": np.array([np.nan, np.inf, *range(500)]),
    }
    tfrio.write([record], "<b>.tfrecord")
    run("head '<b>.tfrecord' --html page.html")
    for text in (Path("page.html").read_text("utf-8"), tfrio.read("<b>.tfrecord")._repr_html_()):
        page = Page(text)
        names = [tag for tag, _ in page.tags]
        assert not {"script", "b", "link"} & set(names) and names.count("svg") == 1
        sources = [attributes["src"] for _, attributes in page.tags if "src" in attributes]
        assert [source[:22] for source in sources] == ["data:image/png;base64,"] * 2
        for shown in ("<script>alert(1)", "<svg onload", "502 values, 0 to 499, 2 not finite"):
            assert shown in page.text
    assert "--overwrite" in run("head t.tfrecord --html page.html", 1).stderr


def test_verify_and_repair():
    assert run("verify t.tfrecord").stdout.startswith("OK: 3 records in 1 file")
    run("index t.tfrecord")
    spans = [tuple(map(int, row.split())) for row in Path("t.tfindex").read_text().splitlines()]
    offset, size = spans[1]
    with open("t.tfrecord", "r+b") as file:
        file.seek(offset + 14)
        file.write(b"?")
    place = f"t.tfrecord: bytes {offset} to {offset + size}, after 1 good records"
    assert run("verify t.tfrecord", 1).stdout.startswith(place)
    report = json.loads(run("verify t.tfrecord --json", 1).stdout)
    assert not report["ok"] and [p["offset"] for p in report["problems"]] == [offset]
    output = run("repair t.tfrecord fixed.tfrecord").stdout
    assert output.startswith(place) and "1 record lost" in output
    assert tfrio.read("fixed.tfrecord").to_numpy()["id"].tolist() == [1, 3]


def test_guarded_cells_are_counted():
    tfrio.write({"a": ["=1", "=2", "x"]}, "f.tfrecord")
    assert "guarded 2 cells" in (message := run("convert f.tfrecord f.csv").stderr)
    assert "--exact" in message and run("convert f.tfrecord g.csv --exact").stderr == ""


@pytest.mark.parametrize("command", [[], ["convert"]])
def test_help_has_examples_and_imports_no_library(command):
    line = [sys.executable, "-X", "importtime", "-m", "tfrio", *command, "--help"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.split("|")[-1].strip() for row in done.stderr.splitlines()}
    assert "Examples:" in done.stdout and "click" in imported
    assert not imported & {"numpy", "pyarrow", "rich", "fsspec"}


@pytest.mark.parametrize("name", main.commands)
def test_the_examples_in_each_help_parse(name):
    examples = run(f"{name} --help").stdout.partition("Examples:\n")[2].partition("\n\n")[0]
    assert examples
    for words in map(shlex.split, examples.splitlines()):
        assert words[:2] == ["tfrio", name]
        main.commands[name].make_context(name, words[2:])


@pytest.mark.parametrize("line", ["head big.tfrecord -n 99999", "convert big.tfrecord - --to csv"])
def test_a_closed_pipe_is_quiet(line):
    tfrio.write({"n": np.arange(10**15, 10**15 + 20_000)}, "big.tfrecord")
    command = [sys.executable, "-m", "tfrio", *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""
