"""A refusal names the flags that settle it, and those flags do."""

import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import tfrio
from tfrio.cli.main import main

FILES = {
    "a.csv": "user,day,n\n" + "".join(f"{n},{n % 2},{n}\n" for n in range(40)),
    "times.csv": "t,u\n1700000001.25,2460310.51\n1700000031.75,2460310.55\n",
    "half.csv": "user,day,n\n1,1,10.5\n",
    "gaps.csv": "a,b\n1,\n2,3\n",
}
SPLIT = "convert a.csv {split}.tfrecord --split-by user --split"


def run(line):
    return CliRunner().invoke(main, shlex.split(line))


@pytest.mark.parametrize(
    ("before", "line", "cure"),
    [
        ("", "convert times.csv t.tfrecord", "--feature t=raw --feature u=raw"),
        ("convert a.csv t.tfrecord", "convert a.csv t.tfrecord", "--overwrite"),
        (
            "convert a.csv lake/t.tfrecord --partition-by day",
            "convert a.csv lake/t.tfrecord --partition-by day",
            "--append",
        ),
        (
            f"{SPLIT} a=0.5,b=0.5 --seed 3",
            "convert a.csv {split}.tfrecord --split a=0.5,b=0.5 --append",
            "--split a=0.5,b=0.5 --split-by user --seed 3",
        ),
        (
            f"{SPLIT} a=0.5,b=0.5",
            "convert a.tfrecord again/{split}.tfrecord --split c=0.5,d=0.5 --split-by user",
            "--seed 1",
        ),
        ("", "convert a.csv t.tfrecord --feature typo=int64", "--feature NAME=nullable"),
        (
            "",
            "convert gaps.csv v/1.0.0/train.tfrecord --tfds v",
            "--feature b=default=VALUE",
        ),
    ],
)
def test_the_flags_that_a_refusal_names_settle_it(tmp_path, monkeypatch, before, line, cure):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    assert not before or run(before).exit_code == 0
    refusal = run(line)
    assert refusal.exit_code and cure in refusal.stderr
    assert not re.search(r"schema=|mode=|tfrio\.\w+\(|=True", refusal.stderr)
    if "NAME" in cure:
        line, cure = "convert a.csv t.tfrecord", "--feature typo=int64:nullable"
    settled = run(f"{line} {cure.replace('VALUE', '-1')}")
    assert settled.exit_code == 0, settled.stderr


def test_widening_a_set_for_an_append(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    run("convert a.csv SET")
    cure = re.search("`tfrio (.*)`", run("convert half.csv SET --append").stderr)[1]
    assert run(cure).exit_code == run("convert half.csv NEW --append").exit_code == 0
    assert run("count NEW --where 'n == 10.5'").stdout == "1\n"


def test_comparing_statistics_notices_that_labels_changed_their_meaning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, classes in {"a": ("cat", "dog"), "b": ("dog", "cat"), "c": ("cat", "dog")}.items():
        schema = {"y": tfrio.Feature("int64", class_names=classes)}
        tfrio.write({"y": [0, 1]}, f"{name}.tfrecord", schema=schema)
    changed = run("stats a.tfrecord --against b.tfrecord --check")
    assert changed.exit_code == 1 and "the class names disagree" in changed.stdout
    assert run("stats a.tfrecord --against c.tfrecord --check").exit_code == 0


def test_a_stray_file_in_class_folders_is_named_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "cat/1.jpg", "cat/2.jpg", "cat/notes.txt", "dog/1.jpg", "dog/2.jpg":
        Path("pets", name).parent.mkdir(parents=True, exist_ok=True)
        Path("pets", name).write_bytes(name.encode())
    result = run("convert pets out/t.tfrecord")
    assert result.exit_code == 0 and result.output.count("notes.txt") == 1


def test_a_split_is_shown_as_its_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text(FILES["a.csv"])
    output = run("convert a.csv t.tfrecord --split a=0.5,b=0.5").output
    assert "--split a=0.5,b=0.5 --seed 0;" in output and "Split(" not in output
