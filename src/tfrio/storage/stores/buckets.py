"""S3, Google Cloud Storage and Azure Blob Storage.

Each asks for ranges through its client's lower layer, where the reply shows the object's version.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

from fsspec.asyn import sync
from fsspec.utils import glob_translate

from tfrio.storage.stores import retries, uploads, web
from tfrio.storage.stores.base import Stat
from tfrio.storage.stores.remote import Info, RemoteStore, Reply, stat_of

LARGEST_SINGLE_COPY = 150 << 20  # on S3
_COPY_STALL_SECONDS = 600  # on Azure
_CONDITION_REFUSED = (400, 501)
_DIRECTORY_BUCKET = re.compile("[^/]*--x-s3(/|$)")  # of S3 Express, which lists whole folders only


class BucketStore(RemoteStore):
    """An object store, which has no folders and cannot rename, but can write on a condition."""

    def _client_options(self) -> dict[str, Any]:
        return {**self._options, "use_listings_cache": False}  # they would never expire

    def _server(self) -> str:
        # Versions are hashes or exact times, so the credentials, which rotate, can be left out.
        return str(self.extra)

    @abc.abstractmethod
    async def _get(self, path: str, start: int, end: int) -> Reply:
        """Download a range, on the client's loop."""

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        return Reply(*sync(self.fs.loop, self._get, path, start, end))

    @abc.abstractmethod
    def _put_if(self, path: str, data: bytes, version: str | None) -> object:
        """Write an object, on condition that it has this version, or for None that it is absent."""

    def write_if(self, path: str, data: bytes, expected: Stat | None, fsync: bool = False) -> bool:
        written = self._write_on_condition(path, data, expected)
        return super().write_if(path, data, expected) if written is None else written

    def _write_on_condition(self, path: str, data: bytes, expected: Stat | None) -> bool | None:
        """Return whether the object was written, or None if the server refuses conditions."""
        version = None if expected is None else expected.version
        try:
            self.retried(path, lambda: self._put_if(path, data, version))
        except OSError as error:
            # Each client reports a failed condition in its own way, so in doubt ask the store.
            if not (isinstance(error, FileExistsError) or retries.http_status(error) in (409, 412)):
                now = self.stat(path)
                if (now and now.version) == version:
                    if retries.http_status(error) in _CONDITION_REFUSED:
                        return None
                    raise
            return False
        return True

    def has_atomic_write_if(self, scratch: str) -> bool:
        # Some servers that speak these protocols refuse conditions, and others ignore them.
        self._write_on_condition(scratch, b"1", None)
        first = self.stat(scratch)
        self._write_on_condition(scratch, b"22", first)  # says False if only its reply was lost
        if (second := self.stat(scratch)) is None or second.size != 2:
            return False
        return not any(self._write_on_condition(scratch, b"333", old) for old in (None, first))

    def move(self, source: str, target: str) -> None:
        self.retried(target, lambda: self.fs.cp_file(source, target))

    def make_folder(self, path: str) -> None:
        """Do nothing: the client would make the bucket."""

    def prune(self, folder: str) -> None:
        """Do nothing: a folder ends with its last object."""


class S3Store(BucketStore):
    """Amazon S3, and the servers that speak its protocol."""

    packages, extra, hides_uploads = ("s3fs", "aiobotocore"), "s3", True
    upload_type = uploads.S3Upload

    def _client_options(self) -> dict[str, Any]:
        config = {"max_pool_connections": 64, **(self._options.get("config_kwargs") or {})}
        options = super()._client_options() | {"config_kwargs": config}
        if options.get("requester_pays"):  # which s3fs before 2026.9 leaves out of direct calls
            added = options.get("s3_additional_kwargs") or {}
            options["s3_additional_kwargs"] = {"RequestPayer": "requester", **added}
        return options

    def _object(self, path: str) -> dict[str, str]:
        bucket, key, version = self.fs.split_path(path)
        return {"Bucket": bucket, "Key": key} | ({"VersionId": version} if version else {})

    def call(self, method: str, path: str, **arguments: object) -> Any:
        """Make one of S3's requests about an object, once."""
        return self.fs.call_s3(method, **self._object(path), **arguments)

    def _look_up(self, path: str) -> Stat:
        if "/_tfrio/" not in path:
            return super()._look_up(path)
        # These are files. For one that is missing, s3fs would also ask whether it is a folder.
        reply = self.call("head_object", path)
        return stat_of({**reply, "size": reply["ContentLength"]})

    def _listing(self, folder: str, prefix: str) -> Sequence[Info]:
        prefix = "" if _DIRECTORY_BUCKET.match(folder) else prefix
        # `ls` takes no prefix, and lists the parent of a folder that is missing.
        return list(sync(self.fs.loop, self.fs._lsdir, folder, refresh=True, prefix=prefix))

    def glob(self, pattern: str) -> dict[str, Stat]:
        root = self.split(re.split(r"[*?[]", pattern)[0])[0]
        if not _DIRECTORY_BUCKET.match(root):
            return super().glob(pattern)
        levels = "/**" if "**" in pattern else "/*" * pattern[len(root) :].count("/")
        wanted = re.compile(glob_translate(pattern))
        return {path: s for path, s in super().glob(root + levels).items() if wanted.match(path)}

    def names(self, folder: str, most: int | None = None) -> Collection[str]:
        if most is None:
            return self.list(folder)
        bucket, key, _ = self.fs.split_path(folder)
        prefix = key.rstrip("/") + "/" if key else ""
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", "MaxKeys": most + 1}
        with contextlib.suppress(FileNotFoundError):
            page = self.retried(folder, lambda: self.fs.call_s3("list_objects_v2", **query))
            keys = [entry["Key"] for entry in page.get("Contents", ())]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            names = [name for key in keys if (name := key[len(prefix) :].rstrip("/"))]
            return self.list(folder) if page.get("IsTruncated") and len(names) < most else names
        return ()

    async def _get(self, path: str, start: int = 0, end: int | None = None) -> Reply:
        span = {} if end is None else {"Range": f"bytes={start}-{end - 1}"}
        reply = await self.fs._call_s3("get_object", **self._object(path), **span)
        with contextlib.closing(reply["Body"]) as body:
            return Reply(await body.read(), reply.get("ETag"))

    def read(self, path: str) -> bytes:
        # s3fs would first ask for the size.
        return bytes(self.retried(path, lambda: sync(self.fs.loop, self._get, path)).data)

    def _put_if(self, path: str, data: bytes, version: str | None) -> object:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": f'"{version}"'}
        return self.call("put_object", path, Body=data, **condition)

    def move(self, source: str, target: str) -> None:
        size = self.retried(source, lambda: self._look_up(source)).size
        copied = self._object(source)
        if size <= LARGEST_SINGLE_COPY:
            self.retried(target, lambda: self.call("copy_object", target, CopySource=copied))
            return
        # s3fs would leave a failed copy's parts behind, and they are charged for.
        upload = uploads.S3Upload(self, target)
        try:
            upload.copy(copied, size)
            upload.close()
            upload.publish()
        except BaseException:
            upload.discard()
            raise

    def purge(self, path: str) -> None:
        if self.retried(path, lambda: self.call("delete_object", path)).get("DeleteMarker"):
            bucket, key, _ = self.fs.split_path(path)
            with contextlib.suppress(OSError), self.errors(path):  # it takes further permissions
                found = self.fs.call_s3("list_object_versions", Bucket=bucket, Prefix=key)
                for old in [*found.get("Versions", ()), *found.get("DeleteMarkers", ())]:
                    if old["Key"] == key:
                        self.call("delete_object", path, VersionId=old["VersionId"])


class GcsStore(BucketStore):
    """Google Cloud Storage."""

    packages, extra, hides_uploads = ("gcsfs",), "gcs", True
    upload_type = uploads.GcsUpload

    def _client_options(self) -> dict[str, Any]:
        # Some versions of gcsfs would wait for ever on a silent connection.
        timeout = (self._options.get("session_kwargs") or {}).get("timeout", web.stall_timeout())
        return {"requests_timeout": timeout} | super()._client_options()

    def _listing(self, folder: str, prefix: str) -> Sequence[Info]:
        return list(self.fs.ls(folder, detail=True, prefix=prefix))

    def _is_zonal(self, path: str, *tests: str) -> bool:
        """Ask the client whether a bucket is zonal. Only one that can use them has these tests."""
        test = next((getattr(self.fs, name) for name in tests if hasattr(self.fs, name)), None)
        return bool(test and sync(self.fs.loop, test, path.split("/")[0]))

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        if self._is_zonal(path, "_is_zonal_bucket"):  # which is read over gRPC
            return RemoteStore._request_range(self, path, stat, start, end)
        return super()._request_range(path, stat, start, end)

    async def _get(self, path: str, start: int, end: int) -> Reply:
        # An object with `Content-Encoding: gzip` is otherwise sent whole, and decompressed.
        fs, headers = self.fs, {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"}
        await fs._set_session()
        async with fs.session.get(
            fs.url(path),
            params=fs._get_params({}),
            headers=fs._get_headers(headers),
            timeout=fs.requests_timeout,
            auto_decompress=False,
        ) as reply:
            if reply.status == 401:  # gcsfs knows when a new token would help
                return Reply(await fs._cat_file(path, start=start, end=end))
            reply.raise_for_status()
            return Reply(await reply.read(), reply.headers.get("x-goog-generation"))

    def upload(self, path: str, **arguments: object) -> Any:
        """Make one request of the upload API, and return the headers of its reply."""
        bucket, key, _ = self.fs.split_path(path)
        url = f"{self.fs._location}/upload/storage/v1/b/{{}}/o"
        return self.fs.call("POST", url, bucket, name=key, **arguments)[0]

    def _put_if(self, path: str, data: bytes, version: str | None) -> object:
        # Before 2026.12, gcsfs's own uploads cannot state a generation.
        query = {"uploadType": "media", "ifGenerationMatch": version or "0"}
        headers = {"Content-Type": "application/octet-stream"}
        return self.upload(path, data=data, headers=headers, **query)

    def check_writable(self, path: str) -> None:
        tests = "_should_use_grpc_write_path", "_is_zonal_bucket"
        if self.retried(path, lambda: self._is_zonal(path, *tests)):
            raise OSError(
                f"cannot write {self.display(path)}: in a zonal bucket, or with rcu_rapid_write, "
                "an upload replaces the object at once, so a failed write would destroy it; "
                "write to a standard bucket, and copy the files from there"
            )

    def purge(self, path: str) -> None:
        # Deleting a generation by its number leaves no noncurrent version.
        if (stat := self.stat(path)) is not None:
            request = ("DELETE", "b/{}/o/{}", *self.fs.split_path(path)[:2])
            with contextlib.suppress(FileNotFoundError):
                self.retried(path, lambda: self.fs.call(*request, generation=stat.version))


class AzureStore(BucketStore):
    """Azure Blob Storage."""

    packages, extra = ("adlfs",), "azure"
    upload_type = uploads.AzureUpload

    def url(self, path: str) -> str:
        # adlfs's paths leave out the account of `abfs://container@account.dfs.core.windows.net`.
        container, _, name = path.partition("/")
        if url := re.match(rf"\w+://{re.escape(container)}@[^/]+", self._url):
            return f"{url[0]}/{name}"
        return super().url(path)

    def blob(self, path: str) -> Any:
        """Return Azure's own client for one blob."""
        return self.fs.service_client.get_blob_client(*self.fs.split_path(path)[:2])

    async def _get(self, path: str, start: int, end: int) -> Reply:
        # The client's own retries start with a pause of 15 seconds.
        options = {"version_id": self.fs.split_path(path)[2], "decompress": False, "retry_total": 0}
        reply = await self.blob(path).download_blob(start, end - start, **options)
        return Reply(await reply.readall(), reply.properties.etag)

    def _put_if(self, path: str, data: bytes, version: str | None) -> object:
        from azure.core import MatchConditions

        if version is None:
            return self.fs.pipe_file(path, data, overwrite=False)
        condition = MatchConditions.IfNotModified
        return self.fs.pipe_file(path, data, etag=f'"{version}"', match_condition=condition)

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # adlfs has `rm_file` only from 2026.2
            self.retried(path, lambda: sync(self.fs.loop, self.blob(path).delete_blob))

    def move(self, source: str, target: str) -> None:
        super().move(source, target)
        # adlfs has only started the copy. Until it succeeds, the target is empty.
        blob, name = self.blob(target), self.display(target)
        look_up = functools.partial(sync, self.fs.loop, blob.get_blob_properties)
        pause, progress, advanced = 0.05, None, time.monotonic()
        while (copy := self.retried(target, look_up).copy).status == "pending":
            if copy.progress != progress:
                progress, advanced = copy.progress, time.monotonic()
            elif time.monotonic() - advanced > _COPY_STALL_SECONDS:
                with self.errors(target):
                    sync(self.fs.loop, blob.abort_copy, copy.id)  # or it would block the next one
                raise TimeoutError(f"{name}: Azure's copy has stalled for {_COPY_STALL_SECONDS} s")
            time.sleep(pause)
            pause = min(2 * pause, 2)
        if copy.status not in ("success", None):
            problem = f"{copy.status!r}: {copy.status_description}"
            raise OSError(f"{name}: Azure's copy ended as {problem}")
