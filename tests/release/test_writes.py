"""Sets, unfinished writes and indexes that the release left on disk."""

import hashlib
import shutil
from pathlib import Path

import pytest
from release import writes
from release.common import FIXTURES, FixedStore, pinned

import tfrio

PINNED = pinned("writes")


@pytest.fixture
def restore(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(FIXTURES / name, "out")


@pytest.mark.parametrize("name", writes.SETS)
def test_a_released_set_reads_the_same(name):
    path = FIXTURES / "sets" / name / "data.tfrecord"
    assert writes.describe(path) == PINNED["sets"][name]
    assert tfrio.verify(path).ok


@pytest.mark.parametrize("name", writes.SETS)
def test_the_same_call_writes_the_same_bytes(name, path):
    assert writes.shard_digests(writes.SETS[name](path)) == PINNED["shards"][name]
    assert writes.describe(path) == PINNED["sets"][name]


def test_a_released_manifest_protects_its_set(restore):
    restore("sets/rolled")
    first, second = sorted(Path("out").glob("*.tfrecord"))[:2]
    shutil.copy(first, second)
    with pytest.raises(tfrio.CorruptRecordError):
        list(tfrio.read("out/data.tfrecord"))


@pytest.mark.parametrize("name", writes.JOBS)
def test_an_interrupted_write_keeps_its_finished_shards(restore, name):
    restore(f"interrupted/{name}")
    found = writes.outcome(writes.JOBS[name](run=2, mode="resume"))
    assert found == PINNED["interrupted"][name]
    assert set(found["runs"]) == {"1", "2"}


@pytest.mark.parametrize("name", writes.COMMITS)
def test_a_stopped_commit_is_refused_by_readers_and_finished_by_resume(restore, name):
    restore(f"committing/{name}")
    with pytest.raises(tfrio.TfrioError):
        list(tfrio.read("out"))
    found = writes.outcome(writes.JOBS[name](run=2, mode="resume"))
    assert found == PINNED["committing"][name]
    assert set(found["runs"]) == {"1"}


def test_resuming_a_finished_write_changes_nothing(restore):
    restore("finished")
    found = writes.outcome(writes.JOBS["sharded"](run=2, mode="resume"))
    assert found == PINNED["committing"]["sharded"]


def test_records_go_to_the_same_splits(tmp_path):
    assert writes.split_members(tmp_path) == PINNED["splits"]


def test_the_exported_index_is_the_same(tmp_path):
    tfrio.read(FIXTURES / "index" / "data.tfrecord").write_index(tmp_path / "data.tfindex")
    expected = (FIXTURES / "index" / "data.tfindex").read_bytes()
    assert (tmp_path / "data.tfindex").read_bytes() == expected


def _damaged_in_the_middle():
    """Only a reader that has the index can get past the damage, to the last record."""
    content = bytearray((FIXTURES / "index" / "data.tfrecord").read_bytes())
    content[len(content) // 2] ^= 255
    return bytes(content)


def _last_id(path, index_dir):
    schema = {"id": tfrio.Feature("int64", ())}
    return tfrio.read(path, schema=schema, columns="id", index_dir=index_dir)[-1]["id"]


def test_a_released_index_of_a_remote_file_is_used(tmp_path):
    url = FixedStore.holding("data.tfrecord", _damaged_in_the_middle())
    with pytest.raises(tfrio.CorruptRecordError):
        _last_id(url, tmp_path / "none")
    assert _last_id(url, shutil.copytree(FIXTURES / "index" / "cache", tmp_path / "cache")) == 99


def test_a_released_index_of_a_local_file_is_used(tmp_path, path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path.write_bytes(_damaged_in_the_middle())
    with pytest.raises(tfrio.CorruptRecordError):
        _last_id(path, None)

    # The name and the key come from the file's path and inode, so they are made here as the
    # release made them.
    stat, name = path.stat(), f"{path}\0False".encode()
    version = (stat.st_size, str(stat.st_mtime_ns), False, f"{stat.st_ino}-{stat.st_ctime_ns}")
    key = hashlib.sha256(name + repr(version).encode()).digest()
    (released,) = (file.read_bytes() for file in (FIXTURES / "index" / "cache").iterdir())
    folder = tmp_path / "cache" / "tfrio" / "index"
    folder.mkdir(parents=True, exist_ok=True)
    index = folder / f"{hashlib.sha256(name).hexdigest()[:32]}.index"
    index.write_bytes(released[:16] + key + released[48:])
    assert _last_id(path, None) == 99
