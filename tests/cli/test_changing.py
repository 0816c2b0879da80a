"""delete, compact, convert --replace, and what info says of a set that has changed."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from support import snapshot

import tfrio
from tfrio.cli.main import main

LAKE = "lake/data.tfrecord"


def run(line, code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code else result.stdout


def table(*rows):
    """Write a CSV file of (day, user) rows, whose id is made of both."""
    lines = "".join(f"{day},{user},d{day}u{user}\n" for day, user in rows)
    Path("in.csv").write_text(f"day,user,id\n{lines}")
    return "in.csv"


def rows(path=LAKE):
    dataset = tfrio.read(path)
    found = [(record["day"], record["user"]) for record in dataset]
    assert dataset.sidecar()["id"].to_pylist() == [f"d{day}u{user}" for day, user in found]
    assert tfrio.verify(path).ok
    return sorted(found)


@pytest.fixture(autouse=True)
def lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, added in {"mon": [(1, 7), (1, 8)], "tue": [(2, 7)], "late": [(1, 9)]}.items():
        flags = f"--append --append-id {name} --partition-by day --sidecar id"
        run(f"convert {table(*added)} {LAKE} {flags}")


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("--where 'user == 7'", [(1, 8), (1, 9)]),
        ("--where 'day < 2'", [(2, 7)]),
        ("--where \"id == 'd1u8'\"", [(1, 7), (1, 9), (2, 7)]),
        ("--append-id mon", [(1, 9), (2, 7)]),
        ("--append-id mon --where 'user == 7'", [(1, 8), (1, 9), (2, 7)]),
    ],
)
def test_delete_does_what_its_dry_run_said(flags, left):
    before, files = snapshot("lake"), set(tfrio.read(LAKE).files)
    *planned, summary = run(f"delete lake {flags} --dry-run").splitlines()
    assert snapshot("lake") == before
    assert summary.startswith(f"Would delete {4 - len(left)} record")
    assert run(f"delete {LAKE} {flags}") == summary.replace("Would delete", "Deleted") + "\n"
    assert rows() == left
    removed = {line.split()[2] for line in planned if line.startswith("Would remove")}
    assert {str(Path(name).resolve()) for name in removed} == files - set(tfrio.read(LAKE).files)


def test_compact():
    before, content = snapshot("lake"), rows()
    planned = run("compact lake --dry-run").splitlines()
    assert planned[-1] == "Would join small shards into 1 file, leaving 4 records in 2 files"
    assert "day=2" not in "".join(planned) and snapshot("lake") == before
    unchanged = "Nothing to join, leaving 4 records in 3 files\n"
    assert run("compact lake --max-shard-bytes 10") == unchanged
    assert run("compact lake") == "Joined small shards into 1 file, leaving 4 records in 2 files\n"
    assert rows() == content and len(tfrio.read(LAKE).files) == 2


@pytest.mark.parametrize("source", ["in.csv", "in.tfrecord"])
@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("", [(2, 7)]),
        ("--append-id mon", [(1, 9), (2, 7)]),
        ("--where 'user < 8'", [(1, 8), (1, 9)]),
    ],
)
def test_replace_keeps_the_partitions_and_sidecars_unasked(source, flags, left):
    run(f"convert {table((1, 5))} in.tfrecord --sidecar id")
    output = run(f"convert {source} {LAKE} --replace {flags}")
    assert output.splitlines()[0].endswith(f"in place of {4 - len(left)}")
    assert rows() == [(1, 5), *left]


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("delete lake", 2, "--where or --append-id"),
        ("delete lake --where 'usr == 7'", 1, "'usr'"),
        ("delete lake --append-id wed", 2, "no append named 'wed'"),
        ("compact lake --max-shard-bytes big", 2, "--max-shard-bytes must be"),
        (f"convert in.csv {LAKE} --replace --append", 2, "not both"),
        (f"convert in.csv {LAKE} --replace --where 'user < 9'", 1, "match"),  # it is no filter
        (f"convert {LAKE} lake/out.csv --replace", 2, "--replace does not apply"),
    ],
)
def test_a_mistake_changes_nothing(line, code, message):
    before = snapshot("lake")
    assert message in run(line, code) and snapshot("lake") == before


def test_a_set_whose_partition_is_gone_is_mended_as_the_error_says():
    shutil.rmtree("lake/day=1")
    assert "`tfrio delete SET --where CONDITION`" in run("count lake", 1)
    assert "`tfrio delete`" in run("delete lake --where 'user == 7'", 1)
    assert run("delete lake --where 'day == 1'").startswith("Deleted 3 records")
    assert rows() == [(2, 7)]


def test_files_with_no_manifest_are_given_one_as_the_error_says():
    run(f"convert {table((1, 7), (1, 8))} bare.tfrecord --no-manifest")
    run(re.search("`tfrio (.*)`", run("delete bare.tfrecord --where 'user == 7'", 1))[1])
    assert run("delete NEW --where 'user == 7'").startswith("Deleted 1 record, leaving 1 record")


def test_info_shows_the_version_and_the_appends():
    first = tfrio.read(LAKE).version
    assert f"version      {first}\n\nappend  records\nmon           2\n" in run("info lake")
    run("delete lake --where 'user == 8'")
    found = json.loads(run("info lake --json"))
    assert found["version"] == tfrio.read(LAKE).version != first
    assert found["appends"] == [{"id": name, "num_records": 1} for name in ("mon", "tue", "late")]
    bare = json.loads(run("info lake --json --ignore-manifest"))
    assert (bare["version"], bare["appends"]) == (None, [])
