"""count, stats, diff, extract, and the flags that choose records."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from support import plain, snapshot

import tfrio
from tfrio.cli.main import main

PNG = b"\x89PNG\r\n\x1a\n"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tfrio.write({"id": np.arange(100), "city": ["Oslo", "Lima"] * 50}, "t.tfrecord", shards=3)


def run(line, code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def test_count():
    assert run("count t.tfrecord").stdout == "100\n"
    where = "--where \"city == 'Oslo'\""
    for flags, count in {where: 50, f"{where} --sample-fraction .5": 25, "--limit 7": 7}.items():
        assert run(f"count t.tfrecord {flags}").stdout == f"{count}\n"
        assert run(f"count t-*.tfrecord --ignore-manifest {flags}").stdout == f"{count}\n"
    tfrio.write([b"not", b"Examples"], "p.tfrecord", manifest=False)
    assert run("count p.tfrecord").stdout == "2\n"


def test_head():
    def ids(flags):
        return [row["id"] for row in json.loads(run(f"head t.tfrecord --json {flags}").stdout)]

    assert ids("--at 50,-1 --at 3:5,98:") == [50, 99, 3, 4, 98, 99]
    assert ids("--where 'id > 90' --at 0,-1") == [91, 99]
    assert ids("--where 'id > 90' --limit 2") == [91, 92]
    assert ids("--limit 12") == list(range(12)) and ids("--at 200:300") == []
    assert run("head t.tfrecord --at -1").stdout.splitlines()[1].split() == ["99", "99", "Lima"]
    shown = run("head t.tfrecord --where 'id == 3' --columns city --json").stdout
    assert json.loads(shown) == [{"city": "Lima"}]
    assert "out of range for 100" in run("head t.tfrecord --at 100", 2).stderr
    page = run("head t.tfrecord --html -").stdout
    assert page.index("Oslo") < page.index("Features")


def test_stats():
    lines = run("stats t.tfrecord --where 'id < 5'").stdout.splitlines()
    assert lines[0] == "5 records"
    assert lines[3].split() == ["id", "int64", "0%", "2", "1.414", "0", "2", "4", "5"]
    assert lines[4].endswith('top "Oslo" 60.0%')
    found = json.loads(run("stats t.tfrecord --json --html r.html --columns id").stdout)
    assert list(found["features"]) == ["id"] and found["features"]["id"]["max"] == 99
    assert "49.5" in Path("r.html").read_text("utf-8")
    assert "--overwrite" in run("stats t.tfrecord --html r.html", 1).stderr


def test_stats_against():
    tfrio.write({"id": np.arange(100) + 50}, "u.tfrecord")
    lines = run("stats u.tfrecord --against t.tfrecord --check", 1).stdout.splitlines()
    assert lines[1] == "city: the feature is gone" and "drifted by 0.50" in lines[2]
    found = json.loads(run("stats u.tfrecord --against t.tfrecord --threshold .6 --json").stdout)
    assert [change["kind"] for change in found["changes"]] == ["lost"]
    assert "no changes" in run("stats t.tfrecord --against t.tfrecord --check").stdout
    refusal = run("stats t.tfrecord --against u.tfrecord --html u.tfrecord --overwrite", 2)
    assert "is an input" in refusal.stderr


def test_diff():
    run("convert t.tfrecord u.tfrecord.gz --shuffle --no-manifest")
    result = run("diff t.tfrecord u.tfrecord.gz --unordered", 1)
    assert "string != bytes" in result.stdout and "--ignore-manifest" in result.stderr
    same = run("diff t-*.tfrecord u.tfrecord.gz --unordered --ignore-manifest")
    assert same.stdout == "Equal: 100 records\n"
    run("convert t.tfrecord v.tfrecord --where 'id != 98'")
    found = json.loads(run("diff t.tfrecord v.tfrecord --json --columns id", 1).stdout)
    assert found["differences"] == [
        {"kind": "value", "feature": "id", "record": 98, "a": 98, "b": 99},
        {"kind": "record", "feature": None, "record": 99, "a": {"id": 99}, "b": None},
    ]
    run("diff t.tfrecord v.tfrecord --limit 98")


def test_a_saved_schema_as_a_contract():
    run("info t.tfrecord --save-schema s.json")
    Path("a.csv").write_text("key,city,note\n1,007,x\n")
    line = "convert a.csv a.tfrecord --schema s.json --strict --rename key=id"
    assert "'note'" in run(line, 1).stderr
    run(f"{line} --drop note")
    assert plain(tfrio.read("a.tfrecord")[0]) == {"id": 1, "city": "007"}
    Path("a.csv").write_text("key,city\n1,\n")
    assert "'city', row 0" in run(f"{line} --overwrite", 1).stderr


@pytest.mark.parametrize(
    "flags", ["--drop city --from tfrecord", "--columns id --feature id=int32"]
)
def test_a_pipe_as_input(flags):
    line = [sys.executable, "-m", "tfrio", "convert", "-", "o.tfrecord", "--where", "id < 2"]
    first = Path(tfrio.read("t.tfrecord").files[0]).read_bytes()
    subprocess.run([*line, *flags.split()], input=first, check=True)
    assert plain(tfrio.read("o.tfrecord").to_numpy()) == {"id": [0, 1]}


def test_append():
    Path("1.csv").write_text("zip,on,n\nK1A,true,1\n")
    Path("2.csv").write_text("zip,on,n\n10001,0,2\n")
    run("convert 1.csv days.tfrecord --append")
    line = "convert 2.csv days.tfrecord --append --append-id 2"
    assert run(line).stdout.startswith("Wrote 1 record")
    assert run(line).stdout == "Already done: the set has the append '2'\n"
    run("convert days.tfrecord days.tfrecord --append --where 'n == 1'")
    expected = {"zip": ["K1A", "10001", "K1A"], "on": [True, False, True], "n": [1, 2, 1]}
    assert plain(tfrio.read("days.tfrecord").to_numpy()) == expected
    assert run("repair days.tfrecord fixed.tfrecord").stdout.startswith("Kept 3 records")
    assert "not both" in run(f"{line} --overwrite", 2).stderr
    assert "--append does not apply" in run("convert t.tfrecord t.csv --append", 2).stderr
    assert "--append-id needs --append" in run("convert 1.csv o.tfrecord --append-id 1", 2).stderr


def test_partitions_and_their_sidecars():
    line = "lake/data.tfrecord --partition-by city --sidecar id --sidecar-name ids.parquet"
    run(f"convert t.tfrecord {line}")
    assert run("count lake/data.tfrecord --where \"city == 'Lima'\"").stdout == "50\n"
    assert run("verify lake/data.tfrecord").stdout.startswith("OK: 100 records in 2 files")
    for source in ("lake/city=Oslo/data.tfrecord", "lake/city=Oslo/ids.parquet"):
        assert "is an input" in run(f"convert {source} {line} --overwrite", 2).stderr
    Path("lake/city=Oslo/ids.parquet").unlink()
    assert "city=Oslo/ids.parquet: the manifest lists" in run("verify lake/data.tfrecord", 1).stdout
    Path("lake/city=Oslo/data.tfrecord").unlink()
    assert "50 records lost" in run("repair lake/data.tfrecord fixed.tfrecord").stdout


def test_tfds_folders():
    run("convert t.tfrecord mine/1.0.0/{split}.tfrecord --split train=.8,test=.2 --tfds mine")
    train = tfrio.read("mine/1.0.0", split="train").to_numpy()["id"].tolist()
    assert run("count mine/1.0.0 --tfds-split train").stdout == f"{len(train)}\n"
    info = json.loads(run("info mine/1.0.0 --tfds-split train[:7] --json --ignore-manifest").stdout)
    assert (info["num_records"], info["schema_from"]) == (7, "features.json")
    assert "slice" in run("info mine/1.0.0 --tfds-split train[:7] --tensorflow", 2).stderr
    for output in ("o.tfrecord", "o.csv"):
        run(f"convert mine/1.0.0 {output} --tfds-split train[:7] --where 'id > 0' --columns city")
    cities = [["Oslo", "Lima"][n % 2] for n in train[:7] if n]
    assert plain(tfrio.read("o.tfrecord").to_numpy()) == {"city": cities}
    assert Path("o.csv").read_text().replace('"', "").split() == ["city", *cities]
    run("convert mine/1.0.0 all.tfrecord --tfds-split all")
    run("diff all.tfrecord t.tfrecord --unordered")


def test_extract_undoes_the_conversion_of_a_folder():
    for name in ("cat/1.png", "cat/more/é 2.png", "dog/1.png"):
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).write_bytes(PNG + name.encode())
    run("convert pets p.tfrecord --no-shuffle")
    assert run("extract p.tfrecord a --name path").stdout.startswith("Wrote 3 files")
    assert snapshot("a") == snapshot("pets")
    run("extract p.tfrecord b --by class_name --where 'label == 1'")
    assert snapshot("b") == {"dog/000000.png": PNG + b"dog/1.png"}
    assert "new or empty" in run("extract p.tfrecord a", 1).stderr
    assert "--data" in run("extract t.tfrecord c", 2).stderr
    assert "only bytes and text" in run("extract t.tfrecord c --data id", 1).stderr


def test_extract_keeps_every_file_inside_its_folder(tmp_path):
    names = ["../up", str(tmp_path / "absolute"), "..\\..\\up", "..", "", None, "a.png", "a.png"]
    names += ["a.png/b", "c.png/d", "c.png", "NUL.txt", "-rf", ".hidden", "C:x", "a\0\n\u202e"]
    names += ["é" * 400 + ".jpeg", "?" * 199, "deep/" * 2000, "." * 199, "dot. /x"]
    contents = [b"%d" % number for number in range(len(names))]
    tfrio.write({"name": names, "data": contents}, "n.tfrecord")
    before = snapshot(tmp_path)
    run("extract n.tfrecord a/b/out --name name")
    files = snapshot("a/b/out")
    assert sorted(files.values()) == sorted(contents)
    assert len(snapshot(tmp_path)) == len(before) + len(names)
    assert (files["a.png"], files["a-7.png"], files["%4EUL.txt"]) == (b"6", b"7", b"11")
    for part in (part for path in files for part in path.split("/")):
        assert part.isprintable() and part[0] not in "-." and part[-1] not in ". "


def test_extract_lists_and_nulls():
    tfrio.write({"frames": [[PNG, b"\xff\xd8\xff"], None, [b""]]}, "l.tfrecord")
    assert "1 record with no value" in run("extract l.tfrecord out").stderr
    assert list(snapshot("out")) == ["000000-0.png", "000000-1.jpg", "000002-0.bin"]
