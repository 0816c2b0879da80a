"""Stores that differ from S3: pending copies, visible uploads, shared connections, no ETag."""

import contextlib
import functools
import os
import subprocess
import sys
import tarfile
import threading
import uuid
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from servers import HOST
from storage.azure_mock import Azure
from support import column, python_command

import tfrio

pytestmark = pytest.mark.framework

AZURE = "az://container/out/t.tfrecord"


def register(monkeypatch, protocol, client):
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, protocol, client)


@pytest.fixture
def azure():
    with Azure() as server:
        server.options = {"storage_options": {"connection_string": server.connection_string}}
        yield server


@pytest.mark.parametrize("shards", [None, 2])
def test_a_commit_waits_for_azures_copies(azure, shards):
    tfrio.write({"id": [1, 2]}, AZURE, shards=shards, **azure.options)
    assert not azure.copies
    assert column(AZURE, **azure.options) == [1, 2]
    tfrio.convert(AZURE, "az://container/t.csv", **azure.options)
    assert azure.blobs["t.csv"].split() == [b"id", b"1", b"2"]


def test_a_failed_azure_copy_loses_nothing(azure):
    tfrio.write({"id": [1, 2]}, AZURE, shards=2, **azure.options)
    older, azure.outcome = dict(azure.blobs), "failed"
    with pytest.raises(OSError, match="copy ended as 'failed'"):
        tfrio.write({"id": [3]}, AZURE, mode="overwrite", **azure.options)
    assert older.items() <= azure.blobs.items()
    azure.outcome = "success"
    tfrio.write({"id": [3]}, AZURE, mode="resume", **azure.options)
    assert column(AZURE, **azure.options) == [3]


def test_a_cloudpathlib_path_on_azure(azure, tmp_path):
    from cloudpathlib import AzureBlobClient

    client = AzureBlobClient(connection_string=azure.connection_string, local_cache_dir=tmp_path)
    path = client.CloudPath(AZURE)
    tfrio.write({"id": [1, 2]}, path)
    assert column(path) == column(AZURE, **azure.options) == [1, 2]


@pytest.mark.parametrize("place", ["gs"], indirect=True)
def test_a_zonal_bucket_is_refused_before_anything_is_written(place, monkeypatch, path):
    from gcsfs.extended_gcsfs import ExtendedGcsFileSystem

    class Zonal(ExtendedGcsFileSystem):
        async def _lookup_bucket_layout(self, bucket):
            if not zonal:
                return await super()._lookup_bucket_layout(bucket)
            return SimpleNamespace(is_zonal=True)

        def _open(self, *arguments, **options):
            assert not zonal, "this would connect to the real service"
            return super()._open(*arguments, **options)

    register(monkeypatch, "gs", Zonal)
    options, zonal = {"storage_options": place.options, "mode": "overwrite"}, False
    tfrio.write({"id": [1]}, f"{place.url}/t.tfrecord", **options)
    tfrio.write({"id": [2]}, path)
    place.proxy.reset()
    zonal = True
    for name in "t.tfrecord", "t-{shard}.tfrecord", "t.parquet":
        with pytest.raises(OSError, match="zonal bucket.*standard bucket"):
            tfrio.convert(path, f"{place.url}/{name}", **options)
    assert {method for method, _, _ in place.proxy.requests} <= {"GET"}


def big(folder, count):
    ids = range(count)
    data = {"id": ids, "filler": [b"x" * 4000] * count}
    return tfrio.write(data, folder / "t.tfrecord", shards=8), list(ids)


def test_a_tar_is_read_by_one_thread_at_a_time(tmp_path, monkeypatch):
    _, ids = big(tmp_path / "set", 800)
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(tmp_path / "set", "set")
    inside, overlaps, other_came = [], [], threading.Event()

    def read(self, size=None, call=tarfile._FileInFile.read):
        inside.append(None)
        if len(inside) > 1:
            overlaps.append(None)
            other_came.set()
        other_came.wait(0.005)  # gives an unguarded thread its chance
        try:
            return call(self, size)
        finally:
            inside.pop()

    monkeypatch.setattr(tarfile._FileInFile, "read", read)
    assert column(f"tar://set/t.tfrecord::file://{tmp_path}/all.tar", workers=4) == ids
    assert not overlaps


@contextlib.contextmanager
def ftp_server(folder):
    code = """
        import logging, sys
        from pyftpdlib.authorizers import DummyAuthorizer
        from pyftpdlib.handlers import FTPHandler
        from pyftpdlib.servers import FTPServer

        logging.basicConfig(level=logging.ERROR)
        FTPHandler.authorizer = DummyAuthorizer()
        FTPHandler.authorizer.add_user("user", "password", ".", perm="elradfmw")
        server = FTPServer(("127.0.0.1", 0), FTPHandler)
        print(server.address[1], flush=True)
        server.serve_forever()
    """
    with subprocess.Popen(python_command(folder, code), cwd=folder, stdout=subprocess.PIPE) as run:
        try:
            yield f"ftp://user:password@{HOST}:{int(run.stdout.readline())}"
        finally:
            run.kill()


def test_ftp(tmp_path):
    _, ids = big(tmp_path / "set", 200)
    with ftp_server(tmp_path) as url:
        assert column(f"{url}/set/t.tfrecord", workers=4) == ids
        tfrio.write({"id": ids}, f"{url}/new/t.tfrecord", shards=4)
    assert column(tmp_path / "new/t.tfrecord") == ids


def test_a_web_server_with_no_etag(path):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            """Quietly."""

    tfrio.write({"id": [1]}, path, manifest=False)
    os.utime(path, (1e9, 1e9))
    with ThreadingHTTPServer((HOST, 0), functools.partial(Quiet, directory=path.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            dataset = tfrio.read(f"http://{HOST}:{server.server_address[1]}/{path.name}")
            tfrio.write({"id": [2]}, path, manifest=False, mode="overwrite")
            with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
                dataset.to_numpy()
        finally:
            server.shutdown()


@pytest.mark.parametrize("key", ["blob_id", "modify", "modificationTime"])
def test_other_names_for_a_version(monkeypatch, key):
    class Renaming(MemoryFileSystem):
        def info(self, path, **options):
            info = super().info(path, **options)
            return {**info, key: str(info.pop("created", "")), "created": None, "mtime": None}

    register(monkeypatch, "memory", Renaming)
    url = f"memory://{uuid.uuid4().hex}/t.tfrecord"
    tfrio.write({"id": [1]}, url, manifest=False)
    dataset = tfrio.read(url)
    tfrio.write({"id": [2]}, url, manifest=False, mode="overwrite")
    with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
        dataset.to_numpy()
