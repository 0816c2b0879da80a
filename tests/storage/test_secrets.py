"""Stated secrets stay out of pickles, and downloads stay private."""

import copy
import os
import pickle
import stat
import sys
import uuid
from multiprocessing.reduction import ForkingPickler

import cloudpickle
import pytest
import servers

import tfrio
from tfrio.storage.sets.staging import Staging
from tfrio.storage.stores.paths import Locator

TOKEN = "hunter22"


def ids(dataset):
    return dataset.to_numpy()["id"].tolist()


@pytest.fixture(params=["header", "password", "query"])
def guarded(request, web, tmp_path):
    """A dataset on a server that denies every request which lacks the secret."""
    tfrio.write({"id": [1, 2]}, web.folder / "a.tfrecord")

    def fault(method, path):
        return None if TOKEN in path or web.proxy.requests[-1][2]["Authorization"] else 403

    web.proxy.fault = fault
    url, options = f"{web.url}/a.tfrecord", {"cache_dir": tmp_path / "cache", "workers": 1}
    if request.param == "header":
        return tfrio.read(url, storage_options={"headers": {"Authorization": TOKEN}}, **options)
    if request.param == "password":
        return tfrio.read(url.replace("://", f"://user:{TOKEN}@"), **options)
    return tfrio.read(f"{url}?signature={TOKEN}", **options)


@pytest.mark.framework
def test_a_pickle_leaves_them_out_and_a_denied_request_says_so(guarded):
    for value in guarded, guarded.batches(1, shuffle=True), guarded.select([1]):
        assert TOKEN.encode() not in pickle.dumps(value) + cloudpickle.dumps(value)
    with pytest.raises(PermissionError, match="came from a pickle"):
        ids(pickle.loads(pickle.dumps(guarded)))
    assert ids(guarded) == [1, 2]
    assert TOKEN.encode() not in pickle.dumps(guarded)


@pytest.mark.framework
@pytest.mark.parametrize("send", [lambda d: pickle.loads(ForkingPickler.dumps(d)), copy.deepcopy])
def test_multiprocessing_and_copies_keep_them(guarded, send):
    assert ids(send(send(guarded))) == [1, 2]


@pytest.mark.framework
@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_keys_from_the_environment_serve_a_pickled_dataset(place, monkeypatch):
    url = f"{place.url}/a.tfrecord"
    tfrio.write({"id": [1, 2]}, url, storage_options=place.options)
    saved = pickle.dumps(tfrio.read(url, storage_options=place.options))
    assert servers.SECRET.encode() not in saved
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", servers.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET)
    assert ids(pickle.loads(saved)) == [1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs file modes")
@pytest.mark.parametrize("is_older", [False, True])
def test_the_cache_is_private_to_its_owner(tmp_path, is_older):
    url, folder = f"memory://{uuid.uuid4().hex}/a.tfrecord", tmp_path / "tfrio-cache-v1"
    tfrio.write({"id": [1, 2]}, url)
    if is_older:
        folder.mkdir()
        os.chmod(folder, 0o755)
    assert ids(tfrio.read(url, cache_dir=tmp_path)) == [1, 2]
    assert list(folder.glob("*.data"))
    assert not any(stat.S_IMODE(p.stat().st_mode) & 0o077 for p in [folder, *folder.iterdir()])


def test_the_staging_that_a_cluster_is_sent_keeps_them():
    folder = Locator({"token": TOKEN})("memory://bucket/folder")
    assert TOKEN.encode() not in pickle.dumps(folder)
    assert TOKEN.encode() in pickle.dumps(pickle.loads(pickle.dumps(Staging(folder, False))))
