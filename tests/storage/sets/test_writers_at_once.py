"""Writers that meet where locks are missing or do not work. Each lands whole, or fails."""

import contextlib
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import column, python_command, run_python

import tfrio
from tfrio.storage.sets.commit import transaction

in_buckets = pytest.mark.parametrize(
    "place", ["memory", pytest.param("s3", marks=pytest.mark.framework)], indirect=True
)
on_s3 = pytest.mark.parametrize(
    "place", [pytest.param("s3", marks=pytest.mark.framework)], indirect=True
)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there are processes known")

BROKEN_LOCKS = {
    "missing": "def lockf(*_): raise OSError(errno.ENOSYS, 'Function not implemented')",
    "of one machine": "def lockf(*_): pass",
}


def ids(start, stop):
    return {"id": np.arange(start, stop)}


def write(place, data, mode="overwrite", **options):
    url = f"{place.url}/d.tfrecord"
    return tfrio.write(data, url, mode=mode, storage_options=place.options, **options)


def read(place):
    return tfrio.read(f"{place.url}/d.tfrecord", storage_options=place.options)


def assert_holds(place, expected, shards):
    assert read(place).to_numpy()["id"].tolist() == list(expected)
    assert len(place.files()) == shards + 1


def at_first(place, is_moment, action):
    """Act while the first such request is on its way. Return a list that gets the outcome."""
    outcomes = []

    def fault(method, path):
        if is_moment(method, path.partition("?")[0]) and not outcomes:
            outcomes.append(None)
            try:
                outcomes[0] = action()
            except tfrio.TfrioError as error:
                outcomes[0] = error

    place.proxy.fault = fault
    return outcomes


@in_buckets
def test_of_two_overwrites_at_once_one_wins_whole(place):
    def overwrite(shards):
        start.wait()
        with contextlib.suppress(tfrio.TfrioError):
            return write(place, ids(100 * shards, 100 * shards + 12), shards=shards) and shards

    start = threading.Barrier(2, timeout=60)
    for _ in range(1 if place.proxy else 20):
        with ThreadPoolExecutor(2) as pool:
            winners = set(pool.map(overwrite, [2, 3])) - {None}
        shards = len(read(place).files)
        assert shards in winners
        assert_holds(place, range(100 * shards, 100 * shards + 12), shards)


@in_buckets
@pytest.mark.parametrize("ends_first", [True, False])
def test_the_later_of_two_overwrites_takes_over(place, ends_first):
    options = {"mode": "overwrite", "max_shard_records": 2, "storage_options": place.options}
    first, second = (tfrio.Writer(f"{place.url}/d.tfrecord", **options) for _ in "12")
    first.write_batch(ids(0, 6))
    second.write_batch(ids(10, 14))
    if not ends_first:
        second.close()
    with pytest.raises(tfrio.TfrioError, match="another write of .* has begun") as caught:
        first.close()
    assert not hasattr(caught.value, "__notes__")
    second.close()
    assert_holds(place, range(10, 14), 2)


@on_s3
@pytest.mark.parametrize("moment", [".intent", "00001-of-00002.tfrecord"])
def test_a_commit_that_is_under_way_is_left_alone(place, monkeypatch, moment):
    monkeypatch.setattr(transaction, "BEGIN_SECONDS", 0)
    write(place, ids(0, 3), shards=3)
    outcomes = at_first(
        place,
        lambda method, path: method == "PUT" and path.endswith(moment),
        lambda: write(place, ids(20, 23), shards=3),
    )
    write(place, ids(10, 14), shards=2)
    assert "already being written" in str(outcomes[0])
    assert_holds(place, range(10, 14), 2)


@on_s3
def test_an_append_that_lands_just_before_a_rewrite_is_kept(place):
    write(place, ids(0, 4), shards=2)
    outcomes = at_first(
        place,
        lambda method, path: method == "PUT" and path.endswith(".intent"),
        lambda: write(place, ids(4, 6), "append"),
    )
    with pytest.raises(tfrio.TfrioError, match="has changed since the input was opened"):
        write(place, read(place), shuffle=True)
    assert outcomes[0].num_records == 2
    assert_holds(place, range(6), 3)


@on_s3
def test_a_writer_that_starts_just_as_another_takes_the_lock_is_seen(place):
    """The first has found no owner, and its own file is still on its way."""
    stopped, go_on, second = threading.Event(), threading.Event(), []

    def fault(method, path):
        if method == "PUT" and ".owners/" in path and not second:
            second.append(pool.submit(write, place, ids(10, 14), shards=2))
            stopped.wait(60)
        elif method == "PUT" and path.endswith(".intent") and not stopped.is_set():
            stopped.set()
            go_on.wait(60)

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setattr(transaction, "BEGIN_SECONDS", 0)
        place.proxy.fault = fault
        try:
            with pytest.raises(tfrio.TfrioError, match="already being written"):
                write(place, ids(0, 3), shards=3)
        finally:
            go_on.set()
        second[0].result()
    assert_holds(place, range(10, 14), 2)
    locking = [headers for _, path, headers in place.proxy.requests if ".owners/" in path]
    assert not any(headers["If-None-Match"] for headers in locking)


@on_s3
@pytest.mark.parametrize("is_first", [False, True])
def test_an_append_that_lands_just_before_an_overwrite_leaves_no_shard(place, is_first):
    if not is_first:
        write(place, ids(0, 4), shards=2)
    outcomes = at_first(
        place,
        lambda method, path: method == "PUT" and path.endswith(".intent"),
        lambda: write(place, ids(4, 6), "append"),
    )
    write(place, ids(10, 14), shards=2)
    assert outcomes[0].num_records == 2
    assert_holds(place, range(10, 14), 2)


def script(locks, body):
    return f"import errno, fcntl, sys, tfrio\n{BROKEN_LOCKS[locks]}\nfcntl.lockf = lockf\n{body}"


@on_linux
@pytest.mark.parametrize("locks", BROKEN_LOCKS)
def test_a_live_append_is_not_swept(path, locks):
    other = f"tfrio.write({{'id': [0, 1]}}, {str(path)!r}, mode='append')"
    with tfrio.Writer(path, mode="append", max_shard_records=1000) as slow:
        slow.write_batch(ids(2, 3000))
        run_python(path.parent, script(locks, other))
    assert column(path) == list(range(3000))


@on_linux
@pytest.mark.parametrize("locks", BROKEN_LOCKS)
def test_appends_at_once_all_land(tmp_path, locks):
    body = """
print(flush=True), sys.stdin.read()
for day in range(12):
    data = {"id": [12 * int(sys.argv[1]) + day]}
    tfrio.write(data, "out/d.tfrecord", mode="append", fsync=False)
"""
    command = python_command(tmp_path, script(locks, body))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": tmp_path}
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(subprocess.Popen([*command, n], **pipes)) for n in "012"]
        for job in jobs:
            job.stdout.readline()
        for job in jobs:
            job.stdin.close()
    assert [job.returncode for job in jobs] == [0, 0, 0]
    assert sorted(column(tmp_path / "out/d.tfrecord")) == list(range(36))
    assert len(list(tmp_path.glob("out/_tfrio/*"))) == 1


def owner_on_another_machine(age):
    return f"v1_theirs_{int(1000 * (time.time() - age))}_host_boot_namespace_1_1"


def test_an_append_from_another_machine_is_never_swept(path):
    tfrio.write(ids(0, 2), path, mode="append")
    (manifest,) = path.parent.glob("_tfrio/*.json")
    staged = manifest.with_suffix(".appends") / ("0" * 16) / "shard.part"
    staged.parent.mkdir(parents=True)
    staged.touch()
    staged.parent.with_suffix(".owners").mkdir()
    (staged.parent.with_suffix(".owners") / owner_on_another_machine(age=86_400)).touch()
    tfrio.write(ids(2, 4), path, mode="append")
    tfrio.write(ids(0, 1), path, mode="overwrite")
    assert staged.exists()


@pytest.mark.parametrize("place", ["local", "memory"], indirect=True)
@pytest.mark.parametrize("age", [3600, 59.7])
def test_the_lock_of_another_machine_is_taken_once_it_has_expired(place, age):
    write(place, ids(0, 2))
    (manifest,) = (name for name in place.files() if name.endswith(".json"))
    expiry = time.time() - age + 59.999
    place.put(manifest.replace(".json", ".owners/") + owner_on_another_machine(age), b"")
    write(place, ids(2, 4))
    assert time.time() >= expiry
    assert_holds(place, [2, 3], 1)


def test_a_writer_whose_lock_was_taken_does_not_commit(path):
    tfrio.write(ids(0, 2), path)
    writer = tfrio.Writer(path, mode="overwrite")
    writer.write_batch(ids(2, 4))
    (owner,) = path.parent.glob("_tfrio/*.owners/*")
    owner = owner.rename(owner.with_name(owner_on_another_machine(age=0)))
    with pytest.raises(tfrio.TfrioError, match="already being written"):
        writer.close()
    assert (column(path), owner.exists()) == ([0, 1], True)


class Plain(MemoryFileSystem):
    """A store with no conditional writes."""

    protocol = "plain"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("plain://"))


fsspec.register_implementation("plain", Plain, clobber=True)


def test_a_store_with_no_conditional_writes_takes_no_append():
    url = f"plain://{uuid.uuid4().hex}/d.tfrecord"
    for mode in "error", "overwrite":
        tfrio.write(ids(0, 2), url, shards=2, mode=mode)
    with pytest.raises(tfrio.TfrioError, match="no conditional writes"):
        tfrio.write(ids(2, 4), url, mode="append")
    assert column(url) == [0, 1]
