import os

import numpy as np
import pytest
from support import column, run_python, snapshot

import tfrio
from tfrio.storage.stores import local

SPLIT = {"split": {"a": 0.8, "b": 0.2}, "sidecar": "key"}


def maker(calls, fail_at=None):
    def make(item):
        if item == fail_at:
            raise KeyError("interrupted")
        calls.append(item)
        return [{"id": item, "key": str(item), "v": [0.5] * (item % 4)}] * (item % 3)

    return make


@pytest.mark.parametrize(
    ("options", "first_again"),
    [
        ({"shards": 5}, 60),
        ({"max_shard_records": 7}, 71),
        ({"max_shard_bytes": 1000, "compression": "gzip"}, 50),
        ({"shards": 5, **SPLIT}, 60),
        ({"max_shard_records": 4, **SPLIT}, 30),
    ],
)
@pytest.mark.parametrize("workers", [1, 3])
def test_resume_keeps_finished_shards_and_gives_the_same_bytes(
    tmp_path, options, first_again, workers
):
    name = "{split}/a.tfrecord" if "split" in options else "a.tfrecord"
    options = {**options, "executor": "thread", "workers": workers, "mode": "resume"}
    whole = tfrio.write_map(maker([]), range(100), tmp_path / "whole" / name, **options)
    target = tmp_path / "resumed" / name
    for fail_at in (35, 75):
        with pytest.raises(KeyError, match="finished shards.*mode='resume'"):
            tfrio.write_map(maker([], fail_at), range(100), target, **options)
        assert list(tmp_path.glob("resumed/**/*.tfrecord*")) == []
    calls = []
    result = tfrio.write_map(maker(calls), range(100), target, **options)
    assert min(calls) >= first_again
    assert snapshot(tmp_path / "resumed") == snapshot(tmp_path / "whole")
    assert (result.num_records, result.schema) == (whole.num_records, whole.schema)

    calls.clear()
    assert tfrio.write_map(maker(calls), range(100), target, **options) == result
    assert calls == []


def interrupt(path, **options):
    with pytest.raises(KeyError):
        tfrio.write_map(maker([], 75), range(100), path, workers=1, **{"shards": 5, **options})


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.parametrize(
    ("items", "change", "what"),
    [
        (101, {}, "number of items was 100 and is now 101"),
        (100, {"shards": 4}, "shards was 5"),
        (100, {"schema": {"id": "int16"}}, "schema"),
        (100, {"compression": "gzip"}, "compression"),
        (100, {"columns": ["id"]}, "columns"),
    ],
)
def test_a_changed_job_is_refused(path, finished, items, change, what):
    interrupt(path)
    if finished:
        tfrio.write_map(maker([]), range(100), path, shards=5, workers=1)
    before = snapshot(path.parent)
    with pytest.raises(tfrio.SchemaError, match=f"cannot resume.*{what}"):
        tfrio.write_map(maker([]), range(items), path, mode="resume", **{"shards": 5, **change})
    assert snapshot(path.parent) == before


def test_a_damaged_shard_is_written_again(tmp_path):
    tfrio.write_map(maker([]), range(100), tmp_path / "whole/a", shards=5, workers=1)
    interrupt(tmp_path / "resumed/a")
    staged = max(tmp_path.glob("resumed/_tfrio/*/*.part"), key=lambda p: tfrio.read(p)[0]["id"])
    content = bytearray(staged.read_bytes())
    content[50] ^= 1
    staged.write_bytes(content)
    calls = []
    tfrio.write_map(
        maker(calls), range(100), tmp_path / "resumed/a", shards=5, workers=1, mode="resume"
    )
    assert min(calls) == 40
    assert snapshot(tmp_path / "resumed") == snapshot(tmp_path / "whole")


def test_any_other_write_removes_what_was_staged(tmp_path):
    interrupt(tmp_path / "used/a")
    for folder in ("used", "fresh"):
        tfrio.write({"id": [1]}, tmp_path / folder / "a")
    assert snapshot(tmp_path / "used") == snapshot(tmp_path / "fresh")


def test_an_interrupted_overwrite_is_resumed_as_one(path):
    tfrio.write({"id": [-1]}, path)
    interrupt(path, mode="overwrite")
    assert column(path) == [-1]
    tfrio.write_map(maker([]), range(100), path, shards=5, workers=1, mode="resume")
    assert column(path)[:3] == [1, 2, 2]
    assert not path.exists()


def test_resume_does_not_adopt_a_strangers_file(path):
    path.write_bytes(b"theirs")
    with pytest.raises(FileExistsError):
        tfrio.write({"id": [1]}, path, mode="resume")


def test_with_no_manifest_a_finished_job_is_counted(path):
    options = {"shards": 2, "manifest": False, "mode": "resume"}
    first = tfrio.write({"id": range(5)}, path, **options)
    again = tfrio.write({"id": range(5)}, path, **options)
    assert (again.files, again.num_records) == (first.files, 5)
    assert len(os.listdir(path.parent)) == 2


def test_skips_from_before_the_interruption_are_still_listed(path):
    def items(stop):
        yield from map(str, range(stop))
        if stop < 50:
            raise KeyError

    make = lambda item: {"id": 1 // (int(item) % 20)}  # noqa: E731
    options = {"max_shard_records": 4, "on_error": "skip", "mode": "resume", "workers": 1}
    with pytest.raises(KeyError):
        tfrio.write_map(make, items(30), path, **options)
    with pytest.warns(UserWarning, match="3 items"):
        result = tfrio.write_map(make, items(50), path, **options)
    assert [skip.item for skip in result.skipped] == ["0", "20", "40"]


def test_tables_streams_and_writers_resume(tmp_path):
    ids = np.arange(3000)
    seen = []

    def checked(values):
        seen.extend(values[:1])
        if failing and values[-1] > 2000:
            raise KeyError
        return values

    def stream():
        yield tfrio.Batch({"id": ids[:1500]})
        yield from ({"id": i} for i in ids[1500 : 2500 if failing else None])
        if failing:
            raise KeyError

    def push(target):
        with tfrio.Writer(target, max_shard_records=700, mode="resume") as writer:
            for item in stream():
                writer.write(item) if isinstance(item, dict) else writer.write_batch(item)

    ways = {
        "table": lambda t: tfrio.write(
            {"id": ids}, t, shards=6, transform={"id": checked}, mode="resume"
        ),
        "stream": lambda t: tfrio.write(stream(), t, max_shard_records=700, mode="resume"),
        "writer": push,
    }
    for name, write in ways.items():
        failing = True
        with pytest.raises(KeyError, match="finished shards"):
            write(tmp_path / name / "a")
        failing = False
        seen.clear()
        write(tmp_path / name / "a")
        assert min(seen, default=2000) == 2000
        write(tmp_path / "whole" / name / "a")
        assert snapshot(tmp_path / name) == snapshot(tmp_path / "whole" / name)


def test_a_shorter_stream_is_refused(path):
    def stream(count):
        yield from ({"id": i} for i in range(count))
        if count > 5:
            raise KeyError

    with pytest.raises(KeyError):
        tfrio.write(stream(50), path, max_shard_records=10)
    with pytest.raises(tfrio.SchemaError, match="more items"):
        tfrio.write(stream(5), path, max_shard_records=10, mode="resume")


def test_an_interrupted_commit_is_refused_by_read_and_rolled_forward(tmp_path, monkeypatch):
    target, options = tmp_path / "{split}/a", {"shards": 2, "split": {"x": 0.5, "y": 0.5}}
    tfrio.write({"id": -np.arange(50)}, target, **options)
    moves, move = [], local.LocalStore.move

    def second_fails(store, source, destination):
        if "_tfrio" not in destination:  # a shard, and not a receipt or a manifest
            moves.append(1)
            if len(moves) == 2:
                raise ZeroDivisionError
        return move(store, source, destination)

    monkeypatch.setattr(local.LocalStore, "move", second_fails)
    with pytest.raises(ZeroDivisionError, match="commit.*mode='resume'"):
        tfrio.write({"id": np.arange(60)}, target, mode="overwrite", **options)
    for name in ("x/a", "y/a", "y", "x/a-*", "x/a-00000-of-00002"):
        with pytest.raises(tfrio.TfrioError, match="interrupted"):
            tfrio.read(tmp_path / name, manifest=False)
    tfrio.write({"id": np.arange(60)}, target, mode="resume", **options)
    assert sorted(column(tmp_path / "*/a-*")) == list(range(60))
    assert len(moves) == 5


def test_a_dead_process_blocks_nothing(tmp_path):
    code = """
        import os, signal, tfrio
        def make(i):
            if i == 25:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"id": i}
        tfrio.write_map(make, range(40), "out/a", shards=4, workers=1)
    """
    assert run_python(tmp_path, code, check=False).returncode != 0
    calls = []
    make = lambda i: calls.append(i) or {"id": i}  # noqa: E731
    tfrio.write_map(make, range(40), tmp_path / "out/a", shards=4, workers=1, mode="resume")
    assert (min(calls), column(tmp_path / "out")) == (20, list(range(40)))
    assert len(os.listdir(tmp_path / "out/_tfrio")) == 1
