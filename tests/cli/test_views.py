"""Every tool sees what a view holds: mapped features, exploded steps, or whole messages."""

import json
import shlex
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import tfrio
from tfrio.cli.main import main

EPISODES = [
    {
        "id": n,
        "steps/pose": np.arange(2 * length, dtype=np.float32).reshape(length, 2) + 10 * n,
        "steps/frame": [b"\xff%d-%d" % (n, t) for t in range(length)],
    }
    for n, length in enumerate([3, 1, 4])
]
STEPS = [
    {"id": each["id"], "steps/pose": pose.tolist(), "steps/frame": frame}
    for each in EPISODES
    for pose, frame in zip(each["steps/pose"], each["steps/frame"])
]
MESSAGES = [b"\xff\xfe not an Example %d" % n for n in range(5)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tfrio.write(EPISODES, "episodes.tfrecord", shards=2)
    tfrio.write(STEPS, "steps.tfrecord", schema={"steps/pose": tfrio.Feature("float32", (2,))})
    tfrio.write(MESSAGES, "messages.tfrecord")


def run(line, code=0):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stderr if code == 2 else result.stdout


def rows(path, **options):
    return tfrio.read(path, **options).to_arrow().to_pylist()


def test_looking_at_steps():
    steps = "episodes.tfrecord --explode steps"
    assert run(f"count {steps}") == "8\n"
    assert run(f"count {steps} --where 'id > 0' --limit 4") == "4\n"
    for command in ("head --json", "head --at 3,-1", "stats --by-dimension steps/pose --json"):
        assert run(f"{command} {steps}") == run(f"{command} steps.tfrecord")
    info = json.loads(run(f"info {steps} --json"))
    assert info["num_records"] == 8
    assert [each["shape"] for each in info["features"]] == [[], [2], []]
    assert json.loads(run(f"info {steps} --json --sample"))["num_records"] is None
    assert "--explode" in run(f"info {steps} --tensorflow", 2)


@pytest.mark.parametrize("columns", ["id", "steps/pose", "steps"])
def test_steps_with_some_columns(columns):
    flags = f"--columns {columns} --where 'id != 1'"
    assert run(f"head episodes.tfrecord --explode steps {flags}") == run(
        f"head steps.tfrecord {flags}"
    )
    run(f"convert episodes.tfrecord out.tfrecord --explode steps {flags}")
    expected = rows("steps.tfrecord", columns=columns)
    assert rows("out.tfrecord") == expected[:3] + expected[4:]


@pytest.mark.parametrize("flags", ["", "--shards 3", "--shuffle", "--append"])
def test_converting_steps(flags):
    run(f"convert episodes.tfrecord out.tfrecord --explode steps {flags}")
    assert tfrio.diff("out.tfrecord", "steps.tfrecord", ordered=flags != "--shuffle").equal


def test_exporting_and_extracting_steps():
    tfrio.convert("episodes.tfrecord", "out.parquet", explode="steps")
    assert pq.read_table("out.parquet").to_pylist() == STEPS
    jsonl = "- --to jsonl --shuffle --drop id"
    assert run(f"convert episodes.tfrecord {jsonl} --explode steps") == run(
        f"convert steps.tfrecord {jsonl}"
    )
    run("extract episodes.tfrecord frames --explode steps --by id")
    assert Path("frames/2/000007.bin").read_bytes() == STEPS[7]["steps/frame"]
    assert "--explode does not apply" in run("convert out.parquet a.tfrecord --explode id", 2)


def test_resuming_with_other_lists_is_refused():
    tfrio.write({"id": [7], "a": [[1, 2]], "b": [[1, 2, 3]]}, "lists.tfrecord")
    options = {"columns": "id", "mode": "resume"}
    for _ in range(2):
        tfrio.convert("lists.tfrecord", "out.tfrecord", explode="a", **options)
    with pytest.raises(tfrio.SchemaError, match="cannot resume"):
        tfrio.convert("lists.tfrecord", "out.tfrecord", explode="b", **options)


def test_a_stated_shape_describes_the_stored_lists():
    tfrio.write({"xy": [[1, 2, 3, 4], [5, 6]]}, "flat.tfrecord", manifest=False)
    run("convert flat.tfrecord out.tfrecord --explode xy --feature xy=int64:Nx2")
    assert rows("out.tfrecord") == [{"xy": [1, 2]}, {"xy": [3, 4]}, {"xy": [5, 6]}]


def test_diff_of_steps_names_the_step():
    tfrio.write([*EPISODES[:2], EPISODES[2] | {"id": 7}], "other.tfrecord")
    output = run("diff episodes.tfrecord other.tfrecord --explode steps", 1)
    assert "record 4, 'id': 2 != 7" in output and "8 records against 8, of which 4" in output
    assert tfrio.diff(tfrio.read("episodes.tfrecord").explode("steps"), "steps.tfrecord").equal


def test_diff_and_stats_of_a_mapped_view():
    stored = tfrio.read("steps.tfrecord")
    doubled = stored.map({"id": lambda ids: 2 * ids})
    result = tfrio.diff(stored, doubled)
    first = result.differences[0]
    assert (result.num_different, first.record, first.a, first.b) == (5, 3, 1, 2)
    assert tfrio.diff(doubled, stored, ordered=False).differences[0].a["id"] == 2
    stats = doubled.map(lambda b: {"x": b["steps/pose"] * b["id"][:, None]}).stats(by_dimension="x")
    assert list(stats) == ["x"] and [each.max for each in stats["x"].dimensions] == [104, 108]
    assert stats.is_view


def test_looking_at_messages():
    messages = "messages.tfrecord --serialized proto"
    assert run(f"count {messages} --where 'len(proto) > 3'") == "5\n"
    assert list(json.loads(run(f"head {messages} --json"))[0]) == ["proto"]
    assert json.loads(run(f"stats {messages} --json"))["features"]["proto"]["distinct"] == 5
    assert json.loads(run(f"info {messages} --json"))["features"][0]["dtype"] == "bytes"
    run(f"extract {messages} out")
    assert [path.read_bytes() for path in sorted(Path("out").iterdir())] == MESSAGES


def test_converting_messages_copies_them():
    run("convert messages.tfrecord out.tfrecord --serialized proto --shuffle --shards 2")
    assert sorted(tfrio.read("out.tfrecord").serialized()) == MESSAGES
    run("diff messages.tfrecord out.tfrecord --serialized proto --unordered")
    run("convert messages.tfrecord out.parquet --serialized proto --limit 2")
    assert pq.read_table("out.parquet")["proto"].to_pylist() == MESSAGES[:2]
    run("convert steps.tfrecord copy.tfrecord --serialized proto --where 'len(proto) > 0'")
    assert rows("copy.tfrecord") == STEPS
