"""Long reads from every remote store: what is downloaded, what is retried, and what is not."""

import collections
import itertools
import shutil
import socket
import threading

import numpy as np
import pytest
import servers

import tfrio
from tfrio.parallel import Threads
from tfrio.storage.stores import retries

pytestmark = pytest.mark.framework

servers_only = pytest.mark.parametrize("place", ["s3", "gs", "az", "web"], indirect=True)


def rows(count, size, sign=1):
    lengths = np.random.default_rng(0).integers(size // 2, size * 3 // 2, count)
    return {"id": np.arange(count), "x": [bytes([sign % 256]) * n for n in lengths]}


def write(place, data, **options):
    url = f"{place.upload_to or place.url}/a.tfrecord"
    tfrio.write(data, url, storage_options=place.options, mode="overwrite", **options)


def read(place, **options):
    settings = dict(place.options)
    if place.url.startswith("s3"):  # botocore's own retries would only slow the tests
        settings["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    dataset = tfrio.read(f"{place.url}/a.tfrecord", storage_options=settings, **options)
    place.proxy.reset()
    return dataset


def ids(loader):
    return [number for batch in loader for number in batch["id"].tolist()]


def size_of(dataset):
    return sum(file.size for file in dataset._view.reader.files)


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 0.01)


@servers_only
def test_a_shuffled_epoch_downloads_each_byte_about_once(place):
    write(place, rows(6000, 1000), shards=2)
    dataset = read(place)
    both, turns = threading.Barrier(2, timeout=60), itertools.count()

    def meet(span):
        start, end = map(int, span.removeprefix("bytes=").split("-"))
        if start and end - start > 200_000 and next(turns) < 2:
            both.wait()

    place.proxy.range_fault = meet
    assert sorted(ids(dataset.batches(100, shuffle=True))) == list(range(6000))
    assert next(turns) > 2 and not both.broken
    assert size_of(dataset) <= sum(place.proxy.downloads) < 1.15 * size_of(dataset)
    others = [p for _, p, h in place.proxy.requests if not (h["Range"] or h["x-ms-range"])]
    assert all("_tfrio" in path for path in others)


@pytest.mark.parametrize("place", ["web"], indirect=True)
@pytest.mark.parametrize("size", [30, 100_000, 700_000])
@pytest.mark.parametrize("manifest", [True, False])
def test_records_of_any_size_come_as_they_do_locally(place, size, manifest):
    write(place, rows(min(12_000_000 // size, 100_000), size), manifest=manifest)
    dataset, local = read(place), tfrio.read(place.upload_to)
    loader, expected = (each.batches(64, shuffle=True, seed=1) for each in (dataset, local))
    assert ids(loader) == ids(expected)
    assert not manifest or sum(place.proxy.downloads) < 1.2 * size_of(dataset)
    place.proxy.reset()
    assert ids(loader) == ids(expected)  # by now, it is known where the records start
    assert sum(place.proxy.downloads) < 1.2 * size_of(dataset)


@pytest.mark.parametrize("place", ["s3", "web"], indirect=True)
@pytest.mark.parametrize(("shards", "shuffle"), [(1, False), (3, True)])
def test_even_ranks_download_only_their_share(place, shards, shuffle):
    write(place, rows(12_001, 1000), shards=shards)
    found = []
    for rank in range(4):
        dataset = read(place)
        found.append(ids(dataset.batches(100, shuffle=shuffle, rank=rank, world_size=4)))
        assert sum(place.proxy.downloads) < 0.35 * size_of(dataset)
    assert list(map(len, found)) == [3001, 3000, 3000, 3000]
    assert sorted(itertools.chain(*found)) == list(range(12_001))


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_a_cached_rank_keeps_its_share(place, tmp_path):
    write(place, rows(8000, 1000))
    loader = read(place, cache_dir=tmp_path).batches(100, shuffle=True, rank=0, world_size=2)
    first = ids(loader)
    place.proxy.reset()
    second = ids(loader)
    assert first != second and sorted(first) == sorted(second)
    assert {number // 1000 for number in first} == set(range(8))
    assert place.proxy.requests == []


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_a_count_that_would_download_too_much_is_refused(place, monkeypatch):
    monkeypatch.setattr("tfrio.training.orders.lanes.LARGEST_DOWNLOAD", 500)
    write(place, rows(5000, 1000))
    stated = {"columns": "id", "schema": {"id": tfrio.Feature("int64", ())}}  # so no sample counts
    listed, unlisted = read(place), read(place, manifest=False, **stated)
    for dataset in unlisted, listed.filter(lambda batch: batch["id"] > 0):
        with pytest.raises(ValueError, match="would download .* epochs=None .* even=False"):
            dataset.batches(4, rank=0, world_size=2)
    assert next(iter(unlisted.batches(4, rank=0, world_size=2, epochs=None)))
    for dataset, options in (unlisted, {"even": False}), (listed, {}):
        found = [ids(dataset.batches(4, rank=rank, world_size=2, **options)) for rank in (0, 1)]
        assert sorted(found[0] + found[1]) == list(range(5000))


@pytest.mark.parametrize("place", ["web"], indirect=True)
@pytest.mark.parametrize("change", ["remove", "damage", "stale"])
def test_a_cell_table_that_cannot_be_used_is_ignored(place, web, change):
    write(place, rows(2000, 1500))
    (table,) = web.folder.glob("_tfrio/*.blocks")
    older = table.read_bytes()
    write(place, rows(3000, 1000))
    content = table.read_bytes()
    table.unlink()
    if change != "remove":
        table.write_bytes(older if change == "stale" else content[:70] + b"\1" + content[71:])
    dataset = read(place)
    found = [ids(dataset.batches(50, rank=rank, world_size=2, even=True)) for rank in (0, 1)]
    assert found == [list(range(1500)), list(range(1500, 3000))]


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_a_cell_table_is_replaced_and_removed_with_its_shard(place, web):
    for count, options, tables in [(5000, {"shards": 2}, 2), (3000, {}, 1), (10, {}, 0)]:
        write(place, rows(count, 1000), **options)
        assert len(list(web.folder.glob("_tfrio/*.blocks"))) == tables


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_a_file_that_its_cell_table_does_not_describe(place, web, tmp_path):
    data = rows(3000, 1000)
    write(place, data)
    order = [*range(1000, 2999), *range(1000), 2999]  # the same size, and the same last bytes
    tfrio.write(tfrio.read(web.folder).select(order), tmp_path / "other")
    shutil.copy(tmp_path / "other", web.folder / "a.tfrecord")
    with pytest.raises(tfrio.CorruptRecordError, match="manifest=False"):
        ids(read(place).batches(50, rank=1, world_size=2, even=True))


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_windows_across_cells(place):
    write(place, {"id": np.arange(150_000)})
    options = {"batch_size": 9999, "shuffle": True, "world_size": 3}
    ranks = [ids(read(place).windows(5, rank=rank, **options)) for rank in range(3)]
    assert sorted(itertools.chain(*ranks)) == [list(range(n, n + 5)) for n in range(149_996)]


@servers_only
def test_temporary_errors_are_retried(place):
    write(place, rows(3000, 1000))
    dataset, faults = read(place), collections.deque([503, "cut", 429, 500, "drop", 408, 502] * 2)
    attempts = collections.Counter()

    def fault(span):
        attempts[span] += 1
        return faults.popleft() if span == next(iter(attempts)) and faults else None

    place.proxy.range_fault = fault
    with pytest.warns(UserWarning, match="a.tfrecord.*retrying for up to 120 seconds") as caught:
        assert ids(dataset.batches(100)) == list(range(3000))
    assert (len(caught), len(faults)) == (1, 0)


@pytest.mark.parametrize("place", ["s3", "web"], indirect=True)
def test_finding_files_is_retried_too(place):
    write(place, {"id": np.arange(4, dtype="u1")}, shards=2)
    attempts = collections.Counter()

    def fault(method, path):
        attempts[path] += 1
        return 503 if attempts[path] <= 2 else None

    options = place.options and place.options | {
        "config_kwargs": {"retries": {"total_max_attempts": 1}}
    }
    place.proxy.fault = fault
    with pytest.warns(UserWarning, match="retrying for up to 600 seconds"):
        dataset = tfrio.read(f"{place.url}/a.tfrecord", storage_options=options, retry_for=600)
        assert dataset.to_numpy()["id"].dtype == np.uint8  # so the manifest was found


@servers_only
def test_retrying_ends(place):
    write(place, rows(10, 10))
    dataset = read(place, retry_for=0.05)
    place.proxy.range_fault = lambda span: 503
    with pytest.warns(UserWarning, match="retrying"), pytest.raises(OSError) as caught:
        ids(dataset.batches(5))
    assert caught.value.status == 503
    assert "retry_for" in caught.value.__notes__[0]


@servers_only
@pytest.mark.parametrize(("status", "kind"), [(403, PermissionError), (404, FileNotFoundError)])
def test_denied_and_missing_fail_at_once(place, status, kind):
    write(place, rows(10, 10))
    dataset = read(place, retry_for=600)
    place.proxy.range_fault = lambda span: status
    with pytest.raises(kind, match="a.tfrecord"):
        next(dataset.serialized())
    assert len(place.proxy.requests) == 1


@servers_only
@pytest.mark.parametrize("count", [3000, 1])
def test_an_object_that_is_replaced_during_an_outage(place, count):
    write(place, rows(3000, 1000), manifest=False)
    dataset, once = read(place), iter([503])
    assert dataset[0]["id"] == 0

    def fault(span):
        if status := next(once, None):
            write(place, rows(count, 1000, sign=-1), manifest=False)
        return status

    place.proxy.range_fault = fault
    with (
        pytest.warns(UserWarning, match="retrying"),
        pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"),
    ):
        dataset[2000]


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_a_reply_with_no_version_is_checked_by_a_look_up(place):
    write(place, rows(10, 10), manifest=False)
    dataset = read(place)
    place.proxy.adds_generation = False
    assert len(list(dataset.serialized())) == 10
    write(place, rows(10, 10, sign=-1), manifest=False)
    with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
        list(dataset.serialized())


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_a_silent_server_times_out(place, monkeypatch):
    write(place, rows(10, 10))
    monkeypatch.setattr(retries, "STALL_SECONDS", 0.5)
    monkeypatch.setattr(retries, "_SECONDS_BETWEEN_WARNINGS", -1)
    done, first = threading.Event(), iter([True])
    with pytest.warns(UserWarning, match="Timeout"):
        dataset = read(place, retry_for=600)
        place.proxy.range_fault = lambda span: next(first, None) and done.wait() and None
        assert ids(dataset.batches(5)) == list(range(10))
    done.set()


@pytest.mark.filterwarnings("ignore:.*retrying")
@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_stopping_does_not_wait_for_the_end_of_an_outage(place):
    """As after Ctrl-C: the threads are closed while one of them is retrying."""
    write(place, rows(10, 10))
    dataset, failed = read(place, retry_for=1e6), threading.Event()
    place.proxy.range_fault = lambda span: failed.set() or 503
    with Threads(1) as threads:
        work = threads.submit(dataset.to_numpy)
        failed.wait()
    assert "503" in str(work.exception())


def test_a_server_that_is_down():
    with socket.socket() as closed:
        closed.bind((servers.HOST, 0))
        url = f"http://{servers.HOST}:{closed.getsockname()[1]}/a.tfrecord"
        with pytest.warns(UserWarning, match="retrying"), pytest.raises(OSError) as caught:
            tfrio.read(url, retry_for=0.05)
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("value", [-1, float("nan"), "60", True])
def test_a_bad_retry_for(path, value):
    with pytest.raises((TypeError, ValueError), match="retry_for"):
        tfrio.read(path, retry_for=value)


@pytest.mark.parametrize("place", ["web"], indirect=True)
def test_a_server_that_ignores_ranges_is_asked_once_for_each_file(place, web):
    write(place, rows(6000, 1000), shards=2)
    web.has_ranges = False
    dataset = read(place)
    assert sorted(ids(dataset.batches(100, shuffle=True))) == list(range(6000))
    assert sum(place.proxy.downloads) < 1.01 * size_of(dataset)


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_partitioned_shards_have_cell_tables_too(place):
    write(place, rows(8000, 1000) | {"k": np.arange(8000) % 2}, partition_by="k")
    dataset = read(place)
    assert len(ids(dataset.batches(100, rank=3, world_size=4, even=True))) == 2000
    assert sum(place.proxy.downloads) < 0.4 * size_of(dataset)
