"""Every order tells the disk of its next reads, and scattered reads of slow files are spooled."""

import logging
import os

import numpy as np
import pytest
from core.disk import reads

import tfrio
from tfrio.reading import files
from tfrio.storage.stores import read_ahead
from tfrio.storage.tfrecord import block_table, ranges

ROWS = 3000
VALUES = np.random.default_rng(0).integers(0, 2**40, (ROWS, 400))
ORDERS = {
    "in order": lambda ds: ds.batches(64),
    "shuffled": lambda ds: ds.batches(64, shuffle=True, seed=0),
    "global": lambda ds: ds.batches(64, shuffle="global", seed=0),
    "windows": lambda ds: ds.windows(2, 2, batch_size=64, shuffle="global", seed=0),
    "steps": lambda ds: ds.select(range(3)).explode("x").batches(64, shuffle="global", seed=0),
    "indices": lambda ds: [ds[np.arange(ROWS)[::-37]]],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold")
    tfrio.write({"x": VALUES}, folder / "plain/a.tfrecord", shards=2)
    tfrio.write({"x": VALUES}, folder / "gzip/a.tfrecord.gz", shards=2)
    return folder


def values(batches):
    return np.concatenate([batch["x"] for batch in batches])


@pytest.mark.parametrize("order", ORDERS)
def test_a_slow_disk_gets_hints_and_gives_the_same_batches(folder, order):
    found = {}
    for is_slow in (False, True):
        with reads(is_slow) as hinted:
            found[is_slow] = values(ORDERS[order](tfrio.read(folder / "plain")))
        assert bool(hinted[0]) == is_slow
    assert np.array_equal(found[False], found[True])


@pytest.mark.parametrize("options", [{}, {"manifest": False}, {"rank": 1, "world_size": 3}])
def test_a_file_on_disk_is_fetched_in_order_ahead_of_its_readers(folder, options, monkeypatch):
    fetched, real = [], read_ahead._fetch
    monkeypatch.setattr(read_ahead, "_fetch", lambda *a: fetched.append(a[1:]) or real(*a))
    manifest, found = options.get("manifest", True), {}
    ranks = {key: value for key, value in options.items() if key != "manifest"}
    for is_slow in (False, True):
        with reads(is_slow):
            ds = tfrio.read(folder / "plain", manifest=manifest)
            found[is_slow] = values(ds.batches(64, **ranks))
        assert bool(fetched) == is_slow
    assert np.array_equal(found[False], found[True])
    share = sum(end - start for start, end in fetched) / sum(map(os.path.getsize, ds.files))
    assert 1 / 3 <= share < 0.8 if ranks else share == 1


@pytest.mark.parametrize("order", ["shuffled", "global", "indices"])
def test_without_native_reads_threads_take_over_from_a_slow_read(folder, order, monkeypatch):
    expected, threads = values(ORDERS[order](tfrio.read(folder / "plain"))), []
    for module in (files, ranges):
        monkeypatch.setattr(module, "READS_FILES", False)
    monkeypatch.setattr(files, "_SLOW_SECONDS", -1)
    real = files.thread_map
    monkeypatch.setattr(files, "thread_map", lambda *a: threads.append(a[2]) or real(*a))
    ds = tfrio.read(folder / "plain", workers=1)
    assert np.array_equal(values(ORDERS[order](ds)), expected)
    assert max(threads) > 1 or order == "global"  # whose records here lie too close together


def test_a_permutation_of_gzip_shards_inflates_each_block_about_once(folder, path, monkeypatch):
    order, inflated = np.random.default_rng(0).integers(0, ROWS, 2 * ROWS), []
    real = block_table.BlockTable.read
    monkeypatch.setattr("tfrio.storage.tfrecord.seeking._PAGES._room", 0)
    monkeypatch.setattr(
        block_table.BlockTable, "read", lambda *a: inflated.append(a[2]) or real(*a)
    )
    view = tfrio.read(folder / "gzip", file_column="file").select(order)
    found = view.to_numpy()
    assert np.array_equal(found["x"], VALUES[order])
    assert list(found["file"]) == [view.files[2 * number // ROWS] for number in order]
    assert sum(inflated) < 2 * tfrio.write(view, path).num_bytes
    with pytest.raises(tfrio.SchemaError, match=f"record {order[0] % (ROWS // 2)} of .*gz"):
        tfrio.read(folder / "gzip", schema={"x": "int8"}).select(order).to_numpy()


def test_a_long_scan_is_logged_unless_its_result_was_saved(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(files, "_LONG_SCAN_BYTES", 1 << 20)

    def logged(job, **options):
        caplog.clear()
        with caplog.at_level(logging.INFO, "tfrio"):
            job(tfrio.read(folder / "plain", index_dir=tmp_path, **options))
        return caplog.messages

    start, end = logged(len, manifest=False)
    assert start == "Counting the records of 2 files" and "done, 3,000 records" in end
    assert logged(lambda ds: ds[[0, -1]])[0] == "Indexing 2 files"
    assert logged(lambda ds: len(ds.explode("x")))[0] == "Indexing the steps of 2 files"
    assert not logged(lambda ds: (ds[[0, -1]], len(ds.explode("x"))))
