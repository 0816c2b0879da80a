"""Stores that differ from S3: pending copies, visible uploads, shared connections, no ETag."""

import contextlib
import ftplib
import functools
import os
import shutil
import socket
import subprocess
import sys
import tarfile
import threading
import uuid
import zlib
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from servers import HOST
from storage.azure_mock import Azure
from support import column, example, frame, gzipped, ints, python_command, snapshot

import tfrio
from tfrio.storage.stores import retries, uploads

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
    clients = []  # closed here, since a garbage collection would warn of their sockets

    def connect(self, *arguments, call=ftplib.FTP.connect):
        clients.append(self)
        return call(self, *arguments)

    with (
        subprocess.Popen(python_command(folder, code), cwd=folder, stdout=subprocess.PIPE) as run,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(ftplib.FTP, "connect", connect)
        try:
            yield f"ftp://user:password@{HOST}:{int(run.stdout.readline())}"
        finally:
            run.kill()
            for client in clients:
                client.close()
            FTPFileSystem.clear_instance_cache()  # a later server may get the same port


def test_ftp(tmp_path):
    _, ids = big(tmp_path / "set", 200)
    with ftp_server(tmp_path) as url:
        assert column(f"{url}/set/t.tfrecord", workers=4) == ids
        tfrio.write({"id": ids}, f"{url}/new/t.tfrecord", shards=4)
        tfrio.write({"id": ids}, f"{url}/one/t.tfrecord")
    assert column(tmp_path / "new/t.tfrecord") == column(tmp_path / "one/t.tfrecord") == ids


def test_a_lost_ftp_connection_is_made_again(tmp_path):
    _, ids = big(tmp_path / "set", 20)
    with ftp_server(tmp_path) as url:
        dataset = tfrio.read(f"{url}/set/t.tfrecord", retry_for=600)
        dataset._view.reader.files[0].file.location.store.fs.ftp.sock.shutdown(socket.SHUT_RDWR)
        with pytest.warns(UserWarning, match="retrying"):
            assert dataset.to_numpy()["id"].tolist() == ids


@pytest.fixture
def cut_ftp(tmp_path, monkeypatch):
    """An FTP server for the folder "served". Its connection is lost after the commands in `at`."""
    monkeypatch.setattr(uploads, "PART_BYTES", 1 << 14)
    monkeypatch.setattr(uploads, "_BLOCK_BYTES", 1 << 15)
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.001)
    site = SimpleNamespace(folder=tmp_path / "served", at=set(), blocks=0)
    site.folder.mkdir()

    def cut(client, command):
        if command in site.at:
            site.at.remove(command)
            client.sock.shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError

    def store(self, command, *arguments, call=ftplib.FTP.storbinary, **options):
        call(self, command, *arguments, **options)
        if command.endswith(".part"):
            site.blocks += 1
            cut(self, site.blocks)

    def rename(self, *names, call=ftplib.FTP.rename):
        cut(self, "before the rename")
        call(self, *names)
        cut(self, "after the rename")

    monkeypatch.setattr(ftplib.FTP, "storbinary", store)
    monkeypatch.setattr(ftplib.FTP, "rename", rename)
    with ftp_server(tmp_path) as url:
        site.url = f"{url}/served/t.tfrecord"
        yield site


FOUR_BLOCKS = {"x": [np.random.default_rng(seed).bytes(1000) for seed in range(110)]}


@pytest.mark.parametrize("at", [{1}, {3, 5}, {4, "before the rename"}, {"after the rename"}])
def test_a_large_upload_outlasts_a_lost_connection(cut_ftp, tmp_path, at):
    cut_ftp.at |= at
    with pytest.warns(UserWarning, match="retrying"):
        tfrio.write(FOUR_BLOCKS, cut_ftp.url, retry_for=600)
    tfrio.write(FOUR_BLOCKS, tmp_path / "expected/t.tfrecord")
    assert not cut_ftp.at
    assert snapshot(cut_ftp.folder) == snapshot(tmp_path / "expected")


def test_an_upload_with_no_room_for_its_copy_works_but_cannot_be_repeated(cut_ftp, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=40_000))
    tfrio.write(FOUR_BLOCKS, cut_ftp.url)
    before, cut_ftp.at = snapshot(cut_ftp.folder), {cut_ftp.blocks + 3}
    other = {"x": FOUR_BLOCKS["x"][::-1]}
    with pytest.warns(UserWarning, match="retrying"), pytest.raises(OSError, match="set TMPDIR"):
        tfrio.write(other, cut_ftp.url, mode="overwrite", retry_for=600)
    assert snapshot(cut_ftp.folder) == before
    assert column(cut_ftp.folder, "x") == FOUR_BLOCKS["x"]


@pytest.mark.parametrize("content", [b"", frame(example(id=ints(7)))])
def test_a_file_that_is_served_with_content_encoding(web, content):
    web.folder.mkdir()
    (web.folder / "t.tfrecord").write_bytes(gzipped(content) if content else b"")
    web.extra_headers = {"Content-Encoding": "gzip"}
    assert [row["id"] for row in tfrio.read(f"{web.url}/t.tfrecord")] == [7] * bool(content)


def test_writing_to_a_web_server_is_refused_before_any_work(web):
    def never():
        raise AssertionError
        yield

    with pytest.raises(OSError, match="cannot write.*web server"):
        tfrio.write(never(), f"{web.url}/t.tfrecord")
    assert web.proxy.requests == []


@pytest.fixture
def hub(monkeypatch):
    """The real client, with its calls answered from `hub.commits` and counted."""
    from huggingface_hub import HfApi, hf_file_system
    from huggingface_hub.hf_api import RepoFile

    hub = SimpleNamespace(commits={}, calls=0, downloaded=0)

    def commit(revision):
        hub.calls += 1
        return revision if revision in hub.commits else list(hub.commits)[-1]

    def tree(self, repo_id, path_in_repo=None, revision=None, **options):
        content = hub.commits[commit(revision)]
        file = RepoFile(path="t.tfrecord", size=len(content), oid=str(zlib.crc32(content)))
        return [] if path_in_repo else [file]

    def fetch(self, start, end):
        revision = self.resolved_path.revision
        data = hub.commits.get(revision, list(hub.commits.values())[-1])[start:end]
        hub.downloaded += len(data)
        return data

    def info(self, repo_id, revision=None, **options):
        return SimpleNamespace(sha=commit(revision))

    monkeypatch.setattr(HfApi, "repo_info", info)
    monkeypatch.setattr(HfApi, "list_repo_tree", tree)
    monkeypatch.setattr(HfApi, "get_paths_info", lambda *arguments, **options: [])
    monkeypatch.setattr(hf_file_system.HfFileSystemFile, "_fetch_range", fetch)
    return hub


def test_the_hub_is_read_at_one_commit_with_few_calls(hub, path):
    def content(sign):
        data = {"id": sign * np.arange(1, 12_001, dtype="f4"), "x": np.zeros((12_000, 250), "f4")}
        tfrio.write(data, path, mode="overwrite")
        return path.read_bytes()

    hub.commits["a" * 40] = content(1)
    started, unread = (tfrio.read("hf://datasets/some/data/t.tfrecord") for _ in range(2))
    assert "id" in started.schema
    hub.commits["b" * 40], hub.calls, hub.downloaded = content(-1), 0, 0
    found = [n for batch in started.batches(100, shuffle=True) for n in batch["id"]]
    assert sorted(found) == list(range(1, 12_001))
    assert hub.calls < 10 and hub.downloaded < 1.2 * path.stat().st_size
    with pytest.raises(tfrio.CorruptRecordError, match="changed or replaced"):
        unread.to_numpy()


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
