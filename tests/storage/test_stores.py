"""One suite for every store, and what can go wrong on the way to a bucket."""

import functools
import itertools
import pickle
import shutil
import sys
import threading
import traceback
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import servers
from support import column, snapshot

import tfrio
from tfrio.storage.stores import uploads

pytestmark = pytest.mark.framework

buckets = pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
only_s3 = pytest.mark.parametrize("place", ["s3"], indirect=True)

SMALL = {"id": np.arange(10)}
LARGE = {"id": np.arange(20_000), "x": np.random.default_rng(0).random((20_000, 250), "f4")}


def write(place, data, name="a.tfrecord", **options):
    return tfrio.write(data, f"{place.url}/{name}", storage_options=place.options, **options)


def read(place, name="a.tfrecord", **options):
    return tfrio.read(f"{place.url}/{name}".rstrip("/"), storage_options=place.options, **options)


def ids(place, name="a.tfrecord", **options):
    return read(place, name, **options).to_numpy()["id"].tolist()


@pytest.mark.parametrize(
    ("data", "name", "options"),
    [
        (LARGE, "a.tfrecord", {}),
        ({"id": np.arange(0)}, "a.tfrecord", {}),
        (SMALL, "é [1]/a[1].tfrecord.gz", {"shards": 3}),
        (LARGE, "a.tfrecord", {"max_shard_bytes": "9MB", "manifest": False}),
        (
            SMALL,
            "{split}/a.tfrecord",
            {"split": {"x": 0.5, "y": 0.5}, "sidecar": "id", "columns": "id"},
        ),
    ],
)
def test_every_store_gets_the_same_files(place, tmp_path, data, name, options):
    tfrio.write(data, tmp_path / "expected" / name, **options)
    result = write(place, data, name, **options)
    assert place.files() == snapshot(tmp_path / "expected")
    found = column(result.files, storage_options=place.options)
    assert sorted(found) == data["id"].tolist()
    if "split" not in options:
        assert read(place, name).files == read(place, name.rpartition("/")[0]).files == result.files


def test_modes_and_listings_that_are_never_stale(place):
    write(place, SMALL, shards=3)
    assert ids(place, "*.tfrecord") == list(range(10))
    with pytest.raises(FileExistsError):
        write(place, SMALL)
    write(place, {"id": [5]}, mode="overwrite")
    place.put("b.tfrecord", place.files()["a.tfrecord"])
    assert ids(place, "*.tfrecord") == ids(place, "") == [5, 5]
    assert len(place.files()) == 3
    with pytest.raises(FileNotFoundError, match="c.tfrecord"):
        read(place, "c.tfrecord")


@pytest.mark.parametrize("options", [{}, {"max_shard_bytes": "100MB"}])
def test_a_failed_write_publishes_nothing(place, options):
    def failing():
        yield tfrio.Batch(LARGE)
        raise KeyError

    write(place, SMALL)
    before = place.files()
    with pytest.raises(KeyError):
        write(place, failing(), mode="overwrite", **options)
    assert place.files() == before
    if place.url.startswith("s3"):
        assert not place.fs.list_multipart_uploads("bucket")


def test_resume(place, tmp_path):
    def make(item):
        calls.append(item)
        return {"id": 1 // (item != stop) * item}

    run = functools.partial(tfrio.write_map, make, range(40), shards=4, workers=1, mode="resume")
    calls, stop = [], 25
    with pytest.raises(ZeroDivisionError, match="finished shards"):
        run(f"{place.url}/a", storage_options=place.options)
    calls, stop = [], None
    run(f"{place.url}/a", storage_options=place.options)
    assert calls == list(range(20, 40))
    run(tmp_path / "expected/a")
    assert place.files() == snapshot(tmp_path / "expected")


@pytest.mark.parametrize("name", ["a.tfrecord", "a.tfrecord.gz"])
def test_loaders_and_random_access(place, tmp_path, name):
    data = {key: values[:6000] for key, values in LARGE.items()}
    write(place, data, name, shards=2)
    tfrio.write(data, tmp_path / name, shards=2)
    ds = pickle.loads(ForkingPickler.dumps(read(place, name)))
    local = tfrio.read(tmp_path / name)

    def shuffled(dataset, state=None, **ranks):
        loader = dataset.batches(500, shuffle=True, seed=0, **ranks)
        if state is not None:
            loader.load_state_dict(state)
        return [batch["id"].tolist() for batch in loader], loader.state_dict(steps=1)

    assert shuffled(ds)[0] == shuffled(local)[0]
    # Ranks share no cell of a remote file, so only a saved pass has the same shares as on a disk.
    first, second = (shuffled(ds, rank=rank, world_size=2)[0] for rank in (0, 1))
    assert sorted(n for batch in first + second for n in batch) == list(range(6000))
    expected, state = shuffled(local, rank=1, world_size=2)
    assert shuffled(ds, state, rank=1, world_size=2)[0] == expected[1:]
    assert ds[[5999, 3, 3001]]["id"].tolist() == [5999, 3, 3001]
    if place.proxy and "gz" not in name:
        place.proxy.reset()
        ds[2000]
        assert len(place.proxy.requests) == 1


def test_a_file_that_is_replaced_while_it_is_read(place):
    write(place, LARGE, manifest=False)
    records = read(place, workers=1).serialized()  # more workers would read further ahead
    next(records)
    write(place, {"id": LARGE["id"], "x": -LARGE["x"]}, mode="overwrite", manifest=False)
    with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
        list(records)


@pytest.mark.parametrize("place", ["memory", "s3", "gs", "az"], indirect=True)
def test_a_file_that_is_deleted_while_it_is_read(place):
    write(place, SMALL, manifest=False)
    dataset = read(place)
    place.fs.rm(f"{place.url}/a.tfrecord")
    with pytest.raises(tfrio.CorruptRecordError, match="a.tfrecord was deleted") as caught:
        dataset.to_numpy()
    assert isinstance(caught.value, FileNotFoundError)


def test_write_groups(place):
    uris = [place.put(f"in/{number}[x].csv", b"v\n%d\n" % number) for number in range(3)]
    listing = {"uri": [*uris, f"{place.url}/in/none.csv"], "g": [1, 1, 2, 2]}
    options = {"by": "g", "series": "v", "storage_options": place.options}
    with pytest.warns(UserWarning, match="1 missing files"):
        tfrio.write_groups(listing, f"{place.url}/a.tfrecord", on_missing="skip", **options)
    assert read(place).to_numpy()["v"].to_list() == [[0, 1], [2]]
    if place.proxy:
        place.proxy.fault = lambda method, path: 403 if ".csv" in path else None
        with pytest.raises(OSError, match=r"0\[x\].csv") as caught:
            tfrio.write_groups(listing, f"{place.url}/b.tfrecord", on_missing="skip", **options)
        assert not isinstance(caught.value, FileNotFoundError)


@buckets
def test_a_single_file_is_not_copied_and_reading_starts_at_once(place):
    write(place, LARGE)
    copies = [p for _, p, h in place.proxy.requests if "rewrite" in p or h["x-amz-copy-source"]]
    assert all(".blocks" in path for path in copies)
    place.proxy.reset()
    ds = read(place)
    assert len(ds) == 20_000
    assert not any(headers["Range"] for _, _, headers in place.proxy.requests)
    next(ds.serialized())
    assert len([1 for _, _, headers in place.proxy.requests if headers["Range"]]) < 10


@buckets
@pytest.mark.parametrize("fault", [500, "drop"])
@pytest.mark.filterwarnings("ignore:.*retrying for")  # unless the client does so by itself
def test_passing_faults_are_retried(place, fault):
    counter = itertools.count()
    place.proxy.fault = lambda method, path: fault if next(counter) in (5, 14, 19) else None
    write(place, LARGE, shards=2)
    counter = itertools.count(2)
    assert ids(place) == list(range(20_000))


def is_completion(place, method, path):
    if place.url.startswith("s3"):
        return method == "POST" and "uploadId" in path
    return "upload_id" in path and "/*" not in (
        place.proxy.requests[-1][2]["Content-Range"] or "/*"
    )


@buckets
@pytest.mark.parametrize("when", ["sending", "completing"])
def test_a_lasting_fault_leaves_the_older_data(place, when):
    write(place, SMALL)
    before = place.files()

    def fault(method, path):
        sending = "partNumber=2" in path or "upload_id" in path
        return (
            403 if (sending if when == "sending" else is_completion(place, method, path)) else None
        )

    place.proxy.fault = fault
    with pytest.raises(OSError, match="a.tfrecord"):
        write(place, LARGE, mode="overwrite")
    assert place.files() == before


@only_s3
def test_a_lost_reply_to_the_completion_is_no_failure(place):
    lost = []

    def fault(method, path):
        if is_completion(place, method, path):
            lost.append(path)
            return "lose" if len(lost) == 1 else 404
        return None

    place.proxy.fault = fault
    write(place, LARGE)
    assert (len(lost), len(read(place)), len(place.files())) == (2, 20_000, 3)


@buckets
def test_a_failure_between_moves_is_refused_by_read_and_rolled_forward(place):
    write(place, SMALL, shards=2)
    place.proxy.fault = lambda m, path: 403 if "00001-of" in path and m in ("PUT", "POST") else None
    with pytest.raises(OSError, match="mode='resume'"):
        write(place, {"id": -np.arange(4)}, shards=2, mode="overwrite")
    place.proxy.reset()
    with pytest.raises(tfrio.TfrioError, match="interrupted"):
        read(place)
    write(place, {"id": -np.arange(4)}, shards=2, mode="resume")
    assert (ids(place), len(place.files())) == ([0, -1, -2, -3], 3)


@only_s3
def test_parts_overlap_and_never_reach_the_limit(place):
    both = threading.Barrier(2, timeout=60)

    def fault(method, path):
        if "partNumber=1" in path or "partNumber=2" in path:
            both.wait()

    place.proxy.fault = fault
    write(place, LARGE)
    assert not both.broken
    sizes = [uploads.part_size(number) for number in range(1, 10_001)]
    assert (min(sizes) >= 5 << 20, max(sizes) <= 5 << 30, sum(sizes) > 5 << 40) == (True,) * 3


@only_s3
def test_credentials_stay_private(place):
    result = write(place, SMALL)
    ds = read(place)
    shown = [repr(result), repr(ds), repr(ds.batches(1)), *map(repr, place.files().values())]
    place.proxy.fault = lambda method, path: 403
    with pytest.raises(PermissionError) as caught:
        read(place)
    shown += traceback.format_exception(caught.value)
    assert not any(secret in text for text in shown for secret in (servers.SECRET, servers.KEY))


@only_s3
@pytest.mark.skipif(not shutil.which("minio"), reason="moto does not check signatures")
def test_a_signed_url(place):
    write(place, SMALL)
    url = place.fs.url(f"{place.url}/a.tfrecord")
    ds = tfrio.read(url)
    assert ([record["id"] for record in ds], "Signature" in repr(ds)) == (list(range(10)), False)
    with pytest.raises(OSError, match="403") as caught:
        tfrio.read(url.replace("a.tfrecord", "b.tfrecord"))
    assert "Signature" not in "".join(traceback.format_exception(caught.value))


def test_a_web_server_with_a_password(web):
    tfrio.write(SMALL, web.folder / "a.tfrecord")
    url = web.url.replace("://", "://user:hunter22@")
    assert column(f"{url}/a.tfrecord") == list(range(10))
    with pytest.raises(FileNotFoundError, match="b.tfrecord") as caught:
        tfrio.read(f"{url}/b.tfrecord")
    assert "hunter22" not in str(caught.value)


def test_a_missing_extra_names_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "adlfs", None)
    # fsspec remembers the class if an earlier test has used it.
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "az", raising=False)
    with pytest.raises(ImportError, match=r"pip install 'tfrio\[azure\]'"):
        tfrio.read("az://container/a.tfrecord")
