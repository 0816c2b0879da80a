"""Small files that users save and load by path or URL, such as schemas and vocabularies."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from tfrio.storage.stores.paths import Locator, path_text, redacted

PathLike: TypeAlias = "str | os.PathLike[str]"
StorageOptions: TypeAlias = "Mapping[str, object] | None"
Document: TypeAlias = dict[str, Any]  # a JSON object, whose reader checks what it takes


def display_path(path: PathLike) -> str:
    """Format a path or URL for a message, without credentials."""
    return redacted(path_text(path))


def read_bytes(path: PathLike, storage_options: StorageOptions) -> bytes:
    """Read a whole file."""
    return Locator(storage_options)(path).read()


def read_json(path: PathLike, storage_options: StorageOptions) -> Document:
    """Read a file that holds one JSON object."""
    content = read_bytes(path, storage_options)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{display_path(path)} is not JSON: {error}") from None
    if not isinstance(document, dict):
        kind = type(document).__name__
        raise ValueError(f"{display_path(path)} must hold a JSON object, not a {kind}")
    return document


def write_json(path: PathLike, document: Document, storage_options: StorageOptions) -> None:
    """Replace a file in one step, so that a failure leaves the old one."""
    content = json.dumps(document, ensure_ascii=False, indent=1) + "\n"
    location = Locator(storage_options)(path)
    if not location.store.is_remote:
        location = location._replace(path=os.path.realpath(location.path))  # keeps a link a link
    location.store.make_folder(location.parent.path)
    location.write(content.encode(), fsync=True)


def check_version(path: PathLike, document: Document, current: int) -> None:
    """Raise unless the document is in the current version of its format."""
    version = document.get("version")
    if isinstance(version, int) and version > current:
        raise ValueError(
            f"{display_path(path)} has format version {version}, but this tfrio reads up to "
            f"{current}; upgrade tfrio"
        )
    if version != current:
        raise ValueError(f"{display_path(path)} is damaged: its version is {version!r}")
