"""The offset index: mapped, built once, shared through a URL, and bounded in the cache."""

import concurrent.futures
import os
import shutil
import tracemalloc

import fsspec
import numpy as np
import psutil
import pytest

import tfrio
from tfrio.storage.stores.paths import Locator
from tfrio.storage.tfrecord import index
from tfrio.storage.tfrecord.scan import RecordFile


def record_file(path):
    location = Locator()(path)
    return RecordFile(location, location.stat())


def obtain(path, folder):
    file = record_file(path)
    return index.obtain(file, folder and Locator()(folder), False, file.blocks)


@pytest.fixture
def builds(monkeypatch):
    calls, build = [], index.build
    monkeypatch.setattr(index, "build", lambda blocks: calls.append(1) or build(blocks))
    return calls


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tfrio" / "index"


@pytest.mark.parametrize("folder", ["indexes", "data.tfrecord/cannot be made"])
def test_a_large_index_is_never_in_memory(path, tmp_path, folder):
    tfrio.write({"id": np.zeros(1_000_000, "int8")}, path)
    tracemalloc.start()
    try:
        bounds = obtain(path, tmp_path / folder)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < bounds.nbytes / 2
    assert not bounds.flags.writeable
    assert np.array_equal(bounds, np.arange(1_000_000)[:, None] * 31 + [0, 31])


@pytest.mark.skipif(os.name == "nt", reason="Windows has handles, and plenty of them")
def test_a_mapped_index_holds_no_descriptor(path, tmp_path):
    tfrio.write({"id": np.zeros(5000, "int8")}, path)
    before = psutil.Process().num_fds()
    kept = [obtain(path, tmp_path / "indexes") for _ in range(20)]
    assert psutil.Process().num_fds() <= before
    shutil.rmtree(tmp_path / "indexes")
    assert [bounds[-1, 1] for bounds in kept] == [5000 * 31] * 20


def test_of_many_that_start_together_one_builds(path, tmp_path, builds):
    tfrio.write({"id": np.zeros(200_000, "int8")}, path)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(obtain, [path] * 8, [tmp_path / "indexes"] * 8))
    assert [len(bounds) for bounds in found] == [200_000] * 8
    assert (len(builds), len(os.listdir(tmp_path / "indexes"))) == (1, 1)


def test_a_build_that_fails_leaves_nothing(path, tmp_path):
    tfrio.write({"id": range(10)}, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tfrio.CorruptRecordError):
        obtain(path, tmp_path / "indexes")
    assert os.listdir(tmp_path / "indexes") == []


def test_machines_share_an_index_through_a_url(tmp_path, builds, cache):
    url = f"memory://{tmp_path.name}/indexes"
    tfrio.write({"id": range(3000)}, tmp_path / "one" / "a.tfrecord")
    shutil.copytree(tmp_path / "one", tmp_path / "two")

    def on_a_new_machine(folder):
        shutil.rmtree(cache, ignore_errors=True)
        return tfrio.read(tmp_path / folder, index_dir=url)[2000]["id"], len(builds)

    assert [on_a_new_machine("one"), on_a_new_machine("two")] == [(2000, 1), (2000, 1)]
    store = fsspec.filesystem("memory")
    (shared,) = store.find(url)
    good = store.cat_file(shared)
    store.pipe_file(shared, good[:-1] + b"\1")
    assert on_a_new_machine("two") == (2000, 2)
    assert store.cat_file(shared) == good


def test_the_cache_keeps_the_indexes_that_were_used_last(tmp_path, builds, cache, monkeypatch):
    monkeypatch.setattr(index, "CACHE_LIMIT_BYTES", 3 << 16)
    files = tfrio.write({"id": range(6)}, tmp_path / "a.tfrecord", shards=6).files
    for file in files:
        for saved in cache.glob("*"):  # the clock may not have moved since
            os.utime(saved, (0, saved.stat().st_mtime - 10))
        obtain(files[0], None)
        obtain(file, None)
        obtain(file, tmp_path / "own")
    kept = [index.load(record_file(file), None, False) is not None for file in files]
    assert kept == [True, False, False, False, True, True]
    assert len(os.listdir(tmp_path / "own")) == 6
