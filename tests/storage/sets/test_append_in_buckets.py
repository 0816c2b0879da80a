"""Appends and partitions where there is no lock."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import column

import tfrio
from tfrio.storage.sets.commit import attempts

pytestmark = pytest.mark.framework

on_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)
SPLIT = {"split": tfrio.Split({"a": 0.5, "b": 0.5}, by="id")}


def append(place, start, stop, name="d.tfrecord", **options):
    data, url = {"id": np.arange(start, stop)}, f"{place.url}/{name}"
    return tfrio.write(data, url, mode="append", storage_options=place.options, **options)


def read(place, name=""):
    return column(f"{place.url}/{name}", storage_options=place.options)


def is_manifest_write(method, path):
    return method == "PUT" and path.endswith(".json")


def once(place, is_moment, action):
    """Do something when the first such request is on its way. Returns a list that says so."""
    done = []

    def fault(method, path):
        if is_moment(method, path) and not done:
            done.append(path)
            return action()
        return None

    place.proxy.fault = fault
    return done


def assert_tidy(place, shards):
    names = place.files()
    assert len([name for name in names if "_tfrio" not in name]) == shards
    assert all(name.endswith(".json") for name in names if "_tfrio" in name)


@on_s3
@pytest.mark.parametrize("options", [{}, SPLIT], ids=["one", "splits"])
def test_appends_at_once_all_land_once(place, options):
    name = "{split}/d.tfrecord" if options else "d.tfrecord"

    def day(number):
        return append(place, 20 * number, 20 * number + 20, name, append_id=str(number), **options)

    with ThreadPoolExecutor(3) as pool:
        assert not any(result.already_done for result in pool.map(day, range(3)))
    assert day(2).already_done
    found = read(place, "a") + read(place, "b") if options else read(place)
    assert sorted(found) == list(range(60))
    assert_tidy(place, 6 if options else 3)


@on_s3
@pytest.mark.parametrize("exists", [False, True])
def test_an_append_that_is_overtaken_tries_again(place, exists):
    if exists:
        append(place, 0, 2)
    overtaken = once(place, is_manifest_write, lambda: append(place, 2, 4) and None)
    append(place, 4, 6)
    assert overtaken
    assert read(place, "d.tfrecord") == list(range(0 if exists else 2, 6))


@on_s3
def test_a_retry_that_overlaps_its_first_try_counts_once(place):
    append(place, 0, 2)
    once(place, is_manifest_write, lambda: append(place, 2, 5, append_id="x") and None)
    slow = append(place, 2, 5, append_id="x", shards=2)
    assert (slow.already_done, slow.num_records) == (True, 3)
    assert read(place) == list(range(5))
    assert_tidy(place, 2)


@on_s3
def test_a_lost_reply_does_not_double_the_append(place):
    append(place, 0, 2)
    lost = once(place, is_manifest_write, lambda: "lose")
    assert not append(place, 2, 4).already_done
    assert lost
    assert read(place) == [0, 1, 2, 3]


@on_s3
def test_a_retry_replaces_what_a_failed_commit_left(place):
    append(place, 0, 2)
    place.proxy.fault = lambda method, path: 403 if is_manifest_write(method, path) else None
    with pytest.raises(PermissionError) as caught:
        append(place, 2, 8, append_id="x", shards=3)
    assert "safe to repeat" in caught.value.__notes__[0]
    place.proxy.reset()
    append(place, 2, 4, append_id="other")
    assert read(place) == read(place, "*.tfrecord") == [0, 1, 2, 3]
    assert len([name for name in place.files() if name.endswith(".tfrecord")]) == 5
    append(place, 4, 6, append_id="x")
    assert read(place) == list(range(6))
    assert_tidy(place, 3)


@on_s3
def test_the_next_append_finishes_one_that_stopped_between_splits(place):
    name = "{split}/d.tfrecord"
    append(place, 0, 20, name, **SPLIT)
    once(place, lambda *request: is_manifest_write(*request) and "/b/" in request[1], lambda: 403)
    with pytest.raises(PermissionError):
        append(place, 20, 40, name, append_id="x", **SPLIT)
    for split in "ab":
        with pytest.raises(tfrio.TfrioError, match="with the same append_id"):
            read(place, split)
    append(place, 40, 60, name, **SPLIT)
    assert append(place, 20, 40, name, append_id="x", **SPLIT).already_done
    assert sorted(read(place, "a") + read(place, "b")) == list(range(60))
    assert_tidy(place, 6)


@on_s3
def test_an_append_that_always_loses_says_so(place, monkeypatch):
    append(place, 0, 2)
    monkeypatch.setattr(attempts, "TRIES", 1)
    once(place, is_manifest_write, lambda: append(place, 2, 4) and None)
    with pytest.raises(tfrio.TfrioError, match="other writers keep changing it"):
        append(place, 4, 6)
    assert read(place) == [0, 1, 2, 3]
    assert_tidy(place, 2)


@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_partitions_are_written_appended_to_and_replaced(place):
    def write(keys, **options):
        data = {"k": keys, "key": keys}
        url, storage = f"{place.url}/d.tfrecord", place.options
        tfrio.write(data, url, partition_by="k", sidecar="key", storage_options=storage, **options)

    write(["a/b", "", "c d"], max_shard_records=5)
    expected = ["", "a/b", "c d"]
    if place.url.startswith("gs"):  # the emulator ignores conditions, and GCS does not
        with pytest.raises(tfrio.TfrioError, match="no conditional writes"):
            write(["%", "a/b"], mode="append")
    else:
        write(["%", "a/b"], mode="append")
        expected += ["%", "a/b"]
    for name in "", "d.tfrecord", "*/*.tfrecord":
        assert column(f"{place.url}/{name}", "k", storage_options=place.options) == expected
    write(["e"], mode="overwrite")
    assert_tidy(place, 2)
