"""UPath and cloudpathlib paths reach their own bucket, with their own endpoint and credentials."""

import os
import pickle
import zipfile

import pytest
import servers
from cloudpathlib import GSClient, S3Client
from cloudpathlib.local import LocalS3Client
from support import column
from upath import UPath

import tfrio

pytestmark = pytest.mark.framework

DATA = {"id": range(6)}
BUCKETS = pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)


@pytest.fixture(autouse=True)
def _defaults_stay_on_loopback(monkeypatch, tmp_path, tmp_path_factory):
    """If a path's settings were dropped, the request must fail here and not reach a real cloud."""
    with servers.Proxy(None) as refuser:
        refuser.fault = lambda method, path: 403
        address = f"http://{servers.HOST}:{refuser.port}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", address)
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", address)
        # cloudpathlib leaves its default cache folder to the garbage collector, which warns.
        monkeypatch.setenv("CLOUDPATHLIB_LOCAL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.chdir(tmp_path)
        yield
        assert not refuser.requests


def upath(place):
    return UPath(place.url, **place.options)


def cloudpath(place):
    endpoint = place.options["endpoint_url"]
    if place.url.startswith("s3"):
        return S3Client(servers.KEY, servers.SECRET, endpoint_url=endpoint).CloudPath(place.url)
    from google.auth.credentials import AnonymousCredentials
    from google.cloud.storage import Client

    client = Client("test", AnonymousCredentials(), client_options={"api_endpoint": endpoint})
    return GSClient(storage_client=client).CloudPath(place.url)


@BUCKETS
@pytest.mark.parametrize("kind", [upath, cloudpath])
def test_writing_reading_and_converting(place, kind):
    folder = kind(place)
    tfrio.write(DATA, folder / "{split}.tfrecord", split={"a": 0.5, "b": 0.5})
    both = [folder / "a.tfrecord", folder / "b.tfrecord"]
    assert sorted(column(both)) == list(range(6))
    assert len(pickle.loads(pickle.dumps(tfrio.read(both)))) == 6
    assert tfrio.verify(both[0]).ok
    tfrio.convert(both, folder / "out.jsonl")
    tfrio.convert(folder / "out.jsonl", folder / "back.tfrecord")
    assert column(f"{place.url}/back.tfrecord", storage_options=place.options) == column(both)
    assert {"a.tfrecord", "b.tfrecord", "out.jsonl"} <= set(place.files())
    assert not os.listdir()


@pytest.mark.parametrize("place", ["s3"], indirect=True)
def test_storage_options_override_those_of_the_path(place):
    path = UPath(place.url, **{**place.options, "secret": "not-the-secret"}) / "t.tfrecord"
    tfrio.write(DATA, path, storage_options={"secret": servers.SECRET})
    assert "t.tfrecord" in place.files()
    assert all("Authorization" in headers for _, _, headers in place.proxy.requests)


def test_local_and_archive_paths(tmp_path):
    for path in UPath(tmp_path / "a.tfrecord"), UPath((tmp_path / "b.tfrecord").as_uri()):
        tfrio.write(DATA, path)
        assert column(tmp_path / path.name) == column(path) == list(range(6))
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("a.tfrecord")
    assert column(UPath("zip://a.tfrecord", fo=str(tmp_path / "all.zip"))) == list(range(6))


def test_cloudpathlibs_stand_in_for_tests(tmp_path):
    path = LocalS3Client(local_storage_dir=tmp_path).CloudPath("s3://bucket/t.tfrecord")
    tfrio.write(DATA, path)
    assert path.exists()
    assert column(path) == list(range(6))
