"""Turn a path, a URL, a `UPath` or a cloudpathlib path into a location in a store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfrio.storage.stores.base import Location
from tfrio.storage.stores.base import redacted as redacted
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.stores.retries import checked_seconds
from tfrio.system import is_instance

if TYPE_CHECKING:
    from tfrio.storage.stores.remote import RemoteStore

# Two letters at least: one would be a Windows drive.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]+)(://|::)([^/?]*)")
# What pathlib and normpath make of a URL: they drop one of its two slashes.
_FLATTENED_URL = re.compile(r"(?:\w+::)*([a-zA-Z][a-zA-Z0-9+._-]+):[/\\](?![/\\])")
_DIGITS = re.compile("([0-9]+)")


class Url(str):
    """A URL that keeps the fsspec options of the object that it came from."""

    options: Mapping[str, Any]

    @classmethod
    def of(cls, text: str, options: Mapping[str, Any]) -> Url:
        """Attach options to a URL."""
        url = cls(text)
        url.options = options
        return url


def is_open_file(value: object, method: str) -> bool:
    """Return whether this is a file object with that method, and not a path."""
    return hasattr(value, method) and not isinstance(value, str | os.PathLike | Location)


def path_text(path: object) -> str:
    """Turn a path or URL into a string. A remote path object gives a `Url`, with its options."""
    if not isinstance(path, str) and (url := _remote_text(path)):
        return url
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or a URL, got {type(path).__name__}")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if match := _FLATTENED_URL.match(text):
        import fsspec

        if (scheme := match[1].lower()) == "dbfs":
            mounted = text[5:] if text.startswith("dbfs:/Volumes/") else f"/dbfs{text[5:]}"
            raise ValueError(f"{text!r} is Spark's spelling of a Databricks path; pass {mounted!r}")
        if scheme in fsspec.available_protocols():
            raise ValueError(
                f"the path starts with {match[0]!r}, which is what pathlib.Path makes of a URL; "
                f"pass the URL as a string, '{scheme}://...', or for a local folder of that name "
                f"the string './{match[0]}...'"
            )
    return text


class RetryingOptions(dict[str, Any]):
    """Holds `storage_options`, and carries `retry_for` to every store that is opened with them."""

    def __init__(self, options: Mapping[str, Any] | None, retry_for: object) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
        super().__init__(options or {})
        self.retry_for = checked_seconds(retry_for)


def _remote_store(url: str, options: Mapping[str, Any], retry_for: float | None) -> RemoteStore:
    from tfrio.storage.stores import buckets, remote, web

    kinds: dict[str, type[RemoteStore]] = {
        **dict.fromkeys(("s3", "s3a"), buckets.S3Store),
        **dict.fromkeys(("gs", "gcs"), buckets.GcsStore),
        **dict.fromkeys(("az", "abfs", "abfss"), buckets.AzureStore),
        **dict.fromkeys(("http", "https"), web.WebStore),
        "hf": web.HubStore,
    }
    scheme = re.split("://|::", url)[0].lower()
    return kinds.get(scheme, remote.RemoteStore)(url, options, retry_for)


class Locator:
    """Finds the stores of one call's paths, and connects to each only once."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None) -> None:
        self._retry_for = getattr(storage_options, "retry_for", None)
        self.storage_options = RetryingOptions(storage_options, self._retry_for)
        if storage_options:  # now, as multiprocessing must know of it before it starts to pickle
            import tfrio.storage.stores.secrets  # noqa: F401
        self._stores: dict[str, list[tuple[dict[str, Any], Any]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_stores": {}}
        if self.storage_options:
            from tfrio.storage.stores.secrets import Private, without_secrets

            public = RetryingOptions(without_secrets(self.storage_options), self._retry_for)
            state["storage_options"] = Private(self.storage_options, public)
        return state

    def __call__(self, path: object) -> Location:
        if isinstance(path, Location):
            return path
        text = path_text(path)
        match = _URL.match(text)
        if match and match[1] in ("file", "local") and match[2] == "://":
            text, match = text[match.end(2) :], None
        if not match or "://" not in text:
            # Absolute, so that it survives a change of folder and reaches workers unchanged.
            return Location(LOCAL, _absolute(os.path.expanduser(text)))
        options = {**(text.options if isinstance(text, Url) else {}), **self.storage_options}
        text = str(text)
        known = self._stores.setdefault(text if "::" in text else match[0], [])
        store = next((store for used, store in known if used == options), None)
        if store is None:
            store = _remote_store(text, options, self._retry_for)
            known.append((options, store))
        return Location(store, store.path_of(text))


def _absolute(path: str) -> str:
    # Tidying "link/.." by its spelling would name another folder.
    if ".." in path.split(os.sep):
        folder, name = os.path.split(path)
        return os.path.normpath(os.path.join(os.path.realpath(folder), name))
    return os.path.abspath(path)


def natural_key(name: str) -> tuple[list[Any], str]:
    """Make a key that sorts 2 before 10."""
    parts: list[Any] = _DIGITS.split(name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def has_pattern(path: str) -> bool:
    """Return whether a path could be a glob."""
    return any(character in path for character in "*?[")


def _remote_text(path: Any) -> str | None:
    """Return the URL of a path object for remote files, or None for any other value."""
    # Never through `os.fspath`, which for cloudpathlib is a copy in a local cache.
    if is_instance(path, "cloudpathlib.local", "LocalPath"):  # its stand-in for tests
        return str(path.client._cloud_path_to_local(path))
    if is_instance(path, "cloudpathlib", "CloudPath"):
        settings = _SETTINGS.get(path.cloud_prefix)
        options = settings(path.client) if settings else {}
        return Url.of(str(path), {name: value for name, value in options.items() if value})
    if hasattr(path, "protocol") and "://" in str(path):
        return Url.of(str(path), dict(getattr(path, "storage_options", {})))
    return None


def _s3(client: Any) -> dict[str, Any]:
    from botocore import UNSIGNED

    meta, session = client.client.meta, client.sess
    options = {
        "endpoint_url": client._endpoint_url,
        "client_kwargs": {"region_name": session.region_name} if session.region_name else None,
        "config_kwargs": {"s3": meta.config.s3} if meta.config.s3 else None,
        "s3_additional_kwargs": client.boto3_ul_extra_args,
        "requester_pays": "RequestPayer" in client.boto3_dl_extra_args,
    }
    credentials = None if meta.config.signature_version is UNSIGNED else session.get_credentials()
    if credentials is None:
        return {**options, "anon": True}
    if hasattr(credentials, "refresh_needed"):  # a copy would expire, so s3fs must find its own
        return {**options, "profile": session.profile_name != "default" and session.profile_name}
    keys = credentials.get_frozen_credentials()
    return {**options, "key": keys.access_key, "secret": keys.secret_key, "token": keys.token}


def _gcs(client: Any) -> dict[str, Any]:
    storage = client.client
    credentials, endpoint = storage._credentials, storage.api_endpoint
    anonymous = is_instance(credentials, "google.auth.credentials", "AnonymousCredentials")
    return {
        "token": "anon" if anonymous else credentials,
        "project": storage.project,
        "endpoint_url": endpoint != "https://storage.googleapis.com" and endpoint,
    }


def _azure(client: Any) -> dict[str, Any]:
    service = client.service_client
    endpoint, _, signature = service.url.partition("?")
    start = f"BlobEndpoint={endpoint};AccountName={service.account_name}"
    if key := getattr(service.credential, "account_key", None):
        return {"connection_string": f"{start};AccountKey={key}"}
    if signature:
        return {"connection_string": f"{start};SharedAccessSignature={signature}"}
    return {
        "account_name": service.account_name,
        "account_host": service.primary_hostname,
        "credential": service.credential,
    }


_SETTINGS = {"s3://": _s3, "gs://": _gcs, "az://": _azure}
