"""`cache_dir`: later epochs are local, and nothing that happens to the cache gives wrong data."""

import errno
import os
import pickle
import subprocess

import numpy as np
import pytest
from support import python_command

import tfrio
from tfrio.storage.stores import cache

pytestmark = pytest.mark.framework

COUNT = 3000


def write(url, sign=1, **options):
    data = {"id": sign * np.arange(1, COUNT + 1, dtype="f4"), "x": np.zeros((COUNT, 250), "f4")}
    return tfrio.write(data, url, mode="overwrite", **options)


def epoch(dataset, **options):
    batches = dataset.batches(100, **{"shuffle": True, "seed": 0, **options})
    return [number for batch in batches for number in batch["id"].tolist()]


def on_disk(folder):
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("*") if file.is_file())


ALL = list(range(1, COUNT + 1))


@pytest.fixture
def site(web, tmp_path):
    """A file of 3 MB on the web, and `site.read()` for it."""
    write(web.folder / "a.tfrecord")
    web.cache, web.size = tmp_path / "cache", (web.folder / "a.tfrecord").stat().st_size

    def read(name="a.tfrecord", **options):
        return tfrio.read(f"{web.url}/{name}", cache_dir=web.cache, **options)

    def downloaded():
        total = sum(web.proxy.downloads)
        web.proxy.reset()
        return total

    web.read, web.downloaded = read, downloaded
    return web


@pytest.mark.parametrize("place", ["s3", "gs", "az", "web"], indirect=True)
@pytest.mark.parametrize(("name", "shuffle"), [("a", True), ("a", "global"), ("a.gz", False)])
def test_the_second_epoch_is_local(place, tmp_path, name, shuffle):
    write(f"{place.upload_to or place.url}/{name}", storage_options=place.options)
    write(tmp_path / name)
    options = {"storage_options": place.options, "cache_dir": tmp_path / "cache"}
    expected = epoch(tfrio.read(tmp_path / name), shuffle=shuffle)
    dataset = tfrio.read(f"{place.url}/{name}", **options)
    assert epoch(dataset, shuffle=shuffle) == expected
    place.proxy.reset()
    assert epoch(pickle.loads(pickle.dumps(dataset)), shuffle=shuffle) == expected
    assert place.proxy.requests == []
    assert epoch(tfrio.read(f"{place.url}/{name}", **options), shuffle=shuffle) == expected
    assert sum(place.proxy.downloads) < 5000  # the manifest
    assert not any(".blocks" in path for _, path, _ in place.proxy.requests)


def test_a_download_before_a_global_shuffle_is_logged_once(site, caplog):
    caplog.set_level("INFO", "tfrio")
    for _ in range(2):
        epoch(site.read("a.tfrecord?token=hunter22"), shuffle="global")
    start, end = (message for message in caplog.messages if message.startswith("Caching"))
    assert start == f"Caching {site.url}/a.tfrecord"
    assert end.startswith(f"{start}: done, 3.1 MB")


def test_a_rank_downloads_and_stores_only_its_share(site):
    dataset = site.read()
    assert len(epoch(dataset, rank=1, world_size=4, even=True)) == COUNT // 4
    assert max(site.downloaded(), on_disk(site.cache)) < 0.55 * site.size


@pytest.mark.parametrize("shuffle", [True, "global"])
@pytest.mark.parametrize("suffix", ["data", "pages", "usage"])
@pytest.mark.parametrize("harm", ["flip", "swap", "cut", "remove"])
def test_a_damaged_entry_is_downloaded_again(site, shuffle, suffix, harm):
    dataset = site.read()
    expected = epoch(dataset, shuffle=shuffle)
    file = max(site.cache.rglob(f"*{suffix}"), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    if harm == "flip":
        content[len(content) // 2] ^= 1
    elif harm == "swap":  # whole records, so that each still matches its own checksums
        step = site.size // COUNT if suffix == "data" else 4
        content[2 * step : 4 * step] = content[3 * step : 4 * step] + content[2 * step : 3 * step]
    before = file.stat()
    file.write_bytes(content[: len(content) // 2] if harm == "cut" else content)
    # A failing disk leaves the time as it was.
    os.utime(file, ns=(0, before.st_mtime_ns + (harm != "flip")))
    if harm == "remove":
        file.unlink()
    assert epoch(dataset, shuffle=shuffle) == epoch(site.read(), shuffle=shuffle) == expected
    dataset = site.read()
    site.downloaded()
    assert epoch(dataset, shuffle=shuffle) == expected
    assert site.downloaded() < 5000


def test_a_copy_that_is_evicted_in_the_middle_of_a_global_shuffle(site, monkeypatch):
    monkeypatch.setattr("tfrio.reading.in_order.TASK_BYTES", 100_000)
    batches = iter(site.read(workers=1).batches(100, shuffle="global"))
    found = next(batches)["id"].tolist()
    for file in list(site.cache.glob("*/*")):
        file.unlink(missing_ok=True)  # the prefetching thread may be renaming one
    assert sorted(found + [n for batch in batches for n in batch["id"].tolist()]) == ALL


@pytest.mark.parametrize("manifest", [True, False])
def test_a_replaced_object_is_never_served_from_the_cache(site, manifest, tmp_path):
    write(site.folder / "a.tfrecord", manifest=manifest)
    options = {"schema": {"id": tfrio.Feature("float32", ())}, "index_dir": tmp_path / "index"}
    tfrio.read(f"{site.url}/a.tfrecord", **options)[0]  # indexes the file, without caching it
    half_read = site.read(columns="id", **options)
    half_read[list(range(COUNT // 2))]
    assert 0.4 * site.size < on_disk(site.cache) < 0.9 * site.size
    write(site.folder / "a.tfrecord", sign=-1, manifest=manifest)
    assert sorted(-n for n in epoch(site.read())) == ALL
    with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
        epoch(half_read)


def test_a_store_with_no_versions_is_not_cached(site):
    site.has_etags = False
    with pytest.warns(UserWarning, match="not cached"):
        assert sorted(epoch(site.read())) == ALL
    assert on_disk(site.cache) == 0


def test_urls_that_differ_only_in_their_query_have_their_own_entries(site):
    for query in "?id=1", "?id=2":
        epoch(site.read("a.tfrecord" + query))
    assert on_disk(site.cache) > 2 * site.size


def test_a_dataset_over_the_limit_keeps_the_part_that_fits(site):
    dataset = site.read(cache_limit="2MB")
    assert sorted(epoch(dataset)) == ALL
    site.downloaded()
    assert sorted(epoch(dataset, seed=1)) == ALL
    assert 1_500_000 < on_disk(site.cache) <= 2_000_000
    assert site.downloaded() < 0.7 * site.size
    with pytest.raises(ValueError, match="cache_limit holds them all"):
        dataset.batches(1, shuffle="global")


def test_the_files_used_longest_ago_make_room(site):
    for age, name in enumerate("abc"):
        write(site.folder / f"{name}.tfrecord")
        known = set(site.cache.glob("*/*"))
        epoch(site.read(f"{name}.tfrecord", cache_limit="8MB"))
        for file in set(site.cache.glob("*/*")) - known:
            os.utime(file, (age, age))
    (site.cache / "mine.txt").write_text("not an entry")
    assert on_disk(site.cache) <= 8_000_000
    site.downloaded()
    for name, is_kept in ("c", True), ("b", True), ("a", False):
        epoch(site.read(f"{name}.tfrecord", cache_limit="8MB"))
        assert (site.downloaded() < 5000) == is_kept
    assert (site.cache / "mine.txt").exists()


@pytest.mark.parametrize("shuffle", [True, "global"])
def test_a_full_disk(site, monkeypatch, shuffle):
    def write_at(file, offset, data, call=cache._write_at):
        if offset + len(data) > 2_900_000:
            call(file, offset, data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        call(file, offset, data)

    monkeypatch.setattr(cache, "_write_at", write_at)
    with pytest.warns(UserWarning, match="No space.*lower cache_limit"):
        assert sorted(epoch(site.read(), shuffle=shuffle)) == ALL
    monkeypatch.undo()
    assert sorted(epoch(site.read(), shuffle=shuffle)) == ALL


def test_processes_share_it_and_may_die_while_writing(site, tmp_path):
    write(site.folder / "b.tfrecord", sign=-1)
    code = f"""
        import os, sys, tfrio
        from tfrio.storage.stores import cache

        name, writes = sys.argv[1], int(sys.argv[2])

        def write_at(file, offset, data, call=cache._write_at):
            global writes
            if (writes := writes - 1) == 0:
                call(file, offset, data[: len(data) // 2])
                os._exit(9)
            call(file, offset, data)

        cache._write_at = write_at
        url = "{site.url}/" + name + ".tfrecord"
        data = tfrio.read(url, cache_dir={str(site.cache)!r}, cache_limit="4MB")
        for seed in range(3):
            batches = data.batches(100, shuffle=True, seed=seed)
            found = sorted(n * (1 if name == "a" else -1) for b in batches for n in b["id"])
            assert found == list(range(1, {COUNT} + 1))
    """
    command = python_command(tmp_path, code)
    assert [subprocess.run([*command, "a", str(n)]).returncode for n in (4, 5, 6)] == [9] * 3
    runs = [subprocess.Popen([*command, name, "-1"]) for name in "aab"]
    assert [run.wait() for run in runs] == [0] * 3
    assert on_disk(site.cache) <= 4_000_000


def test_local_files_are_not_copied(path, tmp_path):
    write(path)
    assert sorted(epoch(tfrio.read(path, cache_dir=tmp_path / "cache"), shuffle="global")) == ALL
    assert on_disk(tmp_path / "cache") == 0


def test_bad_options(path):
    write(path)
    for options, kind, text in [
        ({"cache_limit": "1GB"}, ValueError, "needs cache_dir"),
        ({"cache_dir": path.parent, "cache_limit": "much"}, ValueError, "cache_limit must be"),
        ({"cache_dir": "memory://cache"}, ValueError, "local folder"),
        ({"cache_dir": path}, NotADirectoryError, "not a folder"),
    ]:
        with pytest.raises(kind, match=text):
            tfrio.read(path, **options)
