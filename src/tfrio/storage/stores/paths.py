"""From what users call a path to a location in a store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tfrio.storage.stores.base import Location
from tfrio.storage.stores.local import LOCAL
from tfrio.storage.stores.path_objects import Url, remote_text
from tfrio.storage.stores.redaction import redacted as redacted
from tfrio.storage.stores.retries import checked_seconds

if TYPE_CHECKING:
    from tfrio.storage.stores.remote import RemoteStore

# Two letters at least: one would be a Windows drive.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+._-]+)(://|::)([^/?]*)")
# What pathlib and normpath make of a URL: they drop one of its two slashes.
_FLATTENED_URL = re.compile(r"(?:\w+::)*([a-zA-Z][a-zA-Z0-9+._-]+):[/\\](?![/\\])")


def is_open_file(value: object, method: str) -> bool:
    """Whether this is a file object with that method, and not a path."""
    return hasattr(value, method) and not isinstance(value, str | os.PathLike | Location)


def is_path(value: object) -> bool:
    """Whether this is text or a path object, local or remote."""
    return isinstance(value, str | os.PathLike) or remote_text(value) is not None


def path_text(path: object) -> str:
    """A path or URL as a string. That of a remote path object keeps its options, for `Locator`."""
    if not isinstance(path, str) and (url := remote_text(path)):
        return url
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"expected a path or a URL, got {type(path).__name__}")
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if match := _FLATTENED_URL.match(text):
        import fsspec

        if (scheme := match[1].lower()) == "dbfs":
            raise ValueError(
                f"{text!r} is Spark's spelling of a path on Databricks; pass "
                f"{'/' + text[6:] if text.startswith('dbfs:/Volumes/') else '/dbfs' + text[5:]!r}"
            )
        if scheme in fsspec.available_protocols():
            raise ValueError(
                f"the path starts with {match[0]!r}, which is what pathlib.Path makes of a URL; "
                f"pass the URL as a string, '{scheme}://...', or for a local folder of that name "
                f"the string './{match[0]}...'"
            )
    return text


class RetryingOptions(dict[str, Any]):
    """`storage_options` that carry `retry_for` to every store that is opened with them."""

    def __init__(self, options: Mapping[str, Any] | None, retry_for: object) -> None:
        super().__init__(_checked(options))
        self.retry_for = checked_seconds(retry_for)


def _checked(options: Mapping[str, Any] | None) -> Mapping[str, Any]:
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
    return options or {}


def _remote_store(url: str, options: Mapping[str, Any], retry_for: float | None) -> RemoteStore:
    from tfrio.storage.stores import buckets, hub, remote, web

    kinds: dict[str, type[RemoteStore]] = {**buckets.BY_SCHEME, "hf": hub.HubStore}
    kinds["http"] = kinds["https"] = web.WebStore
    scheme = re.split("://|::", url)[0].lower()
    return kinds.get(scheme, remote.RemoteStore)(url, options, retry_for)


class Locator:
    """Finds the stores of one call's paths, and connects to each only once."""

    def __init__(self, storage_options: Mapping[str, Any] | None = None) -> None:
        self._retry_for = getattr(storage_options, "retry_for", None)
        self.storage_options: dict[str, Any] = dict(_checked(storage_options))
        if self._retry_for is not None:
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
    """Sorts 2 before 10."""
    parts: list[Any] = re.split(r"([0-9]+)", name)
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def has_pattern(path: str) -> bool:
    """Whether a path could be a glob."""
    return any(character in path for character in "*?[")
