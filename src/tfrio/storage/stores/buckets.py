"""S3, Google Cloud Storage and Azure Blob Storage.

Each asks for ranges through its client's lower layer, where the reply shows the object's version.
"""

from __future__ import annotations

import abc
import contextlib
import re
import time
from collections.abc import Collection, Sequence
from typing import Any

from fsspec.asyn import sync

from tfrio.storage.stores import retries, uploads, web
from tfrio.storage.stores.base import Stat, Upload
from tfrio.storage.stores.remote import Info, RemoteStore, Reply, stat_of

LARGEST_SINGLE_COPY = 150 << 20  # on S3
_COPY_STALL_SECONDS = 600  # on Azure
_CONDITION_REFUSED = (400, 501)


class BucketStore(RemoteStore):
    """An object store, which has no folders and cannot rename, but can write on a condition."""

    def _client_options(self) -> dict[str, Any]:
        return {**self._options, "use_listings_cache": False}  # they would never expire

    def _server(self) -> str:
        # Versions are hashes or exact times, so the credentials, which rotate, can be left out.
        return str(self.extra)

    @abc.abstractmethod
    def _replace_version(self, path: str, data: bytes, version: str) -> object:
        """Write an object, on condition that it has this version."""

    def write_if(self, path: str, data: bytes, expected: Stat | None, fsync: bool = False) -> bool:
        written = self._write_on_condition(path, data, expected)
        return super().write_if(path, data, expected) if written is None else written

    def _write_on_condition(self, path: str, data: bytes, expected: Stat | None) -> bool | None:
        """Return whether the object was written, or None if the server refuses conditions."""

        def request() -> object:
            if expected is None:
                return self.fs.pipe_file(path, data, mode="create")
            return self._replace_version(path, data, expected.version)

        try:
            self._sent(path, request)
        except OSError as error:
            # Each client reports a failed condition in its own way, so in doubt ask the store.
            if not (isinstance(error, FileExistsError) or retries.http_status(error) in (409, 412)):
                now = self.stat(path)
                if (now and now.version) == (expected and expected.version):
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
        self._sent(target, lambda: self.fs.cp_file(source, target))

    def make_folder(self, path: str) -> None:
        """Do nothing: the client would make the bucket."""

    def prune(self, folder: str) -> None:
        """Do nothing: a folder ends with its last object."""


class S3Store(BucketStore):
    """Amazon S3, and the servers that speak its protocol."""

    extra, hides_uploads = "s3", True

    def _client_options(self) -> dict[str, Any]:
        config = {"max_pool_connections": 64, **(self._options.get("config_kwargs") or {})}
        options = super()._client_options() | {"config_kwargs": config}
        if options.get("requester_pays"):  # which s3fs before 2026.9 leaves out of direct calls
            added = options.get("s3_additional_kwargs") or {}
            options["s3_additional_kwargs"] = {"RequestPayer": "requester", **added}
        return options

    def _look_up(self, path: str) -> Stat:
        if "/_tfrio/" not in path:
            return super()._look_up(path)
        # These are files. For one that is missing, s3fs would also ask whether it is a folder.
        bucket, key, _ = self.fs.split_path(path)
        reply = self.fs.call_s3("head_object", Bucket=bucket, Key=key)
        return stat_of({**reply, "size": reply["ContentLength"]})

    def _listing(self, folder: str, prefix: str) -> Sequence[Info]:
        # A directory bucket lists whole folders only.
        if folder.partition("/")[0].endswith("--x-s3"):
            prefix = ""
        # `ls` takes no prefix, and lists the parent of a folder that is missing.
        return list(sync(self.fs.loop, self.fs._lsdir, folder, refresh=True, prefix=prefix))

    def names(self, folder: str, most: int | None = None) -> Collection[str]:
        if most is None:
            return self.list(folder)
        bucket, key, _ = self.fs.split_path(folder)
        prefix = key.rstrip("/") + "/" if key else ""
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", "MaxKeys": most + 1}
        with contextlib.suppress(FileNotFoundError):
            page = self._retried(folder, lambda: self.fs.call_s3("list_objects_v2", **query))
            keys = [entry["Key"] for entry in page.get("Contents", ())]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", ())]
            names = [name for key in keys if (name := key[len(prefix) :].rstrip("/"))]
            return self.list(folder) if page.get("IsTruncated") and len(names) < most else names
        return ()

    def _download(self, path: str) -> bytes:
        # In one request: a concurrent download would first ask for the size.
        return bytes(self.fs.cat_file(path, max_concurrency=1))

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        fs = self.fs
        bucket, key, version = fs.split_path(path)
        pinned = {"VersionId": version} if version else {}

        async def request() -> Reply:
            wanted = f"bytes={start}-{end - 1}"
            reply = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=wanted, **pinned)
            with contextlib.closing(reply["Body"]) as body:
                return Reply(await body.read(), reply.get("ETag"))

        return Reply(*sync(fs.loop, request))

    def _replace_version(self, path: str, data: bytes, version: str) -> object:
        bucket, key, _ = self.fs.split_path(path)
        return self.fs.call_s3(
            "put_object", Bucket=bucket, Key=key, Body=data, IfMatch=f'"{version}"'
        )

    def create(self, path: str, fsync: bool = False) -> Upload:
        return uploads.MultipartUpload(self.fs, path, self._sent, self.errors)

    def move(self, source: str, target: str) -> None:
        size = self._sent(source, lambda: self._look_up(source)).size
        if size <= LARGEST_SINGLE_COPY:
            self._sent(target, lambda: sync(self.fs.loop, self.fs._copy_basic, source, target))
            return
        # s3fs would leave a failed copy's parts behind, and they are charged for.
        upload = uploads.MultipartUpload(self.fs, target, self._sent, self.errors)
        try:
            upload.copy(source, size)
            upload.close()
            upload.publish()
        except BaseException:
            upload.discard()
            raise

    def purge(self, path: str) -> None:
        bucket, key, _ = self.fs.split_path(path)
        with self.errors(path):
            reply = self.fs.call_s3("delete_object", Bucket=bucket, Key=key)
        if reply.get("DeleteMarker"):
            with contextlib.suppress(OSError), self.errors(path):  # it takes further permissions
                found = self.fs.call_s3("list_object_versions", Bucket=bucket, Prefix=key)
                for old in [*found.get("Versions", ()), *found.get("DeleteMarkers", ())]:
                    if old["Key"] == key:
                        version = old["VersionId"]
                        self.fs.call_s3("delete_object", Bucket=bucket, Key=key, VersionId=version)


class GcsStore(BucketStore):
    """Google Cloud Storage."""

    extra, hides_uploads = "gcs", True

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
            return super()._request_range(path, stat, start, end)
        fs = self.fs

        async def request() -> Reply:
            # An object with `Content-Encoding: gzip` is otherwise sent whole, and decompressed.
            headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "gzip"}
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

        return Reply(*sync(fs.loop, request))

    def _replace_version(self, path: str, data: bytes, version: str) -> object:
        # Before 2026.12, gcsfs's own uploads cannot state a generation.
        bucket, key, _ = self.fs.split_path(path)
        url = f"{self.fs._location}/upload/storage/v1/b/{{}}/o"
        query = {"uploadType": "media", "name": key, "ifGenerationMatch": version}
        headers = {"Content-Type": "application/octet-stream"}
        return self.fs.call("POST", url, bucket, data=data, headers=headers, **query)

    def check_writable(self, path: str) -> None:
        with self.errors(path):
            in_place = self._is_zonal(path, "_should_use_grpc_write_path", "_is_zonal_bucket")
        if in_place:
            raise OSError(
                f"cannot write {self.display(path)}: in a zonal bucket, or with rcu_rapid_write, "
                "an upload replaces the object at once, so a failed write would destroy it; "
                "write to a standard bucket, and copy the files from there"
            )

    def purge(self, path: str) -> None:
        # Deleting a generation by its number leaves no noncurrent version.
        if (stat := self.stat(path)) is not None:
            with contextlib.suppress(FileNotFoundError), self.errors(path):
                bucket, key, _ = self.fs.split_path(path)
                self.fs.call("DELETE", "b/{}/o/{}", bucket, key, generation=stat.version)


class AzureStore(BucketStore):
    """Azure Blob Storage."""

    extra = "azure"

    def url(self, path: str) -> str:
        # adlfs's paths leave out the account of `abfs://container@account.dfs.core.windows.net`.
        container, _, name = path.partition("/")
        if url := re.match(rf"\w+://{re.escape(container)}@[^/]+", self._url):
            return f"{url[0]}/{name}"
        return super().url(path)

    def _blob(self, path: str) -> Any:
        return self.fs.service_client.get_blob_client(*self.fs.split_path(path)[:2])

    def _request_range(self, path: str, stat: Stat, start: int, end: int) -> Reply:
        blob, version = self._blob(path), self.fs.split_path(path)[2]

        async def request() -> Reply:
            # The client's own retries start with a pause of 15 seconds.
            reply = await blob.download_blob(
                start, end - start, version_id=version, decompress=False, retry_total=0
            )
            return Reply(await reply.readall(), reply.properties.etag)

        return Reply(*sync(self.fs.loop, request))

    def _replace_version(self, path: str, data: bytes, version: str) -> object:
        from azure.core import MatchConditions

        condition = MatchConditions.IfNotModified
        return self.fs.pipe_file(path, data, etag=f'"{version}"', match_condition=condition)

    def move(self, source: str, target: str) -> None:
        super().move(source, target)
        with self.errors(target):
            self._wait_for_copy(self._blob(target))

    def _wait_for_copy(self, blob: Any) -> None:
        """Wait for the copy that adlfs has started. Until it succeeds, the target is empty."""
        loop, pause, progress, advanced = self.fs.loop, 0.05, None, time.monotonic()
        while (copy := sync(loop, blob.get_blob_properties).copy).status == "pending":
            if copy.progress != progress:
                progress, advanced = copy.progress, time.monotonic()
            elif time.monotonic() - advanced > _COPY_STALL_SECONDS:
                sync(loop, blob.abort_copy, copy.id)  # or it would block the next attempt
                raise TimeoutError(f"Azure's copy has not advanced for {_COPY_STALL_SECONDS} s")
            time.sleep(pause)
            pause = min(2 * pause, 2)
        if copy.status not in ("success", None):
            raise OSError(f"Azure's copy ended as {copy.status!r}: {copy.status_description}")


BY_SCHEME: dict[str, type[RemoteStore]] = {
    **dict.fromkeys(("s3", "s3a"), S3Store),
    **dict.fromkeys(("gs", "gcs"), GcsStore),
    **dict.fromkeys(("az", "abfs", "abfss"), AzureStore),
}
