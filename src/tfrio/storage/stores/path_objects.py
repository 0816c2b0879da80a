"""The URL and the connection settings inside a `UPath` or a cloudpathlib path."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, SupportsIndex

from tfrio.system import is_instance


class Url(str):
    """A URL that keeps the fsspec options of the object that it came from."""

    options: Mapping[str, Any]

    @classmethod
    def of(cls, text: str, options: Mapping[str, Any]) -> Url:
        """The URL, with those options."""
        url = cls(text)
        url.options = options
        return url

    def replace(self, old: str, new: str, count: SupportsIndex = -1, /) -> Url:
        """As `str.replace`, so that a path with its fields filled in is in the same store."""
        return Url.of(super().replace(old, new, count), self.options)


def remote_text(path: Any) -> str | None:
    """Where a path object for remote files points. None for any other value."""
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
